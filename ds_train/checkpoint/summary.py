"""The closing summary: start, best and average side by side, and the file to use."""

import math

from ds_train.checkpoint.folder import BEST
from ds_train.checkpoint.ledger import Ledger, Scores, badness, first_set

_SHOWN = ("loss", "acc", "cer", "wer")


def recommended(ledger: Ledger) -> tuple[str | None, Scores]:
    """The average, unless it scored worse than the best."""
    best, average = ledger.best, ledger.average
    if best is None:
        return None, {}
    if (
        average
        and average.scores
        and badness(average.scores, ledger.ranked_by) <= badness(best.scores, ledger.ranked_by)
    ):
        return average.name, average.scores
    return BEST, best.scores


def score_table(ledger: Ledger) -> list[list[str]]:
    """A header, then a row for each of start, best and average that was scored."""
    rows = {"start": ledger.start_scores}
    if ledger.best:
        rows[f"best ({ledger.best.name})"] = ledger.best.scores
    if ledger.average:
        rows[f"average of {len(ledger.average.sources)} ({ledger.average.name})"] = ledger.average.scores
    return table({label: scores for label, scores in rows.items() if scores})


def table(rows: dict[str, Scores]) -> list[list[str]]:
    columns = list(
        dict.fromkeys(
            (name, stat) for scores in rows.values() for name in scores for stat in _SHOWN if stat in scores[name]
        )
    )
    header = ["", *(f"{name} {stat}" + (" %" if stat in ("cer", "wer") else "") for name, stat in columns)]
    cells = [
        [label, *(_cell(scores.get(name, {}).get(stat), stat) for name, stat in columns)]
        for label, scores in rows.items()
    ]
    return [header, *cells] if cells else []


def table_lines(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def setbacks(ledger: Ledger) -> list[str]:
    """Each validation set on which the file to use is worse than the weights that the run started from."""
    _, scores = recommended(ledger)
    metric = "cer" if "cer" in first_set(scores) and ledger.ranked_by != "wer" else ledger.ranked_by
    return [
        f"training made {name} worse: {metric} went from {_cell(start.get(metric), metric)} "
        f"to {_cell(scores[name].get(metric), metric)}"
        for name, start in ledger.start_scores.items()
        if name in scores and badness({name: scores[name]}, metric) > badness({name: start}, metric)
    ]


def _cell(value: float | None, stat: str) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    return f"{value:.2f}" if stat in ("cer", "wer") else f"{value:.4f}"
