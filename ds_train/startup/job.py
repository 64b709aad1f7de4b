"""Holds everything that a run is made of, before the engine starts or the output folder is touched."""

import time
from collections.abc import Callable, Mapping, Sequence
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
from ds_train.model.graphs.stacks import FindStacks
from ds_train.model.passes import Pass
from ds_train.resume.identity import Identity, decoding_fingerprint
from ds_train.resume.origins import Origins
from ds_train.resume.state import Fingerprints


@dataclass(frozen=True)
class Data:
    """A job's training and validation sets, and the planner that cuts them into batches."""

    training: Corpus
    validation: dict[str, Corpus]  # checkpoints are compared on the first set
    planner: Planner
    pads_to_longest: bool = True  # False if clips are padded to a fixed length, where sorting saves nothing
    listings: Mapping[str, str] = field(
        default_factory=dict
    )  # texts about the data for the output folder, by file name


@dataclass(frozen=True)
class Job:
    """The model, data and settings that `open_trainer` needs, whether from a recipe or from a caller's objects."""

    model: nn.Module
    settings: Settings
    engine_config: EngineConfig
    optimization: Optimization
    data: Data | None = None  # None if the caller supplies the batches
    passes: Sequence[Pass] = ()  # changes to the model that it needs in order to train
    fast_passes: Sequence[Pass] = ()  # changes for speed that affect only rounding
    find_stacks: FindStacks | None = None  # None if CUDA graphs cannot replay this kind of model
    decoder: Decoder | None = None  # for error rates in validation
    assets: Assets = field(default_factory=dict)  # files for the output folder
    library_weights: LibraryWeights | None = None  # set if the model's library cannot read model.pt
    read_start: Callable[[], Weights] | None = None  # reads the starting weights, if they are still available
    blend_metric: str = "cer"  # the error rate by which `max_forgetting` chooses a blend
    record: SettingsRecord | None = None  # None if the caller supplies the batches
    run_defining_settings: Callable[[Recipe], dict[str, Any]] = lambda _: {}  # as in `SpeechModel`
    vocabulary: str = ""  # a fingerprint of the token list
    origins: Origins | None = None  # where the weights came from; None for a caller's own model
    provenance: Provenance | None = None  # for the README of an export
    weights_may_differ: bool = False  # between ranks, as when the caller built the model
    has_callers_optimizer: bool = False  # then `record` cannot hold its options, and the engine compares them
    auto_batch_size: dict[str, int] = field(default_factory=dict)  # the result of `auto`, by `batch_type`
    fast_by_default: bool = True  # False if it resumes a run that began before that was so
    began: float = field(default_factory=time.monotonic)  # `max_hours` counts from here

    @property
    def splits_batches(self) -> bool:
        """Whether a batch that runs out of memory is run again in halves.

        That needs `train_conf.split_on_oom`, and batches that the caller does not supply. It is not possible if the
        forward pass has collectives, as with ZeRO stage 3 or SyncBatchNorm.
        """
        synchronizes = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.model.modules())
        if self.engine_config.stage == 3 or synchronizes:
            return False
        return self.settings.train_conf.split_on_oom and self.data is not None

    def decoding_choices(self, corpus: Corpus) -> str:
        """Return a fingerprint of how the decoder decodes and scores a validation set, or "" without a decoder."""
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
        """The settings and fingerprints that are compared with a checkpoint's when the job resumes."""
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
    """Return the training and validation loaders with their batches planned, or empty `Loaders` without `job.data`."""
    if job.data is None:
        return Loaders()
    planner, conf, seed = job.data.planner, job.settings.dataset_conf, job.settings.seed
    validation = {name: ValidationLoader(corpus, planner, conf, seed) for name, corpus in job.data.validation.items()}
    training = TrainingLoader(job.data.training, planner, conf, seed, job.engine_config.accum_grad)
    return Loaders(training, validation)


def _fingerprints(job: Job, loaders: Loaders) -> Fingerprints:
    """Return separate hashes of the batch plan, the validation sets, the decoding settings and the token list."""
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
