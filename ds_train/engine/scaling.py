"""One face on the two loss scalers that DeepSpeed uses for fp16."""

import math
from typing import Any

import torch

from ds_train import distributed
from ds_train.config.zero import EngineConfig, Precision

_ZERO_COUNTERS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


class LossScaling:
    def __init__(self, engine: Any, config: EngineConfig, saved: dict[str, Any]) -> None:
        self._enabled = config.precision is Precision.FP16
        self._accum_grad = config.accum_grad
        self._reference: float | None = saved.get("reference") if self._enabled else 1.0
        self._torch: torch.amp.GradScaler | None = None
        self._zero: Any = None
        if self._enabled and config.stage == 0:
            self._torch = engine.torch_autocast_z0_gradscaler = _grad_scaler(engine.device, config.loss_scaling, saved)
        elif self._enabled:
            self._zero = engine.optimizer.loss_scaler
            self._zero.raise_error_at_min_scale = False  # the loop ends a run that skips every step
            if self._zero.dynamic:
                vars(self._zero).update(saved.get("counters", {}), cur_scale=saved.get("scale", self._zero.cur_scale))

    @property
    def scale(self) -> float:
        return self._torch.get_scale() if self._torch else self._zero.cur_scale if self._zero else 1.0

    def reference(self, weight: torch.Tensor | None = None) -> float:
        """Weights are divided by this, or token counts would use up fp16's range. A power of two rounds nothing."""
        if self._reference is None and weight is not None:
            typical = distributed.from_master(weight.nan_to_num(1.0).item()) * self._accum_grad
            self._reference = 2.0 ** math.ceil(math.log2(max(typical, 1.0)))
        return self._reference or 1.0

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        state: dict[str, Any] = {"scale": self.scale, "reference": self._reference}
        if self._torch:
            return state | {"good_steps": self._torch.state_dict()["_growth_tracker"]}
        return state | {"counters": {name: value for name, value in vars(self._zero).items() if name in _ZERO_COUNTERS}}


def _grad_scaler(device: torch.device, options: dict[str, Any], saved: dict[str, Any]) -> torch.amp.GradScaler:
    """DeepSpeed's own, at stage 0, ignores the JSON's settings and is not saved."""
    scaler = torch.amp.GradScaler(device.type)
    fixed = options.get("loss_scale", 0)
    scaler.load_state_dict(
        {
            "scale": float(fixed or saved.get("scale", 2.0 ** options.get("initial_scale_power", 16))),
            "growth_factor": 1.0 if fixed else 2.0,
            "backoff_factor": 1.0 if fixed else 0.5,
            "growth_interval": int(options.get("loss_scale_window", 1000)),
            "_growth_tracker": saved.get("good_steps", 0),
        }
    )
    return scaler
