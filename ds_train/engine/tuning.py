"""Trades that a recipe can ask for: rounding for speed, and speed for memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ds_train.config.settings import TrainSettings
from ds_train.config.zero import EngineConfig


@contextmanager
def tuned(model: nn.Module, config: EngineConfig, settings: TrainSettings) -> Iterator[EngineConfig]:
    yield config
