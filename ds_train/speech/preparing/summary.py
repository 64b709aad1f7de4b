"""Sums up a prepared corpus, for the terminal, for `--json` and for the review page."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ds_train.speech.corpus.writing import is_labelled_by_a_model
from ds_train.speech.preparing.labels import HIGHEST_USEFUL_CER
from ds_train.speech.preparing.pipeline import Line, Prepared
from ds_train.utils.terminal import clock

_SHARE_THAT_SHOULD_ALIGN = 0.5


def totals_table(lines: Sequence[Line]) -> list[list[str]]:
    """Return a table of the lines and the hours that are kept, rejected, and rejected for each reason."""
    kept, rejected, by_reason = grouped(lines)
    groups = {"kept": kept}
    if labelled := _labelled_by_the_model(kept):
        groups["- with a text that the model wrote"] = labelled
    groups |= {"rejected": rejected} | {f"- {reason}": each for reason, each in by_reason.items()}
    rows = [
        [name, f"{len(each):,}", f"{_hours(each):.2f}", clock(3600 * _hours(each))] for name, each in groups.items()
    ]
    return [["", "lines", "hours", "h:mm:ss"], *rows]


def warnings(prepared: Prepared) -> Iterator[str]:
    """Yield a sentence for each sign that the result should not be trusted."""
    if not prepared.judged_labels:
        yield (
            f"this model cannot judge the labels: its CER on the typical clip is {prepared.typical_cer:.0f}%, which is "
            f"over {HIGHEST_USEFUL_CER}%. So they are kept unchecked. Check the language, and that the labels belong "
            "to these clips. If so, tune the model on them first, and run this again with the tuned model."
        )
    if prepared.share_aligned is not None and prepared.share_aligned < _SHARE_THAT_SHOULD_ALIGN:
        yield (
            f"only {prepared.share_aligned:.0%} of the long transcripts' text was kept. Check the language, and that "
            "the transcripts have just the words of these recordings. If so, use a better model, or tune this one."
        )
    if all(line.verdict.reason for line in prepared.lines):
        yield "nothing was kept, so there is nothing to train on."


def as_json(prepared: Prepared) -> dict[str, Any]:
    """Return the totals as a JSON object."""
    kept, rejected, by_reason = grouped(prepared.lines)

    def totals(lines: Sequence[Line]) -> dict[str, float]:
        return {"lines": len(lines), "hours": round(_hours(lines), 5)}

    return {
        "kept": totals(kept),
        "labelled_by_model": totals(_labelled_by_the_model(kept)),
        "rejected": totals(rejected),
        "reasons": {reason: totals(lines) for reason, lines in by_reason.items()},
        "unreadable": [line.problem for line in rejected if line.problem],
        "typical_cer": prepared.typical_cer and round(prepared.typical_cer, 2),
        "judged_labels": prepared.judged_labels,
        "warnings": list(warnings(prepared)),
    }


def grouped(lines: Sequence[Line]) -> tuple[list[Line], list[Line], dict[str, list[Line]]]:
    """Return the kept lines, the rejected ones, and those again by reason, with the commonest reason first."""
    by_reason = defaultdict(list)
    for line in lines:
        by_reason[line.verdict.reason].append(line)
    kept = by_reason.pop("", [])
    ranked = dict(sorted(by_reason.items(), key=lambda pair: -len(pair[1])))
    return kept, [line for line in lines if line.verdict.reason], ranked


def _labelled_by_the_model(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if is_labelled_by_a_model(line.utterance)]


def _hours(lines: Sequence[Line]) -> float:
    return sum(line.seconds for line in lines) / 3600
