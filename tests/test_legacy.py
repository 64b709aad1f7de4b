"""FunASR's Trainer class, driven as a user's own train.py drives it."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from ds_train import UserError, distributed
from tests.support import toy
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
    assert "1 epochs and 5 steps are done" in finished.output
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
