"""Formats timed text as SubRip (srt) or WebVTT (vtt) subtitles."""

import html
from collections.abc import Iterable

from ds_train.speech.audio.cues import Cue


def as_srt(cues: Iterable[Cue]) -> str:
    """Return the cues as an srt file. That format has no escapes, so an arrow in a text is shortened."""
    return "".join(
        f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{text.replace('-->', '->')}\n\n"
        for number, (start, end, text) in enumerate(cues, start=1)
    )


def as_vtt(cues: Iterable[Cue]) -> str:
    """Return the cues as a WebVTT file, with any markup in their texts escaped."""
    return "WEBVTT\n\n" + "".join(
        f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}\n\n"
        for start, end, text in cues
    )


def _clock(seconds: float, decimal_mark: str) -> str:
    """Format a time as hours, minutes, seconds and milliseconds, as in 00:01:02,500."""
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
