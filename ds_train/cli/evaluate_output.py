"""What `ds-train evaluate` prints, as text or as JSON."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.cli import comparing, evaluate_terms
from ds_train.cli.comparing import Cost
from ds_train.cli.models import NamedModel
from ds_train.metrics.memory import size
from ds_train.metrics.stats import CER, ERROR_RATES, INSERTED_WORDS, WER
from ds_train.speech.scoring.error_rates import Errors
from ds_train.speech.scoring.evaluation import (
    FEWEST_UTTERANCES,
    TOO_CLOSE,
    Difference,
    Evaluation,
    Origin,
)
from ds_train.speech.scoring.groups import DURATION, Groups
from ds_train.speech.scoring.terms import TermCounts, count_terms
from ds_train.utils.log import log, log_table
from ds_train.utils.text import counted, json_line

_WORST_SHOWN = 10
_CHANGES_SHOWN = 5
_CONFUSIONS_SHOWN = 10
_GROUPS_SHOWN = 30
_LABEL_CHARACTERS = 30
_TEXT_CHARACTERS = 250  # a model that repeats itself would fill the screen


class ModelResult(NamedTuple):
    """One model, its scored transcripts, and its size and speed."""

    named: NamedModel
    evaluation: Evaluation
    cost: Cost


@dataclass(frozen=True)
class Result:
    """Everything that `ds-train evaluate` has measured."""

    sides: list[ModelResult]  # the model, and then the one given with `--against`, if any
    corpus: Path
    size: int  # the number of utterances, including those that could not be scored
    origins: dict[int, Origin]
    field: str | None
    groups: Groups
    terms: list[str]  # of `--words`
    hypotheses: Path | None  # None if they are not written

    @property
    def ours(self) -> Evaluation:
        """The evaluation of the first model."""
        return self.sides[0].evaluation

    @property
    def theirs(self) -> Evaluation:
        """The evaluation of the model given with `--against`."""
        return self.sides[1].evaluation

    @property
    def is_comparison(self) -> bool:
        """Whether a second model was given with `--against`."""
        return len(self.sides) > 1

    @property
    def shows_costs(self) -> bool:
        """Whether a model is an export for another runtime, which people choose for its size and speed."""
        return any(side.named.is_served for side in self.sides)

    @cached_property
    def term_counts(self) -> list[dict[str, TermCounts]]:
        """The counts of each term, for each model."""
        return [count_terms(self.terms, side.evaluation.transcripts.values()) for side in self.sides]

    @cached_property
    def has_rates(self) -> bool:
        """Whether there are error rates. There are none if all references are empty."""
        return self.ours.total(WER.name).length > 0

    @cached_property
    def primary_metric(self) -> str:
        """The name of the error rate that decides the verdict and the order of groups: "wer" or "cer".

        It is "wer" if all references are empty, or if they have spaces and either model is usually judged by WER.
        """
        if not self.has_rates:
            return WER.name  # its errors are the inserted words
        return comparing.primary_metric((side.named for side in self.sides), self.ours)

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """The difference between the two models in each error rate, with its confidence interval."""
        return self.ours.differences_from(self.theirs)

    def improved(self) -> list[int]:
        """Return the ids of the few utterances on which the first model beats the second by the most."""
        return self.ours.better_than(self.theirs, self.primary_metric, _CHANGES_SHOWN)

    def harmed(self) -> list[int]:
        """Return the ids of the few utterances on which the second model beats the first by the most."""
        return self.theirs.better_than(self.ours, self.primary_metric, _CHANGES_SHOWN)

    def scored_groups(self) -> Groups:
        """Return the ids of the scored utterances in each group of `--by`, as a dict by the group's label.

        Groups by duration keep their order. Others are sorted from the highest error rate down, and those without a
        rate come last.
        """
        scored = {label: [each for each in ids if each in self.ours.transcripts] for label, ids in self.groups.items()}
        labels = [label for label, ids in scored.items() if ids]
        if str(self.field).casefold() != DURATION:
            labels.sort(key=lambda label: _badness(self.ours.total(self.primary_metric, scored[label])), reverse=True)
        return {label: scored[label] for label in labels}

    def row(self, item_id: int) -> dict[str, Any]:
        """Return a dict of one utterance's texts, audio location and error counts, for the hypotheses file and JSON."""
        characters, words = (self.ours.errors[rate][item_id] for rate in ERROR_RATES)
        row = asdict(self.ours.transcripts[item_id]) | self.origins[item_id].values()
        row |= {"characters": characters.length, "character_errors": characters.total}
        row |= {"words": words.length, "word_errors": words.total}
        if self.is_comparison:
            row["against"] = self.theirs.transcripts[item_id].hypothesis
            row["against_character_errors"] = self.theirs.errors[CER.name][item_id].total
            row["against_word_errors"] = self.theirs.errors[WER.name][item_id].total
        return row


def _badness(errors: Errors) -> tuple[bool, float]:
    """Return a key that sorts groups by error rate, with those that have no rate lowest."""
    if errors.percent is None:
        return False, errors.total
    return True, errors.percent


def print_json(result: Result) -> None:
    """Print the whole result as one line of JSON."""
    ours = result.ours
    confusions = ours.confusions(_CONFUSIONS_SHOWN)
    values = {
        **_model_values(result, 0),
        "utterances": len(ours.transcripts),
        "unreadable": result.size - len(ours.transcripts),
        "hypotheses": result.hypotheses and str(result.hypotheses),
        "worst": [result.row(item_id) for item_id in ours.worst(_WORST_SHOWN)],
        "confusions": [{"reference": ref, "hypothesis": hyp, "count": count} for (ref, hyp), count in confusions],
    }
    if result.is_comparison:
        values["against"] = _against_values(result)
    if result.field is not None:
        groups = {label: _group_values(result, ids) for label, ids in result.scored_groups().items()}
        values["by"] = {"field": result.field, "groups": groups}
    print(json_line(values))


def _scores(evaluation: Evaluation, ids: list[int] | None = None) -> dict[str, float | None]:
    """Return a dict of CER and WER in percent, over the utterances `ids` or else over all.

    If all those references are empty, both rates are None, and a third key holds the number of inserted words.
    """
    scores = {rate: evaluation.total(rate, ids).percent for rate in ERROR_RATES}
    if scores[WER.name] is None:
        scores[INSERTED_WORDS] = evaluation.total(WER.name, ids).insertions
    return scores


def _model_values(result: Result, number: int) -> dict[str, Any]:
    """Return the scores and the checkpoint of the first model or of the second, for the JSON output."""
    side = result.sides[number]
    return {
        **_scores(side.evaluation),
        **{f"{rate}_counts": asdict(side.evaluation.total(rate)) for rate in ERROR_RATES},
        "model": side.named.name,
        "checkpoint": side.named.weight_file,
        "advised": side.named.recommended,
        **(asdict(side.cost) if result.shows_costs else {}),
        **({"words": evaluate_terms.json_values(result.term_counts[number])} if result.terms else {}),
    }


def _against_values(result: Result) -> dict[str, Any]:
    """Return the second model's scores and the comparison with it, for the JSON output."""
    intervals: dict[str, list[float] | None] = {
        rate: [each.low, each.high] for rate, each in result.differences.items()
    }
    if not result.has_rates:
        intervals = dict.fromkeys(ERROR_RATES) | {INSERTED_WORDS: intervals[WER.name]}
    return {
        **_model_values(result, 1),
        **{f"{name}_interval": interval for name, interval in intervals.items()},
        "verdict": result.differences[result.primary_metric].verdict,
        "verdict_by": result.primary_metric if result.has_rates else INSERTED_WORDS,
        "improved": list(map(result.row, result.improved())),
        "harmed": list(map(result.row, result.harmed())),
    }


def _group_values(result: Result, ids: list[int]) -> dict[str, Any]:
    """Return the size and the scores of one group of `--by`, for the JSON output."""
    values: dict[str, Any] = {"utterances": len(ids), **_scores(result.ours, ids)}
    if result.is_comparison:
        values["against"] = _scores(result.theirs, ids)
    return values


def print_text(result: Result) -> None:
    """Print the result for a person to read. What matters most comes last, where a terminal leaves it in view."""
    if result.is_comparison:
        _print_utterances("most improved", result.improved(), result)
        _print_utterances("most harmed", result.harmed(), result)
    else:
        _print_utterances("worst utterances", result.ours.worst(_WORST_SHOWN), result)
    _print_confusions(result.ours)
    if result.field is not None:
        _print_groups(result)
    if result.terms:
        evaluate_terms.print_tables(result.term_counts)
    if result.shows_costs:
        _print_costs(result)

    log.info(f"\n{len(result.ours.transcripts):,} utterances of {result.corpus}")
    for title, side in zip(("model", "against"), result.sides, strict=False):
        log.info(f"{title}: {side.named.label}")
    if result.is_comparison:
        _print_comparison(result)
    else:
        _print_rates(result.sides[0])
    if result.hypotheses:
        log.info(f"hypotheses: {result.hypotheses}")


def _print_utterances(title: str, ids: list[int], result: Result) -> None:
    """Print the audio, the reference, the hypotheses and the error counts of these utterances."""
    if ids:
        log.info(f"{title}:")
    for item_id in ids:
        transcript = result.ours.transcripts[item_id]
        texts = {"reference:": transcript.reference, "hypothesis:": transcript.hypothesis}
        if result.is_comparison:
            texts["against:"] = result.theirs.transcripts[item_id].hypothesis
        log.info(f"  {transcript.key}")
        log.info(f"    {'audio:':<11} {result.origins[item_id]}")
        for label, text in texts.items():
            log.info(f"    {label:<11} {_short(text, _TEXT_CHARACTERS)}")
        counts = [_error_counts(side.evaluation, item_id) for side in result.sides]
        log.info(f"    {'errors:':<11} {', against '.join(counts)}")


def _error_counts(evaluation: Evaluation, item_id: int) -> str:
    """Describe an utterance's errors, as in "2 words and 5 characters"."""
    characters, words = (evaluation.errors[rate][item_id].total for rate in ERROR_RATES)
    return f"{counted(words, 'word')} and {counted(characters, 'character')}"


def _print_confusions(evaluation: Evaluation) -> None:
    """Print a table of the commonest word errors."""
    rows = []
    for (reference, hypothesis), count in evaluation.confusions(_CONFUSIONS_SHOWN):
        rows.append([f"{_short(reference) or '(nothing)'} -> {_short(hypothesis) or '(nothing)'}", f"{count:,}"])
    if rows:
        log_table([["commonest confusions", "times"], *rows])


def _print_groups(result: Result) -> None:
    """Print a table of the error rates of each group of `--by`."""
    groups = list(result.scored_groups().items())
    header = [str(result.field), "utterances"]
    for prefix in ("", "against ")[: len(result.sides)]:
        header += [f"{prefix}{rate.upper()} %" for rate in ERROR_RATES]
    rows = [header]
    for label, ids in groups[:_GROUPS_SHOWN]:
        cells = [cell for side in result.sides for cell in _rate_cells(side.evaluation, ids)]
        rows.append([_short(label), f"{len(ids):,}", *cells])
    log_table(rows)
    if len(groups) > _GROUPS_SHOWN:
        log.info(f"these are the worst {_GROUPS_SHOWN} of {len(groups):,}; --json gives them all")


def _rate_cells(evaluation: Evaluation, ids: list[int]) -> list[str]:
    """Return the CER and WER of these utterances as two table cells, or inserted words if references are empty."""
    scores = _scores(evaluation, ids)
    if INSERTED_WORDS in scores:
        return ["-", f"{counted(evaluation.total(WER.name, ids).insertions, 'word')} inserted"]
    return [f"{scores[rate]:.2f}" for rate in ERROR_RATES]


def _print_costs(result: Result) -> None:
    """Print a table of each model's runtime, size and speed."""
    rows = [["", "runtime", "precision", "device", "size", "times real time"]]
    for title, (_, _, cost) in zip(("model", "against"), result.sides, strict=False):
        rows.append([title, cost.runtime, cost.precision, cost.device, size(cost.size_bytes), f"{cost.speed:,.1f}"])
    log_table(rows)


def _print_rates(side: ModelResult) -> None:
    """Print one model's CER and WER, with their counts of substitutions, deletions and insertions."""
    totals = {rate: side.evaluation.total(rate) for rate in ERROR_RATES}
    if not totals[WER.name].length:
        log.info(f"{counted(totals[WER.name].insertions, 'word')} inserted. Empty references have no error rate.")
        return
    for rate, errors in totals.items():
        log.info(
            f"{rate.upper()} {errors.percent:.2f}% of {errors.length:,}: {errors.substitutions:,} substitutions, "
            f"{errors.deletions:,} deletions, {errors.insertions:,} insertions"
        )
    if totals[WER.name].total and not totals[CER.name].total:
        log.info("every character is right, and only the spaces differ from the references'")


def _print_comparison(result: Result) -> None:
    """Print both models' error rates, their difference with its 95% interval, and the verdict."""
    rows = [["", "model", "against", "difference", "95% interval"]]
    if result.has_rates:
        for rate, each in result.differences.items():
            percents = [f"{side.evaluation.total(rate).percent:.2f}" for side in result.sides]
            interval = f"{each.low:+.2f} to {each.high:+.2f}"
            rows.append([f"{rate.upper()} %", *percents, f"{each.points:+.2f}", interval])
    else:
        each = result.differences[WER.name]
        counts = [f"{side.evaluation.total(WER.name).insertions:,}" for side in result.sides]
        rows.append(["words inserted", *counts, f"{each.points:+,.0f}", f"{each.low:+,.0f} to {each.high:+,.0f}"])
    log_table(rows)
    log.info(f"\nverdict: {_verdict(result)}")


def _verdict(result: Result) -> str:
    """Return the sentence that says whether the first model is better, worse, or too close to call."""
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
    """Cut a text to that many characters, ending it with "..." if it was longer."""
    if len(text) <= characters:
        return text
    return f"{text[: characters - 3]}..."
