"""What a run has come to: the advised file, and the start, best, average and blends side by side."""

from dataclasses import dataclass

from ds_train.checkpoint import forgetting
from ds_train.checkpoint.folder import BEST, BLEND, NEWEST
from ds_train.checkpoint.ledger import Blend, Ledger, Scores, first_set
from ds_train.metrics.stats import SHOWN_STATS, metric, primary_metric


def recommended(ledger: Ledger) -> tuple[str | None, Scores]:
    """Return the name and the scores of the run's best weight file. Every command that chooses a file asks here.

    The base model may be better still, which `regression_from_start` tells.
    """
    if ledger.blend:
        return BLEND, ledger.blend.scores
    return best_tuned(ledger)


def regression_from_start(ledger: Ledger) -> str | None:
    """Say how the best weight file is worse than the starting weights, by the stat that ranks. None if it is not."""
    name, scores = recommended(ledger)
    stat = ledger.ranked_by
    start = first_set(ledger.start_scores).get(stat)
    if name is None or ledger.blend:  # a blend is chosen with the start among the candidates
        return None
    if start is None:
        return ledger.loss_to_start
    if ledger.badness(scores) <= ledger.badness(ledger.start_scores):
        return None
    ranking = metric(stat)
    then, best = ranking.with_unit(start), ranking.with_unit(first_set(scores).get(stat))
    return f"tuning made the model worse. Its {ranking.label} was {then} at the start, and is {best} at best"


def base_name(ledger: Ledger) -> str:
    base = (ledger.settings and ledger.settings.start.name) or (ledger.provenance and ledger.provenance.base)
    return f"the base model ({base})" if base else "the base model"


def version_of(ledger: Ledger, name: str) -> str:
    """Describe the weights in one of the run's files. Files with the same description hold the same weights."""
    if ledger.blend and name == ledger.blend.name:
        return f"{ledger.blend.share} of {ledger.blend.fingerprint}"
    if ledger.average and name == ledger.average.name:
        return " + ".join(ledger.average.sources)
    if ledger.best and name == BEST:
        return ledger.best.name
    return ledger.checkpoints[-1].name if name == NEWEST else name


def best_tuned(ledger: Ledger) -> tuple[str | None, Scores]:
    """By the stat that ranks, and then by the loss. Of equals, the average wins, and then the newer checkpoint."""
    ranking = ledger.ranking()
    if not ranking:
        return None, {}
    candidates = {BEST: ranking[0].scores} | {entry.name: entry.scores for entry in ranking[1:]}
    if ledger.average and ledger.average.scores:
        candidates = {ledger.average.name: ledger.average.scores} | candidates

    def badness(name: str) -> tuple[float, ...]:
        return *ledger.rank_key(candidates[name]), ledger.badness(candidates[name], "loss")

    name = min(candidates, key=badness)
    return name, candidates[name]


def scores_of(ledger: Ledger, name: str) -> Scores:
    """Those of any weight file in the folder. Empty if it was not scored."""
    by_name = {entry.name: entry.scores for entry in [*ledger.checkpoints, ledger.average, ledger.blend] if entry}
    if ledger.best:
        by_name |= {BEST: ledger.best.scores, NEWEST: ledger.checkpoints[-1].scores}
    return by_name.get(name, {})


def start_scores(ledger: Ledger) -> Scores:
    """A set that was added after the run began has been scored at the start only for the blend."""
    if ledger.blend:
        return ledger.blend.trials[0].scores | ledger.start_scores
    return ledger.start_scores


def score_table(ledger: Ledger) -> list[list[str]]:
    """A header, then a row for each of start, best and average that was scored."""
    rows = {"start": ledger.start_scores}
    if ledger.best:
        rows[f"best ({ledger.best.name})"] = ledger.best.scores
    name, scores = best_tuned(ledger)
    if any(entry.name == name for entry in ledger.checkpoints):
        rows[f"as good, lower loss ({name})"] = scores
    if ledger.average:
        rows[f"average of {len(ledger.average.sources)} ({ledger.average.name})"] = ledger.average.scores
    return table(rows, ledger.ranked_by)


def blend_table(blend: Blend) -> list[list[str]]:
    """The whole trade: each blend's error rate on each set."""
    start = blend.trials[0].scores
    shown = {name: forgetting.stat_for(stats, blend.metric) for name, stats in start.items()}
    cells = [["tuned share", *(_title(name, stat) for name, stat in shown.items()), "points lost", ""]]
    for trial in blend.trials:
        rates = [metric(stat).number(trial.scores[name].get(stat)) for name, stat in shown.items()]
        lost = forgetting.points_lost(trial.scores, start, blend.metric)
        remark = ""
        if trial.share == blend.share:
            remark = "chosen"
        elif not forgetting.is_within_limit(trial.scores, start, blend.metric, blend.limit):
            remark = "too much"
        cells.append([f"{trial.share:.0%}", *rates, f"{lost:.2f}", remark])
    return cells


def blend_verdict(blend: Blend) -> str:
    start, *others = (trial.scores for trial in blend.trials)
    limit = f"train_conf.max_forgetting={blend.limit:g}"
    if blend.share > 0:
        best = f"the best on {next(iter(start))} within {limit}"
        return f"{BLEND} has {blend.share:.0%} of {blend.source} and {1 - blend.share:.0%} of the start: {best}"
    if any(forgetting.is_within_limit(scores, start, blend.metric, blend.limit) for scores in others):
        return f"no blend within {limit} is better than the starting weights, so {BLEND} holds those"
    return (
        f"only the starting weights qualify under {limit}, so {BLEND} holds those. "
        "Lower the rate, or replay old data in training"
    )


def table(rows: dict[str, Scores], ranked_by: str) -> list[list[str]]:
    """Cells of text: a header, then a row for each label that has scores. Without any there is no header either."""
    rows = {label: scores for label, scores in rows.items() if scores}
    if not rows:
        return []
    columns = _columns(rows, [*SHOWN_STATS, ranked_by])

    cells = [["", *(_title(set_name, stat) for set_name, stat in columns)]]
    for label, scores in rows.items():
        row = [label]
        for set_name, stat in columns:
            value = scores.get(set_name, {}).get(stat)
            row.append(metric(stat).number(value))
        cells.append(row)
    return cells


def _title(set_name: str, stat: str) -> str:
    return f"{set_name} {stat} {metric(stat).unit}".rstrip()


def _columns(rows: dict[str, Scores], shown_stats: list[str]) -> list[tuple[str, str]]:
    """Each pair of a validation set and a shown stat that any row has, in the order first seen."""
    columns = []
    for scores in rows.values():
        for set_name, stats in scores.items():
            for stat in shown_stats:
                if stat in stats and (set_name, stat) not in columns:
                    columns.append((set_name, stat))
    return columns


@dataclass(frozen=True)
class Change:
    """How the advised file scores on one validation set, beside the weights that the run began with."""

    set_name: str
    stat: str
    start: float | None  # None for a run from random weights
    end: float | None
    direction: str  # "better", "worse" or "the same"; empty without a start

    def __str__(self) -> str:
        shown = metric(self.stat)
        end = shown.with_unit(self.end)
        if not self.direction:
            return f"{self.set_name}: {shown.label} {end}"
        return f"{self.set_name}: {self.direction}, {shown.label} {shown.with_unit(self.start)} to {end}"


def changes(ledger: Ledger) -> list[Change]:
    _, scores = recommended(ledger)
    without_spaces = ledger.provenance.sets_without_spaces if ledger.provenance else ()
    found = []
    for set_name, end in scores.items():
        primary = primary_metric(ledger.ranked_by, first_set(scores), has_spaces=set_name not in without_spaces)
        stat = forgetting.stat_for(end, primary)
        start = start_scores(ledger).get(set_name, {})
        direction = ""
        if stat in start:
            direction = _direction(ledger.badness({set_name: start}, stat), ledger.badness({set_name: end}, stat))
        found.append(Change(set_name, stat, start.get(stat), end.get(stat), direction))
    return found


def _direction(badness_before: float, badness_after: float) -> str:
    if badness_after == badness_before:
        return "the same"
    return "better" if badness_after < badness_before else "worse"


def setbacks(ledger: Ledger) -> list[str]:
    """A message for each validation set on which the advised file is worse than the start."""
    if ledger.blend:  # it is within the user's own limit, and its table says what was lost
        return []
    messages = []
    for change in changes(ledger):
        if change.direction == "worse":
            before = metric(change.stat).number(change.start)
            after = metric(change.stat).number(change.end)
            messages.append(f"training made {change.set_name} worse: {change.stat} went from {before} to {after}")
    return messages
