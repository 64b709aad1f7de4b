"""Stage 3 without the whole model on a device, and without a collective for every tensor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import keep_in_fp32
from deepspeed.runtime.zero import stage3
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

from ds_train import distributed
from ds_train.utils import patching

_PREFETCHED = "_PartitionedParameterCoordinator__prefetch_bucket_sz"
_GATHERED = "_PartitionedParameterCoordinator__n_available_params"
_MOST_GATHERED = "_PartitionedParameterCoordinator__max_n_available_params"


def shard_rank_0s_weights(
    model: nn.Module, config: dict[str, Any], device: torch.device, half: torch.dtype | None
) -> dict[nn.Parameter, torch.Tensor]:
    """Collective. One parameter at a time goes to the device, is sent to the other ranks, and is cut into shards.

    With `half` weights, returns this rank's exact part of each trained parameter, on the host.
    """
    kept_in_fp32 = _kept_in_fp32(model, config, half)
    exact_parts = {}
    first: Any = None
    for parameter in model.parameters():
        parameter.data = _on_device(parameter.data, device)
        if half and parameter.requires_grad:
            dist.broadcast(parameter.data, src=0)
            exact_parts[parameter] = _own_part(parameter.data).to("cpu", copy=True)
        if half and parameter.is_floating_point() and parameter not in kept_in_fp32:
            parameter.data = parameter.data.to(half)

        if first is None:
            first = parameter
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=config, dtype=half)
        else:
            first.convert_to_zero_parameters(param_list=[parameter])

    # DeepSpeed moves nothing of a model that comes in shards.
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))
    return exact_parts


def _on_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    if distributed.is_master():
        return values.to(device).contiguous()
    return torch.empty(values.shape, dtype=values.dtype, device=device)


def _own_part(values: torch.Tensor) -> torch.Tensor:
    count = -(-values.numel() // distributed.world_size())
    start = count * distributed.rank()
    return values.flatten()[start : start + count]


def _kept_in_fp32(model: nn.Module, config: dict[str, Any], half: torch.dtype | None) -> set[torch.Tensor]:
    """A Hugging Face model may name such parameters. DeepSpeed can keep them so unless it offloads the weights."""
    pattern = keep_in_fp32.keep_in_fp32_pattern(model, None, half)
    offload = config["zero_optimization"].get("offload_param") or {}
    if pattern is None or offload.get("device", "none") != "none":
        return set()
    return {tensor for _, tensor, _ in keep_in_fp32.tensors_to_keep_in_fp32(model, pattern)}


class _HooksWhereWeightsAre(DeepSpeedZeRoOffload):
    def _register_deepspeed_module(self, module: Any, *args: Any, **kwargs: Any) -> None:
        if any(each.ds_external_parameters() or list(each.parameters(recurse=False)) for each in module.modules()):
            super()._register_deepspeed_module(module, *args, **kwargs)


@contextmanager
def hooks_only_where_weights_are() -> Iterator[None]:
    """For an engine that starts in this block.

    DeepSpeed traces the modules that run, and hangs once two ranks' traces differ. A module without weights may well
    run on one rank alone: FunASR's models all share one ReLU, so even decoding with a copy would enter the trace.
    """
    with patching.Patches() as patches:
        patches.replace(stage3, "DeepSpeedZeRoOffload", _HooksWhereWeightsAre)
        yield


def gather_in_buckets(engine: Any, patches: patching.Patches) -> None:
    zero = engine.optimizer
    if zero.persistent_parameters:  # the small ones, which stay whole, and are gathered after each step
        patches.wrap(zero.persistent_parameters[0], "all_gather", _gather_together)

    coordinator = zero.parameter_offload.get_param_coordinator()
    bucket_size = min(getattr(coordinator, _PREFETCHED), getattr(coordinator, _MOST_GATHERED))

    def fetch(fetch_sub_module: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # DeepSpeed prefetches whenever there is any room, and so one tensor for each that it lets go of.
        room = getattr(coordinator, _MOST_GATHERED) - getattr(coordinator, _GATHERED)
        setattr(coordinator, _PREFETCHED, bucket_size if room >= bucket_size else 0)
        fetch_sub_module(*args, **kwargs)

    patches.wrap(coordinator, "fetch_sub_module", fetch)


def _gather_together(all_gather: Callable[..., Any], param_list: list[Any] | None = None, **options: Any) -> Any:
    if not param_list or options:
        return all_gather(param_list, **options)
    absent = [parameter for parameter in param_list if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE]
    return param_list[0].all_gather_coalesced(absent).wait()
