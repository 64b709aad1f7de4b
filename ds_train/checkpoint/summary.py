"""The closing summary: start, best, average and blends side by side, and the file to use."""

import math

from ds_train.checkpoint import blending
from ds_train.checkpoint.folder import BEST, BLEND
from ds_train.checkpoint.ledger import Blend, Ledger, Scores, first_set

_SHOWN_STATS = ("loss", "acc", "cer", "wer")
_ERROR_RATES = ("cer", "wer")  # in percent


def recommended(ledger: Ledger) -> tuple[str | None, Scores]:
    """The name and the scores of the file to use."""
    if ledger.blend:
        return BLEND, ledger.blend.scores
    return best_tuned(ledger)


def best_tuned(ledger: Ledger) -> tuple[str | None, Scores]:
    """The average, unless it scored worse than the best."""
    best = ledger.best
    if best is None:
        return None, {}
    average = ledger.average
    if average and average.scores and ledger.badness(average.scores) <= ledger.badness(best.scores):
        return average.name, average.scores
    return BEST, best.scores


def score_table(ledger: Ledger) -> list[list[str]]:
    """A header, then a row for each of start, best and average that was scored."""
    rows = {"start": ledger.start_scores}
    if ledger.best:
        rows[f"best ({ledger.best.name})"] = ledger.best.scores
    if ledger.average:
        rows[f"average of {len(ledger.average.sources)} ({ledger.average.name})"] = ledger.average.scores
    scored_rows = {label: scores for label, scores in rows.items() if scores}
    return table(scored_rows, ledger.ranked_by)


def blend_table(blend: Blend) -> list[list[str]]:
    """The whole trade: each blend's error rate on each set."""
    start = blend.trials[0].scores
    cells = [["tuned share", *(f"{name} {blend.metric} %" for name in start), "points lost", ""]]
    for trial in blend.trials:
        rates = [_cell(stats.get(blend.metric), blend.metric) for stats in trial.scores.values()]
        lost = blending.points_lost(trial.scores, start, blend.metric)
        remark = ""
        if trial.share == blend.share:
            remark = "chosen"
        elif not blending.is_within_limit(trial.scores, start, blend.metric, blend.limit):
            remark = "too much"
        cells.append([f"{trial.share:.0%}", *rates, f"{lost:.2f}", remark])
    return cells


def blend_verdict(blend: Blend) -> str:
    start, *others = (trial.scores for trial in blend.trials)
    limit = f"train_conf.max_forgetting={blend.limit:g}"
    if blend.share > 0:
        best = f"the best on {next(iter(start))} within {limit}"
        return f"{BLEND} has {blend.share:.0%} of {blend.source} and {1 - blend.share:.0%} of the start: {best}"
    if any(blending.is_within_limit(scores, start, blend.metric, blend.limit) for scores in others):
        return f"no blend within {limit} is better than the starting weights, so {BLEND} holds those"
    return (
        f"only the starting weights qualify under {limit}, so {BLEND} holds those. "
        "Lower the rate, or replay old data in training"
    )


def table(rows: dict[str, Scores], ranked_by: str) -> list[list[str]]:
    """Cells of text: a header, then a row for each label. Without rows there is no header either."""
    if not rows:
        return []
    columns = _columns(rows, [*_SHOWN_STATS, ranked_by])

    header = [""]
    for set_name, stat in columns:
        title = f"{set_name} {stat}"
        if stat in _ERROR_RATES:
            title += " %"
        header.append(title)

    cells = [header]
    for label, scores in rows.items():
        row = [label]
        for set_name, stat in columns:
            value = scores.get(set_name, {}).get(stat)
            row.append(_cell(value, stat))
        cells.append(row)
    return cells


def _columns(rows: dict[str, Scores], shown_stats: list[str]) -> list[tuple[str, str]]:
    """Each pair of a validation set and a shown stat that any row has, in the order first seen."""
    columns = []
    for scores in rows.values():
        for set_name, stats in scores.items():
            for stat in shown_stats:
                if stat in stats and (set_name, stat) not in columns:
                    columns.append((set_name, stat))
    return columns


def table_lines(rows: list[list[str]]) -> list[str]:
    """A table as lines of text, with the labels flush left and the numbers flush right."""
    widths = []
    for column in zip(*rows, strict=True):
        widths.append(max(len(cell) for cell in column))

    lines = []
    for row in rows:
        label = row[0].ljust(widths[0])
        numbers = [cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)]
        lines.append("  ".join([label, *numbers]).rstrip())
    return lines


def setbacks(ledger: Ledger) -> list[str]:
    """A message for each validation set on which the file to use is worse than the weights that the run began with."""
    _, scores = recommended(ledger)
    if ledger.blend:  # it is within the user's own limit, and its table says what was lost
        return []
    # An error rate says more to a user than the loss or the accuracy, even when one of those ranks.
    metric = ledger.ranked_by
    if metric != "wer" and "cer" in first_set(scores):
        metric = "cer"

    messages = []
    for set_name, start in ledger.start_scores.items():
        if set_name not in scores:
            continue
        end = scores[set_name]
        if ledger.badness({set_name: end}, metric) > ledger.badness({set_name: start}, metric):
            before = _cell(start.get(metric), metric)
            after = _cell(end.get(metric), metric)
            messages.append(f"training made {set_name} worse: {metric} went from {before} to {after}")
    return messages


def _cell(value: float | None, stat: str) -> str:
    if value is None or not math.isfinite(value):
        return "-"
    if stat in _ERROR_RATES:
        return f"{value:.2f}"
    return f"{value:.4f}"
