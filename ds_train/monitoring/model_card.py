"""Writes an export's README.md: what the model is, how it scored, and how to load it. It contains no local path."""

import textwrap
from pathlib import Path

from ds_train.checkpoint.folder import BLEND
from ds_train.checkpoint.ledger import Ledger, Provenance, Scores
from ds_train.monitoring import summary
from ds_train.utils import terminal
from ds_train.utils.text import printable

_ABOUT_SCORES = "Measured on the validation data, which also ranked the checkpoints. New data may score worse."


def text(ledger: Ledger, checkpoint: str, how_to_load: str) -> str:
    """Return the Markdown of the model card for this checkpoint.

    Names come from users, so they go in indented code blocks, where Markdown ignores markup.
    """
    facts = [*_provenance(ledger.provenance), f"weights:        {Path(checkpoint).name}"]
    if checkpoint == BLEND and ledger.blend:
        facts.append(f"blend:          {ledger.blend.share:.0%} tuned weights, and the rest from the base model")
    sections = ["# A model trained with ds-train", _block(facts)]

    rows = {"start": summary.start_scores(ledger), "this model": summary.scores_of(ledger, checkpoint)}
    if rows["this model"]:
        rows = _without_paths(rows)
        cells = [list(map(_one_line, row)) for row in summary.table(rows, ledger.ranked_by)]
        table = terminal.table(cells).splitlines()
        sections += ["## Scores", _ABOUT_SCORES, _block(table)]

    sections += ["## Loading it", "In this folder:", f"```python\n{how_to_load}\n```"]
    return "\n\n".join(sections) + "\n"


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
    return [
        f"base model:     {provenance.base or 'none; it was trained from random weights'}",
        f"training data:  {hours} hours, in {provenance.utterances:,} utterances",
    ]


def _block(lines: list[str]) -> str:
    """Format the lines as an indented Markdown code block."""
    return textwrap.indent("\n".join(map(_one_line, lines)), "    ")


def _one_line(text: str) -> str:
    """Join the text's lines into one, mask its secrets, and escape its control characters."""
    return printable(" ".join(text.splitlines()))
