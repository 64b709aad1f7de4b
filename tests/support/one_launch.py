"""Several commands, or calls of a function, for the price of one launch.

A later one finds what an earlier one has imported, registered or patched. So a command that has to show that a folder
is enough by itself, or that it trusts nothing, needs a launch of its own.
"""

from unittest import mock

from ds_train import distributed
from ds_train.utils import log
from tests.support.processes import Finished, run

_END_OF_COMMAND = "\n--- end of the command ---\n"


def cli_each(*commands, prepare=None, **options):
    """Run the commands one after another on the same ranks, and return a `Finished` for each.

    Each rank calls `prepare` first. The options are those of `run`.
    """
    launch = run(_run_commands, commands, prepare, **options).ok()
    outputs = [output.split(_END_OF_COMMAND) for output in launch.outputs]
    return [
        Finished([statuses[n] for statuses in launch.values], [each[n] for each in outputs], [None] * len(outputs))
        for n in range(len(commands))
    ]


def cli_all(*commands, **options):
    """Run the commands as `cli_each` does, require that all succeed, and return what each printed."""
    return [finished.ok().output for finished in cli_each(*commands, **options)]


def run_each(function, *argument_lists, **kwargs):
    """Call the function with each list of arguments, and with `kwargs`, in one process. Return the results."""
    return run(_call_each, function, argument_lists, kwargs).value


def _run_commands(commands, prepare):
    from ds_train.cli import main

    if prepare:
        prepare()
    statuses = []
    with mock.patch.object(distributed, "shut_down"):  # DeepSpeed cannot go on with a second process group
        for command in commands:
            log.warn_once.cache_clear()
            statuses.append(main([str(argument) for argument in command]))
            print(_END_OF_COMMAND, end="", flush=True)
    return statuses


def _call_each(function, argument_lists, kwargs):
    return [function(*arguments, **kwargs) for arguments in argument_lists]
