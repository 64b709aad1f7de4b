"""Trades that a recipe can ask for: rounding for speed, and speed for memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from ds_train.config.settings import TrainSettings
from ds_train.config.zero import EngineConfig
from ds_train.engine.recompute import recomputing


@contextmanager
def tuned(model: nn.Module, config: EngineConfig, settings: TrainSettings) -> Iterator[EngineConfig]:
    with ExitStack() as stack:
        if settings.activation_checkpointing:
            stack.enter_context(recomputing(model))
        yield config
