"""Two real ranks against a plain PyTorch loop."""

import math
from functools import partial

import pytest
import torch

from tests.support import toy
from tests.support.processes import run
from tests.support.runs import assert_close, weights

LAYOUTS = [(0, False), (1, False), (2, False), (3, False), (1, True), (2, True), (3, True)]
STAGES = [0, 1, 2, 3]


def two_ranks(warm, tmp_path, data, stage, offload=False, json=None, **options):
    config = toy.zero_json(tmp_path, stage, offload, **json or {})
    return warm.run(toy.train, tmp_path / "out", data, ranks=2, deepspeed_config=config, **options)


@pytest.mark.parametrize(("stage", "offload"), LAYOUTS)
@pytest.mark.parametrize(
    "count", [11, 9, 1], ids=["short last step", "last step of one batch", "fewer batches than ranks"]
)
def test_two_ranks_match_a_plain_loop(warm, tmp_path, stage, offload, count):
    data = toy.batches(count)
    expected, norms = toy.plain_loop(data, per_step=4, epochs=2)
    assert max(norms) > 0.5, "clipping has to be active"
    finished = two_ranks(warm, tmp_path, data, stage, offload, accum_grad=2, max_epoch=2).ok()
    for actual, steps in finished.values:
        assert_close(actual, expected, 1e-6)
        assert [step.grad_norm for step in steps] == pytest.approx(norms, rel=1e-5)
    assert_close(tmp_path / "out/model.pt", expected, 1e-6)


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (2, True), (3, False)])
def test_without_clipping_the_size_of_the_gradient_is_right(warm, tmp_path, stage, offload):
    data = toy.batches(7)
    actual, _ = two_ranks(warm, tmp_path, data, stage, offload, accum_grad=2, grad_clip=0).value
    assert_close(actual, toy.plain_loop(data, per_step=4, clip=0)[0], 1e-6)


@pytest.mark.parametrize("stage", STAGES)
def test_the_default_fused_adam_matches_plain_adam(warm, tmp_path, stage):
    data = toy.batches(8)
    actual, _ = two_ranks(warm, tmp_path, data, stage, optimizer=None).value
    assert_close(actual, toy.plain_loop(data, per_step=2, optimizer=torch.optim.Adam)[0], 1e-6)


def test_equal_weighting_and_another_norm(warm, tmp_path):
    data = toy.batches(7)
    actual, _ = two_ranks(warm, tmp_path, data, 0, loss_weighting="equal", grad_clip_type=math.inf, grad_clip=0.1).value
    assert_close(actual, toy.plain_loop(data, per_step=2, equal=True, norm=math.inf, clip=0.1)[0], 1e-6)


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (2, True)])
def test_ranks_may_use_different_parameters_in_different_orders(warm, tmp_path, stage, offload):
    data = toy.batches(9)
    actual, steps = two_ranks(warm, tmp_path, data, stage, offload, model=toy.Toy(branching=True)).value
    assert_close(actual, toy.plain_loop(data, per_step=2, model=toy.Toy(branching=True))[0], 1e-6)
    assert {"route0": 0, "route1": 1}.items() <= steps[0].stats.items(), "each rank's own stats reach the other"


class SometimesPassesThrough(toy.Toy):
    def __init__(self):
        super().__init__()
        self.nothing = torch.nn.Identity()

    def forward(self, x, **others):
        if x.sum() > 0:
            x = self.nothing(x)
        return super().forward(x, **others)


def test_at_stage_3_ranks_may_differ_in_modules_without_weights(warm, tmp_path):
    data = toy.batches(12)
    passes_through = [bool(batch["x"].sum() > 0) for batch in data]
    assert passes_through[::2] != passes_through[1::2]
    actual, _ = two_ranks(warm, tmp_path, data, 3, model=SometimesPassesThrough()).value
    assert_close(actual, toy.plain_loop(data, per_step=2)[0], 1e-6)


def test_stage_3_stops_when_ranks_run_layers_in_different_orders(tmp_path):
    data = [batch | {"route": route} for batch, route in zip(toy.batches(2), (0, 3), strict=True)]
    config = tmp_path / "zero.json"
    config.write_text('{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1000}}')
    finished = run(toy.train, tmp_path / "out", data, ranks=2, deepspeed_config=config, model=toy.Toy(branching=True))
    assert 0 not in finished.statuses
    assert "ran different layers" in finished.output
    assert not (tmp_path / "out/model.pt").exists()


@pytest.mark.parametrize(("stage", "offload"), LAYOUTS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_loss_on_one_rank_skips_the_step_on_all(warm, tmp_path, stage, offload, poison):
    data = toy.batches(6)
    expected, _ = toy.plain_loop(data, per_step=2, skip=[1])
    data[3]["factor"] = poison
    finished = two_ranks(warm, tmp_path, data, stage, offload).ok()
    for actual, steps in finished.values:
        assert_close(actual, expected, 1e-6)
        assert [step.applied for step in steps] == [True, False, True]
    assert "step 2 is skipped: the loss is not finite on the batch of 3\n" in finished.output


def test_batch_norm_keeps_rank_0s_statistics_through_dummy_batches_and_skipped_steps(warm, tmp_path):
    data = toy.batches(5)
    data[2]["x"] = data[2]["x"] * math.nan
    two_ranks(warm, tmp_path, data, 2, model=toy.Toy(batch_norm=True)).ok()
    expected = toy.Toy(batch_norm=True)
    expected(**data[0]), expected(**data[4])
    assert_close(
        {key: x for key, x in weights(tmp_path / "out/model.pt").items() if "norm.r" in key or "tracked" in key},
        {key: x for key, x in expected.state_dict().items() if "norm.r" in key or "tracked" in key},
        1e-6,
    )


PRECISIONS = {
    "bf16 autocast": ({"use_bf16": True}, {}),
    "bf16 weights": ({}, {"bf16": {"enabled": True}}),
    "fp16": ({"use_fp16": True, "fp16_probe": True}, {"fp16": {"initial_scale_power": 8}}),
    "fp16 asked for as autocast": (
        {"fp16_probe": True},
        {"torch_autocast": {"enabled": True, "dtype": "float16"}, "fp16": {"initial_scale_power": 8}},
    ),
}


@pytest.mark.parametrize(("stage", "offload"), [*LAYOUTS[:4], (2, True)])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_half_precision_updates_have_the_direction_and_size_of_fp32s(warm, tmp_path, stage, offload, precision):
    """For fp16, DeepSpeed's hardware probe is patched."""
    data, (options, json) = toy.batches(12), PRECISIONS[precision]
    start = toy.Toy().state_dict()
    expected, norms = toy.plain_loop(data, per_step=4, clip=0.6)
    assert min(norms) < 0.6 < max(norms), "some steps clip, and some do not"
    actual, _ = two_ranks(warm, tmp_path, data, stage, offload, json, accum_grad=2, grad_clip=0.6, **options).value
    ours, theirs = (
        torch.cat([(end[key] - start[key]).flatten() for key in start if "frozen" not in key])
        for end in (actual, expected)
    )
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.999
    assert ours.norm() / theirs.norm() == pytest.approx(1, abs=0.01)
    assert not torch.allclose(ours, theirs, rtol=0, atol=1e-6), "it did not run in half precision"


@pytest.mark.parametrize("stage", STAGES)
def test_an_fp16_overflow_skips_the_step_lowers_the_scale_and_holds_the_scheduler(warm, tmp_path, stage):
    """DeepSpeed's hardware probe is patched."""
    data = toy.batches(6)
    expected, _ = toy.plain_loop(data, per_step=2, skip=[1])
    data[3]["factor"] = 1e6  # the loss is finite; its scaled gradient is not
    json = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    actual, steps = two_ranks(warm, tmp_path, data, stage, json=json, fp16_probe=True).value
    assert [step.applied for step in steps] == [True, False, True]
    assert [step.loss_scale for step in steps] == [256, 128, 128]
    assert [step.lr for step in steps] == pytest.approx([0.1, 0.09, 0.09])
    assert_close(actual, expected, 1e-3)


@pytest.mark.parametrize("stage", [0, 2])
def test_bf16_weights_skip_a_non_finite_step(warm, tmp_path, stage):
    data = toy.batches(4)
    data[0]["factor"] = math.nan
    actual, steps = two_ranks(warm, tmp_path, data, stage, json={"bf16": {"enabled": True}}).value
    assert [step.applied for step in steps] == [False, True]
    assert all(tensor.isfinite().all() for tensor in actual.values())


def test_the_jsons_optimizer_and_scheduler_win_and_need_no_compiler(tmp_path):
    data = toy.batches(6)
    optimizer = {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1}}
    json = {"optimizer": optimizer, "scheduler": {"type": "ExponentialLR", "params": {"gamma": 0.9}}}
    options = {"deepspeed_config": toy.zero_json(tmp_path, 2, offload=True, **json), "scheduler": None}
    actual, _ = run(toy.train, tmp_path / "out", data, ranks=2, env={"PATH": "", "CXX": "false"}, **options).value
    adamw = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)
    assert_close(actual, toy.plain_loop(data, per_step=2, optimizer=adamw)[0], 1e-6)
