"""Gradients leave during backward, in many small buckets, while the ranks run different layers."""

import gc
import json

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ds_train
from tests.engine.test_gradients import PRECISIONS
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import run
from tests.support.runs import SignalAt, assert_close

BLOCKS = 5
LAYOUTS = [(0, False), (1, False), (2, False), (1, True), (2, True)]
QUICK_AT_STAGE_2 = [(2, False), *(matrix(*layout) for layout in LAYOUTS if layout != (2, False))]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(7, 7)

    def forward(self, hidden):
        return self.linear(hidden).tanh() + hidden


class Deep(nn.Module):
    """Runs the blocks that a batch names, or else those that it draws. Its first and last block share a weight."""

    def __init__(self, reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(5, 7)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.blocks[-1].linear.weight = self.blocks[0].linear.weight
        self.head = nn.Linear(7, 3)
        self.reentrant = reentrant

    def forward(self, x, y, route):
        hidden = self.first(x)
        for number in route or draw_a_route():
            if self.reentrant:
                hidden = checkpoint(self.blocks[number], hidden, use_reentrant=True)
            else:
                hidden = self.blocks[number](hidden)
        return nn.functional.cross_entropy(self.head(hidden).float(), y), {}, len(y)


def draw_a_route(generator=None):
    return [number for number in range(BLOCKS) if torch.rand((), generator=generator) < 0.6] or [1]


def batches(count):
    generator = torch.Generator().manual_seed(3)
    return [batch | {"route": draw_a_route(generator)} for batch in toy.batches(count)]


def small_buckets(folder, stage, offload=False, sections=None, **zero):
    zero |= {"stage": stage, "reduce_bucket_size": 64}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    path = folder / "zero.json"
    path.write_text(json.dumps({"zero_optimization": zero, **(sections or {})}))
    return path


def two_groups(parameters):
    matrices = [parameter for parameter in parameters if parameter.dim() == 2]
    biases = [parameter for parameter in parameters if parameter.dim() == 1]
    return toy.SGD([{"params": matrices, "weight_decay": 0.1}, {"params": biases, "lr": 0.03}])


def two_ranks(launch, folder, config, data, **options):
    options = {"model": Deep(), "accum_grad": 2, "optimizer": two_groups, "ranks": 2} | options
    return launch(toy.train, folder / "out", data, deepspeed_config=config, **options)


def assert_like_a_plain_loop(finished, data, tolerance=1e-6):
    expected, norms = toy.plain_loop(data, per_step=4, model=Deep(), optimizer=two_groups)
    for actual, steps in finished.ok().values:
        assert_close(actual, expected, tolerance)
        assert [step.grad_norm for step in steps] == pytest.approx(norms, rel=10 * tolerance)


@pytest.mark.parametrize(("stage", "offload"), LAYOUTS)
def test_stochastic_depth_tied_weights_and_two_groups(warm, tmp_path, stage, offload):
    data = batches(11)
    assert_like_a_plain_loop(two_ranks(warm.run, tmp_path, small_buckets(tmp_path, stage, offload), data), data)


@pytest.mark.parametrize(("stage", "offload"), QUICK_AT_STAGE_2)
@pytest.mark.parametrize("reentrant", [False, True], ids=["by the trainer", "by the model, reentrant"])
def test_recomputation(warm, tmp_path, stage, offload, reentrant):
    data = batches(11)
    config = small_buckets(tmp_path, stage, offload)
    finished = two_ranks(
        warm.run, tmp_path, config, data, model=Deep(reentrant), activation_checkpointing=not reentrant
    )
    assert_like_a_plain_loop(finished, data)


@pytest.mark.matrix
@pytest.mark.parametrize(("stage", "offload"), LAYOUTS[1:])
@pytest.mark.parametrize(
    "option",
    [
        {"overlap_comm": True},
        {"contiguous_gradients": False},
        {"reduce_scatter": False},
        {"use_multi_rank_bucket_allreduce": True},
    ],
    ids=str,
)
def test_deepspeeds_other_ways_to_reduce(tmp_path, device, stage, offload, option):
    device.require_two()
    data = batches(11)
    finished = two_ranks(run, tmp_path, small_buckets(tmp_path, stage, offload, **option), data, device=device.name)
    assert_like_a_plain_loop(finished, data, device.tolerance)


def update_of(end):
    return torch.cat([(end[name] - start).flatten() for name, start in Deep().state_dict().items()])


@pytest.mark.parametrize(("stage", "offload"), QUICK_AT_STAGE_2)
@pytest.mark.parametrize("precision", ["bf16 autocast", "bf16 weights", "fp16"])
def test_half_precision_updates_have_the_direction_and_size_of_fp32s(warm, tmp_path, stage, offload, precision):
    options, sections = PRECISIONS[precision]
    data = batches(12)
    ours = update_of(
        two_ranks(warm.run, tmp_path, small_buckets(tmp_path, stage, offload, sections), data, **options).value[0]
    )
    theirs = update_of(toy.plain_loop(data, per_step=4, model=Deep(), optimizer=two_groups)[0])
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.999
    assert ours.norm() / theirs.norm() == pytest.approx(1, abs=0.01)
    assert not torch.allclose(ours, theirs, rtol=0, atol=1e-6), "it did not run in half precision"


@pytest.mark.matrix
@pytest.mark.parametrize("stage", [matrix(0), matrix(1), 2])
def test_a_resume_on_three_ranks_under_stochastic_depth_is_bit_for_bit(tmp_path, stage):
    """With three ranks, a gradient's place in its bucket decides the order in which it is summed."""
    data = [batch | {"route": None} for batch in toy.batches(24)]
    config = small_buckets(tmp_path, stage)

    def train(label, **options):
        return two_ranks(run, tmp_path / label, config, data, ranks=3, max_epoch=2, **options)

    whole, _ = train("whole").value
    assert train("stopped", hooks=[SignalAt(step=5)]).statuses == [143] * 3
    resumed, steps = train("stopped").value
    assert len(steps) == 3
    assert_close(resumed, whole)


def collectives_so_far():
    return sum(group._get_sequence_number_for_group() for group in torch.distributed.distributed_c10d._world.pg_map)


def seen_at_the_end_of_each_backward(output, config):
    """How many collectives it has begun, and the share of the parameters that still holds a gradient."""
    model = Deep()
    seen = []
    size = sum(parameter.numel() for parameter in model.parameters())

    def note(before):
        held = sum(parameter.numel() for parameter in model.parameters() if parameter.grad is not None)
        seen.append((collectives_so_far() - before, held / size))

    def after_the_first_layer(module, inputs, hidden):
        before = collectives_so_far()
        hidden.register_hook(lambda gradient: note(before))

    model.first.register_forward_hook(after_the_first_layer)
    data = [batch | {"route": range(BLOCKS)} for batch in toy.batches(8)]
    toy.train(output, data, model=model, deepspeed_config=config, accum_grad=2)
    return seen[-2:]


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_stage_2_reduces_during_every_backward_and_the_others_during_a_steps_last(warm, tmp_path, stage):
    finished = warm.run(seen_at_the_end_of_each_backward, tmp_path / "out", small_buckets(tmp_path, stage), ranks=2)
    (first_collectives, first_held), (last_collectives, last_held) = finished.value
    assert last_collectives >= 2
    assert (last_held < 0.5) == (stage != 1), "only stage 1 keeps what it has sent"
    assert (first_collectives >= 2) == (stage == 2)
    assert (first_held < 0.5) == (stage == 2)


def addresses_of_gradients(output):
    """Where backward put each, and where the optimizer found it."""
    model = Deep()
    made = {}
    found = {}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda each: made.update({id(each): each.grad.data_ptr()}))

    def look(*_):
        found.update({id(each): each.grad.data_ptr() for each in model.parameters() if each.grad is not None})

    def make_optimizer(parameters):
        optimizer = toy.SGD(parameters)
        optimizer.register_step_pre_hook(look)
        return optimizer

    data = [batch | {"route": range(BLOCKS)} for batch in toy.batches(2)]
    toy.train(output, data, model=model, optimizer=make_optimizer, deepspeed_config="zero0")
    return made, found


def test_one_rank_copies_no_gradient(warm, tmp_path):
    made, found = warm.run(addresses_of_gradients, tmp_path).value
    assert len(made) == len(list(Deep().parameters()))
    assert found == made


class NotingOverlap(ds_train.Hook):
    def before_train(self, run):
        from deepspeed import DeepSpeedEngine

        [engine] = [each for each in gc.get_objects() if type(each) is DeepSpeedEngine]
        print(f"overlap: {engine.zero_overlap_comm()}")


@pytest.mark.parametrize("stage", [2, matrix(3)])
@pytest.mark.parametrize("option", [{}, {"overlap_comm": True}])
def test_overlap_comm_is_off_unless_the_json_asks(tmp_path, stage, option):
    config = small_buckets(tmp_path, stage, **option)
    finished = run(toy.train, tmp_path / "out", toy.batches(1), deepspeed_config=config, hooks=[NotingOverlap()])
    assert f"overlap: {bool(option)}" in finished.ok().output
