"""Ranks that stay alive from one call to the next, for tests that make many short runs.

A short run costs several times as much in a new process, which has to copy its pages and join a process group.
Use `processes.run` for a call that changes its process (a patch, a variable), that is killed, or that has to show
that nothing is carried over in memory.
"""

import itertools
import os
import pickle
import sys
import tempfile
from pathlib import Path

from ds_train import distributed
from ds_train.utils.log import warn_once
from tests.support.processes import Finished, Running, command_line, wait_until

_ORDERLY_EXIT_CODES = (0, 2, 130, 143)  # all ranks end together, so they can take another call


class WarmRanks:
    """Has the `run` and `cli` of `processes`, on the CPU. A crash or a changed variable brings new processes."""

    def __init__(self):
        self._groups = {}

    def run(self, function, *args, ranks=1, cwd=None, **kwargs):
        if ranks in self._groups and not self._groups[ranks].can_take_a_call():
            self._groups.pop(ranks).close()
        if ranks not in self._groups:
            self._groups[ranks] = _Group(ranks)
        return self._groups[ranks].call(function, args, kwargs, cwd)

    def cli(self, *arguments, **options):
        return self.run(command_line, *arguments, **options)

    def close(self):
        while self._groups:
            self._groups.popitem()[1].close()


class _Group:
    """The ranks of one process group. Calls and their results are numbered files in a folder."""

    def __init__(self, ranks):
        self._folder = tempfile.TemporaryDirectory()
        self._running = Running(_serve, Path(self._folder.name), ranks=ranks)
        self._numbers = itertools.count()
        self._output_lengths = [0] * ranks
        self._variables = _variables()
        self._is_busy = False  # stays set after a time-out

    def can_take_a_call(self):
        return self._is_idle() and self._variables == _variables()

    def call(self, function, args, kwargs, cwd):
        call = self._send((function, args, kwargs, cwd))
        self._is_busy = True
        results = {process: call.with_suffix(f".{rank}") for rank, process in enumerate(self._running.processes)}
        wait_until(lambda: all(file.exists() or not process.is_alive() for process, file in results.items()))
        self._is_busy = False

        finished = Finished([], [], [])
        for rank, (process, file) in enumerate(results.items()):
            status, value = pickle.loads(file.read_bytes()) if file.exists() else (process.exitcode, None)
            output = self._running.output(rank)
            finished.statuses.append(status)
            finished.outputs.append(output[self._output_lengths[rank] :])
            finished.values.append(value)
            self._output_lengths[rank] = len(output)
        return finished

    def close(self):
        will_leave = self._is_idle()
        self._send(None)
        self._running.finish(until=lambda _: not will_leave)
        self._folder.cleanup()

    def _is_idle(self):
        return not self._is_busy and all(process.is_alive() for process in self._running.processes)

    def _send(self, request):
        call = Path(self._folder.name, str(next(self._numbers)))
        _write(call, request)
        return call


def _variables():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def _write(path, value):
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def _serve(folder):
    distributed.shut_down = lambda: None  # a command would leave the group, and DeepSpeed cannot join a second one
    rank = os.environ.get("RANK", "0")
    own_folder = Path.cwd()
    for number in itertools.count():
        call = folder / str(number)
        wait_until(call.exists)  # its time-out ends a rank whose test session has gone
        request = pickle.loads(call.read_bytes())
        if request is None:
            return
        function, args, kwargs, cwd = request
        os.chdir(cwd or own_folder)
        warn_once.cache_clear()
        try:
            result = (0, function(*args, **kwargs))
        except SystemExit as ending:
            if ending.code not in _ORDERLY_EXIT_CODES:
                raise
            result = (ending.code, None)
        sys.stdout.flush()
        _write(call.with_suffix(f".{rank}"), result)
