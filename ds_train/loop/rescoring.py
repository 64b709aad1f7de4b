"""Scores a run's checkpoints again after its last step, if the stored scores no longer match its settings."""

from collections.abc import Callable

from ds_train import distributed
from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import BEST, RunFolder, write_assets
from ds_train.checkpoint.ledger import Checkpoint, Ledger, Scores, first_set
from ds_train.checkpoint.weights import Weights
from ds_train.config.settings import TrainSettings
from ds_train.engine.shards import read_whole_weights
from ds_train.metrics.stats import LOSS, was_decoded
from ds_train.monitoring import summary
from ds_train.resume.state import Fingerprints
from ds_train.utils.log import log


class Rescorer:
    """Updates the scores of the kept checkpoints and of the starting weights. All ranks must call its methods.

    This is needed when a finished run is given other validation data, other decoding settings, or an error rate to rank
    by that it never measured. The starting weights are also scored after such a change in the middle of a run, so that
    the summary can still say whether tuning helped.
    """

    def __init__(
        self, folder: RunFolder, settings: TrainSettings, now: Fingerprints, read_start: Callable[[], Weights] | None
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._now = now
        self._read_start = read_start

    def is_due(self) -> bool:
        """Return whether any checkpoint, or the starting weights, must be scored again."""
        ledger = self._folder.ledger
        if not (self._now.validation and ledger.best):
            return False
        return self._start_is_outdated() or any(self._is_outdated(entry.scores) for entry in ledger.ranking())

    def save(self, score: Callable[[Weights], Scores], score_start: Callable[[Weights], Scores]) -> None:
        """Score the weights whose scores are out of date, rank the checkpoints again, and commit the ledger.

        `score` scores a checkpoint, and `score_start` the starting weights. Either may raise to cancel the work.
        """
        folder = self._folder
        ledger = folder.draft()
        start_scores = ledger.start_scores if self._is_comparable else {}
        if self._read_start and self._start_is_outdated():
            log.info("scoring the starting weights")
            with distributed.together():
                start = self._read_start()
            start_scores = score_start(start)
            del start
        else:  # the start is not scored again, so keep the result of the last comparison with it
            ledger = ledger.updated(loss_to_start=summary.regression_from_start(ledger))

        checkpoints = tuple(self._rescored(entry, score) for entry in ledger.checkpoints)
        if checkpoints != ledger.checkpoints or not self._is_comparable:
            ledger = self._with_new_ranking(ledger, checkpoints)
        with distributed.together():
            if distributed.is_master():
                if ledger.best and not damage.check_tensor_file(folder.path / ledger.best.name):
                    write_assets({BEST: folder.path / ledger.best.name}, folder.staging)
                folder.commit(ledger.updated(start_scores=start_scores, other_sets=self._now.other_sets))
        folder.ledger = distributed.from_master(folder.ledger)

    def _rescored(self, entry: Checkpoint, score: Callable[[Weights], Scores]) -> Checkpoint:
        """Return the checkpoint's ledger entry, scored again if outdated, or marked as lost if its file is damaged."""
        if not self._is_outdated(entry.scores):
            return entry
        if distributed.from_master(
            distributed.is_master() and damage.check_tensor_file(self._folder.path / entry.name)
        ):
            return entry.model_copy(update={"scores": {}, "is_lost": True})
        log.info(f"scoring {entry.name} again")
        with distributed.together():
            weights = read_whole_weights(self._folder.path, entry.name)
        return entry.model_copy(update={"scores": score(weights)})

    def _with_new_ranking(self, ledger: Ledger, checkpoints: tuple[Checkpoint, ...]) -> Ledger:
        """Return the ledger with these checkpoints, ranked by the settings' stat, or by loss if none has that stat.

        The average's entry is removed, so that the average is made again. The blend's entry is removed if its scores
        are from other data or decoding. No file is deleted.
        """
        stat = self._settings.avg_keep_nbest_models_type
        is_reported = any(stat in first_set(entry.scores) for entry in checkpoints)
        return ledger.updated(
            checkpoints=checkpoints,
            ranked_by=stat if is_reported else LOSS.name,
            higher_is_better=self._settings.own_stat_is_higher_better,
            scored_on=self._now.validation,
            decoded_as=self._now.decoding or (ledger.decoded_as if self._is_comparable else ""),
            average=None,
            blend=ledger.blend if self._is_comparable else None,
        )

    @property
    def _is_comparable(self) -> bool:
        """Whether the stored scores come from the current first validation set and decoding settings."""
        return self._folder.ledger.is_scored_as(self._now.validation, self._now.decoding)

    def _is_outdated(self, scores: Scores) -> bool:
        """Return whether these scores come from other data or decoding, or lack a stat or a set that is needed."""
        lacks_the_rate = self._settings.ranks_by_error_rate and not was_decoded(first_set(scores))
        return not self._is_comparable or lacks_the_rate or self._lacks_other_sets(scores)

    def _lacks_other_sets(self, scores: Scores) -> bool:
        """Return whether the run has several validation sets, and these scores cover only the first.

        This is always False for a run with a blend, which scores the other sets itself.
        """
        has_blend = self._folder.ledger.blend or self._settings.max_forgetting is not None
        return bool(self._now.other_sets) and len(scores) == 1 and not has_blend

    def _start_is_outdated(self) -> bool:
        """Return whether the starting weights can be read, and have missing or out-of-date scores."""
        ledger = self._folder.ledger
        if self._read_start is None:
            return False
        if not ledger.start_scores:
            return bool(ledger.settings and ledger.settings.start.fingerprint)
        return self._is_outdated(ledger.start_scores)
