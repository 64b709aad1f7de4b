"""A batch that runs out of memory on one rank of two is run again in halves."""

import re

import pytest
import torch
from torch import nn

import ds_train
from ds_train import distributed
from tests.engine.test_gate import LAYOUTS, collectives_so_far, small_buckets
from tests.support import toy
from tests.support.clocks import SleeplessClock, with_clock
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import SignalAt, assert_close, metrics

BATCH = 4
ITEMS = 12 * BATCH  # three steps of two ranks with accum_grad=2; rank 1 has the odd batches
FIRST_OF_RANK_1 = 5 * BATCH  # in the second step
LAST_OF_RANK_1 = 7 * BATCH


class Regression(nn.Module):
    """Runs out of memory on a batch whose items cost more than it has."""

    def __init__(self, fails_in=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(5, 9)
        self.rest = nn.Sequential(*(nn.Sequential(nn.Tanh(), nn.Linear(9, 9)) for _ in range(4)))
        self.fails_in = fails_in

    def forward(self, x, y, cost):
        hidden = self.first(x)
        if cost.sum() > BATCH and self.fails_in == "backward":
            before = collectives_so_far()
            hidden.register_hook(lambda gradient: run_out(collectives_so_far() - before))
        loss = nn.functional.mse_loss(self.rest(hidden).float(), y)
        if cost.sum() > BATCH and self.fails_in == "forward":
            run_out()
        return loss, {"mean_target": y.mean()}, len(y)


def run_out(collectives=0):
    print(f"rank {distributed.rank()} runs out after {collectives} collectives")
    raise torch.OutOfMemoryError("CUDA out of memory.")


def items(costs=None, count=ITEMS):
    """An item of cost 2 fits in half a batch, one of cost 4 only alone, and one of cost 5 not at all."""
    generator = torch.Generator().manual_seed(1)
    rows = [{"x": torch.randn(5, generator=generator), "y": torch.randn(9, generator=generator)} for _ in range(count)]
    return [row | {"cost": (costs or {}).get(number, 1)} for number, row in enumerate(rows)]


def plain_loop(data, left_out=(), **options):
    numbers = [range(first, first + BATCH) for first in range(0, len(data), BATCH)]
    batches = [torch.utils.data.default_collate([data[n] for n in each if n not in left_out]) for each in numbers]
    return toy.plain_loop(batches, per_step=4, model=Regression(), **options)[0]


def train(output, model, data, valid=None, **options):
    options = {"max_epoch": 1, "accum_grad": 2, "grad_clip": 0.5, "shuffle": False, "log_interval": 1} | options
    parts = {"optimizer": toy.SGD, "scheduler": toy.DECAY, "batch_size": BATCH}
    ds_train.train(model, data, valid, output_dir=output, **parts, **options)
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def two_ranks(folder, fails_in, data, valid=None, *, stage=2, offload=False, sections=None, **options):
    config = small_buckets(folder, stage, offload, sections)
    arguments = (folder / "out", Regression(fails_in), data, valid)
    return run(with_clock, SleeplessClock(), train, *arguments, deepspeed_config=config, ranks=2, **options)


@pytest.mark.parametrize(("stage", "offload"), [*LAYOUTS[:3], *(matrix(*layout) for layout in LAYOUTS[3:])])
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_the_weights_are_those_of_a_run_with_enough_memory(tmp_path, stage, offload, fails_in):
    data = items({3 * BATCH: 2, FIRST_OF_RANK_1: 2, 11 * BATCH: 4})
    finished = two_ranks(tmp_path, fails_in, data, stage=stage, offload=offload).ok()
    for weights in finished.values:
        assert_close(weights, plain_loop(data), 1e-6)
    assert "runs out" not in finished.outputs[0]
    collectives = [int(count) for count in re.findall(r"runs out after (\d+)", finished.outputs[1])]
    assert len(collectives) == 4
    assert (collectives[0] > 0) == (fails_in == "backward"), "a bucket has to have left"


@pytest.mark.matrix
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_both_ranks_may_run_out_at_different_points_of_one_step(tmp_path, stage):
    data = items({4 * BATCH: 2, FIRST_OF_RANK_1: 4, LAST_OF_RANK_1: 2})
    assert_close(two_ranks(tmp_path, "backward", data, stage=stage).value, plain_loop(data), 1e-6)


@pytest.mark.matrix
@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("section", ["bf16", "fp16"])
def test_in_half_precision_and_in_the_first_step(tmp_path, device, stage, section):
    device.require_two()
    device.require_bf16()
    data = items({BATCH: 2, LAST_OF_RANK_1: 2})
    sections = {"bf16": {"enabled": True}} if section == "bf16" else {"fp16": {"enabled": True, "loss_scale": 256}}
    finished = two_ranks(tmp_path, "backward", data, stage=stage, sections=sections, device=device.name)
    assert_close(finished.value, plain_loop(data), 1e-3)


@pytest.mark.matrix
def test_fp16_at_stage_0_steps_on_a_rank_that_has_run_no_backward(tmp_path):
    data = items(dict.fromkeys(range(BATCH, 2 * BATCH), 5), count=4 * BATCH)
    finished = two_ranks(tmp_path, "forward", data, stage=0, use_fp16=True, accum_grad=1).ok()
    assert_close(*finished.values)
    assert len(metrics(tmp_path / "out", "train")) == 2


def test_with_equal_weighting_the_halves_count_as_one_batch(tmp_path):
    data = items({LAST_OF_RANK_1: 4})
    assert_close(two_ranks(tmp_path, "forward", data, loss_weighting="equal").value, plain_loop(data, equal=True), 1e-6)


def test_it_is_told_once_and_counted_across_a_resume_and_the_stats_count_each_item_once(tmp_path):
    data = items({3 * BATCH: 2, LAST_OF_RANK_1: 2, 9 * BATCH: 2})
    assert two_ranks(tmp_path, "backward", data, hooks=[SignalAt(step=2)]).statuses == [143, 143]
    two_ranks(tmp_path, "backward", data).ok()
    [warning] = [line for line in (tmp_path / "out/train.log").read_text().splitlines() if "in halves" in line]
    assert "dataset_conf.batch_size=2 would fit" in warning

    targets = torch.stack([item["y"] for item in data]).view(3, -1).mean(1)
    assert [row["mean_target"] for row in metrics(tmp_path / "out", "train")] == pytest.approx(targets, abs=1e-6)
    cli("report", tmp_path / "out").ok()
    assert "run again in halves: 3." in (tmp_path / "out/report.html").read_text()


def test_an_item_that_does_not_fit_alone_is_left_out_and_listed(tmp_path):
    data = items({LAST_OF_RANK_1 + 1: 5})
    finished = two_ranks(tmp_path, "forward", data)
    assert_close(finished.value, plain_loop(data, left_out=[LAST_OF_RANK_1 + 1]), 1e-6)
    [listed] = (tmp_path / "out/bad_data.jsonl").read_text().splitlines()
    assert "does not fit in memory" in listed
    assert str(LAST_OF_RANK_1 + 1) in listed
    assert "would fit" not in finished.output


def test_too_many_such_items_end_the_run(tmp_path):
    data = items(dict.fromkeys(range(BATCH, ITEMS), 5))
    finished = two_ranks(tmp_path, "forward", data)
    assert 0 not in finished.statuses
    assert "max_bad_fraction" in finished.output


@pytest.mark.parametrize("stage", [matrix(0), 2])
def test_validation_scores_what_it_would_with_enough_memory(tmp_path, stage):
    valid = items({BATCH: 4}, count=3 * BATCH)
    finished = two_ranks(tmp_path, "forward", items(), valid, stage=stage).ok()
    model = Regression()
    model.load_state_dict(finished.value)
    loss, _, _ = model(**torch.utils.data.default_collate(valid))
    assert "runs out" in finished.output
    assert metrics(tmp_path / "out", "val")[-1]["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("options", [{"stage": 3}, {"split_on_oom": False}], ids=str)
def test_where_it_cannot_or_may_not_split_it_stops_and_names_the_batch(tmp_path, options):
    finished = two_ranks(tmp_path, "forward", items({LAST_OF_RANK_1: 2}), **options)
    assert 0 not in finished.statuses
    assert re.search("out of memory on the batch of 4 utterances .*: 28, 29, 30, 31", finished.output)


def test_a_largest_batch_that_does_not_fit_only_warns(tmp_path):
    data = items({0: 2})
    finished = two_ranks(tmp_path, "forward", data)
    assert_close(finished.value, plain_loop(data), 1e-6)
    assert "warning: out of memory on the largest batch" in finished.output


def test_auto_finds_a_batch_size_that_fits_and_a_resume_keeps_it(tmp_path):
    def train_for(epochs, fails_in, folder="first", **options):
        options |= {"output_dir": tmp_path / folder, "batch_size": "auto", "max_epoch": epochs}
        return run(ds_train.train, Regression(fails_in), items(), **options).ok()

    first = train_for(1, "forward")
    assert "batch_size=auto is 3:" in first.output  # four fit, less the margin
    assert "in halves" not in first.output
    assert train_for(2, None).value.steps == 2 * ITEMS // 3
    assert train_for(3, None, "second", resume=str(tmp_path / "first")).value.steps == ITEMS


def test_auto_leaves_a_batch_for_each_rank_of_a_step(tmp_path):
    options = {"output_dir": tmp_path, "batch_size": "auto", "max_epoch": 1, "accum_grad": 2}
    assert "batch_size=auto is 10:" in run(ds_train.train, Regression(), items(), ranks=2, **options).ok().output


def test_a_model_with_collectives_of_its_own_stops_instead_of_splitting(tmp_path):
    model = Regression("forward")
    model.synchronized = nn.SyncBatchNorm(1, affine=False)
    finished = run(train, tmp_path, model, items({LAST_OF_RANK_1: 2}))
    assert 0 not in finished.statuses
    assert "out of memory on the batch of 4 utterances" in finished.output
