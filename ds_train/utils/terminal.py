"""Fits text to a terminal's width, and draws its progress bars."""

import math
import re
import shutil
import sys
from datetime import timedelta
from typing import Any, Literal

from tqdm import tqdm

_COLUMN_GAP = 2
_LABEL = re.compile(r"\S.{0,14}?  +")  # as in the overview's "model    Paraformer, ..."


def width() -> int:
    """Return the terminal's width in characters."""
    return shutil.get_terminal_size().columns


def clock(seconds: float) -> str:
    """Format a duration as H:MM:SS, or as "?" if it is not known."""
    if not math.isfinite(seconds):
        return "?"
    return str(timedelta(seconds=round(seconds)))


def bar(**options: Any) -> tqdm:
    """Return a tqdm progress bar that shows only on a terminal, and is erased when it ends."""
    size = shutil.get_terminal_size()  # tqdm's own would hide the bar on a terminal that reports no size
    options.setdefault("disable", None)
    return tqdm(file=sys.stdout, leave=False, ncols=size.columns - 1, nrows=size.lines, **options)


def wrapped(text: str, max_width: int) -> str:
    """Break long lines at spaces to fit the width. A continuation is indented under the text that it continues."""
    return "\n".join(_wrapped_line(line, max_width) for line in text.split("\n"))


def _wrapped_line(line: str, max_width: int) -> str:
    """Wrap one line to the width, and indent its continuation."""
    if line.isascii() and len(line.expandtabs()) <= max_width:
        return line
    # Unlike textwrap, rich knows that a Chinese character is twice as wide. It is slow to import.
    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    def pieces(text: str, room: int) -> list[str]:
        return [piece.plain for piece in Text(text).wrap(Console(), max(room, 2))]

    line = line.expandtabs()
    first, *others = pieces(line, max_width)
    if not others:
        return line
    label = _LABEL.match(line.lstrip())
    indent = len(line) - len(line.lstrip()) + (cell_len(label.group()) if label else 2)
    rest = pieces(line[len(first) :].lstrip(), max_width - indent)
    return "\n".join([first.rstrip(), *(" " * indent + piece.rstrip() for piece in rest)])


def table(rows: list[list[str]], max_width: int = sys.maxsize, *, justify: Literal["left", "right"] = "right") -> str:
    """Format rows of cells as a table, with the first cell of each row as its label.

    A table that is wider than `max_width` is split into blocks, one below the other, which repeat the labels.
    """
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    if not rows:
        return ""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    console = Console(width=sum(widths) + _COLUMN_GAP * len(widths), height=len(rows), color_system=None)
    blocks = []
    for numbers in _blocks(widths, max_width):
        grid = Table.grid(Column(), *(Column(justify=justify) for _ in numbers), padding=(0, _COLUMN_GAP, 0, 0))
        for row in rows:
            grid.add_row(*(Text(row[number]) for number in [0, *numbers]))  # as Text, a cell is never read as markup
        lines = console.render_lines(grid, pad=False)
        blocks.append("\n".join("".join(segment.text for segment in line).rstrip() for line in lines))
    return "\n\n".join(blocks)


def _blocks(widths: list[int], max_width: int) -> list[list[int]]:
    """Split a table's columns after the first into groups that fit `max_width` beside it. Return their indices."""
    blocks: list[list[int]] = [[]]
    used = widths[0]
    for number, column_width in enumerate(widths[1:], start=1):
        needed = _COLUMN_GAP + column_width
        if blocks[-1] and used + needed > max_width:
            blocks.append([])
            used = widths[0]
        blocks[-1].append(number)
        used += needed
    return blocks
