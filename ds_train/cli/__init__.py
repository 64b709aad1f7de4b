"""The `ds-train` command. Each command's module is imported only when it runs, so that --help is instant."""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

from ds_train.cli.arguments import parse
from ds_train.utils import log
from ds_train.utils.errors import RankError, RunError, one_line
from ds_train.utils.redaction import remember_secrets_in_arguments
from ds_train.utils.signals import exiting_on_a_signal
from ds_train.utils.text import printable

# How long a rank waits for the others before it exits.
_WAIT_AT_END_SECONDS = 60
_WAIT_AFTER_ERROR_SECONDS = 10
_SLOW_TO_START = ("train", "check", "demo", "average", "export", "evaluate", "transcribe", "prepare")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit code."""
    if argv is None:
        argv = sys.argv[1:]
    remember_secrets_in_arguments(argv)
    arguments = parse(argv)
    with exiting_on_a_signal():
        if arguments.command == "status":
            return _run_without_torch(arguments)
        return _run_on_ranks(arguments)


def _run(arguments: argparse.Namespace) -> int:
    """Set up logging, import the command's module, run it, and return its exit code."""
    log.set_up(capture_libraries=True)
    if arguments.command in _SLOW_TO_START:
        log.announce_import("torch", "PyTorch")
    return importlib.import_module(f"ds_train.cli.{arguments.command}").run(arguments)


def _run_without_torch(arguments: argparse.Namespace) -> int:
    """Run a command that must start at once, and turn its errors into a message and an exit code."""
    try:
        return _run(arguments)
    except (RunError, OSError) as error:
        log.show(f"error: {error}", sys.stderr)
        return getattr(error, "status", 1)


def _run_on_ranks(arguments: argparse.Namespace) -> int:
    """Run a command that may have several ranks, and turn its errors into a message and an exit code.

    If it returns without an error, wait for the other ranks and leave the process group.
    """
    try:
        exit_code = _run(arguments)
    except RunError as error:
        _report(str(error), on_every_rank=isinstance(error, RankError))
        return error.status
    except OSError as error:
        _report(str(error), on_every_rank=True)
        return 1
    except Exception as error:
        from ds_train import distributed

        if distributed.lost_a_peer(error):
            _report(f"another rank has stopped or died ({one_line(error)})", on_every_rank=True)
        else:
            print(printable(traceback.format_exc()), file=sys.stderr, end="")  # Python's own would show secrets
        return 1

    from ds_train import distributed

    # Launchers kill the other ranks when one exits with an error code, so none may leave early.
    distributed.all_arrive(_WAIT_AT_END_SECONDS)
    distributed.shut_down()
    return exit_code


def _report(message: str, *, on_every_rank: bool) -> None:
    """Print an error message: on this rank if `on_every_rank` is set, and otherwise on rank 0 alone.

    In the second case the ranks wait for each other. If one does not arrive, the others print the message too.
    """
    from ds_train import distributed

    line = f"error: {message}"
    if on_every_rank or distributed.is_master():
        log.show(line, sys.stderr)
    if on_every_rank:
        return
    # If the other ranks do not arrive, the error was this rank's alone, and rank 0 has not printed it.
    all_ranks_have_it = distributed.all_arrive(_WAIT_AFTER_ERROR_SECONDS)
    if not all_ranks_have_it and not distributed.is_master():
        log.show(line, sys.stderr)
