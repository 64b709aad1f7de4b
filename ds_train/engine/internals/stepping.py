"""Two things that a step needs, and for which DeepSpeed has no setting."""

from typing import Any

from ds_train import patching


def abandon_reduction(engine: Any) -> None:
    """Let `coalesce_grad_reduction` be left without reducing. The engine cannot train after this."""
    patching.replace(engine, "_flush_coalesced_reduction_zero12", lambda optimizer: None)


def step_with_gradients_divided(engine: Any, divisor: float) -> None:
    """At stages 1 to 3.

    With offload, the norm for clipping is cached during backward, so the gradients themselves must not be changed.
    The divisor poses as part of the loss scale, which DeepSpeed takes out of both the gradients and their norm.
    """
    zero = engine.optimizer
    zero.override_loss_scale(divisor * zero.loss_scale)
    engine.step()
    patching.replace(zero, "custom_loss_scaler", False)  # ends the override
