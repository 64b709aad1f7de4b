"""Summarises a run's results: the recommended checkpoint, the tables of scores, and the changes since the start."""

from dataclasses import dataclass

from ds_train.checkpoint import forgetting
from ds_train.checkpoint.folder import BEST, BLEND, NEWEST
from ds_train.checkpoint.ledger import Blend, Ledger, Scores, first_set
from ds_train.metrics.stats import CER, LONG_CER, LONG_WER, LOSS, NO_SPEECH, SHOWN_STATS, WER, metric, primary_metric

# The checks are made on little audio, so a smaller change than this may be chance, and counts as none.
_CHECK_MARGINS = {LONG_CER.name: 3.0, LONG_WER.name: 5.0, NO_SPEECH.name: 0.1}
_HARM = {
    **dict.fromkeys((LONG_CER.name, LONG_WER.name), "tuning made the model worse on long recordings"),
    NO_SPEECH.name: "tuning made the model worse at recognising silence, so it may make up words for noise",
}


def recommended(ledger: Ledger) -> tuple[str | None, Scores]:
    """Return the name and scores of the weight file to use: the blend, or else the best checkpoint or average.

    Return (None, {}) if there is none. Every command that chooses a file uses this. The base model may be better still:
    see `regression_from_start`.
    """
    if ledger.blend:
        return BLEND, ledger.blend.scores
    return best_tuned(ledger)


def regression_from_start(ledger: Ledger) -> str | None:
    """Return a message if the best weight file is worse than the starting weights by the ranking stat, or else None.

    A run with a blend always gives None. Without a starting score, return the message that the ledger kept, if any.
    """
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
    change = f"{ranking.label} was {then} at the start, and is {best} at the best checkpoint"
    return f"tuning made the model worse. Its {change}"


def base_name(ledger: Ledger) -> str:
    """Return "the base model" for a message, followed by its name in brackets if that is known."""
    base = (ledger.settings and ledger.settings.start.name) or (ledger.provenance and ledger.provenance.base)
    return f"the base model ({base})" if base else "the base model"


def version_of(ledger: Ledger, name: str) -> str:
    """Return a string that identifies the weights in one of the run's files. Equal strings mean equal weights."""
    if ledger.blend and name == ledger.blend.name:
        return f"{ledger.blend.share} of {ledger.blend.fingerprint}"
    if ledger.average and name == ledger.average.name:
        return " + ".join(ledger.average.sources)
    if ledger.best and name == BEST:
        return ledger.best.name
    return ledger.checkpoints[-1].name if name == NEWEST else name


def best_tuned(ledger: Ledger) -> tuple[str | None, Scores]:
    """Return the name and the scores of the best checkpoint or average, ignoring the blend.

    They are compared by the ranking stat, and then by the loss. In a tie the average wins, and then the newer
    checkpoint.
    """
    ranking = ledger.ranking()
    if not ranking:
        return None, {}
    candidates = {BEST: ranking[0].scores} | {entry.name: entry.scores for entry in ranking[1:]}
    if ledger.average and ledger.average.scores:
        candidates = {ledger.average.name: ledger.average.scores} | candidates

    def sort_key(name: str) -> tuple[float, ...]:
        return *ledger.rank_key(candidates[name]), ledger.badness(candidates[name], LOSS.name)

    name = min(candidates, key=sort_key)
    return name, candidates[name]


def scores_of(ledger: Ledger, name: str) -> Scores:
    """Return the scores of the weight file with this name, or {} if it was not scored."""
    by_name = {entry.name: entry.scores for entry in [*ledger.checkpoints, ledger.average, ledger.blend] if entry}
    if ledger.best:
        by_name |= {BEST: ledger.best.scores, NEWEST: ledger.checkpoints[-1].scores}
    return by_name.get(name, {})


def start_scores(ledger: Ledger) -> Scores:
    """Return the validation scores of the starting weights, by set and stat.

    For a validation set that was added after the run began, they come from the blend's first candidate.
    """
    if ledger.blend:
        return ledger.blend.trials[0].scores | ledger.start_scores
    return ledger.start_scores


def score_table(ledger: Ledger) -> list[list[str]]:
    """Return the cells of the table that compares the starting weights, the best checkpoint and the average.

    A checkpoint that ties with the best and wins by its lower loss gets a row too. An average of one checkpoint gets no
    row, because it would repeat that checkpoint's.
    """
    rows = {"start": ledger.start_scores}
    if ledger.best:
        rows[f"best ({ledger.best.name})"] = ledger.best.scores
    name, scores = best_tuned(ledger)
    if any(entry.name == name for entry in ledger.checkpoints):
        rows[f"tied, with lower loss ({name})"] = scores
    if ledger.average and len(ledger.average.sources) > 1:
        rows[f"average of {len(ledger.average.sources)} ({ledger.average.name})"] = ledger.average.scores
    return table(rows, ledger.ranked_by)


def single_source_note(ledger: Ledger) -> str | None:
    """Return a note that names the only checkpoint in the recommended average, or None if that is not the case.

    The score table has no row for such an average.
    """
    name, _ = recommended(ledger)
    if ledger.average and ledger.average.name == name and len(ledger.average.sources) == 1:
        return f"{name} has the same weights as {ledger.average.sources[0]}, the only checkpoint in the average"
    return None


def blend_table(blend: Blend) -> list[list[str]]:
    """Return the cells of a table with each candidate blend's error rates, and how much it has forgotten."""
    start = blend.trials[0].scores
    shown = {name: forgetting.stat_for(stats, blend.metric) for name, stats in start.items()}
    cells = [["tuned weights", *(_title(name, stat) for name, stat in shown.items()), "points forgotten", ""]]
    for candidate in blend.trials:
        rates = [metric(stat).number(candidate.scores[name].get(stat)) for name, stat in shown.items()]
        lost = forgetting.points_lost(candidate.scores, start, blend.metric)
        remark = ""
        if candidate.share == blend.share:
            remark = "chosen"
        elif not forgetting.is_within_limit(candidate.scores, start, blend.metric, blend.limit):
            remark = "over the limit"
        cells.append([f"{candidate.share:.0%}", *rates, f"{lost:.2f}", remark])
    return cells


def blend_verdict(blend: Blend) -> str:
    """Return a message that says which blend was chosen, and why."""
    start, *others = (candidate.scores for candidate in blend.trials)
    limit = f"train_conf.max_forgetting={blend.limit:g}"
    if blend.share > 0:
        return (
            f"{BLEND} has {blend.share:.0%} of {blend.source} and {1 - blend.share:.0%} of the starting weights. "
            f"Of the blends within {limit}, it scores best on the set {next(iter(start))}"
        )
    if any(forgetting.is_within_limit(scores, start, blend.metric, blend.limit) for scores in others):
        return f"no blend within {limit} is better than the starting weights, so {BLEND} holds those"
    return (
        f"only the starting weights qualify under {limit}, so {BLEND} holds those. "
        "Lower optim_conf.lr, or add some general data to the training set"
    )


def table(rows: dict[str, Scores], ranked_by: str) -> list[list[str]]:
    """Return the cells of a table of scores: a header, then a row for each label that has scores.

    Without any scores, the result is empty.
    """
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
    """Return a column's heading, such as "valid wer %"."""
    return f"{set_name} {stat} {metric(stat).unit}".rstrip()


def _columns(rows: dict[str, Scores], shown_stats: list[str]) -> list[tuple[str, str]]:
    """Return a score table's columns, as (validation set, stat) pairs that any row has, in the order first seen."""
    columns = []
    for scores in rows.values():
        for set_name, stats in scores.items():
            for stat in shown_stats:
                if stat in stats and (set_name, stat) not in columns:
                    columns.append((set_name, stat))
    return columns


@dataclass(frozen=True)
class Change:
    """How the recommended checkpoint scores on a validation set or a check, compared with the starting weights."""

    set_name: str  # or the check's label
    stat: str
    start: float | None  # None for a run from random weights
    end: float | None
    direction: str  # "better", "worse" or "(about) the same"; empty without a start

    def __str__(self) -> str:
        shown = metric(self.stat)
        end = shown.with_unit(self.end)
        if not self.direction:
            return f"{self.set_name}: {shown.label} {end}"
        return f"{self.set_name}: {self.direction}, {shown.label} {shown.with_unit(self.start)} to {end}"


def changes(ledger: Ledger) -> list[Change]:
    """Return a `Change` for each validation set: its primary metric at the start and in the recommended file."""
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


def checks(ledger: Ledger) -> list[Change]:
    """Return a `Change` for each check that the model has: of long-form decoding, and of recognising silence."""
    start, end = first_set(start_scores(ledger)), first_set(recommended(ledger)[1])
    has_spaces = any(change.stat == WER.name for change in changes(ledger)[:1])
    found = []
    for label, check in (("long recording", LONG_WER if has_spaces else LONG_CER), ("silence", NO_SPEECH)):
        before, after = start.get(check.name), end.get(check.name)
        if after is None:
            continue
        direction = ""
        if before is not None:
            is_better = (after > before) == check.higher_is_better
            direction = "better" if is_better else "worse"
            if abs(after - before) < _CHECK_MARGINS[check.name]:
                direction = "about the same"
        found.append(Change(label, check.name, before, after, direction))
    return found


def _direction(badness_before: float, badness_after: float) -> str:
    """Return "better", "worse" or "the same" for two values of which the lower is better."""
    if badness_after == badness_before:
        return "the same"
    return "better" if badness_after < badness_before else "worse"


def setbacks(ledger: Ledger) -> list[str]:
    """Return a message for each validation set on which the recommended checkpoint is worse than the start.

    Each check that got worse adds one, as does a model that has learnt nothing. A run with a blend gives only those.
    """
    # A blend is within the user's own limit, and its table shows what was forgotten.
    by_set = [] if ledger.blend else changes(ledger)
    messages = [_setback(change, names_set=len(by_set) > 1) for change in by_set if change.direction == "worse"]
    cer = first_set(recommended(ledger)[1]).get(CER.name)
    if cer is not None and cer >= 100 and not messages:
        messages.append(
            f"the model has not learnt to transcribe: its CER is {CER.with_unit(cer)}. "
            "Train for longer, or with a lower optim_conf.lr."
        )
    return messages + [_HARM[change.stat] for change in checks(ledger) if change.direction == "worse"]


def _setback(change: Change, *, names_set: bool) -> str:
    """Describe a score that got worse, as in "WER on the validation set rose from 31.30% to 87.50%"."""
    shown = metric(change.stat)
    subject = f"{shown.label} on the validation set"
    if names_set:
        subject += f" {change.set_name}"
    before = shown.with_unit(change.start)
    if change.start is None or change.end is None:
        return f"{subject} was {before} at the start, and has no finite value now"
    verb = "rose" if change.end > change.start else "fell"
    return f"{subject} {verb} from {before} to {shown.with_unit(change.end)}"
