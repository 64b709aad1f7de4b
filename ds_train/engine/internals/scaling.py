"""One interface to the two loss scalers that DeepSpeed uses for fp16, so that both can be read, saved and resumed."""

from typing import Any

import torch

from ds_train.utils import patching
from ds_train.utils.torch_internals import GROWTH_TRACKER

_ZERO_COUNTERS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


class LossScaler:
    """The scaler of a run in fp32 or bf16, which scales nothing."""

    @property
    def scale(self) -> float:
        """The factor by which the loss is multiplied, which here is always 1."""
        return 1.0

    def state_dict(self) -> dict[str, Any]:
        """Return the scaler's state for a checkpoint, which here is empty."""
        return {}


class UnshardedLossScaler(LossScaler):
    """The fp16 loss scaler at stage 0. It replaces DeepSpeed's own, which ignores the JSON and is not saved."""

    def __init__(self, engine: Any, options: dict[str, Any], saved: dict[str, Any]) -> None:
        state = {
            "scale": float(saved.get("scale", 2.0 ** options.get("initial_scale_power", 16))),
            "growth_factor": 2.0,
            "backoff_factor": 0.5,
            "growth_interval": int(options.get("loss_scale_window", 1000)),
            GROWTH_TRACKER: saved.get("good_steps", 0),
        }
        fixed_scale = options.get("loss_scale", 0)
        if fixed_scale:
            state |= {"scale": float(fixed_scale), "growth_factor": 1.0, "backoff_factor": 1.0}
        self._scaler = torch.amp.GradScaler(engine.device.type)
        self._scaler.load_state_dict(state)
        self._scaler.scale(torch.zeros((), device=engine.device))  # it cannot step before that, and a backward may fail
        patching.replace(engine, "torch_autocast_z0_gradscaler", self._scaler)

    @property
    def scale(self) -> float:
        """The current fp16 loss scale."""
        return self._scaler.get_scale()

    def state_dict(self) -> dict[str, Any]:
        """Return the loss scale and the steps since it changed, for a checkpoint."""
        return {"scale": self.scale, "good_steps": self._scaler.state_dict()[GROWTH_TRACKER]}


class ZeroLossScaler(LossScaler):
    """The fp16 loss scaler at stages 1 to 3. It wraps the one that the ZeRO optimizer has."""

    def __init__(self, engine: Any, saved: dict[str, Any]) -> None:
        self._scaler = engine.optimizer.loss_scaler
        if not self._scaler.dynamic:
            return
        patching.replace(self._scaler, "raise_error_at_min_scale", False)  # the loop ends a run that skips every step
        patching.replace(self._scaler, "cur_scale", saved.get("scale", self.scale))
        for name, value in saved.get("counters", {}).items():
            patching.replace(self._scaler, name, value)

    @property
    def scale(self) -> float:
        """The current fp16 loss scale."""
        return self._scaler.cur_scale

    def state_dict(self) -> dict[str, Any]:
        """Return the loss scale and DeepSpeed's overflow counters, for a checkpoint."""
        counters = {name: value for name, value in vars(self._scaler).items() if name in _ZERO_COUNTERS}
        return {"scale": self.scale, "counters": counters}
