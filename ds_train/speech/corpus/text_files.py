"""Reads the spoken words out of subtitles and transcripts, without their markup, speakers' names and sound effects."""

import html
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import pysubs2
import regex

from ds_train.metrics.normalization import CHINESE_AND_JAPANESE
from ds_train.speech.audio.cues import Cue
from ds_train.speech.corpus.rows.utterances import error_at
from ds_train.utils.text import head, read_text

_TIMES = regex.compile(r"^[ \t]*\d+:[\d:.,]+[ \t]*-+>[ \t]*\d.*$", regex.MULTILINE)
# pysubs2 reads WebVTT like SubRip, and so would take these for a cue's text or times.
_TIME_OF_A_WORD = regex.compile(r"<[\d:.]+>")
_COMMENT_OR_STYLE = regex.compile(r"(?<=\n\n)(?:NOTE|STYLE|REGION)\b.*(?:\n.+)*")
_START_OF_A_CUE = regex.compile(r"(?:(?<=\n\n).+\n)?^([\d:.,]+\s*-->)", regex.MULTILINE)  # with the cue's name

_RUBY_TEXT = regex.compile(r"<rt>.*?</rt>")
_TAG = regex.compile(r"</?[a-zA-Z][^<>]*>")
_SOUND = regex.compile(r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|【[^【】]*】|[♪♫♬]")
_NEW_SPEAKER = regex.compile(r"^(?:>>+|[-–—](?![\d-]))\s*")
_NAME = regex.compile(
    rf"^(?:\p{{Lu}}[\w.'’-]*(?: [\p{{Lu}}\d][\w.'’-]*){{0,2}}:(?:\s+|$)|[{CHINESE_AND_JAPANESE}]{{1,4}}\d?：)"
)
_ANY_NAME = regex.compile(r"^[^:：.!?。，]{1,40}(?::(?:\s+|$)|：)")  # as in a meeting, where each turn has one
_ENDS_IN_SAYS = regex.compile("[说說问問道答曰]：")
_TIMED_LABEL = regex.compile(r"\d+\s+\d+\s+\D\S*")
_CLOCK = regex.compile(r"^[\[(]?\d+(?::\d\d){1,2}(?:[.,]\d+)?[\])]?(?:\s+-)?(?:\s+|$)")
_SPAN_OF_A_LABEL = regex.compile(r"^(?:\d+\.\d+\t\d+\.\d+\t|0 \d{4,} (?=\p{Lu}))")  # as Audacity and TIMIT write it
_UNSPACED = f"[{CHINESE_AND_JAPANESE}，。、？！：；]"
_BREAK_IN_UNSPACED_TEXT = regex.compile(f"(?<={_UNSPACED})\n(?={_UNSPACED}|\\d)|(?<=\\d)\n(?={_UNSPACED})")
_SHARE_THAT_SCROLLS = 0.3  # of the cues with several lines
_SHARE_WITH_NAMES = 0.8
_SHARE_WITH_TIMES = 0.2  # with fewer, the times at the starts of lines are probably spoken


def read_cues(path: Path) -> list[Cue]:
    """Return the cues of a SubRip or WebVTT file that have spoken words, in the order of time.

    Raise a UserError if there are none, or if the times of a cue cannot be read.
    """
    events = sorted(_read_events(path), key=lambda event: event.start)
    shown = [_spoken(lines) for lines in _without_scrolling(list(map(_lines_of, events)))]
    names = _speakers_names([line for lines in shown for line in lines], [lines[0] for lines in shown if lines])
    cues = []
    for event, lines in zip(events, shown, strict=True):
        text = join_lines(_without_name(line, names) for line in lines)
        if regex.search(r"\w", text):
            cues.append(Cue(event.start / 1000, event.end / 1000, text))
    if not cues:
        raise error_at(path, 0, "the subtitles have no cue with spoken words")
    return cues


def has_cues(path: Path) -> bool:
    """Return whether a text file holds subtitles, whatever its suffix."""
    return bool(_TIMES.search(head(path)))


def read_transcript(path: Path) -> list[str]:
    """Return the lines of a transcript, without the times and the speakers' names that start them.

    Raise a UserError for a file of timed labels, which are usually phones.
    """
    lines = [_SPAN_OF_A_LABEL.sub("", line.strip()) for line in read_text(path).splitlines() if line.strip()]
    if len(lines) < 2:
        return lines
    if all(map(_TIMED_LABEL.fullmatch, lines)):
        raise error_at(path, 0, "each line is two times and a label, which is not a transcript")
    if sum(bool(_CLOCK.match(line)) for line in lines) >= max(2, _SHARE_WITH_TIMES * len(lines)):
        lines = list(filter(None, (_CLOCK.sub("", line) for line in lines)))
    names = _speakers_names(lines, lines)
    return [_without_name(line, names) for line in lines]


def join_lines(lines: Iterable[str]) -> str:
    """Join lines of text with single spaces, but without any in Chinese or Japanese."""
    text = "\n".join(filter(None, (" ".join(line.split()) for line in lines)))
    return _BREAK_IN_UNSPACED_TEXT.sub("", text).replace("\n", " ")


def _read_events(path: Path) -> list[pysubs2.SSAEvent]:
    """Parse a subtitle file, and keep its markup. Raise a UserError if a cue's times are unreadable or reversed."""
    original = read_text(path)
    text = original
    first = _TIMES.search(original)
    is_numbered = first is not None and original[: first.start()].strip().rpartition("\n")[2].strip().isdecimal()
    if path.suffix.lower() == ".vtt" or original.lstrip().startswith("WEBVTT") or not is_numbered:
        text = _COMMENT_OR_STYLE.sub("", _TIME_OF_A_WORD.sub("", text))
        text = _START_OF_A_CUE.sub(r"\n0\n\1", text)
    # The two formats differ in how times are written: only WebVTT's may lack the hours.
    kind = "srt" if first and first[0].partition(">")[0].count(":") > 1 else "vtt"
    # pysubs2 drops a number at the end of a cue, as being that of the next one. So the last cue gets one to drop.
    events = pysubs2.SSAFile.from_string(f"{text}\n\n0\n", kind, keep_html_tags=True).events

    for times in _TIMES.finditer(text):
        found = pysubs2.SSAFile.from_string(times[0], kind).events
        if not found or found[0].end < found[0].start:
            line = 1 + original.count("\n", 0, original.find(times[0]))
            raise error_at(path, line, "a cue's times must rise, and be written as 00:01:02,500 --> 00:01:04,000")
    return events


def _lines_of(event: pysubs2.SSAEvent) -> list[str]:
    """Return the lines that a cue shows, without markup."""
    text = html.unescape(_TAG.sub("", _RUBY_TEXT.sub("", event.plaintext)))
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


def _without_scrolling(shown: list[list[str]]) -> list[list[str]]:
    """Return each cue's new lines. Automatic captions scroll, so a cue shows the last lines before it again."""
    repeated = [
        max(count for count in range(len(lines) + 1) if lines[:count] == before[len(before) - count :] or not count)
        for before, lines in pairwise([[], *shown])
    ]
    scrolled = [0 < count < len(lines) for count, lines in zip(repeated, shown, strict=True) if len(lines) > 1]
    if sum(scrolled) < max(2, _SHARE_THAT_SCROLLS * len(scrolled)):
        return shown
    return [lines[count:] for count, lines in zip(repeated, shown, strict=True)]


def _spoken(lines: list[str]) -> list[str]:
    """Return a cue's lines without sound effects and the marks of a new speaker."""
    text = _SOUND.sub("", "\n".join(lines))
    cleaned = (_NEW_SPEAKER.sub("", line.strip()).removeprefix(":") for line in text.splitlines())
    return [" ".join(line.split()) for line in cleaned if line.strip()]


def _speakers_names(lines: list[str], turns: list[str]) -> set[str]:
    """Return the labels such as `Ann:` that start a line and name a speaker. `turns` are the lines that may start one.

    A spoken phrase may end in a colon too. So a label counts only if nearly every turn has one, or if it looks like a
    name and is in capitals, has a number, or comes again.
    """
    labels = [match[0].strip() for line in turns if (match := _ANY_NAME.match(line))]
    if len(turns) > 2 and len(labels) >= _SHARE_WITH_NAMES * len(turns):
        return set(labels)
    counts = Counter(match[0].strip() for line in lines if (match := _NAME.match(line)))
    names = {label for label, count in counts.items() if count > 1 or label.isupper() or regex.search(r"\d", label)}
    return {name for name in names if not _ENDS_IN_SAYS.search(name)}


def _without_name(line: str, names: set[str]) -> str:
    """Return the line without the speaker's name that starts it, if it has one."""
    matches = filter(None, (_NAME.match(line), _ANY_NAME.match(line)))
    return next((line[match.end() :] for match in matches if match[0].strip() in names), line)
