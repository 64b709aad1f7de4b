"""Builds the report's HTML page. All text from a user's files is escaped."""

import base64
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from ds_train.metrics.alignment import Pair, align_words
from ds_train.metrics.stats import metric
from ds_train.monitoring import summary
from ds_train.monitoring.report.charts import charts
from ds_train.monitoring.report.examples import Example
from ds_train.monitoring.report.runs import RunRecord
from ds_train.utils import files

_HEAD = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 1150px; margin: 2em auto;
       padding: 0 1em }
h1 { font-size: 1.6em } h1, h3, p { overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #d8dee4; margin-top: 1.6em }
h3 { margin-bottom: .3em }
table { border-collapse: collapse; margin: .6em 0; font-variant-numeric: tabular-nums }
th, td { padding: .2em 1.4em .2em 0; text-align: left; border-bottom: 1px solid #eaeef2; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 1em }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
.setback { color: #b42318; font-weight: 600 }
.verdict { border-left: 5px solid #8c959f; background: #f6f8fa; padding: .5em 1em; margin: .8em 0 }
.verdict p { margin: .2em 0 } .change { font-size: 1.2em; font-weight: 600 }
.better { color: #1a7f37 } .worse { color: #b42318 } .note, dt { color: #59636e }
.numbers { overflow-x: auto } .numbers th, .numbers td { overflow-wrap: normal }
.numbers th + th, .numbers td + td { text-align: right }
dl { display: grid; grid-template-columns: 6em 1fr; gap: 0 1em; margin: 0; padding: .6em 0;
     border-bottom: 1px solid #eaeef2 }
dd { margin: 0; overflow-wrap: anywhere }
mark { background: #ffd8d3; color: #82071e; border-radius: 3px; padding: 0 2px } del { color: #b42318 }
@media (max-width: 500px) { table { font-size: 13px } th, td { padding-right: .6em } }
"""


def write_report(folders: Sequence[Path], path: Path) -> None:
    """Write one HTML page to `path` about the runs in these output folders."""
    runs = []
    for folder, label in zip(folders, _labels(folders), strict=True):
        runs.append(RunRecord.read(folder, label))

    labels = ", ".join(run.label for run in runs)
    html = page(f"Training report: {labels}", _sections(runs))

    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(path) as temporary:
        temporary.write_text(html, encoding="utf-8", errors="backslashreplace")


def page(title: str, sections: Iterable[str], more_style: str = "") -> str:
    """Return a whole HTML page. The title is plain text, and the sections are HTML."""
    top = f"{_HEAD}<title>{escape(title)}</title><style>{_STYLE}{more_style}</style><h1>{escape(title)}</h1>"
    return "\n".join([top, *sections, "</html>"])


def _labels(folders: Sequence[Path]) -> list[str]:
    """Return a short label for each folder: its path below the parent folder that they all share."""
    root = os.path.commonpath([folder.resolve().parent for folder in folders])
    return [str(folder.resolve().relative_to(root)) for folder in folders]


def _sections(runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yield the HTML of the page's body, from top to bottom."""
    for run in runs:
        yield from _verdict_html(run, is_named=len(runs) > 1)
    yield from _for_each_run(runs, "Scores", _scores_html)
    yield from _curves_html(runs)
    yield from _for_each_run(runs, "Example transcripts", _examples_html)
    yield from _for_each_run(runs, "Checkpoints kept", _checkpoints_html)
    yield from _for_each_run(runs, "Data left out", _left_out_html)
    yield from _settings_html(runs)


def _for_each_run(
    runs: Sequence[RunRecord], heading: str, section: Callable[[RunRecord], Iterator[str]]
) -> Iterator[str]:
    """Yield the HTML of a heading, and of `section` for each run. With several runs, each gets a subheading."""
    yield f"<h2>{heading}</h2>"
    for run in runs:
        subheading = ""
        if len(runs) > 1:
            subheading = f"<h3>{escape(run.label)}</h3>"
        yield subheading
        yield from section(run)


def _verdict_html(run: RunRecord, *, is_named: bool) -> Iterator[str]:
    """Yield the HTML of the box that says how each validation set's score changed, and which file to use."""
    yield '<div class="verdict">'
    if is_named:
        yield f"<p><b>{escape(run.label)}</b></p>"
    for change in summary.changes(run.ledger):
        yield f'<p class="change {change.direction}">{escape(str(change))}</p>'
    for check in summary.checks(run.ledger):
        yield f'<p class="{check.direction}">{escape(str(check))}</p>'
    name, _ = summary.recommended(run.ledger)
    regression = summary.regression_from_start(run.ledger)
    if regression:
        yield f"<p>Keep {escape(summary.base_name(run.ledger))}: {escape(regression)}.</p>"
    elif name:
        yield f"<p>Use <code>{escape(name)}</code>.</p>"
        if note := summary.single_source_note(run.ledger):
            yield f'<p class="note">{escape(note)}.</p>'
    else:
        yield "<p>No checkpoint yet.</p>"
    if run.is_unfinished:
        yield f'<p class="note">The run had not finished when this was written, at step {run.last_step:,}.</p>'
    yield "</div>"


def _scores_html(run: RunRecord) -> Iterator[str]:
    """Yield the HTML of a run's tables of scores and blends, and of the warnings about sets that got worse."""
    yield table(summary.score_table(run.ledger), "numbers")
    blend = run.ledger.blend
    if blend:
        yield "<p>Blends of the starting and the tuned weights:</p>"
        yield table(summary.blend_table(blend), "numbers")
        yield f"<p>{escape(summary.blend_verdict(blend))}.</p>"
    for setback in summary.setbacks(run.ledger):
        sentence = setback[0].upper() + setback[1:]  # str.capitalize would lower the case of a set's name
        yield f'<p class="setback">{escape(sentence)}.</p>'
    if run.ledger.batches_split:
        yield f"<p>Batches that ran out of memory, and were run again in halves: {run.ledger.batches_split:,}.</p>"


def _curves_html(runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yield the HTML of the charts, each as an embedded SVG image."""
    yield '<h2>Curves</h2><div class="charts">'
    for name, svg in charts(runs):
        title = escape(name)
        # The picture is inside the page, so that the page can be sent on as one file.
        encoded = base64.b64encode(svg.encode(errors="replace")).decode()
        source = f"data:image/svg+xml;base64,{encoded}"
        yield f'<figure><figcaption>{title}</figcaption><img alt="{title}" src="{source}"></figure>'
    yield "</div>"


def _examples_html(run: RunRecord) -> Iterator[str]:
    """Yield the HTML of a run's example transcripts, by validation set."""
    if not run.examples:
        yield '<p class="note">Set <code>train_conf.decode=true</code> to see a few transcripts here.</p>'
        return
    yield '<p class="note">Hypotheses are shown as they are scored, without case or punctuation.'
    yield "Errors are marked as <mark>wrong</mark> or <del>missing</del>.</p>"
    for set_name, examples in run.examples.items():
        yield f"<h3>{escape(set_name)}</h3>"
        yield from map(_example_html, examples)


def _example_html(example: Example) -> str:
    """Return the HTML of one utterance's reference and hypotheses, with the errors marked."""
    rows = [f'<dt>reference</dt><dd title="{escape(example.key)}">{escape(example.reference)}</dd>']
    for step, hypothesis in example.hypotheses.items():
        when = f"step {step:,}" if step else "start"
        rows.append(f"<dt>{when}</dt><dd>{marked(example.reference, hypothesis)}</dd>")
    return f"<dl>{''.join(rows)}</dl>"


def _checkpoints_html(run: RunRecord) -> Iterator[str]:
    """Yield the HTML of the table of kept checkpoints, best first."""
    yield f"<p>Best first, by {escape(metric(run.ledger.ranked_by).label)}.</p>"
    scores_by_label = {f"{entry.name} (step {entry.step})": entry.scores for entry in run.ledger.ranking()}
    yield table(summary.table(scores_by_label, run.ledger.ranked_by), "numbers")


def _left_out_html(run: RunRecord) -> Iterator[str]:
    """Yield the HTML about the utterances that a run skipped: the count for each reason, and the first few."""
    if not run.left_out:
        yield "<p>None.</p>"
        return
    counts = [[reason, f"{count:,}"] for reason, count in run.left_out.most_common()]
    yield table([["reason", "utterances"], *counts])

    columns = ["key", "manifest", "line", "reason"]
    rows = []
    for example in run.left_out_examples:
        rows.append([str(example.get(column, "")) for column in columns])
    yield f"<details><summary>The first {len(rows)}, from bad_data.jsonl</summary>{table([columns, *rows])}</details>"


def _settings_html(runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yield the HTML of the tables of settings: those that differ between the runs, and then all of them."""
    names: list[str] = []
    for run in runs:
        names += [name for name in run.settings if name not in names]

    rows = []
    differing_rows = []
    for name in names:
        values = [run.settings.get(name, "(not set)") for run in runs]
        row = [name, *values]
        rows.append(row)
        if len(set(values)) > 1:
            differing_rows.append(row)

    header = ["setting"] + [run.label for run in runs]
    if differing_rows:
        yield "<h2>Settings that differ</h2>" + table([header, *differing_rows])
    elif len(runs) > 1:
        yield "<h2>Settings that differ</h2><p>None.</p>"
    if rows:
        yield f"<h2>Settings</h2><details><summary>All {len(rows)}</summary>{table([header, *rows])}</details>"


def table(rows: list[list[str]], kind: str = "text") -> str:
    """Return an HTML table whose first row is the header.

    A table of the kind "numbers" scrolls on a narrow screen, and does not wrap.
    """
    if not rows:
        return ""
    header = _row_html(rows[0], "th")
    body = "".join(_row_html(row, "td") for row in rows[1:])
    return f'<div class="{kind}"><table>{header}{body}</table></div>'


def marked(reference: str, hypothesis: str) -> str:
    """Return the normalised hypothesis as HTML, with wrong or extra words highlighted and missing ones struck out."""
    return " ".join(map(_marked_word, align_words(reference, hypothesis)))


def _marked_word(pair: Pair) -> str:
    """Return one aligned word as HTML: plain if correct, highlighted if wrong, and struck out if missing."""
    if pair.hypothesis == pair.reference:
        return escape(pair.hypothesis)
    if pair.hypothesis:
        return f"<mark>{escape(pair.hypothesis)}</mark>"
    return f"<del>{escape(pair.reference)}</del>"


def _row_html(row: list[str], tag: str) -> str:
    """Return an HTML table row, with each cell escaped and in this tag."""
    cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
    return f"<tr>{cells}</tr>"
