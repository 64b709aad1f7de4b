"""FunASR's Trainer class, driven as a user's own train.py drives it."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ds_train import UserError, distributed
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import run
from tests.support.runs import RECIPES, SLOW_START, assert_close, ledger, metrics, recipe, stock_decode, weights


def own_script(output, epochs, data, use_fsdp=False, stop_after=None):
    from ds_train.legacy import Trainer, average_checkpoints

    distributed.initialize()
    rank, ranks = distributed.rank(), distributed.world_size()
    plain = toy.Toy()
    model = DistributedDataParallel(plain)
    optim = toy.SGD(model.parameters())
    scheduler = toy.DECAY(optim)
    trainer = Trainer(
        rank,
        True,
        use_fsdp,
        False,
        output,
        max_epoch=epochs,
        grad_clip=0.5,
        validate_interval=2,
        save_checkpoint_interval=2,
        log_interval=1,
    )
    parts = {"model": model, "optim": optim, "scheduler": scheduler, "scaler": None}
    trainer.resume_checkpoint(**parts)
    for epoch in range(trainer.start_epoch, trainer.max_epoch):
        loaders = {
            "dataloader_train": data[rank::ranks][trainer.start_step :],
            "dataloader_val": toy.batches(1)[rank::ranks],
        }
        trainer.train_epoch(**parts, **loaders, epoch=epoch, writer=None, start_step=trainer.start_step)
        trainer.start_step = 0
        trainer.validate_epoch(model=model, dataloader_val=loaders["dataloader_val"], epoch=epoch + 1)
        trainer.log(epoch, loss=trainer.val_loss_avg, stats={"acc": torch.tensor(trainer.val_acc_avg)}, tag="mine")
        if epoch == stop_after:
            return None
        trainer.save_checkpoint(epoch + 1, **parts)
    if trainer.rank == 0:
        average_checkpoints(trainer.output_dir, 2)
    trainer.close()
    return plain.state_dict()


@pytest.mark.parametrize("use_fsdp", [False, True])
def test_uneven_loaders_under_ddp_match_a_plain_loop_and_resume(tmp_path, use_fsdp):
    data = toy.batches(5)
    run(own_script, tmp_path, 3, data, use_fsdp, stop_after=1, ranks=2).ok()
    finished = run(own_script, tmp_path, 3, data, use_fsdp, ranks=2).ok()
    assert "1 epoch and 5 steps are done" in finished.output
    assert "mine, epoch: 2/3" in finished.output
    assert f"ZeRO stage {3 * use_fsdp}" in finished.output
    for side in (finished.value, tmp_path / "model.pt.ep3"):
        assert_close(side, toy.plain_loop(data, per_step=2, epochs=3)[0], 1e-6)
    assert [entry["name"][9:] for entry in ledger(tmp_path)["checkpoints"]] == [
        "ep0.2",
        "ep1",
        "ep1.2",
        "ep2",
        "ep2.2",
        "ep3",
    ]
    assert weights(tmp_path / "model.pt.avg2").keys() == finished.value.keys()


class Failing(toy.Toy):
    """Fails where a batch says so: in the middle of its forward, or of its backward."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.second.register_forward_hook(self.fail_if_told)

    def forward(self, fails=None, **batch):
        self.calls += self.training
        self.fails = fails
        return super().forward(**batch)

    def fail_if_told(self, layer, inputs, output):
        if self.fails == "forward":
            raise ZeroDivisionError
        if self.fails == "backward":
            output.register_hook(lambda gradient: 1 / 0)


def train_past_errors(folder, config, data):
    from ds_train.legacy import Trainer

    settings = {"use_deepspeed": True, "deepspeed_config": str(config), "accum_grad": 2, "grad_clip": 0.5}
    trainer = Trainer(output_dir=folder, **settings)
    model = Failing()
    model(**data[0])[0].backward()  # the caller's own gradient is stale too
    model.calls.zero_()
    optim = toy.SGD(model.parameters())
    parts = (model, optim, toy.DECAY(optim), None)
    mine = data[trainer.rank :: trainer.world_size]
    for epoch, place in enumerate(["forward", "backward"] * 2):
        earlier_batches = mine[: epoch // 2]
        with pytest.raises(ZeroDivisionError):
            trainer.train_epoch(*parts, [*earlier_batches, mine[1] | {"fails": place}], None, epoch)
        trainer.train_epoch(*parts, mine, None, epoch)
    with pytest.raises(ZeroDivisionError):
        trainer.validate_epoch(model, [mine[0] | {"fails": "forward"}])
    trainer.close()
    return model.state_dict()


@pytest.mark.parametrize(
    ("stage", "offload"),
    [(0, False), matrix(1, False), (2, False), (3, False), matrix(2, True), matrix(3, True)],
)
def test_after_an_error_that_the_caller_catches_training_goes_on_without_its_gradient(tmp_path, stage, offload):
    data = toy.batches(8)
    config = toy.zero_json(tmp_path, stage, offload, wall_clock_breakdown=True)
    expected, _ = toy.plain_loop(data, per_step=4, epochs=4)
    for actual in run(train_past_errors, tmp_path / "out", config, data, ranks=2).ok().values:
        assert actual.pop("calls") == 16
        assert_close(actual, expected, 1e-6)


def with_a_frozen_group(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optim = toy.SGD([{"params": model.frozen.parameters(), "lr": 9.0}, {"params": trained}])
    return optim, torch.optim.lr_scheduler.LambdaLR(optim, [lambda step: 1, lambda step: 0.9**step])


def train_twice_with_a_frozen_group(folder, use_fsdp, data):
    from ds_train.legacy import Trainer

    model = toy.Toy()
    optim, scheduler = with_a_frozen_group(model)
    for epoch in range(2):
        trainer = Trainer(use_fsdp=use_fsdp, output_dir=folder, grad_clip=0.5)
        trainer.train_epoch(model, optim, scheduler, None, data, None, epoch)
        trainer.save_checkpoint(epoch + 1)
        trainer.close()
    assert [len(group["params"]) for group in optim.state_dict()["param_groups"]] == [2, 7]
    assert [group["lr"] for group in optim.param_groups] == pytest.approx([9.0, 0.1 * 0.9**6])
    return model.state_dict()


@pytest.mark.parametrize("use_fsdp", [matrix(False), True])
def test_a_group_of_frozen_tensors_stays_in_the_callers_optimizer_and_shifts_no_rate(tmp_path, use_fsdp):
    data = toy.batches(3)
    actual = run(train_twice_with_a_frozen_group, tmp_path, use_fsdp, data).value
    assert_close(actual, toy.plain_loop(data, per_step=1, epochs=2)[0], 1e-6)


def wrapped_in_fsdp(output):
    from torch.distributed.fsdp import FullyShardedDataParallel

    from ds_train.legacy import Trainer

    trainer = Trainer(0, output_dir=output)
    model = FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=trainer.device)
    with pytest.raises(UserError, match="wrapped in FSDP"):
        trainer.resume_checkpoint(model, toy.SGD(model.parameters()))


def test_a_model_wrapped_in_fsdp_is_refused(tmp_path):
    run(wrapped_in_fsdp, tmp_path).ok()


def funasrs_train_py(*arguments):
    from funasr.bin import train

    from ds_train import legacy
    from ds_train.config.recipe import load_recipe

    train.Trainer, train.average_checkpoints = legacy.Trainer, legacy.average_checkpoints
    train.main(
        **load_recipe(str(RECIPES), arguments[3], [*arguments[4:], "++device=cpu", "++disable_update=true", "++ncpu=1"])
    )


@pytest.mark.learns
def test_funasrs_own_train_py_runs_on_this_class(tmp_path, corpus):
    run(funasrs_train_py, *recipe(corpus, tmp_path, *SLOW_START)).ok()
    first, last = metrics(tmp_path, "val")
    assert last["loss"] < first["loss"]
    assert last["utterances"] == 11
    _, loaded = run(
        stock_decode,
        [str(corpus / "val/val_0000.wav")],
        model=str(tmp_path),
        init_param=str(tmp_path / "model.pt.avg2"),
    ).value
    assert_close(loaded, tmp_path / "model.pt.avg2")
