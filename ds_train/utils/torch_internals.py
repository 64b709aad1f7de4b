"""Every private name of torch that ds_train relies on. tests/test_private_names.py checks each of them."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from ds_train.utils import patching

AnyConvolution = _ConvNd
NormWithStatistics = _NormBase  # BatchNorm and InstanceNorm
DispatchMode = TorchDispatchMode

# In a GradScaler's state: the steps taken since the scale last changed.
GROWTH_TRACKER = "_growth_tracker"


def cpu_has_bf16() -> bool:
    """Return whether the CPU has instructions for bfloat16."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def cpu_has_fp16() -> bool:
    """Return whether the CPU has instructions for float16."""
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def version_of(tensor: torch.Tensor) -> int:
    """Return a tensor's version counter. It grows with each write to the tensor or a view, except through `.data`."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this one is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def multiply_all(tensors: Sequence[torch.Tensor], factor: float) -> None:
    """Multiply the tensors by a factor in place, with only a few kernel launches."""
    torch._foreach_mul_(list(tensors), factor)


def compiling_for_any_shape(most_variants: int) -> ExitStack:
    """Configure torch.compile for inputs of varying size, and return the stack that undoes this when closed.

    A function is compiled at most `most_variants` times. If this version of torch allows, the backward is compiled
    together with the forward, so that any failure shows in the forward.
    """
    # Not at the top: they take seconds to import.
    import torch._dynamo.config
    import torch._functorch.config
    import torch._inductor.lowering
    import torch.fx.experimental._config

    stack = ExitStack()
    stack.enter_context(torch._dynamo.config.patch(cache_size_limit=most_variants, specialize_float=True))
    shapes: Any = torch.fx.experimental._config
    stack.enter_context(shapes.patch(use_duck_shape=False))  # sizes may be equal by chance
    if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):  # newer than the oldest torch allowed
        stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
    if hasattr(torch._inductor.lowering, "force_fallback"):
        # torch 2.13's own way with a convolution's backward fixes the sizes, and so compiles again for each length.
        stack.enter_context(torch._inductor.lowering.force_fallback(torch.ops.aten.convolution_backward.default))
    return stack


def compile_error() -> type[Exception]:
    """Return the class of the errors that torch.compile raises."""
    return torch._dynamo.exc.TorchDynamoException


def default_compile_cache_to(folder: Path) -> None:
    """Keep torch.compile's cache in this folder, unless the user has chosen another.

    torch's default is under /tmp, and importing DeepSpeed has already written that default into the environment
    variable.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)


def is_in_this_backward(parameter: nn.Parameter) -> bool:
    """Return whether the backward that is running has this parameter in its graph. Call it from a hook."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    return torch._C._will_engine_execute_node(node)


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the module's own dict of buffers, not a copy. Unlike `named_buffers`, it lists those that are None."""
    return module._buffers


def reset_parameter_table(module: nn.Module) -> None:
    """Make the module's dict of parameters a plain dict again.

    ZeRO stage 3 replaces it with a subclass that gathers each parameter on access.
    """
    patching.replace(module, "_parameters", dict(module._parameters.items()))


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether hooks are registered on the optimizer's step.

    A wrapper that never ran torch's constructor has none.
    """
    return any(getattr(optimizer, table, None) for table in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"))


def set_group_timeout(group: torch.distributed.ProcessGroup, timeout: timedelta) -> None:
    """Change how long the collectives of an existing process group wait before they fail."""
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)


def stop_reducing_gradients(model: DistributedDataParallel) -> None:
    """Remove the hooks with which a DistributedDataParallel wrapper averages gradients."""
    model._remove_autograd_hooks()


def stop_workers(loader_iterator: Any) -> None:
    """End a DataLoader's worker processes now, and not when its iterator is collected."""
    loader_iterator._shutdown_workers()
    for worker in loader_iterator._workers:
        worker.kill()  # one that is stuck ignores the SIGTERM that torch sends
