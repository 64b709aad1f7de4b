"""What `ds-train evaluate` prints, as text or as JSON."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.cli.models import NamedModel
from ds_train.metrics.stats import INSERTED_WORDS
from ds_train.speech.scoring.error_rates import Errors, is_written_without_spaces
from ds_train.speech.scoring.evaluation import (
    FEWEST_UTTERANCES,
    RATES,
    TOO_CLOSE,
    Difference,
    Evaluation,
    Origin,
    difference,
)
from ds_train.speech.scoring.groups import DURATION, Groups
from ds_train.utils.log import log, log_table
from ds_train.utils.text import counted, json_line

_WORST_SHOWN = 10
_CHANGES_SHOWN = 5
_CONFUSIONS_SHOWN = 10
_GROUPS_SHOWN = 30
_LABEL_CHARACTERS = 30
_TEXT_CHARACTERS = 250  # a model that repeats itself would fill the screen


class Side(NamedTuple):
    """One model, and how it did."""

    named: NamedModel
    evaluation: Evaluation


@dataclass(frozen=True)
class Result:
    """All that the command has found."""

    sides: list[Side]  # the model, and then any that it is against
    corpus: Path
    size: int  # with the utterances that could not be scored
    origins: dict[int, Origin]
    field: str | None
    groups: Groups
    hypotheses: Path | None  # None if they are not written

    @property
    def ours(self) -> Evaluation:
        return self.sides[0].evaluation

    @property
    def theirs(self) -> Evaluation:
        return self.sides[1].evaluation

    @property
    def compares(self) -> bool:
        return len(self.sides) > 1

    @cached_property
    def has_rates(self) -> bool:
        """False if all references are empty."""
        return self.ours.total("wer").length > 0

    @cached_property
    def primary_metric(self) -> str:
        """The errors that decide: those of words if a model is usually judged by WER, and the script has words."""
        if not self.has_rates:
            return "wer"  # its errors are the inserted words
        goes_by_words = any(side.named.backend.primary_metric == "wer" for side in self.sides)
        references = (each.reference for each in self.ours.transcripts.values())
        return "wer" if goes_by_words and not is_written_without_spaces(references) else "cer"

    @cached_property
    def differences(self) -> dict[str, Difference]:
        return {
            rate: difference(list(self.ours.errors[rate].values()), list(self.theirs.errors[rate].values()))
            for rate in RATES
        }

    def improved(self) -> list[int]:
        return self.ours.better_than(self.theirs, self.primary_metric, _CHANGES_SHOWN)

    def harmed(self) -> list[int]:
        return self.theirs.better_than(self.ours, self.primary_metric, _CHANGES_SHOWN)

    def scored_groups(self) -> Groups:
        """Return the groups, the worst first unless they are durations. Those that have no rate come last."""
        scored = {label: [each for each in ids if each in self.ours.transcripts] for label, ids in self.groups.items()}
        labels = [label for label, ids in scored.items() if ids]
        if str(self.field).casefold() != DURATION:
            labels.sort(key=lambda label: _badness(self.ours.total(self.primary_metric, scored[label])), reverse=True)
        return {label: scored[label] for label in labels}

    def row(self, item_id: int) -> dict[str, Any]:
        """Return one utterance as the hypotheses file and the JSON output give it."""
        characters, words = (self.ours.errors[rate][item_id] for rate in RATES)
        row = asdict(self.ours.transcripts[item_id]) | self.origins[item_id].values()
        row |= {"characters": characters.length, "character_errors": characters.total}
        row |= {"words": words.length, "word_errors": words.total}
        if self.compares:
            row["against"] = self.theirs.transcripts[item_id].hypothesis
            row["against_character_errors"] = self.theirs.errors["cer"][item_id].total
            row["against_word_errors"] = self.theirs.errors["wer"][item_id].total
        return row


def _badness(errors: Errors) -> tuple[bool, float]:
    if errors.percent is None:
        return False, errors.total
    return True, errors.percent


def print_json(result: Result) -> None:
    ours = result.ours
    confusions = ours.confusions(_CONFUSIONS_SHOWN)
    values = {
        **_side_values(result.sides[0]),
        "utterances": len(ours.transcripts),
        "unreadable": result.size - len(ours.transcripts),
        "hypotheses": result.hypotheses and str(result.hypotheses),
        "worst": [result.row(item_id) for item_id in ours.worst(_WORST_SHOWN)],
        "confusions": [{"reference": said, "hypothesis": heard, "count": count} for (said, heard), count in confusions],
    }
    if result.compares:
        values["against"] = _against_values(result)
    if result.field is not None:
        groups = {label: _group_values(result, ids) for label, ids in result.scored_groups().items()}
        values["by"] = {"field": result.field, "groups": groups}
    print(json_line(values))


def _scores(evaluation: Evaluation, ids: list[int] | None = None) -> dict[str, float | None]:
    """Return both rates. For empty references they are None, and the number of inserted words is added."""
    scores = {rate: evaluation.total(rate, ids).percent for rate in RATES}
    if scores["wer"] is None:
        scores[INSERTED_WORDS] = evaluation.total("wer", ids).insertions
    return scores


def _side_values(side: Side) -> dict[str, Any]:
    return {
        **_scores(side.evaluation),
        **{f"{rate}_counts": asdict(side.evaluation.total(rate)) for rate in RATES},
        "model": side.named.name,
        "checkpoint": side.named.weight_file,
        "advised": side.named.advised,
    }


def _against_values(result: Result) -> dict[str, Any]:
    intervals: dict[str, list[float] | None] = {
        rate: [each.low, each.high] for rate, each in result.differences.items()
    }
    if not result.has_rates:
        intervals = dict.fromkeys(RATES) | {INSERTED_WORDS: intervals["wer"]}
    return {
        **_side_values(result.sides[1]),
        **{f"{name}_interval": interval for name, interval in intervals.items()},
        "verdict": result.differences[result.primary_metric].verdict,
        "verdict_by": result.primary_metric if result.has_rates else INSERTED_WORDS,
        "improved": list(map(result.row, result.improved())),
        "harmed": list(map(result.row, result.harmed())),
    }


def _group_values(result: Result, ids: list[int]) -> dict[str, Any]:
    values: dict[str, Any] = {"utterances": len(ids), **_scores(result.ours, ids)}
    if result.compares:
        values["against"] = _scores(result.theirs, ids)
    return values


def print_text(result: Result) -> None:
    """What matters most comes last, where a terminal leaves it in view."""
    if result.compares:
        _print_utterances("most improved", result.improved(), result)
        _print_utterances("most harmed", result.harmed(), result)
    else:
        _print_utterances("worst utterances", result.ours.worst(_WORST_SHOWN), result)
    _print_confusions(result.ours)
    if result.field is not None:
        _print_groups(result)

    log.info(f"\n{len(result.ours.transcripts):,} utterances of {result.corpus}")
    for title, side in zip(("model", "against"), result.sides, strict=False):
        log.info(f"{title}: {side.named.label}")
    if result.compares:
        _print_comparison(result)
    else:
        _print_rates(result.sides[0])
    if result.hypotheses:
        log.info(f"hypotheses: {result.hypotheses}")


def _print_utterances(title: str, ids: list[int], result: Result) -> None:
    if ids:
        log.info(f"{title}:")
    for item_id in ids:
        transcript = result.ours.transcripts[item_id]
        texts = {"reference:": transcript.reference, "hypothesis:": transcript.hypothesis}
        if result.compares:
            texts["against:"] = result.theirs.transcripts[item_id].hypothesis
        log.info(f"  {transcript.key}")
        log.info(f"    {'audio:':<11} {result.origins[item_id]}")
        for label, text in texts.items():
            log.info(f"    {label:<11} {_short(text, _TEXT_CHARACTERS)}")
        counts = [_error_counts(side.evaluation, item_id) for side in result.sides]
        log.info(f"    {'errors:':<11} {', against '.join(counts)}")


def _error_counts(evaluation: Evaluation, item_id: int) -> str:
    characters, words = (evaluation.errors[rate][item_id].total for rate in RATES)
    return f"{counted(words, 'word')} and {counted(characters, 'character')}"


def _print_confusions(evaluation: Evaluation) -> None:
    rows = []
    for (said, heard), count in evaluation.confusions(_CONFUSIONS_SHOWN):
        rows.append([f"{_short(said) or '(nothing)'} -> {_short(heard) or '(nothing)'}", f"{count:,}"])
    if rows:
        log_table([["commonest confusions", "times"], *rows])


def _print_groups(result: Result) -> None:
    groups = list(result.scored_groups().items())
    header = [str(result.field), "utterances"]
    for prefix in ("", "against ")[: len(result.sides)]:
        header += [f"{prefix}{rate.upper()} %" for rate in RATES]
    rows = [header]
    for label, ids in groups[:_GROUPS_SHOWN]:
        cells = [cell for side in result.sides for cell in _rate_cells(side.evaluation, ids)]
        rows.append([_short(label), f"{len(ids):,}", *cells])
    log_table(rows)
    if len(groups) > _GROUPS_SHOWN:
        log.info(f"these are the worst {_GROUPS_SHOWN} of {len(groups):,}; --json gives them all")


def _rate_cells(evaluation: Evaluation, ids: list[int]) -> list[str]:
    scores = _scores(evaluation, ids)
    if INSERTED_WORDS in scores:
        return ["-", f"{counted(evaluation.total('wer', ids).insertions, 'word')} inserted"]
    return [f"{scores[rate]:.2f}" for rate in RATES]


def _print_rates(side: Side) -> None:
    totals = {rate: side.evaluation.total(rate) for rate in RATES}
    if not totals["wer"].length:
        log.info(f"{counted(totals['wer'].insertions, 'word')} inserted. Empty references have no error rate.")
        return
    for rate, errors in totals.items():
        log.info(
            f"{rate.upper()} {errors.percent:.2f}% of {errors.length:,}: {errors.substitutions:,} substitutions, "
            f"{errors.deletions:,} deletions, {errors.insertions:,} insertions"
        )
    if totals["wer"].total and not totals["cer"].total:
        log.info("every character is right, and only the spaces differ from the references'")


def _print_comparison(result: Result) -> None:
    rows = [["", "model", "against", "difference", "95% interval"]]
    if result.has_rates:
        for rate, each in result.differences.items():
            percents = [f"{side.evaluation.total(rate).percent:.2f}" for side in result.sides]
            interval = f"{each.low:+.2f} to {each.high:+.2f}"
            rows.append([f"{rate.upper()} %", *percents, f"{each.points:+.2f}", interval])
    else:
        each = result.differences["wer"]
        counts = [f"{side.evaluation.total('wer').insertions:,}" for side in result.sides]
        rows.append(["words inserted", *counts, f"{each.points:+,.0f}", f"{each.low:+,.0f} to {each.high:+,.0f}"])
    log_table(rows)
    log.info(f"\nverdict: {_verdict(result)}")


def _verdict(result: Result) -> str:
    difference = result.differences[result.primary_metric]
    measure = result.primary_metric.upper()
    amount = f"{abs(difference.points):.2f} points of {measure}"
    if not result.has_rates:
        measure = "inserted words"
        amount = counted(round(abs(difference.points)), "inserted word")

    if difference.utterances < FEWEST_UTTERANCES:
        return f"{difference.verdict} on this set, which has under {FEWEST_UTTERANCES} utterances"
    if difference.verdict == TOO_CLOSE:
        return f"{difference.verdict} on this set: the interval for {measure} includes zero"
    return f"{difference.verdict} on this set, by {amount}"


def _short(text: str, characters: int = _LABEL_CHARACTERS) -> str:
    if len(text) <= characters:
        return text
    return f"{text[: characters - 3]}..."
