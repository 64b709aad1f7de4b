"""What `ds-train evaluate` prints, as text or as JSON."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.cli.models import NamedModel
from ds_train.log import log, log_table
from ds_train.speech import comparison
from ds_train.speech.comparison import Difference
from ds_train.speech.evaluation import RATES, Evaluation
from ds_train.speech.groups import DURATION, Groups
from ds_train.text import json_line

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
    field: str | None
    groups: Groups
    hypotheses: Path

    @property
    def ours(self) -> Evaluation:
        return self.sides[0].evaluation

    @property
    def theirs(self) -> Evaluation:
        return self.sides[1].evaluation

    @property
    def compares(self) -> bool:
        return len(self.sides) > 1

    @property
    def telling_rate(self) -> str:
        """WER if either model is usually judged by it."""
        return "wer" if any(side.named.backend.telling_rate == "wer" for side in self.sides) else "cer"

    @cached_property
    def differences(self) -> dict[str, Difference]:
        return {
            rate: comparison.difference(list(self.ours.errors[rate].values()), list(self.theirs.errors[rate].values()))
            for rate in RATES
        }

    def improved(self) -> list[int]:
        return self.ours.better_than(self.theirs, self.telling_rate, _CHANGES_SHOWN)

    def harmed(self) -> list[int]:
        return self.theirs.better_than(self.ours, self.telling_rate, _CHANGES_SHOWN)

    def scored_groups(self) -> Groups:
        """The worst first, unless they are durations."""
        scored = {label: [each for each in ids if each in self.ours.transcripts] for label, ids in self.groups.items()}
        labels = [label for label, ids in scored.items() if ids]
        if str(self.field).casefold() != DURATION:
            labels.sort(key=lambda label: -self.ours.total(self.telling_rate, scored[label]).percent)
        return {label: scored[label] for label in labels}


def print_json(result: Result) -> None:
    ours = result.ours
    confusions = ours.confusions(_CONFUSIONS_SHOWN)
    values = {
        **_side_values(result.sides[0]),
        "utterances": len(ours.transcripts),
        "unreadable": result.size - len(ours.transcripts),
        "hypotheses": str(result.hypotheses),
        "worst": [asdict(ours.transcripts[item_id]) for item_id in ours.worst(_WORST_SHOWN)],
        "confusions": [{"reference": said, "hypothesis": heard, "count": count} for (said, heard), count in confusions],
    }
    if result.compares:
        values["against"] = _against_values(result)
    if result.field is not None:
        groups = {label: _group_values(result, ids) for label, ids in result.scored_groups().items()}
        values["by"] = {"field": result.field, "groups": groups}
    print(json_line(values))


def _side_values(side: Side) -> dict[str, Any]:
    totals = {rate: side.evaluation.total(rate) for rate in RATES}
    return {
        **{rate: errors.percent for rate, errors in totals.items()},
        **{f"{rate}_counts": asdict(errors) for rate, errors in totals.items()},
        "model": side.named.name,
        "checkpoint": side.named.weight_file,
        "advised": side.named.advised,
    }


def _against_values(result: Result) -> dict[str, Any]:
    def both(item_id: int) -> dict[str, str]:
        return asdict(result.ours.transcripts[item_id]) | {"against": result.theirs.transcripts[item_id].hypothesis}

    return {
        **_side_values(result.sides[1]),
        **{f"{rate}_interval": [each.low, each.high] for rate, each in result.differences.items()},
        "verdict": result.differences[result.telling_rate].verdict,
        "verdict_by": result.telling_rate,
        "improved": list(map(both, result.improved())),
        "harmed": list(map(both, result.harmed())),
    }


def _group_values(result: Result, ids: list[int]) -> dict[str, Any]:
    values: dict[str, Any] = {"utterances": len(ids)}
    values |= {rate: result.ours.total(rate, ids).percent for rate in RATES}
    if result.compares:
        values["against"] = {rate: result.theirs.total(rate, ids).percent for rate in RATES}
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
        for label, text in texts.items():
            log.info(f"    {label:<11} {_short(text, _TEXT_CHARACTERS)}")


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
        rates = [f"{side.evaluation.total(rate, ids).percent:.2f}" for side in result.sides for rate in RATES]
        rows.append([_short(label), f"{len(ids):,}", *rates])
    log_table(rows)
    if len(groups) > _GROUPS_SHOWN:
        log.info(f"these are the worst {_GROUPS_SHOWN} of {len(groups):,}; --json gives them all")


def _print_rates(side: Side) -> None:
    totals = {rate: side.evaluation.total(rate) for rate in RATES}
    for rate, errors in totals.items():
        log.info(
            f"{rate.upper()} {errors.percent:.2f}% of {errors.length:,}: {errors.substitutions:,} substitutions, "
            f"{errors.deletions:,} deletions, {errors.insertions:,} insertions"
        )
    if totals["wer"].total and not totals["cer"].total:
        log.info("every character is right, and only the spaces differ from the references'")
    if side.named.passes_over_advice:
        log.info(f"these are the newest weights, but the run advises others: --checkpoint {side.named.advised}")


def _print_comparison(result: Result) -> None:
    rows = [["", "model", "against", "difference", "95% interval"]]
    for rate, each in result.differences.items():
        percents = [f"{side.evaluation.total(rate).percent:.2f}" for side in result.sides]
        rows.append([f"{rate.upper()} %", *percents, f"{each.points:+.2f}", f"{each.low:+.2f} to {each.high:+.2f}"])
    log_table(rows)
    log.info(f"\nverdict: {_verdict(result.differences[result.telling_rate], result.telling_rate.upper())}")


def _verdict(difference: Difference, rate: str) -> str:
    if difference.utterances < comparison.FEWEST_UTTERANCES:
        return f"{difference.verdict} on this set, which has under {comparison.FEWEST_UTTERANCES} utterances"
    if difference.verdict == comparison.TOO_CLOSE:
        return f"{difference.verdict} on this set: the interval for {rate} includes zero"
    return f"{difference.verdict} on this set, by {abs(difference.points):.2f} points of {rate}"


def _short(text: str, characters: int = _LABEL_CHARACTERS) -> str:
    if len(text) <= characters:
        return text
    return f"{text[: characters - 3]}..."
