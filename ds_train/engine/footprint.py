"""Estimates the device memory that an engine needs beside activations. benchmarks/sharding.py checks it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from deepspeed.runtime.zero.linear import zero3_linear_wrap
from torch import nn

from ds_train import distributed
from ds_train.config.engine_config import EngineConfig
from ds_train.engine.deepspeed_config import bucket_size, gathering_limits, sub_group_size
from ds_train.model.memory import FP32_BYTES, bytes_per_element, estimate_state
from ds_train.model.parameters import count_parameters
from ds_train.model.precision import Precision
from ds_train.utils.patching import Patches


@dataclass(frozen=True)
class Footprint:
    """The bytes that a device holds in each phase of a step. Each figure includes the weights."""

    at_rest: float  # between steps, as in validation
    in_backward: float
    in_step: float
    keeps_gradients: bool = False  # whole gradients pile up during backward, on top of `in_backward`


def footprint_of(model: nn.Module, config: EngineConfig, precision: Precision, moments: int) -> Footprint:
    """Estimate one rank's bytes of device memory, without activations, at rest, in backward and in the optimizer step.

    `moments` is how many numbers the optimizer keeps for each weight.
    """
    ranks = distributed.world_size()
    state = estimate_state(model, precision, stage=config.stage, ranks=ranks, offloads=config.offloads, moments=moments)
    element = bytes_per_element(precision)
    bucket = bucket_size(config, model) * element
    at_rest = state.weights * (not config.offloads_weights) + state.optimizer
    accumulates = config.accum_grad > 1
    fp32_copies = FP32_BYTES / element if precision.half_weights else 0  # of the gradients, for the optimizer

    if config.stage == 0:
        buffers = bucket if ranks > 1 else 0
        in_backward = at_rest + buffers + state.gradients * accumulates
        in_step = at_rest + buffers + state.gradients * (1 + fp32_copies)
        return Footprint(at_rest, in_backward, in_step, keeps_gradients=not accumulates)

    if config.stage == 3:
        return _at_stage_3(model, config, at_rest + bucket + state.gradients * (not config.offloads), element)

    own_part = state.gradients if config.stage == 2 else state.gradients / ranks
    if config.offloads:
        own_part = 0
    buffers = bucket * (2 + bool(config.zero_options.get("overlap_comm")))
    earlier_batches = 0.0
    if accumulates:
        earlier_batches = own_part if config.stage == 2 else state.gradients
    in_backward = at_rest + buffers + own_part + earlier_batches
    return Footprint(at_rest, in_backward, in_step=at_rest + own_part * (2 + fp32_copies))


def _at_stage_3(model: nn.Module, config: EngineConfig, shards: float, element: int) -> Footprint:
    """Return the `Footprint` at ZeRO stage 3, given the bytes of this rank's part of the training state."""
    limits = gathering_limits(config, model)
    sizes = [parameter.numel() for parameter in model.parameters()]
    persistent = sum(size for size in sizes if size <= limits["stage3_param_persistence_threshold"])
    gathered = min(max(limits["stage3_max_live_parameters"], *sizes), count_parameters(model) - persistent)
    copied_to_be_sent = bucket_size(config, model)

    at_rest = shards + persistent * element
    in_backward = at_rest + (gathered + copied_to_be_sent) * element
    stepped_at_once = min(sub_group_size(config, model), sum(sizes) / distributed.world_size())
    return Footprint(at_rest, in_backward, in_step=at_rest + stepped_at_once * FP32_BYTES)


@contextmanager
def linear_layers_of_stage_3() -> Iterator[None]:
    """Use stage 3's linear function inside the block, for a memory probe without an engine.

    Unlike torch's own, it keeps no half-precision copy of the weights under autocast.
    """
    with Patches() as patches:
        patches.replace(nn.functional, "linear", zero3_linear_wrap)
        yield
