"""Real processes for tests, forked from a server that has done the slow imports."""

import functools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from ds_train import distributed
from tests.support import simulated_cuda, visibility

ROOT = Path(__file__).parents[2]
TIMEOUT = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])
# DeepSpeed chooses its device as it is imported, so each other kind of device has a server of its own.
_servers = {"simulated": forkserver.ForkServer(), "gpu": forkserver.ForkServer()}
_servers["simulated"].set_forkserver_preload(["tests.support.simulated_cuda.preload"])
_servers["gpu"].set_forkserver_preload(["tests.support.preload"])


@dataclass
class Finished:
    statuses: list
    outputs: list
    values: list

    @property
    def output(self):
        return "".join(self.outputs)

    @property
    def value(self):
        return self.ok().values[0]

    def ok(self):
        assert set(self.statuses) == {0}, f"{self.statuses}\n{self.output}"
        return self

    def refused(self, *words):
        """Assert exit code 2 on every rank and one error message with these words, and return the message."""
        assert set(self.statuses) == {2}, f"{self.statuses}\n{self.output}"
        assert "Traceback" not in self.output
        assert self.output.count("error: ") == 1, self.output
        message = self.output[self.output.index("error: ") :]
        assert all(word in message for word in words), message
        return message


class Running:
    def __init__(self, function, *args, ranks=1, env=None, cwd=None, device="cpu", **kwargs):
        """`env` and `cwd` may be functions of the rank. `device` is "cpu", "simulated" or "gpu"."""
        self._folder = tempfile.TemporaryDirectory()
        self._files = [Path(self._folder.name) / str(rank) for rank in range(ranks)]
        port = str(distributed.free_port())
        call = pickle.dumps((function, args, kwargs))  # multiprocessing's own pickling would share tensors
        self.processes = []
        for rank, file in enumerate(self._files):
            launcher = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)} if ranks > 1 else {}
            variables = env(rank) if callable(env) else launcher | (env or {})
            variables = environment(device) | ({"MASTER_PORT": port} if ranks > 1 else {}) | variables
            setting = (variables, cwd(rank) if callable(cwd) else cwd, file)
            self.processes.append(_start(device, call, *setting))

    def output(self, rank=0):
        path = self._files[rank].with_suffix(".log")
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_for(self, words):
        wait_until(lambda: words in self.output() or not self.processes[0].is_alive())
        assert words in self.output(), self.output()

    def finish(self, *, until=None):
        """Waits for all ranks, or `until` the statuses satisfy a condition. Whatever is left is killed."""
        try:
            wait_until(lambda: None not in self._statuses() or (until and until(self._statuses())))
        finally:
            for process in self.processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.join()
        values = [pickle.loads(file.read_bytes()) if file.exists() else None for file in self._files]
        finished = Finished(self._statuses(), [self.output(rank) for rank in range(len(self._files))], values)
        self._folder.cleanup()
        return finished

    def _statuses(self):
        return [process.exitcode for process in self.processes]


def run(function, *args, **options):
    """As a launcher would, this ends the other ranks when one is killed."""
    return Running(function, *args, **options).finish(until=lambda statuses: -signal.SIGKILL in statuses)


def command_line(*arguments):
    from ds_train.cli import main

    sys.exit(main([str(argument) for argument in arguments]))


def cli(*arguments, **options):
    return run(command_line, *arguments, **options)


def wait_until(condition, seconds=None):
    deadline = time.monotonic() + (seconds or TIMEOUT)
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def environment(device):
    """This process's variables, changed so that a process started with them sees that kind of device."""
    for_device = {"cpu": dict, "simulated": visibility.for_simulation, "gpu": visibility.for_gpus}
    return for_device[device](os.environ)


def _start(device, call, variables, cwd, file):
    process = _context.Process(target=_child, args=(device, call, variables, cwd, file))
    if device == "cpu":
        process.start()
        return process
    if device == "gpu" and not _imports_leave_cuda_unstarted():
        process = multiprocessing.get_context("spawn").Process(target=_child, args=(device, call, variables, cwd, file))
        with mock.patch.dict(os.environ, variables, clear=True):
            process.start()
        return process
    for_server = environment(device) | visibility.LEAVE_CUDA_UNSTARTED  # it starts on first use
    with (
        mock.patch.dict(os.environ, for_server, clear=True),
        mock.patch.object(forkserver, "connect_to_new_process", _servers[device].connect_to_new_process),
    ):
        process.start()
    return process


@functools.cache
def _imports_leave_cuda_unstarted():
    """Whether ranks on a GPU can be forked, which saves their imports. That depends on the installed libraries."""
    script = "import os, torch, tests.support.preload\n"
    script += "os._exit(os.wait()[1] != 0) if os.fork() else torch.ones(1).cuda()"
    variables = environment("gpu") | visibility.LEAVE_CUDA_UNSTARTED
    return (
        subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, timeout=TIMEOUT).returncode
        == 0
    )


def _child(device, call, variables, cwd, file):
    os.setsid()
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # ranks that share a core then switch less often
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd or file.parent)
    with file.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    os.fsync = os.fstat  # a run would wait for the disk some 70 times, which only a power cut could show
    if device == "simulated":
        simulated_cuda.install()  # again, because the hardware follows this rank's variables
    if "DS_TRAIN_TEST_REPORT" not in variables:  # drawing takes longer than most of these runs
        from ds_train.hooks.report import Report

        del Report.after_train, Report.after_save, Report.after_validation
    function, args, kwargs = pickle.loads(call)
    file.write_bytes(pickle.dumps(function(*args, **kwargs)))
    distributed.all_arrive(30)
