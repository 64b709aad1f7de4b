"""Everything that a run is made of, before any of it touches the engine or the output folder."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import nn

from ds_train.checkpoint.folder import Assets
from ds_train.checkpoint.ledger import Provenance
from ds_train.checkpoint.weights import LibraryWeights, Weights
from ds_train.config.engine_config import EngineConfig
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.data.loaders import Loaders, TrainingLoader, ValidationLoader
from ds_train.data.plan import Planner
from ds_train.data.seeds import fingerprint_of
from ds_train.engine.optimizers import Optimization
from ds_train.loop.validation import Decoder
from ds_train.model.passes import Pass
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
    read_start: Callable[[], Weights] | None = None  # the weights before any training, for `max_forgetting`
    vocabulary: str = ""  # a fingerprint of the token list
    origins: Origins | None = None  # of its weights; None for a caller's own model
    provenance: Provenance | None = None  # for the README of an export
    weights_may_differ: bool = False  # between ranks, as when a caller has made the model
    auto_batch_size: dict[str, int] = field(default_factory=dict)  # what `auto` came to, under its `batch_type`
    began: float = field(default_factory=time.monotonic)  # `max_hours` counts from here

    @cached_property
    def loaders(self) -> Loaders:
        """Made on first use, which plans the first epoch. That is collective if a user's own sampler plans."""
        if self.data is None:
            return Loaders()
        planner = self.data.planner
        conf = self.settings.dataset_conf
        seed = self.settings.seed
        validation = {}
        for name, corpus in self.data.validation.items():
            validation[name] = ValidationLoader(corpus, planner, conf, seed)
        training = TrainingLoader(self.data.training, planner, conf, seed, self.engine_config.accum_grad)
        return Loaders(training, validation)

    @property
    def splits_batches(self) -> bool:
        """Whether one that runs out of memory is run again in halves. Not if a forward has collectives."""
        synchronizes = any(isinstance(layer, nn.SyncBatchNorm) for layer in self.model.modules())
        if self.engine_config.stage == 3 or synchronizes:
            return False
        return self.settings.train_conf.split_on_oom and self.data is not None

    @property
    def total_steps(self) -> int | None:
        """None where the caller brings the batches."""
        if self.loaders.training is None:
            return None
        return self.settings.train_conf.total_steps(self.loaders.training.steps_per_epoch)

    @property
    def fingerprints(self) -> Fingerprints:
        plan = ""
        if self.loaders.training:
            plan = self.loaders.training.fingerprint
        validation = ""
        if self.loaders.validation:
            ranking_set = next(iter(self.loaders.validation.values()))
            validation = fingerprint_of(ranking_set.corpus.fingerprint)
        return Fingerprints(plan, validation, self.vocabulary)

    @property
    def former_fingerprints(self) -> Fingerprints:
        """What an earlier release stored for the same data."""
        former = self.fingerprints
        if self.loaders.training:
            former = replace(former, plan=self.loaders.training.former_fingerprint)
        if self.loaders.validation:
            ranking_set = next(iter(self.loaders.validation.values()))
            former = replace(former, validation=fingerprint_of(ranking_set.corpus.former_fingerprint))
        return former
