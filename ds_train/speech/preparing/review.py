"""Builds review.html, a page that needs no other file. All text from a user's files is escaped."""

import base64
import io
from collections.abc import Iterator, Sequence
from html import escape
from itertools import chain, islice, zip_longest

import numpy as np
import soundfile
from msgspec import structs

from ds_train.monitoring.report.page import marked, page, table
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.audio.reading import USUAL_RATE, read_audio
from ds_train.speech.preparing import verdicts
from ds_train.speech.preparing.pipeline import Line, Prepared
from ds_train.speech.preparing.summary import grouped, totals_table, warnings
from ds_train.utils.redaction import masked
from ds_train.utils.terminal import clock

_ITEMS_SHOWN = 25  # of the rejected lines, and as many of the kept ones
_PROBLEMS_SHOWN = 100
_SECONDS_PLAYED = 30
_CHARACTERS_SHOWN = 600
_BINS = 10
_STYLE = """
.bars { display: grid; grid-template-columns: max-content 1fr max-content; gap: .2em .8em; max-width: 40em;
        font-variant-numeric: tabular-nums }
.bars div { display: flex } .bars span:nth-child(3n) { text-align: right }
.kept { background: #2da44e } .rejected { background: #e5534b }
.key { display: inline-block; width: .8em; height: .8em }
article { border-top: 1px solid #d8dee4; padding: .6em 0 } article p { margin: 0 }
article dl { border: 0; padding: .3em 0 0 } audio { width: min(100%, 26em); height: 2.2em; margin-top: .3em }
.numbers td:first-child { overflow-wrap: anywhere }
"""


def review_page(prepared: Prepared, source: str, model: str) -> str:
    """Return the HTML of the page about a prepared corpus."""
    return page(masked(f"Review of {source}"), _sections(prepared, model), _STYLE)


def _sections(prepared: Prepared, model: str) -> Iterator[str]:
    """Yield the HTML of the page's body, from top to bottom."""
    lines = prepared.lines
    yield f'<p class="note">The model was {_text(model)}. This page holds some of the audio and its text.</p>'
    for warning in warnings(prepared):
        yield f'<div class="verdict"><p class="setback">{_text(warning[0].upper() + warning[1:])}</p></div>'
    yield table(totals_table(lines), "numbers")

    usable = [line for line in lines if not line.problem]
    yield from _histogram_html(usable)
    yield "<h2>Rejected</h2>"
    kept, _, by_reason = grouped(sorted(usable, key=lambda line: line.verdict.score))
    in_turns = filter(None, chain.from_iterable(zip_longest(*by_reason.values())))
    yield from _items_html(list(in_turns), "the lowest scores for each reason", "rejected.jsonl")
    yield "<h2>Kept, with the lowest scores</h2>"
    yield from _items_html(kept, "the lowest scores", "clean.jsonl")

    if problems := [line.problem for line in lines if line.problem]:
        yield f"<h2>Files that cannot be used</h2><p>There are {len(problems):,}, and rejected.jsonl lists all.</p>"
        yield from (f"<p>{_text(problem)}</p>" for problem in problems[:_PROBLEMS_SHOWN])


def _histogram_html(lines: Sequence[Line]) -> Iterator[str]:
    """Yield the HTML of a bar chart of the scores."""
    counts = np.zeros((_BINS, 2), int)
    for line in lines:
        counts[min(int(line.verdict.score * _BINS), _BINS - 1), int(bool(line.verdict.reason))] += 1
    yield f"<h2>Scores</h2><p>A score of 0 is certainly wrong, and one under {verdicts.LIMIT} is doubtful. The bars"
    yield 'count <i class="key kept"></i> kept and <i class="key rejected"></i> rejected lines.</p><div class="bars">'
    for number, of_bin in enumerate(counts):
        widths = 100 * of_bin / max(1, counts.sum(axis=1).max())
        bars = (
            f'<i class="{kind}" style="width: {w:.1f}%"></i>'
            for kind, w in zip(("kept", "rejected"), widths, strict=True)
        )
        yield f"<span>{number / _BINS:.1f} to {(number + 1) / _BINS:.1f}</span>"
        yield f"<div>{''.join(bars)}</div><span>{of_bin.sum():,}</span>"
    yield "</div>"


def _items_html(lines: Sequence[Line], which: str, file: str) -> Iterator[str]:
    """Yield the HTML of the first of these lines."""
    if not lines:
        yield "<p>None.</p>"
        return
    shown = ""
    if len(lines) > _ITEMS_SHOWN:
        shown = f"These are the {_ITEMS_SHOWN} with {which}, of {len(lines):,} in {file}."
    yield f'<p class="note">{shown} The hypothesis has no case or punctuation. It marks the words that are'
    yield "<mark>not in the text</mark>, and the text's words that were <del>not heard</del>.</p>"
    yield from map(_item_html, islice(lines, _ITEMS_SHOWN))


def _item_html(line: Line) -> str:
    """Return the HTML of one line: where it is, its verdict, its audio, and its text beside the hypothesis."""
    utterance, (score, reason, hypothesis), _ = line
    place = utterance.clip.name + (f", at {clock(utterance.clip.start)}" if utterance.clip.end is not None else "")
    text, hypothesis = (_shortened(masked(each)) for each in (utterance.text, hypothesis))
    rows = f'<dt>text</dt><dd dir="auto">{escape(text)}</dd>' if text else ""
    if hypothesis and hypothesis != text:
        rows += f'<dt>hypothesis</dt><dd dir="auto">{marked(text, hypothesis)}</dd>'
    verdict = f"score {score:.2f}" + (f", because {reason}" if reason else "")
    return (
        f'<article><p><b>{_text(utterance.key)}</b>: {_text(verdict)}</p><p class="note">{_text(place)}</p>'
        f"{_audio_html(line)}<dl>{rows}</dl></article>"
    )


def _audio_html(line: Line) -> str:
    """Return a player that holds the start of a line's audio as MP3, which every browser plays, or "" for no audio."""
    clip = line.utterance.clip
    if line.seconds > _SECONDS_PLAYED:
        clip = structs.replace(clip, end=clip.start + _SECONDS_PLAYED)
    try:
        samples = read_audio(clip, USUAL_RATE)
    except BadUtterance:  # text that nobody speaks has no audio
        return ""
    encoded = io.BytesIO()
    soundfile.write(encoded, samples.clip(-1, 1), USUAL_RATE, format="MP3")
    return f'<audio controls src="data:audio/mpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"></audio>'


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]} ..."


def _text(text: str) -> str:
    """Return a user's text as HTML, with the passwords and queries of URLs masked."""
    return escape(masked(text))
