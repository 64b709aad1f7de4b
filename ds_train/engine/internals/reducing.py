"""Lets our gate decide when gradients are averaged, in place of DeepSpeed's hooks, at stages 0 to 2."""

from typing import Any

from torch import nn

from ds_train import distributed
from ds_train.engine.gradients.buckets import BucketReducer
from ds_train.engine.gradients.gate import Reducer
from ds_train.utils import patching

_SETS_OF_OFFLOADED_GRADIENTS = (
    "_offload_accumulated_param_ids",
    "_offload_partition_only_param_ids",
    "_offload_unpublished_param_ids",
)


def take_over(engine: Any, bucket_size: int) -> Reducer | None:
    """Turn off DeepSpeed's own averaging of gradients, and return the `Reducer` that does it instead.

    Return None for a single rank at stage 0, which has nothing to average. `bucket_size` is for stage 0.
    """
    patching.replace(engine, "enable_backward_allreduce", False)
    if engine.zero_optimization_stage() > 0:
        for hook in engine.optimizer._grad_acc_hooks:
            hook.remove()
        return ZeroReducer(engine.optimizer)
    if distributed.world_size() == 1:
        return None
    return BucketReducer(engine.data_parallel_group, bucket_size, engine.communication_data_type)


class ZeroReducer:
    """A `Reducer` for stages 1 and 2: DeepSpeed's own buckets, after which each rank keeps its part of the average."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero
        self._groups = {parameter: number for number, group in enumerate(zero.bit16_groups) for parameter in group}
        self._own_elements = sum(parameter.numel() for group in zero.params_in_partition for parameter in group)

    def begin(self, *, is_last: bool) -> None:
        """Tell DeepSpeed whether this is the last backward before the optimizer step."""
        self._zero.set_gradient_accumulation_boundary(is_last)

    def bytes_to_add(self, parameter: nn.Parameter) -> int:
        """Return how much device memory DeepSpeed will allocate when this parameter's gradient is added."""
        zero = self._zero
        elements = 0
        if not zero.ready_for_gradients:
            elements += zero.reduce_bucket_size * (1 + zero.overlap_comm)
        filled = sum(bucket.elements for bucket in zero.ipg_buckets.values())
        if filled + parameter.numel() > zero.reduce_bucket_size:
            elements += filled  # a full bucket is copied to be sent
            if zero.contiguous_gradients and not zero.cpu_offload and zero.grads_in_partition is None:
                elements += self._own_elements
        return elements * parameter.element_size()

    def add(self, parameter: nn.Parameter) -> None:
        """Put a parameter's gradient into DeepSpeed's bucket, which is averaged over the ranks when it is full."""
        self._zero.setup_buckets()
        self._zero.reduce_independent_p_g_buckets_and_remove_grads(parameter, self._groups[parameter])

    def finish(self) -> None:
        """Average the last bucket, and keep this rank's part of the gradients."""
        self._zero.overlapping_partition_gradients_reduce_epilogue()

    def discard(self) -> None:
        """Clear DeepSpeed's buckets and every gradient that it holds for the current step."""
        zero = self._zero
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero._release_ipg_buffers()
        zero.params_already_reduced[:] = [False] * len(zero.params_already_reduced)
        zero.extra_large_param_to_reduce.clear()
        zero.previous_reduced_grads.clear()
        zero.averaged_gradients.clear()
        zero.all_grad_tensors.clear()
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            for name in _SETS_OF_OFFLOADED_GRADIENTS:
                getattr(zero, name).clear()
