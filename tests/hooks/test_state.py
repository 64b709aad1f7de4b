"""What a hook keeps in a checkpoint comes back as it was, and a hook is always closed."""

import math
import random
from pathlib import Path

import numpy as np
import torch

import ds_train
from tests.support import toy
from tests.support.processes import run
from tests.support.runs import SignalAt, ledger

PLAIN = {
    "best": math.inf,
    "by_step": {3: -math.inf, (1, 2): "pair"},
    "python": random.Random(1).getstate(),
    "numpy": np.random.default_rng(1).bit_generator.state,
    "seen": {"a", "b"},
    "bytes": [b"", b"\xff"],
    "nothing": None,
}
ARRAYS = [np.arange(6, dtype=np.float16).reshape(2, 3).T, np.array(["a", "bc"]), np.zeros(0, np.uint64)]
TENSOR = torch.tensor([1.5, math.nan], dtype=torch.bfloat16)


class Keeper(ds_train.Hook):
    every_rank = True

    def __init__(self, first, later=None):
        self.state = first
        self.later = later or first
        self.loaded = None

    def after_step(self, run, report):
        self.state = self.later

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.loaded = state


def stop_and_resume(output, first, later=None):
    try:
        toy.train(output, toy.batches(6), hooks=[Keeper(first, later), SignalAt(1)], deepspeed_config="zero2")
    except SystemExit:
        hook = Keeper(first)
        toy.train(output, toy.batches(6), hooks=[hook], deepspeed_config="zero2")
        return hook.loaded


def test_infinity_tensors_and_arrays_come_back_on_each_rank(tmp_path):
    state = {"plain": PLAIN, "arrays": ARRAYS, "tensor": TENSOR, "mean": np.float32(0.5), "path": Path("a/b")}
    finished = run(stop_and_resume, tmp_path, state, ranks=2).ok()
    for loaded in finished.values:
        assert loaded["plain"] == PLAIN
        for actual, expected in zip(loaded["arrays"], ARRAYS, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
        torch.testing.assert_close(loaded["tensor"], TENSOR, equal_nan=True)
        assert (loaded["mean"], loaded["path"]) == (0.5, "a/b")
    assert "holds a value of type PosixPath, which comes back from a checkpoint as a str" in finished.output


def test_anything_else_is_refused_before_step_1(tmp_path):
    finished = run(stop_and_resume, tmp_path, {"deep": {"thing": object()}})
    assert "UserError: Keeper.state_dict() holds a value of type object" in finished.output
    assert (tmp_path / "metrics.jsonl").read_text() == ""


def test_a_state_that_turns_bad_later_does_not_cost_the_run_its_save(tmp_path):
    finished = run(stop_and_resume, tmp_path, {"thing": None}, {"thing": object()}).ok()
    assert "That hook's state is not saved" in finished.output
    assert "resuming from" in finished.output
    assert ledger(tmp_path)["resume"][0]["step"] == 6


class Closer(ds_train.Hook):
    def close(self):
        print("closed")


class NeedsItsStart(ds_train.Hook):
    priority = 1

    def before_train(self, run):
        self.began = True

    def after_validation(self, run, report):
        self.loss = report.stats["loss"]

    def state_dict(self):
        return {"loss": self.loss}

    def close(self):
        assert self.began


def test_a_finished_run_closes_its_hooks_even_those_that_count_on_a_start(tmp_path):
    for _ in range(2):
        finished = run(toy.train, tmp_path, toy.batches(2), toy.batches(1), hooks=[NeedsItsStart(), Closer()]).ok()
        assert finished.output.count("closed") == 1
    assert "already finished" in finished.output
