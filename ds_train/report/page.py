"""The page. Whatever comes from a user's files is escaped."""

import base64
import os
from collections.abc import Callable, Iterator, Sequence
from html import escape
from pathlib import Path

from ds_train.checkpoint import files, summary
from ds_train.report.charts import charts
from ds_train.report.runs import RunRecord

REPORT_NAME = "report.html"
_HEAD = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff; max-width: 1150px; margin: 2em auto;
       padding: 0 1em }
h2 { border-bottom: 1px solid #d8dee4; margin-top: 1.6em }
h3 { margin-bottom: .3em }
table { border-collapse: collapse; margin: .6em 0; font-variant-numeric: tabular-nums }
th, td { padding: .2em 1.4em .2em 0; text-align: left; border-bottom: 1px solid #eaeef2; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 1em }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
.setback { color: #b42318; font-weight: 600 }
"""


def write_report(folders: Sequence[Path], path: Path) -> None:
    """Write one page about the runs in these output folders."""
    runs = []
    for folder, label in zip(folders, _labels(folders), strict=True):
        runs.append(RunRecord.read(folder, label))

    labels = ", ".join(run.label for run in runs)
    title = escape(f"Training report: {labels}")
    top = f"{_HEAD}<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>"
    parts = [top, *_sections(runs), "</html>"]

    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(path) as temporary:
        temporary.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")


def _labels(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    root = os.path.commonpath([folder.resolve().parent for folder in folders])
    return [str(folder.resolve().relative_to(root)) for folder in folders]


def _sections(runs: Sequence[RunRecord]) -> Iterator[str]:
    """The lines of the page's body, from top to bottom."""
    yield from _for_each_run(runs, "Result", _result)
    yield from _curves(runs)
    yield from _for_each_run(runs, "Checkpoints kept", _checkpoints)
    yield from _for_each_run(runs, "Data left out", _left_out)
    yield from _settings(runs)


def _for_each_run(
    runs: Sequence[RunRecord], heading: str, section: Callable[[RunRecord], Iterator[str]]
) -> Iterator[str]:
    """A heading, and a section for each run. A run on its own needs no subheading."""
    yield f"<h2>{heading}</h2>"
    for run in runs:
        subheading = ""
        if len(runs) > 1:
            subheading = f"<h3>{escape(run.label)}</h3>"
        yield subheading
        yield from section(run)


def _result(run: RunRecord) -> Iterator[str]:
    name, _ = summary.recommended(run.ledger)
    yield _table(summary.score_table(run.ledger))
    blend = run.ledger.blend
    if blend:
        yield "<p>Blends of the starting and the tuned weights:</p>"
        yield _table(summary.blend_table(blend))
        yield f"<p>{escape(summary.blend_verdict(blend))}.</p>"
    if name:
        yield f"<p>Use <code>{escape(name)}</code>.</p>"
    else:
        yield "<p>No checkpoint yet.</p>"
    for setback in summary.setbacks(run.ledger):
        sentence = setback[0].upper() + setback[1:]  # str.capitalize would lower the case of a set's name
        yield f'<p class="setback">{escape(sentence)}.</p>'
    if run.ledger.batches_split:
        yield f"<p>Batches that ran out of memory, and were run again in halves: {run.ledger.batches_split:,}.</p>"


def _curves(runs: Sequence[RunRecord]) -> Iterator[str]:
    yield '<h2>Curves</h2><div class="charts">'
    for name, svg in charts(runs):
        title = escape(name)
        # The picture is inside the page, so that the page can be sent on as one file.
        encoded = base64.b64encode(svg.encode(errors="replace")).decode()
        source = f"data:image/svg+xml;base64,{encoded}"
        yield f'<figure><figcaption>{title}</figcaption><img alt="{title}" src="{source}"></figure>'
    yield "</div>"


def _checkpoints(run: RunRecord) -> Iterator[str]:
    yield f"<p>Best first, by {escape(run.ledger.ranked_by)}.</p>"
    scores_by_label = {f"{entry.name} (step {entry.step})": entry.scores for entry in run.ledger.ranking()}
    yield _table(summary.table(scores_by_label, run.ledger.ranked_by))


def _left_out(run: RunRecord) -> Iterator[str]:
    if not run.left_out:
        yield "<p>None.</p>"
        return
    counts = [[reason, f"{count:,}"] for reason, count in run.left_out.most_common()]
    yield _table([["reason", "utterances"], *counts])

    columns = ["key", "manifest", "line", "reason"]
    rows = []
    for example in run.left_out_examples:
        rows.append([str(example.get(column, "")) for column in columns])
    table = _table([columns, *rows])
    yield f"<details><summary>The first {len(rows)}, from bad_data.jsonl</summary>{table}</details>"


def _settings(runs: Sequence[RunRecord]) -> Iterator[str]:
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
        yield "<h2>Settings that differ</h2>" + _table([header, *differing_rows])
    elif len(runs) > 1:
        yield "<h2>Settings that differ</h2><p>None.</p>"
    if rows:
        table = _table([header, *rows])
        yield f"<h2>Settings</h2><details><summary>All {len(rows)}</summary>{table}</details>"


def _table(rows: list[list[str]]) -> str:
    """An HTML table whose first row is its header."""
    if not rows:
        return "<table></table>"
    header = _table_row(rows[0], "th")
    body = "".join(_table_row(row, "td") for row in rows[1:])
    return f"<table>{header}{body}</table>"


def _table_row(row: list[str], tag: str) -> str:
    cells = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
    return f"<tr>{cells}</tr>"
