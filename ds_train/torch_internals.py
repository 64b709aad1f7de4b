"""Every private name of torch that ds_train relies on. tests/test_private_names.py checks each of them."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from ds_train import patching

AnyConvolution = _ConvNd
NormWithStatistics = _NormBase  # BatchNorm and InstanceNorm
DispatchMode = TorchDispatchMode

# In a GradScaler's state: the steps taken since the scale last changed.
GROWTH_TRACKER = "_growth_tracker"


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def cpu_has_fp16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def multiply_all(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    """In place, with a few kernel launches however many tensors there are."""
    torch._foreach_mul_(list(tensors), factor)


def is_in_this_backward(parameter: nn.Parameter) -> bool:
    """For a hook: whether the backward that is running has this parameter in its graph."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    return torch._C._will_engine_execute_node(node)


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers, not a copy. Unlike `named_buffers`, it also lists those that are None."""
    return module._buffers


def reset_parameter_table(module: nn.Module) -> None:
    """ZeRO stage 3 swaps the table for a subclass that gathers each parameter on access."""
    patching.replace(module, "_parameters", dict(module._parameters.items()))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper may never have run torch's constructor, and then has no such tables."""
    return any(getattr(optimizer, table, None) for table in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"))


def set_group_timeout(group: torch.distributed.ProcessGroup, timeout: timedelta) -> None:
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)


def stop_reducing_gradients(model: DistributedDataParallel) -> None:
    model._remove_autograd_hooks()


def stop_workers(loader_iterator: Any) -> None:
    """End a DataLoader's worker processes now, and not when its iterator is collected."""
    loader_iterator._shutdown_workers()
    for worker in loader_iterator._workers:
        worker.kill()  # one that is stuck ignores the SIGTERM that torch sends
