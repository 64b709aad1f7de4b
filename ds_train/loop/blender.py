"""`train_conf.max_forgetting`: after training, scores blends of the starting and the tuned weights, and keeps one."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint import blending, damage, forgetting
from ds_train.checkpoint.folder import BLEND, RunFolder
from ds_train.checkpoint.ledger import Blend, BlendCandidate, Scores
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.settings import TrainSettings
from ds_train.data.loaders import Loaders
from ds_train.data.seeds import fingerprint_of
from ds_train.monitoring import summary
from ds_train.utils.log import log, warn_once


class Blender:
    """Makes a trainer's `model.pt.blend`. Its public methods are collective."""

    def __init__(
        self,
        folder: RunFolder,
        settings: TrainSettings,
        loaders: Loaders,
        read_start: Callable[[], Weights],
        metric: str,
        decoding_choices: str,
    ) -> None:
        assert settings.max_forgetting is not None
        self._folder = folder
        self._limit = settings.max_forgetting
        self._metric = metric
        self._read_start = read_start
        sets = [(name, loader.corpus.fingerprint) for name, loader in loaders.validation.items()]
        self._scoring = str((sets, settings.decode_max_utterances, settings.decode_batch_size)) + decoding_choices

    def is_due(self) -> bool:
        made = self._folder.ledger.blend
        if self._folder.ledger.best is None:
            return False
        if made is None or made.fingerprint != self._fingerprint:
            return True
        if made.metric != self._metric or made.limit != self._limit:
            return True
        problem = None
        if distributed.is_master():
            problem = damage.of_tensor_file(self._folder.path / BLEND)
        problem = distributed.from_master(problem)
        if problem:
            warn_once(f"{problem}, and is made again")
        return bool(problem)

    def save(self, score: Callable[[Weights], Scores]) -> None:
        """`score` may raise, to abandon the work. Under another limit alone, nothing is scored again."""
        folder = self._folder
        earlier = folder.ledger.blend
        if earlier and earlier.fingerprint == self._fingerprint:
            trials = earlier.trials
        else:
            trials = tuple(self._try(share, score) for share in blending.SHARES)

        blend = Blend(
            name=BLEND,
            source=self._tuned_name,
            share=forgetting.choose(trials, self._metric, self._limit).share,
            trials=trials,
            metric=self._metric,
            limit=self._limit,
            fingerprint=self._fingerprint,
        )
        with distributed.together():
            if distributed.is_master():
                self._write(blend.share, folder.staging / BLEND)
                folder.commit(folder.draft().updated(blend=blend))
        folder.ledger = distributed.from_master(folder.ledger)

    def _try(self, share: float, score: Callable[[Weights], Scores]) -> BlendCandidate:
        log.info(f"scoring the blend with {share:.0%} of the tuned weights")
        staged = self._folder.staging / f"{BLEND}{share}"
        with distributed.together():
            if distributed.is_master():
                self._write(share, staged)
        with distributed.together():
            weights = load_weights(staged)
        scores = score(weights)

        # A network file system keeps a deleted file in its folder for as long as any rank has it mapped.
        del weights
        distributed.all_gather_object(None)
        if distributed.is_master():
            staged.unlink()
        return BlendCandidate(share=share, scores=scores)

    def _write(self, share: float, path: Path) -> None:
        self._folder.require_whole_weights(self._tuned_name)
        blending.write_blend(self._start, self._folder.path / self._tuned_name, share, path)

    @property
    def _tuned_name(self) -> str:
        name, _ = summary.best_tuned(self._folder.ledger)
        assert name is not None
        return name

    @cached_property
    def _start(self) -> Weights:
        return self._read_start()

    @property
    def _fingerprint(self) -> str:
        """Of all that the trials' scores depend on."""
        return fingerprint_of(str(summary.best_tuned(self._folder.ledger)), self._scoring)
