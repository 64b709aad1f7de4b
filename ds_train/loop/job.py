"""Everything that a run is made of, before any of it touches the engine or the output folder."""

from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from ds_train.checkpoint.folder import Assets
from ds_train.config.settings import Settings
from ds_train.config.zero import EngineConfig
from ds_train.data.corpus import Corpus
from ds_train.data.feed import Feeds, Planning, TrainingFeed, ValidationFeed
from ds_train.data.seeds import derive
from ds_train.engine.optimizers import Optimization
from ds_train.loop.decoding import Transcriber
from ds_train.loop.state import Fingerprints


@dataclass(frozen=True)
class Data:
    training: Corpus
    validation: dict[str, Corpus]
    planner: Planning


@dataclass(frozen=True)
class Job:
    model: nn.Module
    settings: Settings
    engine: EngineConfig
    optimization: Optimization
    data: Data | None = None  # None where the caller brings the batches
    assets: Assets = field(default_factory=dict)
    vocabulary: str = ""  # a fingerprint of the token list
    transcriber: Transcriber | None = None
    starts_trained: bool = False

    @cached_property
    def feeds(self) -> Feeds:
        """Collective, where a user's own sampler plans."""
        if self.data is None:
            return Feeds()
        shared = (self.data.planner, self.settings.dataset_conf, self.settings.seed)
        validation = {name: ValidationFeed(corpus, *shared) for name, corpus in self.data.validation.items()}
        return Feeds(TrainingFeed(self.data.training, *shared, self.engine.accum_grad), validation)

    @property
    def total_steps(self) -> int:
        return self.feeds.training.steps_per_epoch * self.settings.train_conf.max_epoch if self.feeds.training else 0

    @property
    def fingerprints(self) -> Fingerprints:
        ranking = [f"{derive(feed.corpus.fingerprint):08x}" for feed in self.feeds.validation.values()]
        plan = self.feeds.training.fingerprint if self.feeds.training else ""
        return Fingerprints(plan, next(iter(ranking), ""), self.vocabulary)
