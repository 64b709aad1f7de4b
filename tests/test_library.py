import runpy
from functools import partial

import pytest
import torch

import ds_train
from tests.support import toy
from tests.support.processes import ROOT, run
from tests.support.runs import SEED, assert_close, metrics


def example():
    """The example's own seeds are 0. Ours takes their place, for its points and weights and for the run."""
    manual_seed = torch.manual_seed
    torch.manual_seed = lambda seed: manual_seed(seed + SEED)
    ds_train.train = partial(ds_train.train, seed=SEED)
    runpy.run_path(str(ROOT / "examples/toy.py"), run_name="__main__")


@pytest.mark.learns
def test_the_toy_example_learns(tmp_path):
    run(example, cwd=tmp_path, ranks=2).ok()
    assert metrics(tmp_path / "outputs/toy", "val")[-1]["acc"] > 0.95


def test_the_public_surface_is_what_was_promised():
    names = """EpochReport Hook MetricLogger Run RunError RunResult SaveReport SmoothedValue StepReport UserError
        ValidationReport train"""
    assert ds_train.__all__ == names.split()
    assert [getattr(ds_train, name).__name__ for name in ds_train.__all__] == ds_train.__all__


def train_then_use(folder, config):
    model, data = toy.Toy(), toy.batches(4)
    linear = torch.nn.functional.linear
    model.head.weight.data += ds_train.distributed.rank()
    toy.train(folder / "first", data, data, model=model, max_epoch=2, deepspeed_config=config)
    loss = model(**data[0])[0]  # on one rank this would hang, if the model were still sharded
    if ds_train.distributed.is_master():
        model(**data[0])[0].backward()
        model.zero_grad()
    assert model.tied.weight is model.first.weight
    assert torch.nn.functional.linear is linear  # ZeRO stage 3 replaces it while it runs
    return loss.item(), toy.train(folder / "second", data, model=model, deepspeed_config=config)[0]


@pytest.mark.parametrize("stage", [2, 3])
def test_the_model_comes_back_plain_and_can_be_trained_again(tmp_path, stage):
    model, data = toy.Toy(), toy.batches(4)
    toy.plain_loop(data, per_step=2, epochs=2, model=model)
    expected_loss = model(**data[0])[0].item()
    for loss, weights in run(train_then_use, tmp_path, toy.zero_json(tmp_path, stage), ranks=2).ok().values[:1]:
        assert loss == pytest.approx(expected_loss, abs=1e-6)
        assert_close(weights, toy.plain_loop(data, per_step=2, model=model)[0], 1e-6)


class LossOnly(torch.nn.Linear):
    def forward(self, x, **_):
        return super().forward(x).mean()


def test_a_model_that_breaks_the_contract_is_told_so(tmp_path):
    assert (
        "it must return (loss, stats, weight)" in run(toy.train, tmp_path, toy.batches(1), model=LossOnly(5, 1)).output
    )
