"""Writes an export's README.md, a Hugging Face model card: what the model is, how it scored, and how to load it.

It contains no local path, and no transcript.
"""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ds_train.checkpoint.folder import BLEND
from ds_train.checkpoint.ledger import Ledger, Provenance, Scores, first_set
from ds_train.metrics.stats import ERROR_RATES
from ds_train.monitoring import licenses, summary
from ds_train.utils import terminal
from ds_train.utils.text import counted, printable

_ABOUT_SCORES = "Measured in torch on the validation data, which also ranked the checkpoints. New data may score worse."
_TASK = "automatic-speech-recognition"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Verification:
    """The error rates of an export and of the run's model in torch, on the same utterances."""

    utterances: int
    rates: dict[str, dict[str, float]]  # CER and WER by where they were measured, with the export first

    @property
    def of_the_export(self) -> dict[str, float]:
        """The export's CER and WER."""
        return next(iter(self.rates.values()))

    def table(self) -> list[list[str]]:
        """Return the cells of a table of the rates."""
        header = [counted(self.utterances, "utterance"), *(f"{rate.upper()} %" for rate in ERROR_RATES)]
        rows = [[label, *(f"{rates[rate]:.2f}" for rate in ERROR_RATES)] for label, rates in self.rates.items()]
        return [header, *rows]


@dataclass(frozen=True)
class ExportFacts:
    """What a card says about the export itself: its library, its precision and its verification."""

    library: str | None = None  # None for bare weights, which need not be of a speech model
    precision: str = "float32"
    is_converted: bool = False  # for another runtime than torch, so the run's scores may not hold
    verification: Verification | None = None


def text(ledger: Ledger, checkpoint: str, how_to_load: str, export: ExportFacts = ExportFacts()) -> str:
    """Return the Markdown of the model card for this checkpoint.

    Names come from users, so they go in indented code blocks, where Markdown ignores markup.
    """
    facts = [*_provenance(ledger.provenance), f"weights:        {Path(checkpoint).name}, in {export.precision}"]
    if checkpoint == BLEND and ledger.blend:
        facts.append(f"blend:          {ledger.blend.share:.0%} tuned weights, and the rest from the base model")
    rows = {"start": summary.start_scores(ledger), "this model": summary.scores_of(ledger, checkpoint)}
    metadata = yaml.safe_dump(_metadata(ledger.provenance or Provenance(), rows["this model"], export), sort_keys=False)
    sections = [f"---\n{metadata}---", "# A model trained with ds-train", _block(facts)]

    if rows["this model"]:
        sections += ["## Scores", _ABOUT_SCORES, _table(summary.table(_without_paths(rows), ledger.ranked_by))]
    if export.verification:
        about = "The same audio was transcribed with this export, and with the run's checkpoint in torch."
        sections += ["## Verification", about, _table(export.verification.table())]
    elif export.is_converted:
        sections += ["## Verification", "This export has not been compared with torch on speech."]

    sections += ["## Loading it", "In this folder:", f"```python\n{how_to_load}\n```"]
    return "\n\n".join(sections) + "\n"


def _metadata(provenance: Provenance, scores: Scores, export: ExportFacts) -> dict[str, Any]:
    """Return the card's fields that the hub reads. Those that are not known are left out."""
    is_on_a_hub = _HUB_NAME.fullmatch(provenance.base or "")
    fields = {
        "base_model": is_on_a_hub and provenance.base,
        "language": list(provenance.languages),
        **licenses.card_fields(provenance.base_license),
        "library_name": export.library,
        "pipeline_tag": export.library and _TASK,
        "tags": ["ds-train"],
        "model-index": _results(scores, export),
    }
    return {key: value for key, value in fields.items() if value}


def _results(scores: Scores, export: ExportFacts) -> list[dict[str, Any]]:
    """Return the card's `model-index`: the error rates of validation if they hold, or else those of verification."""
    name = "Validation set"
    rates = {} if export.is_converted else first_set(scores)
    if export.verification and not any(rate in rates for rate in ERROR_RATES):
        name = "Verification sample"
        rates = dict(export.verification.of_the_export)
    metrics = [
        {"type": rate, "value": round(value, 2), "name": rate.upper()}
        for rate, value in rates.items()
        if rate in ERROR_RATES and value is not None
    ]
    result = {"task": {"type": _TASK}, "dataset": {"name": name, "type": "private"}, "metrics": metrics}
    return [{"name": "model", "results": [result]}] if metrics else []


def _table(cells: list[list[str]]) -> str:
    """Format rows of cells as a table in a code block."""
    return _block(terminal.table([list(map(_one_line, row)) for row in cells]).splitlines())


def _without_paths(rows: dict[str, Scores]) -> dict[str, Scores]:
    """Return the scores with each validation set that is named by a path renamed to its stem and a number.

    Sets are named by their paths when their files have the same stem.
    """
    names = dict.fromkeys(name for scores in rows.values() for name in scores)
    public = {name: f"{Path(name).stem} {number}" if "/" in name else name for number, name in enumerate(names, 1)}
    return {label: {public[name]: stats for name, stats in scores.items()} for label, scores in rows.items()}


def _provenance(provenance: Provenance | None) -> list[str]:
    """Return the model card's lines about the base model and the training data."""
    if provenance is None:
        return ["base model and training data: not recorded"]
    hours = f"{provenance.hours:,.2f}" if provenance.hours >= 0.01 else "under 0.01"
    lines = [
        f"base model:     {provenance.base or 'none; it was trained from random weights'}",
        f"its licence:    {provenance.base_license or 'not known'}" if provenance.base else "",
        f"training data:  {hours} hours, in {provenance.utterances:,} utterances",
    ]
    return list(filter(None, lines))


def _block(lines: list[str]) -> str:
    """Format the lines as an indented Markdown code block."""
    return textwrap.indent("\n".join(map(_one_line, lines)), "    ")


def _one_line(text: str) -> str:
    """Join the text's lines into one, mask its secrets, and escape its control characters."""
    return printable(" ".join(text.splitlines()))
