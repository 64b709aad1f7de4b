"""The work after the last step: updating old scores, the average, the blend, and the closing summary."""

import shlex
from collections.abc import Collection
from functools import partial

from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.ledger import Scores, finite_scores
from ds_train.checkpoint.weights import Weights
from ds_train.engine.engine import Engine
from ds_train.loop.blender import Blender
from ds_train.loop.rescoring import Rescorer
from ds_train.loop.saving import Saver
from ds_train.loop.stopping import StopRequest
from ds_train.loop.validation import Validator
from ds_train.monitoring import summary
from ds_train.utils.log import announce, log, log_table


class Ending:
    """Makes and scores a run's final weight files.

    Scoring overwrites the model's weights, so training cannot continue afterwards.
    """

    def __init__(
        self,
        engine: Engine,
        saver: Saver,
        rescorer: Rescorer,
        blender: Blender | None,
        validator: Validator,
        stop_request: StopRequest,
    ) -> None:
        self.has_replaced_weights = False
        self._engine = engine
        self._saver = saver
        self._rescorer = rescorer
        self._blender = blender
        self._validator = validator
        self._stop_request = stop_request

    def next_work(self) -> str | None:
        """Return the name of the first final task that is left, or None if all are done.

        The tasks are "ranking" (scoring checkpoints again), "average" and "blend". All ranks must call it.
        """
        if self._rescorer.is_due():
            return "ranking"
        if self._saver.needs_average():
            return "average"
        if self._blender and self._blender.is_due():
            return "blend"
        return None

    def run(self) -> None:
        """Score outdated checkpoints again, then make the checkpoint average and the blend, each only if needed.

        Raise `Stopped` if a rank is asked to stop. All ranks must call it.
        """
        if self._rescorer.is_due():
            self._stop_request.check()
            self._rescorer.save(self._score, partial(self._score, are_initial=True))
        if self._saver.needs_average():
            self._stop_request.check()
            announce("averaging the best checkpoints, and scoring the average")
            self._saver.save_average(self._score, self._stop_request.check)
        if self._blender and self._blender.is_due():
            self._stop_request.check()
            self._blender.save(self._score)

    def _score(self, weights: Weights, skipped: Collection[str] = (), *, are_initial: bool = False) -> Scores:
        """Load these weights into the model, and return their scores on every validation set that is not `skipped`."""
        self.has_replaced_weights = True
        self._engine.load_for_validation(weights)
        reports = self._validator.reports(weights, are_initial=are_initial, skipped=skipped)
        return finite_scores({report.set_name: report.stats for report in reports})


def print_summary(folder: RunFolder, recommended: str) -> None:
    """Log the closing summary: the scores, which file to use, and any validation set that got worse."""
    ledger = folder.ledger
    log_table(summary.score_table(ledger))
    if ledger.blend:
        log_table(summary.blend_table(ledger.blend))
        log.info(summary.blend_verdict(ledger.blend))
    for check in summary.checks(ledger):
        log.info(str(check))
    regression = summary.regression_from_start(ledger)
    if regression:
        log.info(f"keep {summary.base_name(ledger)}: {regression}")
    else:
        log.info(f"use {folder.path / recommended}")
        if note := summary.single_source_note(ledger):
            log.info(note)
        log.info(f"to deploy it, run: ds-train export {shlex.quote(str(folder.path))} NEW_FOLDER")
    for message in summary.setbacks(ledger):
        log.warning(message)
