"""Shares slow work among the ranks, and records each result so that a stopped job carries on where it was."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ds_train import distributed
from ds_train.speech.audio.clips import BadUtterance
from ds_train.utils.log import log, with_progress
from ds_train.utils.text import read_json_objects

Task = TypeVar("Task")


class Journal:
    """The results so far, in a file of JSON lines to which rank 0 appends. All ranks must create it and use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        is_there = distributed.is_master() and path.exists()
        found = {each["id"]: each["result"] for each in read_json_objects(path) if "result" in each} if is_there else {}
        self._results: dict[str, Any] = distributed.from_master(found)

    def __contains__(self, description: object) -> bool:
        return _id_of(description) in self._results

    def note(self, description: object) -> None:
        """Record a fact, so that `in` finds it from now on. Only rank 0 may call it."""
        self._append({_id_of(description): True})

    def run(
        self,
        title: str,
        tasks: Sequence[Task],
        describe: Callable[[Task], object],
        work: Callable[[list[Task]], Sequence[Any]],
        batch_size: int,
    ) -> list[Any]:
        """Return the result of each task, and work out those that are not recorded yet. All ranks must call it.

        Args:
            title: What the work is called in the progress lines.
            tasks: The same tasks on every rank.
            describe: Gives everything that a task's result depends on.
            work: Gives a result that JSON can hold for each task of a batch, or a `BadUtterance`. That is not
                recorded, so the next job tries again.
            batch_size: The tasks in a batch. The batches do not depend on the number of ranks.
        """
        ids = [_id_of((title, describe(task))) for task in tasks]
        waiting = list({each: task for each, task in zip(ids, tasks, strict=True) if each not in self._results}.items())
        if done := sum(each in self._results for each in ids):
            log.info(f"{title}: {done:,} of {len(ids):,} were done before")

        failures: dict[str, BadUtterance] = {}
        size_of_a_round = batch_size * distributed.world_size()
        for first in with_progress(range(0, len(waiting), size_of_a_round), title):
            own_first = first + batch_size * distributed.rank()
            batch = dict(waiting[own_first : own_first + batch_size])
            own = zip(batch, work(list(batch.values())) if batch else (), strict=True)
            results = dict(distributed.all_gather_lists(own))
            failures |= {each: result for each, result in results.items() if isinstance(result, BadUtterance)}
            self._append({each: result for each, result in results.items() if each not in failures})
        return [failures[each] if each in failures else self._results[each] for each in ids]

    def _append(self, results: dict[str, Any]) -> None:
        """Remember results, and on rank 0 write them."""
        self._results |= results
        if distributed.is_master():
            with self._path.open("a", encoding="utf-8") as file:
                # A line break comes first, in case a killed job left half a line.
                file.write("".join(f"\n{json.dumps({'id': each, 'result': value})}" for each, value in results.items()))


def _id_of(description: object) -> str:
    """Return a hash of a description, so that no path or URL is stored."""
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:32]
