"""The engine on a CUDA device, against a plain PyTorch loop on the CPU."""

import math
from functools import partial

import pytest
import torch

from tests.cuda.on_device import run_on, train_toy
from tests.engine.test_gradients import PRECISIONS
from tests.support import toy
from tests.support.marks import matrix
from tests.support.runs import assert_close

OFFLOADED = [matrix(stage, True) for stage in (1, 2, 3)]


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (3, False), *OFFLOADED])
def test_each_stage_matches_a_plain_loop(tmp_path, device, stage, offload):
    data = toy.batches(11)
    expected, norms = toy.plain_loop(data, per_step=2 * device.ranks, epochs=2)
    assert max(norms) > 0.5, "clipping has to be active"
    finished = train_toy(device, tmp_path, data, stage, offload, accum_grad=2, max_epoch=2).ok()
    for actual, steps in finished.values:
        assert_close(actual, expected, device.tolerance)
        assert [step.grad_norm for step in steps] == pytest.approx(norms, rel=10 * device.tolerance)
    assert_close(tmp_path / "out/model.pt", expected, device.tolerance)


@pytest.mark.parametrize(("stage", "offload"), [(0, False), matrix(1, False), matrix(3, False), matrix(2, True)])
def test_adagrad_trains_although_it_makes_its_state_on_the_host(tmp_path, device, stage, offload):
    data = toy.batches(6)
    adagrad = partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.1)
    actual, _ = train_toy(device, tmp_path, data, stage, offload, optimizer=adagrad).value
    assert_close(actual, toy.plain_loop(data, per_step=device.ranks, optimizer=adagrad)[0], device.tolerance)


def update_of(end):
    start = toy.Toy().state_dict()
    return torch.cat([(end[key] - start[key]).flatten() for key in start if "frozen" not in key])


@pytest.mark.matrix
@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, True), (3, False)])
@pytest.mark.parametrize("precision", ["bf16 autocast", "bf16 weights", "fp16"])
def test_half_precision_updates_have_the_direction_and_size_of_fp32s(tmp_path, device, stage, offload, precision):
    if "bf16" in precision:
        device.require_bf16()
    options, json = PRECISIONS[precision]
    options = options | {"fp16_probe": False, "accum_grad": 4 // device.ranks, "grad_clip": 0.6}
    data = toy.batches(12)
    ours = update_of(train_toy(device, tmp_path, data, stage, offload, json, **options).value[0])
    theirs = update_of(toy.plain_loop(data, per_step=4, clip=0.6)[0])
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.999
    assert ours.norm() / theirs.norm() == pytest.approx(1, abs=0.01)
    assert not torch.allclose(ours, theirs, rtol=0, atol=1e-6), "it did not run in half precision"


@pytest.mark.matrix
@pytest.mark.parametrize(("stage", "offload"), [(0, False), (2, False), (3, True)])
@pytest.mark.parametrize("use_fp16", [False, True], ids=["NaN in fp32", "overflow in fp16"])
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step(tmp_path, device, stage, offload, use_fp16):
    data = toy.batches(6)
    expected, _ = toy.plain_loop(data, per_step=2, skip=[1])
    data[3]["factor"] = math.nan
    json = {}
    if use_fp16:
        data[3]["factor"] = 1e6
        json = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    actual, steps = train_toy(device, tmp_path, data, stage, offload, json, accum_grad=2 // device.ranks).value
    assert [step.applied for step in steps] == [True, False, True]
    assert_close(actual, expected, 1e-3)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("first", "second"), [((0, False), (0, False)), ((3, False), (2, True)), ((1, True), (3, False))]
)
def test_fused_adam_resumes_at_any_stage(tmp_path, device, first, second):
    data = toy.batches(6)
    train_toy(device, tmp_path, data, *first, optimizer=None).ok()
    finished = train_toy(device, tmp_path, data, *second, optimizer=None, max_epoch=2).ok()
    assert "resuming from" in finished.output
    expected, _ = toy.plain_loop(data, per_step=device.ranks, epochs=2, optimizer=torch.optim.Adam)
    # Adam moves a weight by 1e-3 a step at most, so a GPU's usual tolerance would hide a lost state.
    assert_close(finished.value[0], expected, min(device.tolerance, 1e-4))


def legacy_script(output, data, use_fsdp):
    from ds_train.legacy import Trainer

    trainer = Trainer(use_ddp=True, use_fsdp=use_fsdp, output_dir=output, max_epoch=2, grad_clip=0.5)
    model = toy.Toy().to(trainer.device)
    optim = toy.SGD(model.parameters())
    parts = {"model": model, "optim": optim, "scheduler": toy.DECAY(optim), "scaler": None}
    trainer.resume_checkpoint(**parts)
    mine = data[trainer.rank :: trainer.world_size]
    for epoch in range(2):
        trainer.train_epoch(**parts, dataloader_train=mine, dataloader_val=mine, epoch=epoch)
        trainer.validate_epoch(model=model, dataloader_val=mine, epoch=epoch + 1)
        trainer.save_checkpoint(epoch + 1, **parts)
    trainer.close()
    assert all(parameter.is_cuda for parameter in model.parameters())
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


@pytest.mark.matrix
@pytest.mark.parametrize("use_fsdp", [False, True])
def test_the_legacy_trainer_matches_a_plain_loop(tmp_path, device, use_fsdp):
    data = toy.batches(5)
    expected, _ = toy.plain_loop(data, per_step=device.ranks, epochs=2)
    assert_close(run_on(device, legacy_script, tmp_path, data, use_fsdp).value, expected, device.tolerance)
    assert_close(tmp_path / "model.pt.ep2", expected, device.tolerance)
