"""Lists the items that a run leaves out, and stops it when too many are unreadable."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from ds_train import distributed
from ds_train.data.batches import Unreadable
from ds_train.data.corpus import Corpus, LeftOut
from ds_train.utils.errors import UserError
from ds_train.utils.log import FILE_ONLY, log
from ds_train.utils.text import json_line

FILE_NAME = "bad_data.jsonl"

_ALWAYS_TOLERATED = 9  # in a small set, a few bad items would already exceed the fraction
_WARNINGS_ON_SCREEN = 5
_EXAMPLES_IN_AN_ERROR = 3


def is_too_many(bad: int, total: int, max_fraction: float) -> bool:
    """Return whether all items are bad, or more than `max_fraction` of them and more than a small fixed number."""
    if bad >= total:
        return True
    return bad > _ALWAYS_TOLERATED and bad > max_fraction * total


def too_many_error(name: str, count: str, examples: Iterable[LeftOut], max_fraction: float) -> UserError:
    """Return the error for a dataset with too many unusable utterances, with a few of them as examples."""
    lines = [
        f"{name}: {count} utterances cannot be used, more than dataset_conf.max_bad_fraction={max_fraction:g} allows."
    ]
    for item in islice(examples, _EXAMPLES_IN_AN_ERROR):
        lines.append(f"  {item.location}: {item.reason}")
    return UserError("\n".join(lines))


class BadDataLog:
    """A run's bad_data.jsonl. Every rank keeps the same count; rank 0 writes the file, with each item once."""

    def __init__(self, output_dir: Path, max_fraction: float) -> None:
        self._path = output_dir / FILE_NAME
        self._max_fraction = max_fraction
        self._unreadable: dict[Corpus, dict[int, LeftOut]] = {}
        self._hashes_of_lines: set[int] | None = None

    def report(self, corpus: Corpus, unreadable: Iterable[Unreadable]) -> None:
        """Record and log newly found unreadable items, and raise a UserError if there are too many.

        Every rank must pass the items of all ranks, so that they stop together.
        """
        known = self._unreadable.setdefault(corpus, {})
        new_items = []
        for item_id, reason in dict(unreadable).items():
            if item_id not in known:
                item = LeftOut(corpus.location(item_id), reason)
                known[item_id] = item
                new_items.append(item)
                self._warn(item, number=len(known))
        self.write(new_items)

        if is_too_many(len(known), corpus.size, self._max_fraction):
            count = f"at least {len(known):,} of {corpus.size:,}"
            raise too_many_error(corpus.name, count, known.values(), self._max_fraction)

    def write(self, items: Iterable[LeftOut]) -> None:
        """Append to bad_data.jsonl the items that it does not list yet. Only rank 0 writes."""
        if not distributed.is_master():
            return
        if self._hashes_of_lines is None:
            self._hashes_of_lines = set(map(hash, self._read_whole_lines()))

        new_lines = []
        for item in items:
            line = json_line(asdict(item.location) | {"reason": item.reason})
            if hash(line) not in self._hashes_of_lines:
                new_lines.append(line)
        if new_lines:
            self._hashes_of_lines.update(map(hash, new_lines))
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(line + "\n" for line in new_lines)

    def _warn(self, item: LeftOut, number: int) -> None:
        """Warn that an item was skipped. After the first few, the warnings go only to the log file."""
        message = f"skipped {item.location}: {item.reason}"
        if number < _WARNINGS_ON_SCREEN:
            log.warning(message)
        elif number == _WARNINGS_ON_SCREEN:
            log.warning(f"{message} Others are listed only in {self._path}.")
        else:
            log.warning(message, extra=FILE_ONLY)

    def _read_whole_lines(self) -> list[str]:
        """Return the file's complete lines, and cut off a half-written last line that a killed run left."""
        if not self._path.exists():
            return []
        content = self._path.read_bytes()
        whole_lines = content[: content.rfind(b"\n") + 1]
        if whole_lines != content:
            os.truncate(self._path, len(whole_lines))  # or the next record would be joined to half a line
        return whole_lines.decode(errors="replace").split("\n")
