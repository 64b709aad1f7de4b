"""`Cue`, a piece of text with the times at which it is spoken."""

from typing import NamedTuple


class Cue(NamedTuple):
    """One subtitle: its start and end in seconds, and its text on one line."""

    start: float
    end: float
    text: str
