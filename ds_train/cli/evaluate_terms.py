"""What `ds-train evaluate --words` prints about the user's own terms."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ds_train.speech.scoring.terms import TermCounts
from ds_train.utils.log import log, log_table
from ds_train.utils.text import counted

_TERMS_SHOWN = 20
_ABSENT_TERMS_SHOWN = 5
_TERM_CHARACTERS = 30


def json_values(counts: Mapping[str, TermCounts]) -> dict[str, Any]:
    """Return one model's totals, and under `terms` the counts of each term."""

    def values(each: TermCounts) -> dict[str, Any]:
        return asdict(each) | {"recall": each.recall}

    return values(_total(counts)) | {"terms": {term: values(each) for term, each in counts.items()}}


def print_tables(sides: Sequence[Mapping[str, TermCounts]]) -> None:
    """Print the recall and the false alarms of the terms that the first model gets wrong most often, and of all."""
    ours = sides[0]
    used = [term for term in ours if any(side[term].occurrences or side[term].false_alarms for side in sides)]
    used.sort(key=lambda term: ours[term].found - ours[term].occurrences - ours[term].false_alarms)

    header = ["term", "in references"]
    for prefix in ("", "against ")[: len(sides)]:
        header += [f"{prefix}recall %", f"{prefix}false alarms"]
    rows = [_row(term[:_TERM_CHARACTERS], [side[term] for side in sides]) for term in used[:_TERMS_SHOWN]]
    log_table([header, *rows, _row(f"all {counted(len(ours), 'term')}", list(map(_total, sides)))])
    if len(used) > _TERMS_SHOWN:
        log.info(f"these are the worst {_TERMS_SHOWN} of {len(used):,}; --json gives them all")
    if absent := [term for term, counts in ours.items() if not counts.occurrences]:
        shown = ", ".join(repr(term[:_TERM_CHARACTERS]) for term in absent[:_ABSENT_TERMS_SHOWN])
        more = ", ..." if len(absent) > _ABSENT_TERMS_SHOWN else ""
        log.info(f"no reference has {len(absent):,} of the terms, so they have no recall: {shown}{more}")


def _total(counts: Mapping[str, TermCounts]) -> TermCounts:
    return sum(counts.values(), TermCounts())


def _row(label: str, sides: Sequence[TermCounts]) -> list[str]:
    """Return the cells of one term, or of all terms, with each model's recall and false alarms."""
    cells = [label, f"{sides[0].occurrences:,}"]
    for counts in sides:
        cells += ["-" if counts.recall is None else f"{counts.recall:.1f}", f"{counts.false_alarms:,}"]
    return cells
