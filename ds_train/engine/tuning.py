"""Trades that a recipe can ask for: rounding for speed (`fast`), and speed for memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torch import nn

from ds_train.config.settings import TrainSettings
from ds_train.config.zero import EngineConfig, Precision
from ds_train.engine import runtime
from ds_train.engine.fast_layers import faster_forward
from ds_train.engine.forwards import replaced_forward
from ds_train.engine.recompute import recomputing
from ds_train.log import log


@contextmanager
def tuned(model: nn.Module, config: EngineConfig, settings: TrainSettings) -> Iterator[EngineConfig]:
    with ExitStack() as stack:
        if settings.fast:
            choices = _faster_layers(model, stack)
            if config.precision is Precision.FP32 and runtime.has_fast_bf16():
                config = replace(config, precision=Precision.BF16)
                choices.append("bf16 autocast")
            elif config.precision is Precision.FP32:
                choices.append("no bf16, for which this device has no instructions")
            log.info(f"fast: {'; '.join(choices)}")
        if settings.activation_checkpointing:
            stack.enter_context(recomputing(model))
        yield config


def _faster_layers(model: nn.Module, stack: ExitStack) -> list[str]:
    choices = []
    for layer in model.modules():
        if "forward" not in vars(layer) and (found := faster_forward(layer, on_cpu=runtime.is_cpu())):
            forward, choice = found
            stack.enter_context(replaced_forward(layer, forward))
            choices.append(choice)
    return list(dict.fromkeys(choices))
