"""Sets up ZeRO stage 3 without putting the whole model on a device, and without a collective for every tensor."""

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
    """Distribute rank 0's weights as stage 3 shards, one parameter at a time, and move the buffers to the device.

    With `half` weights, return this rank's exact fp32 part of each trained parameter, on the CPU, and otherwise an
    empty dict. All ranks must call it.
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
    """Return rank 0's values on its device. Other ranks get an empty tensor there, to receive them."""
    if distributed.is_master():
        return values.to(device).contiguous()
    return torch.empty(values.shape, dtype=values.dtype, device=device)


def _own_part(values: torch.Tensor) -> torch.Tensor:
    """Return this rank's slice of the flattened values."""
    count = -(-values.numel() // distributed.world_size())
    start = count * distributed.rank()
    return values.flatten()[start : start + count]


def _kept_in_fp32(model: nn.Module, config: dict[str, Any], half: torch.dtype | None) -> set[torch.Tensor]:
    """Return the parameters that a Hugging Face model asks to keep in fp32.

    With offloaded weights there are none, because DeepSpeed cannot do it there.
    """
    pattern = keep_in_fp32.keep_in_fp32_pattern(model, None, half)
    offload = config["zero_optimization"].get("offload_param") or {}
    if pattern is None or offload.get("device", "none") != "none":
        return set()
    return {tensor for _, tensor, _ in keep_in_fp32.tensors_to_keep_in_fp32(model, pattern)}


class _HooksWhereWeightsAre(DeepSpeedZeRoOffload):
    """DeepSpeed's stage 3 hooks, left off the modules that have no parameters."""

    def _register_deepspeed_module(self, module: Any, *args: Any, **kwargs: Any) -> None:
        """Install stage 3's hooks on a module, unless it has no parameters within it."""
        if any(each.ds_external_parameters() or list(each.parameters(recurse=False)) for each in module.modules()):
            super()._register_deepspeed_module(module, *args, **kwargs)


@contextmanager
def hooks_only_where_weights_are() -> Iterator[None]:
    """Make an engine that starts in this block hook only the modules that have parameters.

    DeepSpeed traces the modules that run, and hangs once two ranks' traces differ. A module without parameters may run
    on one rank alone: FunASR's models all share one ReLU, so even decoding with a copy would enter the trace.
    """
    with patching.Patches() as patches:
        patches.replace(stage3, "DeepSpeedZeRoOffload", _HooksWhereWeightsAre)
        yield


def gather_in_buckets(engine: Any, patches: patching.Patches) -> None:
    """Make stage 3 gather many parameters in each collective, where DeepSpeed would gather them one by one."""
    zero = engine.optimizer
    if zero.persistent_parameters:  # the small ones, which stay whole, and are gathered after each step
        patches.wrap(zero.persistent_parameters[0], "all_gather", _gather_together)

    coordinator = zero.parameter_offload.get_param_coordinator()
    bucket_size = min(getattr(coordinator, _PREFETCHED), getattr(coordinator, _MOST_GATHERED))

    def fetch(fetch_sub_module: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Fetch a module's parameters, and prefetch only if there is room for a whole bucket."""
        # DeepSpeed prefetches whenever there is any room, and so one tensor for each that it lets go of.
        room = getattr(coordinator, _MOST_GATHERED) - getattr(coordinator, _GATHERED)
        setattr(coordinator, _PREFETCHED, bucket_size if room >= bucket_size else 0)
        fetch_sub_module(*args, **kwargs)

    patches.wrap(coordinator, "fetch_sub_module", fetch)


def _gather_together(all_gather: Callable[..., Any], param_list: list[Any] | None = None, **options: Any) -> Any:
    """Gather those of the listed parameters that are not whole yet, in one collective."""
    if not param_list or options:
        return all_gather(param_list, **options)
    absent = [parameter for parameter in param_list if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE]
    return param_list[0].all_gather_coalesced(absent).wait()
