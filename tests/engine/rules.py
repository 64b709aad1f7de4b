"""Optimizers such as users write, and a run that is resumed halfway."""

import threading
from collections import deque

import numpy as np
import torch
from torch.optim import Optimizer

import ds_train
from tests.support import toy


def train_and_resume(folder, optimizer, *stages, offload=False, json=None, **options):
    """An epoch at each stage, each from the last one's checkpoint. Returns the weights, or the refusal."""
    ds_train.distributed.initialize()
    accum_grad = 2 // ds_train.distributed.world_size()
    configs = folder / f"rank{ds_train.distributed.rank()}"
    configs.mkdir(parents=True, exist_ok=True)
    options = {"accum_grad": accum_grad, "grad_clip": 0, "avg_nbest_model": 0} | options
    for epochs, stage in enumerate(stages, start=1):
        recorder = toy.Recorder()
        try:
            weights, steps = toy.train(
                folder / "out",
                toy.batches(8),
                optimizer=optimizer,
                deepspeed_config=toy.zero_json(configs, stage, offload, **json or {}),
                max_epoch=epochs,
                hooks=[recorder],
                **options,
            )
        except ds_train.UserError as error:
            assert (epochs, recorder.steps) == (1, []), f"refused too late: {error}"
            return str(error)
        assert len(steps) == 4, "it did not resume"
    return weights


def plain(optimizer, epochs=2):
    return toy.plain_loop(toy.batches(8), per_step=2, optimizer=optimizer, epochs=epochs, clip=0)[0]


def in_two_groups(kind, parameters, **options):
    return kind([{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.02}], lr=0.01, **options)


class Rule(Optimizer):
    """Subclasses give the direction of one tensor's update."""

    def __init__(self, params, lr, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.sub_(self.direction(parameter, self.state[parameter], group), alpha=group["lr"])


class Lion(Rule):
    def __init__(self, params, lr, *, beta):  # a required argument, kept outside `defaults`
        super().__init__(params, lr)
        self.beta = beta
        self.lock = threading.Lock()  # cannot be copied

    def direction(self, parameter, state, group):
        average = state.setdefault("average", torch.zeros_like(parameter))
        direction = average.lerp(parameter.grad, 0.1).sign()
        average.lerp_(parameter.grad, 1 - self.beta)
        return direction


class Lars(Rule):
    def direction(self, parameter, state, group):
        return parameter.grad * parameter.norm() / (parameter.grad.norm() + 1e-9)


class DecaysMatrices(Rule):
    def direction(self, parameter, state, group):
        return parameter.grad + 1e-3 * parameter * (parameter.ndim > 1)


class KnowsTensors(Rule):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.slow = {id(self.param_groups[0]["params"][0])}

    def direction(self, parameter, state, group):
        return parameter.grad / (1 + (id(parameter) in self.slow))


class Noisy(Rule):
    def direction(self, parameter, state, group):
        return parameter.grad + 0.1 * torch.randn_like(parameter)


class NormalisedSGD(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad /= parameter.grad.norm() + 1e-9
        super().step()


class DecayingAdagrad(torch.optim.Adagrad):
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.data *= 0.95
        super().step()


class Adam(Lars):
    """A torch name on a rule that looks at norms."""


class Adafactor(Rule):
    """A torch name on an elementwise rule, whose state exists from the start."""

    def __init__(self, params, lr):
        super().__init__(params, lr)
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["total"] = torch.ones_like(parameter)

    def direction(self, parameter, state, group):
        return parameter.grad / state["total"].add_(parameter.grad.abs())


class CountsInGroups(Rule):
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
        super().step()

    def direction(self, parameter, state, group):
        return 10 * parameter.grad / group["count"]


class CountsCalls(Rule):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        super().step()

    def direction(self, parameter, state, group):
        return 10 * parameter.grad / self.calls


class OddState(Rule):
    def step(self, closure=None):
        self.state["steps"] = self.state.get("steps", 0) + 1
        super().step()

    def direction(self, parameter, state, group):
        state.setdefault("recent", deque(maxlen=3)).append(parameter.grad.clone())
        state["count"] = state.get("count", 0) + parameter.ndim
        state["scale"] = state.get("scale", np.float64(1)) * np.float64(0.9)
        state["signs"] = state.get("signs", 2**25) + (parameter.grad > 0).long()  # too large for fp32
        state["label"] = "odd"
        factor = state["scale"] * state["count"] / self.state["steps"]
        return sum(state["recent"]) * factor * (1 + state["signs"] % 2)


class Wrapper(Optimizer):
    """Hands everything on to an optimizer with a state of its own."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.optimizer = inner
        self.param_groups = inner.param_groups

    def step(self, closure=None):
        self.optimizer.step()

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


class OwnFormat(Wrapper):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["inner"])


class HoldsAnObject(Rule):
    def direction(self, parameter, state, group):
        state["object"] = object()
        return parameter.grad
