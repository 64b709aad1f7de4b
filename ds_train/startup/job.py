"""Everything that a run is made of, before any of it touches the engine or the output folder."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ds_train.checkpoint.folder import Assets
from ds_train.checkpoint.ledger import Provenance, SettingsRecord
from ds_train.checkpoint.weights import LibraryWeights, Weights
from ds_train.config.engine_config import EngineConfig
from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.data.loaders import Loaders, TrainingLoader, ValidationLoader
from ds_train.data.plan import Planner
from ds_train.data.seeds import fingerprint_of
from ds_train.engine.optim.optimizers import Optimization
from ds_train.loop.validation import Decoder
from ds_train.model.passes import Pass
from ds_train.resume.identity import Identity, decoding_fingerprint
from ds_train.resume.origins import Origins
from ds_train.resume.state import Fingerprints


@dataclass(frozen=True)
class Data:
    """What a job trains and validates on, and how that is cut into batches."""

    training: Corpus
    validation: dict[str, Corpus]  # checkpoints are compared on the first set
    planner: Planner
    pads_to_longest: bool = True  # as opposed to a fixed length, which no sorting could shorten


@dataclass(frozen=True)
class Job:
    """What `open_trainer` needs. It is the same for a recipe and for a caller's own model."""

    model: nn.Module
    settings: Settings
    engine_config: EngineConfig
    optimization: Optimization
    data: Data | None = None  # None where the caller brings the batches
    passes: Sequence[Pass] = ()  # that the model needs
    fast_passes: Sequence[Pass] = ()  # for `train_conf.fast`, beside those for torch's own layers
    decoder: Decoder | None = None  # for error rates in validation
    assets: Assets = field(default_factory=dict)  # files for the output folder
    library_weights: LibraryWeights | None = None  # where the model's library cannot read model.pt
    read_start: Callable[[], Weights] | None = None  # the weights before any training, while they can be had
    blend_metric: str = "cer"  # the error rate by which `max_forgetting` chooses
    record: SettingsRecord | None = None  # None where the caller brings the batches
    run_defining_settings: Callable[[Recipe], dict[str, Any]] = lambda _: {}  # as in `SpeechModel`
    vocabulary: str = ""  # a fingerprint of the token list
    origins: Origins | None = None  # of its weights; None for a caller's own model
    provenance: Provenance | None = None  # for the README of an export
    weights_may_differ: bool = False  # between ranks, as when a caller has made the model
    has_callers_optimizer: bool = False  # then `record` cannot hold its options, and the engine compares them
    auto_batch_size: dict[str, int] = field(default_factory=dict)  # what `auto` came to, under its `batch_type`
    began: float = field(default_factory=time.monotonic)  # `max_hours` counts from here

    @property
    def splits_batches(self) -> bool:
        """Whether one that runs out of memory is run again in halves. Not if a forward has collectives."""
        synchronizes = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.model.modules())
        if self.engine_config.stage == 3 or synchronizes:
            return False
        return self.settings.train_conf.split_on_oom and self.data is not None

    def decoding_choices(self, corpus: Corpus) -> str:
        """Return a fingerprint of how the decoder decodes and scores a validation set. It is empty without a decoder."""
        return self.decoder.fingerprint(corpus) if self.decoder else ""


@dataclass(frozen=True, kw_only=True)
class PlannedJob(Job):
    """A job whose batches have been planned by `plan_batches`."""

    loaders: Loaders
    fingerprints: Fingerprints

    @property
    def total_steps(self) -> int | None:
        """The optimizer steps of the whole run, or None if the caller supplies the batches."""
        if self.loaders.training is None:
            return None
        return self.settings.train_conf.total_steps(self.loaders.training.steps_per_epoch)

    @property
    def identity(self) -> Identity:
        """What a checkpoint is compared with when the job resumes from it."""
        utterances = self.provenance.utterances if self.provenance else 0
        return Identity(
            self.settings, self.loaders, self.fingerprints, self.record, self.run_defining_settings, utterances
        )


def plan_batches(job: Job) -> PlannedJob:
    """Plan the batches of the first epoch and of validation, and return the job with its loaders and fingerprints.

    All ranks must call it, because a user's own sampler plans on all of them together.
    """
    loaders = _make_loaders(job)
    return PlannedJob(**vars(job), loaders=loaders, fingerprints=_fingerprints(job, loaders))


def _make_loaders(job: Job) -> Loaders:
    if job.data is None:
        return Loaders()
    planner, conf, seed = job.data.planner, job.settings.dataset_conf, job.settings.seed
    validation = {name: ValidationLoader(corpus, planner, conf, seed) for name, corpus in job.data.validation.items()}
    training = TrainingLoader(job.data.training, planner, conf, seed, job.engine_config.accum_grad)
    return Loaders(training, validation)


def _fingerprints(job: Job, loaders: Loaders) -> Fingerprints:
    """Hash the batch plan, the validation sets, the decoding settings and the token list."""
    plan = loaders.training.fingerprint if loaders.training else ""
    if not loaders.validation:
        return Fingerprints(plan, vocabulary=job.vocabulary)
    (_, ranking_set), *others = ((name, loader.corpus) for name, loader in loaders.validation.items())
    other_sets = [(name, corpus.contents_fingerprint, corpus.size) for name, corpus in others]
    decoding = ""
    if job.decoder:
        max_utterances = job.settings.train_conf.decode_max_utterances
        decoding = decoding_fingerprint(ranking_set, max_utterances, job.decoding_choices(ranking_set))
    return Fingerprints(
        plan=plan,
        validation=fingerprint_of(ranking_set.contents_fingerprint, ranking_set.size),
        vocabulary=job.vocabulary,
        decoding=decoding,
        other_sets=fingerprint_of(other_sets) if others else "",
    )
