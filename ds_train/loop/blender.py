"""Scores blends of the starting and the tuned weights for `train_conf.max_forgetting`, and saves the best one."""

from collections.abc import Callable, Collection
from functools import cached_property
from itertools import islice
from pathlib import Path

from ds_train import distributed
from ds_train.checkpoint import blending, forgetting
from ds_train.checkpoint.folder import BLEND, RunFolder
from ds_train.checkpoint.ledger import Blend, BlendCandidate, Scores
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.settings import TrainSettings
from ds_train.data.loaders import Loaders
from ds_train.data.seeds import fingerprint_of
from ds_train.loop.saving import must_be_remade
from ds_train.metrics.stats import was_decoded
from ds_train.monitoring import summary
from ds_train.utils.log import log

Score = Callable[[Weights, Collection[str]], Scores]  # scores weights on all validation sets but the named ones


class Blender:
    """Makes `model.pt.blend` after training. All ranks must call its public methods."""

    def __init__(
        self,
        folder: RunFolder,
        settings: TrainSettings,
        loaders: Loaders,
        read_start: Callable[[], Weights],
        metric: str,
        decoding_choices: str,
        *,
        decodes_start_alike: bool,
    ) -> None:
        assert settings.max_forgetting is not None
        self._folder = folder
        self._limit = settings.max_forgetting
        self._metric = metric
        self._read_start = read_start
        self._decodes_start_alike = decodes_start_alike
        self._set_names = list(loaders.validation)
        sets = [(name, loader.corpus.fingerprint) for name, loader in loaders.validation.items()]
        self._scoring = str((sets, settings.decode_max_utterances, settings.decode_batch_size)) + decoding_choices

    def is_due(self) -> bool:
        """Return whether model.pt.blend is missing, out of date or damaged. False if there is no checkpoint yet."""
        made = self._folder.ledger.blend
        if self._folder.ledger.best is None:
            return False
        if made is None or made.fingerprint != self._fingerprint:
            return True
        if made.metric != self._metric or made.limit != self._limit:
            return True
        return must_be_remade(self._folder.path / BLEND)

    def save(self, score: Score) -> None:
        """Score blends of the starting and the tuned weights, and commit the chosen one as `model.pt.blend`.

        The stored scores are reused unless the tuned weights, the validation sets or the decoding settings have
        changed. `score` may raise to cancel the work.
        """
        folder = self._folder
        earlier = folder.ledger.blend
        if earlier and earlier.fingerprint == self._fingerprint:
            candidates = earlier.trials
        else:
            candidates = tuple(self._score_candidate(share, score) for share in blending.SHARES)

        blend = Blend(
            name=BLEND,
            source=self._tuned_name,
            share=forgetting.choose(candidates, self._metric, self._limit).share,
            trials=candidates,
            metric=self._metric,
            limit=self._limit,
            fingerprint=self._fingerprint,
        )
        with distributed.together():
            if distributed.is_master():
                self._write(blend.share, folder.staging / BLEND)
                folder.commit(folder.draft().updated(blend=blend))
        folder.ledger = distributed.from_master(folder.ledger)

    def _score_candidate(self, share: float, score: Score) -> BlendCandidate:
        """Return the blend with this share of the tuned weights as a scored candidate, using a temporary file."""
        known = self._known_scores(share)
        if len(known) == len(self._set_names):
            return BlendCandidate(share=share, scores=known)
        log.info(f"scoring the blend with {share:.0%} of the tuned weights")
        staged = self._folder.staging / f"{BLEND}{share}"
        with distributed.together():
            if distributed.is_master():
                self._write(share, staged)
        with distributed.together():
            weights = load_weights(staged)
        scores = known | score(weights, known)

        # A network file system keeps a deleted file in its folder for as long as any rank has it mapped.
        del weights
        distributed.all_gather_object(None)  # a barrier
        if distributed.is_master():
            staged.unlink()
        return BlendCandidate(share=share, scores={name: scores[name] for name in self._set_names})

    def _known_scores(self, share: float) -> Scores:
        """Return the ledger's scores of a blend that is just the start or the tuned weights, and otherwise {}.

        They may lack sets that were added later. Outdated scores have been replaced or removed by now.
        """
        ledger = self._folder.ledger
        scores: Scores = {}
        if share == 0 and self._decodes_start_alike:
            scores = ledger.start_scores
        elif share == 1:
            _, scores = summary.best_tuned(ledger)
        if not ledger.other_sets:  # nothing tells which data any other sets had
            scores = dict(islice(scores.items(), 1))
        # Only the first set's data is known by its place. The fingerprint of the others includes their names.
        is_same_order = list(scores) == self._set_names[: len(scores)]
        return {name: stats for name, stats in scores.items() if is_same_order and was_decoded(stats)}

    def _write(self, share: float, path: Path) -> None:
        """Write to `path` a blend of `share` times the tuned weights and `1 - share` times the starting weights."""
        self._folder.require_intact_weights(self._tuned_name)
        blending.write_blend(self._start_weights, self._folder.path / self._tuned_name, share, path)

    @property
    def _tuned_name(self) -> str:
        """The name of the best weight file that is not a blend."""
        name, _ = summary.best_tuned(self._folder.ledger)
        assert name is not None
        return name

    @cached_property
    def _start_weights(self) -> Weights:
        """The weights that the run started from."""
        return self._read_start()

    @property
    def _fingerprint(self) -> str:
        """A hash of everything that the candidates' scores depend on."""
        return fingerprint_of(str(summary.best_tuned(self._folder.ledger)), self._scoring)
