"""Reads the spoken words out of subtitles and transcripts, without their markup, speakers' names and sound effects."""

import html
from collections.abc import Iterable
from pathlib import Path

import pysubs2
import regex

from ds_train.metrics.normalization import CHINESE_AND_JAPANESE
from ds_train.speech.audio.cues import Cue
from ds_train.speech.corpus.rows.utterances import error_at
from ds_train.utils.text import read_text

_WEBVTT = "WEBVTT"
_TIMES = regex.compile(r"^.*\d\s*-+>\s*\d.*$", regex.MULTILINE)
# pysubs2 reads WebVTT like SubRip, and so would take these for a cue's text or times.
_TIME_OF_A_WORD = regex.compile(r"<[\d:.]+>")
_COMMENT_OR_STYLE = regex.compile(r"(?<=\n\n)(?:NOTE|STYLE|REGION)\b.*(?:\n.+)*")
_START_OF_A_CUE = regex.compile(r"(?:(?<=\n\n).+\n)?^([\d:.]+\s*-->)", regex.MULTILINE)  # with the cue's name

_RUBY_TEXT = regex.compile(r"<rt>.*?</rt>")
_TAG = regex.compile(r"</?[a-zA-Z][^<>]*>")
_SOUND = regex.compile(r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|【[^【】]*】|[♪♫♬]")
_NEW_SPEAKER = regex.compile(r"^(?:>>+|[-–—](?![\d-]))\s*")
_NAME = regex.compile(
    rf"^(?:\p{{Lu}}[\w.'’-]*(?: [\p{{Lu}}\d][\w.'’-]*){{0,2}}:(?:\s+|$)|[{CHINESE_AND_JAPANESE}]{{1,4}}\d?：)"
)
_TIMED_LABEL = regex.compile(r"[\d.]+\s+[\d.]+\s+\D\S*")
_UNSPACED = f"[{CHINESE_AND_JAPANESE}，。、？！：；]"
_BREAK_IN_UNSPACED_TEXT = regex.compile(f"(?<={_UNSPACED})\n(?={_UNSPACED}|\\d)|(?<=\\d)\n(?={_UNSPACED})")
_TOO_BRIEF_TO_READ_SECONDS = 0.1


def read_cues(path: Path) -> list[Cue]:
    """Return the cues of a SubRip or WebVTT file that have spoken words, in the order of time.

    Raise a UserError if there are none, or if the times of a cue cannot be read.
    """
    events = sorted(_read_events(path), key=lambda event: event.start)
    shown = [_lines_of(event) for event in events]
    names = _speakers_names(line for lines in shown for line in lines)
    cues = []
    for event, lines, before in zip(events, shown, [[], *shown], strict=False):
        # Automatic captions scroll: a cue shows the line before it again, and a brief cue may show only that.
        if len(lines) > 1 or event.duration < 1000 * _TOO_BRIEF_TO_READ_SECONDS:
            lines = lines[1:] if lines[:1] == before[-1:] else lines
        text = join_lines(_without_name(line, names) for line in lines)
        if regex.search(r"\w", text):
            cues.append(Cue(event.start / 1000, event.end / 1000, text))
    if not cues:
        raise error_at(path, 0, "the subtitles have no cue with spoken words")
    return cues


def read_transcript(path: Path) -> str:
    """Return a transcript as one line. If it has several, the speakers' names that start them are left out.

    Raise a UserError for a file of timed labels, which are usually phones.
    """
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
    if len(lines) > 1 and all(map(_TIMED_LABEL.fullmatch, lines)):
        raise error_at(path, 0, "each line is two times and a label, which is not a transcript")
    names = _speakers_names(lines) if len(lines) > 1 else set()
    return join_lines(_without_name(line, names) for line in lines)


def join_lines(lines: Iterable[str]) -> str:
    """Join lines of text with single spaces, but without any in Chinese or Japanese."""
    text = "\n".join(filter(None, (" ".join(line.split()) for line in lines)))
    return _BREAK_IN_UNSPACED_TEXT.sub("", text).replace("\n", " ")


def _read_events(path: Path) -> list[pysubs2.SSAEvent]:
    """Parse a subtitle file, and keep its markup. Raise a UserError if a cue's times are unreadable or reversed."""
    original = read_text(path)
    text, kind = original, "srt"
    if original.lstrip().startswith(_WEBVTT):
        text, kind = _COMMENT_OR_STYLE.sub("", _TIME_OF_A_WORD.sub("", text)), "vtt"
        text = _START_OF_A_CUE.sub(r"\n0\n\1", text)
    # pysubs2 drops a number at the end of a cue, as being that of the next one. So the last cue gets one to drop.
    events = pysubs2.SSAFile.from_string(f"{text}\n\n0\n", kind, keep_html_tags=True).events

    for times in _TIMES.finditer(text):
        found = pysubs2.SSAFile.from_string(times[0], kind).events
        if not found or found[0].end < found[0].start:
            line = 1 + original.count("\n", 0, original.find(times[0]))
            raise error_at(path, line, "a cue's times must rise, and be written as 00:01:02,500 --> 00:01:04,000")
    return events


def _lines_of(event: pysubs2.SSAEvent) -> list[str]:
    """Return the lines of a cue that have spoken words, without markup and the marks of a new speaker."""
    text = html.unescape(_TAG.sub("", _RUBY_TEXT.sub("", event.plaintext)))
    lines = (_NEW_SPEAKER.sub("", line.strip()).removeprefix(":") for line in _SOUND.sub("", text).splitlines())
    return [" ".join(line.split()) for line in lines if line.strip()]


def _speakers_names(lines: Iterable[str]) -> set[str]:
    """Return the labels such as `Ann:` that start a line and name a speaker.

    A spoken phrase may end in a colon too. So a label counts only if it is in capitals, has a number, or is one of two
    or more.
    """
    labels = [match[0].strip() for line in lines if (match := _NAME.match(line))]
    return {label for label in labels if len(labels) > 1 or label.isupper() or regex.search(r"\d", label)}


def _without_name(line: str, names: set[str]) -> str:
    """Return the line without the speaker's name that starts it, if it has one."""
    match = _NAME.match(line)
    return line[match.end() :] if match and match[0].strip() in names else line
