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
    runs = [RunRecord.read(folder, label) for folder, label in zip(folders, _labels(folders), strict=True)]
    title = escape(f"Training report: {', '.join(run.label for run in runs)}")
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    parts = [f"{head}<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>", *_sections(runs), "</html>"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(path) as temporary:
        temporary.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")


def _labels(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    root = os.path.commonpath([folder.resolve().parent for folder in folders])
    return [str(folder.resolve().relative_to(root)) for folder in folders]


def _sections(runs: Sequence[RunRecord]) -> Iterator[str]:
    def for_each_run(heading: str, section: Callable[[RunRecord], Iterator[str]]) -> Iterator[str]:
        yield f"<h2>{heading}</h2>"
        for run in runs:
            yield f"<h3>{escape(run.label)}</h3>" if len(runs) > 1 else ""
            yield from section(run)

    yield from for_each_run("Result", _result)
    yield '<h2>Curves</h2><div class="charts">'
    for title, svg in charts(runs):
        source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode(errors="replace")).decode()
        yield f'<figure><figcaption>{title}</figcaption><img alt="{title}" src="{source}"></figure>'
    yield "</div>"
    yield from for_each_run("Checkpoints kept", _checkpoints)
    yield from for_each_run("Data left out", _left_out)
    yield from _settings(runs)


def _result(run: RunRecord) -> Iterator[str]:
    name, _ = summary.recommended(run.ledger)
    yield _table(summary.score_table(run.ledger))
    yield f"<p>Use <code>{escape(name)}</code>.</p>" if name else "<p>No checkpoint yet.</p>"
    yield from (
        f'<p class="setback">{escape(setback[0].upper() + setback[1:])}.</p>'
        for setback in summary.setbacks(run.ledger)
    )


def _checkpoints(run: RunRecord) -> Iterator[str]:
    yield f"<p>Best first, by {escape(run.ledger.ranked_by)}.</p>"
    yield _table(summary.table({f"{entry.name} (step {entry.step})": entry.scores for entry in run.ledger.ranking()}))


def _left_out(run: RunRecord) -> Iterator[str]:
    if not run.left_out:
        yield "<p>None.</p>"
        return
    yield _table([["reason", "utterances"], *([reason, f"{count:,}"] for reason, count in run.left_out.most_common())])
    columns = ["key", "manifest", "line", "reason"]
    rows = [[str(row.get(column, "")) for column in columns] for row in run.left_out_examples]
    yield f"<details><summary>The first {len(rows)}, from bad_data.jsonl</summary>{_table([columns, *rows])}</details>"


def _settings(runs: Sequence[RunRecord]) -> Iterator[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    rows = [[name, *(run.settings.get(name, "(not set)") for run in runs)] for name in names]
    header = ["setting", *(run.label for run in runs)]
    if len(runs) > 1:
        differing = [row for row in rows if len(set(row[1:])) > 1]
        yield "<h2>Settings that differ</h2>" + (_table([header, *differing]) if differing else "<p>None.</p>")
    if rows:
        yield f"<h2>Settings</h2><details><summary>All {len(rows)}</summary>{_table([header, *rows])}</details>"


def _table(rows: list[list[str]]) -> str:
    cells = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(rows, ["th"] + ["td"] * len(rows), strict=False)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"
