"""Fits text to a terminal's width, and draws its progress bars."""

import math
import re
import shutil
import sys
from datetime import timedelta
from typing import Any

from tqdm import tqdm

_COLUMN_GAP = "  "
_LABEL = re.compile(r"\S.{0,14}?  +")  # as in the overview's "model    Paraformer, ..."


def width() -> int:
    return shutil.get_terminal_size().columns


def clock(seconds: float) -> str:
    """A duration as H:MM:SS, or "?" if it is not known."""
    if not math.isfinite(seconds):
        return "?"
    return str(timedelta(seconds=round(seconds)))


def bar(**options: Any) -> tqdm:
    """It shows only on a terminal, and leaves no trace there. The options are tqdm's."""
    size = shutil.get_terminal_size()  # tqdm's own would hide the bar on a terminal that reports no size
    return tqdm(file=sys.stdout, disable=None, leave=False, ncols=size.columns - 1, nrows=size.lines, **options)


def wrapped(text: str, columns: int) -> str:
    """A long line is broken at spaces, and carries on under its own text."""
    return "\n".join(_wrapped_line(line, columns) for line in text.split("\n"))


def _wrapped_line(line: str, columns: int) -> str:
    if line.isascii() and len(line.expandtabs()) <= columns:
        return line
    # Unlike textwrap, rich knows that a Chinese character takes two columns. It is slow to import.
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    def pieces(text: str, room: int) -> list[str]:
        return [piece.plain for piece in Text(text).wrap(Console(), max(room, 2))]

    line = line.expandtabs()
    first, *others = pieces(line, columns)
    if not others:
        return line
    label = _LABEL.match(line.lstrip())
    indent = len(line) - len(line.lstrip()) + (cell_len(label.group()) if label else 2)
    rest = pieces(line[len(first) :].lstrip(), columns - indent)
    return "\n".join([first.rstrip(), *(" " * indent + piece.rstrip() for piece in rest)])


def table(rows: list[list[str]], columns: int = sys.maxsize) -> str:
    """Labels are flush left, and numbers flush right. What is too wide goes on below, under the same labels."""
    from rich.cells import cell_len

    if not rows:
        return ""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def line(row: list[str], numbers: list[int]) -> str:
        label = row[0] + " " * (widths[0] - cell_len(row[0]))
        cells = [" " * (widths[number] - cell_len(row[number])) + row[number] for number in numbers]
        return _COLUMN_GAP.join([label, *cells]).rstrip()

    blocks = ["\n".join(line(row, numbers) for row in rows) for numbers in _blocks(widths, columns)]
    return "\n\n".join(blocks)


def _blocks(widths: list[int], columns: int) -> list[list[int]]:
    """The numbers of the columns that fit beside the first, block by block."""
    blocks: list[list[int]] = [[]]
    used = widths[0]
    for number, column_width in enumerate(widths[1:], start=1):
        needed = len(_COLUMN_GAP) + column_width
        if blocks[-1] and used + needed > columns:
            blocks.append([])
            used = widths[0]
        blocks[-1].append(number)
        used += needed
    return blocks
