"""The JSON's optimizer and scheduler are read as DeepSpeed reads them."""

import math
from functools import partial

import pytest
import torch

from tests.engine.rules import Rule, plain, train_and_resume
from tests.support import toy
from tests.support.marks import matrix
from tests.support.runs import assert_close


class AdamByTheFormula(Rule):
    def direction(self, parameter, state, group):
        gradient = parameter.grad + group["penalty"] * parameter
        state["m"] = 0.9 * state.get("m", 0) + 0.1 * gradient
        state["v"] = 0.999 * state.get("v", 0) + 0.001 * gradient**2
        return state["m"] / (state["v"].sqrt() + 1e-8) + group["decay"] * parameter


NEEDLESS = {"bias_correction": True, "set_grad_none": False, "fp32_optimizer_states": True, "torch_adam": False}
UNCORRECTED = {"bias_correction": "false", "weight_decay": 0.1, "amsgrad": False}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("AdamW", NEEDLESS | {"betas": [0, "0.99"]}, partial(torch.optim.AdamW, betas=(0.0, 0.99), weight_decay=0)),
        ("AdamW", UNCORRECTED, partial(AdamByTheFormula, decay=0.1, penalty=0)),
        matrix("Adam", UNCORRECTED | {"adam_w_mode": False}, partial(AdamByTheFormula, decay=0, penalty=0.1)),
        matrix("Adagrad", {"amsgrad": False, "fp32_optimizer_states": True}, torch.optim.Adagrad),
    ],
)
def test_deepspeeds_own_options_are_read(warm, tmp_path, name, options, expected):
    json = {"optimizer": {"type": name, "params": {"lr": 0.01, **options}, "legacy_fusion": False}}
    finished = warm.run(train_and_resume, tmp_path, toy.SGD, 1, 1, json=json)
    assert_close(finished.value, plain(partial(expected, lr=0.01)), 2e-6)
    assert "wins over the argument `optimizer`" in finished.output


MISTAKES = [
    ("optimizer", "Lamb", {}, "optimizer.type=Lamb is not supported"),
    ("optimizer", "AdamW", {"max_grad_norm": 1}, "max_grad_norm is not supported; use gradient_clipping"),
    ("optimizer", "AdamW", {"weight_decy": 1}, "Did you mean weight_decay?"),
    ("optimizer", "AdamW", {"lr": "fast"}, "optimizer.params.lr='fast'"),
    ("optimizer", "AdamW", {"lr": -1}, "'lr': -1"),
    ("optimizer", "AdamW", {"betas": [0.9]}, "optimizer.params.betas"),
    ("optimizer", "AdamW", {"bias_correction": False, "amsgrad": True}, "optimizer.params.amsgrad"),
    ("optimizer", "AdamW", {"bias_correction": "maybe"}, "optimizer.params.bias_correction"),
    ("optimizer", "SGD", {"bias_correction": True}, "optimizer.params.bias_correction"),
    ("scheduler", "Optimizer", {}, "scheduler.type=Optimizer is not known"),
    ("scheduler", "WarmupLR", {"warmup_steps": 5}, "Did you mean warmup_num_steps?"),
    ("scheduler", "WarmupLR", {"warmup_num_steps": 0}, "warmup_num_steps"),
    ("scheduler", "WarmupLR", {"warmup_type": "cosine"}, "scheduler.params.warmup_type"),
    ("scheduler", "ExponentialLR", {}, "gamma"),
    ("scheduler", "ExponentialLR", {"gamma": "slow"}, "gamma"),
    ("scheduler", "ReduceLROnPlateau", {}, "needs a metric"),
    ("optimizer", "AdamW", {"eps": math.nan}, "optimizer.params.eps"),
]


def refusals(folder):
    sections = [{section: {"type": name, "params": options}} for section, name, options, _ in MISTAKES]
    return [train_and_resume(folder, toy.SGD, 0, json=json) for json in sections]


def test_what_cannot_be_honoured_is_refused_with_the_file_and_the_key(warm, tmp_path):
    for (*_, words), message in zip(MISTAKES, warm.run(refusals, tmp_path).value, strict=True):
        assert words in message
        assert "zero0.json" in message
        assert "optim_conf" not in message
        assert "scheduler_conf" not in message
    assert not (tmp_path / "out").exists()
