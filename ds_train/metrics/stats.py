"""The metrics that mean the same for every model: their names, their units, and whether higher is better.

A "stat" is any named number that a model or a decoder reports for a batch or a validation set. The loop, the
checkpoints and the report look stats up here, and do not name any error rate themselves.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

INSERTED_WORDS = "inserted_words"  # the stat of a set whose references are all empty, which has no error rate
NON_FINITE_BATCHES = "non_finite_batches"  # the count of validation batches that the mean loss leaves out


@dataclass(frozen=True)
class Metric:
    """How to compare and print one stat."""

    name: str  # in the ledger and the metrics files
    label: str  # in a sentence
    higher_is_better: bool = False
    unit: str = ""
    number_format: str = ".4f"
    title: str = ""  # of its chart in the report

    def number(self, value: float | None) -> str:
        """Format a value without the unit. A missing value becomes a dash."""
        if value is None or not math.isfinite(value):
            return "-"
        return format(value, self.number_format)

    def with_unit(self, value: float | None) -> str:
        """Format a value with the unit, as in 12.50%."""
        number = self.number(value)
        return number if number == "-" else number + self.unit


LOSS = Metric("loss", "loss", title="Loss")
ACCURACY = Metric("acc", "accuracy", higher_is_better=True, title="Accuracy (teacher-forced)")
CER = Metric("cer", "CER", unit="%", number_format=".2f", title="Character error rate")
WER = Metric("wer", "WER", unit="%", number_format=".2f", title="Word error rate")

# Tuning can harm what a validation set of short clips does not test. These checks are stats of the first set.
LONG_CER = Metric("long_cer", "long-form CER", unit="%", number_format=".2f", title="CER of long-form decoding")
LONG_WER = Metric("long_wer", "long-form WER", unit="%", number_format=".2f", title="WER of long-form decoding")
NO_SPEECH = Metric(
    "no_speech", "P(no speech)", higher_is_better=True, number_format=".2f", title="P(no speech) on silence and noise"
)
CHECKS = {each.name: each for each in (LONG_CER, LONG_WER, NO_SPEECH)}

ERROR_RATES = (CER.name, WER.name)
STANDARD_METRICS = {each.name: each for each in (LOSS, ACCURACY, CER, WER)}
SHOWN_STATS = (*STANDARD_METRICS, INSERTED_WORDS)  # in the console and in tables, in this order


def metric(name: str, *, higher_is_better: bool = False) -> Metric:
    """Return the `Metric` for any stat's name. `higher_is_better` applies only to a model's custom stat."""
    if name == INSERTED_WORDS:
        return Metric(name, "inserted words", number_format=",.0f", title="Words inserted in audio without speech")
    return STANDARD_METRICS.get(name) or CHECKS.get(name) or Metric(name, name, higher_is_better, title=name)


def was_decoded(stats: Collection[str]) -> bool:
    """Return whether a validation set's stats include a result of transcribing it: CER, or inserted words."""
    return CER.name in stats or INSERTED_WORDS in stats


def primary_metric(ranked_by: str, stats: Collection[str], *, has_spaces: bool = True) -> str:
    """Return the name of the stat that best tells a user how a model does on a validation set.

    A run that is ranked by WER gets WER, or CER if the references have no spaces between words. Any other run gets CER
    if `stats` has it, and otherwise `ranked_by`.
    """
    if ranked_by == WER.name:
        return WER.name if has_spaces else CER.name
    return CER.name if CER.name in stats else ranked_by
