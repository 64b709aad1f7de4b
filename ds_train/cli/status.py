"""`ds-train status`: shows a run's state, progress and scores. It must start at once, so it never imports torch."""

import argparse
import time
from collections.abc import Iterator

from ds_train.checkpoint.folder import RunFolder
from ds_train.monitoring import summary
from ds_train.monitoring.liveness import current_status
from ds_train.monitoring.status import Status
from ds_train.utils.log import log, log_table
from ds_train.utils.terminal import clock
from ds_train.utils.text import json_line


def run(arguments: argparse.Namespace) -> int:
    """Print the run's status as text or JSON, and return the exit code."""
    folder = RunFolder(arguments.output_dir)
    status = current_status(folder)
    recommended, scores = summary.recommended(folder.ledger)
    if arguments.json:
        is_worse = summary.regression_from_start(folder.ledger) is not None
        about_weights = {
            "advised": None if is_worse else recommended,
            "worse_than_start": is_worse,
            "scores": scores,
            "start_scores": summary.start_scores(folder.ledger),
        }
        print(json_line(status.model_dump() | about_weights))
        return 0

    for label, text in _rows(status, folder):
        log.info(f"{label:<8}  {text}")
    log_table(summary.score_table(folder.ledger))
    if folder.ledger.blend:
        log_table(summary.blend_table(folder.ledger.blend))
    return 0


def _rows(status: Status, folder: RunFolder) -> Iterator[tuple[str, str]]:
    """Yield the lines of the status, each as a label and a text."""
    yield "state", _state(status)
    if status.error:
        yield "error", status.error
    yield "progress", _progress(status)
    if status.state in ("stopped", "failed") and folder.ledger.resume:
        yield "next", f"the same command carries on from step {folder.ledger.resume[0].step:,}"

    recommended, _ = summary.recommended(folder.ledger)
    so_far = "" if status.state == "finished" else ", so far"
    if summary.regression_from_start(folder.ledger):
        yield "keep", f"{summary.base_name(folder.ledger)}, which is better than every checkpoint{so_far}"
    elif recommended:
        yield "use", f"{folder.path / recommended}{so_far}"
    for change in [*summary.changes(folder.ledger), *summary.checks(folder.ledger)]:
        yield "", str(change)


def _state(status: Status) -> str:
    """Describe the state, as in "finished, 0:05:00 ago"."""
    if status.activity:
        return f"{status.state} ({status.activity}), as process {status.pid} on {status.host}"
    if status.state == "running" or status.updated is None:
        return status.state
    return f"{status.state}, {clock(max(0, time.time() - status.updated))} ago"


def _progress(status: Status) -> str:
    """Describe how far the run is: its share done, epoch, step, loss and time left."""
    parts = [f"step {status.step:,}"]
    if status.epoch is not None:
        parts.insert(0, f"epoch {status.epoch}/{status.max_epoch}")
    if status.done is not None:
        parts.insert(0, f"{status.done:.0%}")
    if status.loss is not None:
        parts.append(f"training loss {status.loss:.3f}")
    if status.seconds_left is not None:
        parts.append(f"{clock(status.seconds_left)} left")
    return ", ".join(parts)
