"""Changes to DeepSpeed's optimizer step for which it has no setting."""

from typing import Any

from deepspeed.runtime.zero import parameter_offload

from ds_train.utils import patching


def discard_unfinished_step(engine: Any) -> None:
    """Forget the gradients so far, and all that a failed forward or backward has left half done."""
    for timer in engine.timers.get_timers().values():
        timer.reset()  # one that is running cannot be started
    engine.zero_grad()
    stage = engine.zero_optimization_stage()
    if stage == 0:
        return
    zero = engine.optimizer
    zero.exit_backward()
    zero.zero_grad()
    if stage == 3:
        _release_what_stage_3_holds(zero, engine.module)


def _release_what_stage_3_holds(zero: Any, model: Any) -> None:
    """Free the gathered parameters and the buckets that a failed step has left at stage 3."""
    for bucket in zero.ipg_buckets.values():
        bucket.clear_params()
    zero.parameter_offload.release_backward_leftovers()
    zero.parameter_offload.partition_all_parameters()
    # The modules whose forward is running. Between forwards that is the model alone.
    modules = set(model.modules())
    stack = parameter_offload.FWD_MODULE_STACK
    stack[:] = [*(module for module in stack if module not in modules), model]


def step_with_gradients_divided(engine: Any, divisor: float) -> None:
    """Take an optimizer step at stages 1 to 3, with the gradients divided by `divisor`.

    With offload, the norm for clipping is cached during backward, so the gradients themselves must not be changed. The
    divisor is made part of the loss scale, which DeepSpeed takes out of both the gradients and their norm.
    """
    zero = engine.optimizer
    zero.override_loss_scale(divisor * zero.loss_scale)
    engine.step()
    patching.replace(zero, "custom_loss_scaler", False)  # ends the override


def clear_gradients_from_a_list(engine: Any) -> None:
    """Replace the engine's `zero_grad` by a faster one. DeepSpeed's own walks all modules in every step."""
    parameters = list(engine.module.parameters())

    def zero_grad() -> None:
        for parameter in parameters:
            parameter.grad = None

    patching.replace(engine, "zero_grad", zero_grad)
