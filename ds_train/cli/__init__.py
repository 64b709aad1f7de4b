"""The `ds-train` command. Each command's module is imported only when it runs, so that --help is instant."""

import importlib
import sys
from collections.abc import Sequence

from ds_train.cli.arguments import parse
from ds_train.errors import RankError, RunError
from ds_train.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        from ds_train import log

        log.set_up(capture_libraries=True)
        status = importlib.import_module(f"ds_train.cli.{arguments.command}").run(arguments)
    except KeyboardInterrupt:
        return 130
    except RunError as error:
        _report(str(error), on_every_rank=isinstance(error, RankError))
        return error.status
    except OSError as error:
        _report(str(error), on_every_rank=True)
        return 1
    from ds_train import distributed

    # Launchers kill the other ranks when one exits with an error status, so none may leave early.
    distributed.all_arrive(60)
    distributed.shut_down()
    return status


def _report(message: str, *, on_every_rank: bool) -> None:
    from ds_train import distributed

    line = printable(f"error: {message}")
    if on_every_rank or distributed.is_master():
        print(line, file=sys.stderr, flush=True)
    # A rank that finds itself alone with the error has to say it after all.
    if not on_every_rank and not distributed.all_arrive(10) and not distributed.is_master():
        print(line, file=sys.stderr, flush=True)
