"""Notes which files a user's own code opens while it is imported and builds its model. Those are the ones it needs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

_opened: set[str] = set()
_is_noting = False


@cache
def start_watching() -> None:
    """For the life of the process, since Python cannot remove such a hook. So only own code asks for it."""
    sys.addaudithook(_on_event)


@contextmanager
def noting() -> Iterator[None]:
    global _is_noting
    _is_noting = True
    try:
        yield
    finally:
        _is_noting = False


def opened() -> set[Path]:
    """Each with its links followed but for the last, as a hub's cache has a link for every file."""
    paths = map(Path, _opened)
    return {path.parent.resolve() / path.name for path in paths if path.is_file()}


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _is_noting and event == "open" and not isinstance(arguments[0], int):
        _opened.add(str(Path(os.fsdecode(arguments[0])).absolute()))
