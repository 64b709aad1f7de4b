"""`ds_train.legacy`, driven as a user's own train.py drives FunASR's `Trainer`."""

from functools import partial
from pathlib import Path
from statistics import mean

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

import ds_train
from tests.promises import regression
from tests.promises.outputs import assert_close, mean_of, weights_in
from tests.promises.regression import DECAY, SGD, PlainLoop, in_groups, items, loss_of, weights_of
from tests.support.processes import run

approx = partial(pytest.approx, abs=1e-5)

TRAIN_SET = items(8)
VALID_SET = items(4, offset=-2.0)
TRAIN_CONF = {"max_epoch": 2, "grad_clip": 0.5, "log_interval": 2, "avg_nbest_model": 2}
ATTRIBUTES = """
    local_rank rank world_size device output_dir use_ddp use_fsdp use_fp16 use_bf16 max_epoch avg_nbest_model
    start_epoch start_data_split_i start_step step_in_epoch batch_total
    train_loss_avg train_acc_avg val_loss_avg val_acc_avg
""".split()


class Writer:
    """Stands for TensorBoard's `SummaryWriter`."""

    def __init__(self):
        self.scalars = {}
        self.is_closed = False

    def add_scalar(self, tag, value, step):
        self.scalars[tag] = value

    def close(self):
        self.is_closed = True


def loader(data):
    """This rank's batches. Together the ranks take four items a step."""
    ranks = ds_train.distributed.world_size()
    batches = [default_collate(group) for group in in_groups(data, 4 // ranks)]
    return batches[ds_train.distributed.rank() :: ranks]


def attributes_of(trainer):
    return {name: getattr(trainer, name) for name in ATTRIBUTES}


def script_with_keywords(output):
    from ds_train.legacy import Trainer, average_checkpoints

    ds_train.distributed.initialize()
    rank = ds_train.distributed.rank()
    trainer = Trainer(local_rank=rank, use_ddp=True, use_fsdp=False, use_fp16=False, output_dir=output, **TRAIN_CONF)
    plain = regression.ModelWithAcc().to(trainer.device)
    model = DistributedDataParallel(plain)
    optim = SGD(model.parameters())
    parts = {"model": model, "optim": optim, "scheduler": DECAY(optim), "scaler": None}
    writer = Writer()
    trainer.resume_checkpoint(**parts)
    for epoch in range(trainer.start_epoch, trainer.max_epoch):
        trainer.train_epoch(
            **parts,
            dataloader_train=loader(TRAIN_SET),
            dataloader_val=loader(VALID_SET),
            epoch=epoch,
            writer=writer,
            data_split_i=0,
            data_split_num=1,
            start_step=trainer.start_step,
        )
        trainer.validate_epoch(model=model, dataloader_val=loader(VALID_SET), epoch=epoch + 1, writer=writer)
        trainer.save_checkpoint(epoch=epoch + 1, step=None, step_in_epoch=None, train_loss_avg=0.0, **parts)
    trainer.log(
        epoch=1,
        batch_idx=1,
        step_in_epoch=2,
        batch_num_epoch=2,
        lr=0.25,
        loss=torch.tensor(1.5),
        speed_stats={"data_load": "0.125"},
        stats={"acc": torch.tensor(0.75), "nothing": None},
        writer=writer,
        tag="mine",
        data_split_i=0,
        data_split_num=1,
        log_step=1,
        unknown_to_the_trainer=True,
    )
    average = None
    if trainer.rank == 0:
        average = average_checkpoints(output_dir=trainer.output_dir, last_n=2, use_deepspeed=False)
    trainer.close(writer=writer)
    return {"weights": weights_of(plain), "trainer": attributes_of(trainer), "writer": writer, "average": average}


def script_with_positions(output, stops_halfway):
    """One epoch of two data slices. It may save and leave after the first step of the second slice."""
    from ds_train.legacy import Trainer, average_checkpoints

    trainer = Trainer(0, False, True, False, output, **TRAIN_CONF)
    model = regression.Model()
    optim = SGD(model.parameters())
    parts = (model, optim, DECAY(optim), None)
    writer = Writer()
    trainer.resume_checkpoint(*parts)
    at_start = attributes_of(trainer)
    for number in range(trainer.start_data_split_i, 2):
        batches = loader(TRAIN_SET)[trainer.start_step :]
        if stops_halfway and number == 1:
            batches = batches[:1]
        place = {"data_split_i": number, "data_split_num": 2, "start_step": trainer.start_step}
        trainer.train_epoch(*parts, batches, loader(VALID_SET), 0, writer, **place)
    trainer.validate_epoch(model, loader(VALID_SET), 1, writer)
    if stops_halfway:
        trainer.save_checkpoint(0, 1, *parts, 3)
    else:
        trainer.save_checkpoint(1, None, *parts)
    trainer.log(0, 1, 2, 2, 0.25, 1.5, {"data_load": 0.125}, {"acc": 0.75}, writer, "mine", 0, 1, 1)
    trainer.log(0, 2, 3, 2, 9.0, 9.0, None, None, writer, "between_intervals")
    trainer.close(writer)
    averages = [average_checkpoints(output, 1), average_checkpoints(output)]
    return {"weights": weights_of(model), "at_start": at_start, "writer": writer, "averages": averages}


@pytest.fixture(scope="module")
def plain():
    return PlainLoop(in_groups(TRAIN_SET, 4) * 2, SGD, DECAY, clip=0.5)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("legacy")


@pytest.fixture(scope="module")
def ranks(output):
    return run(script_with_keywords, output, ranks=2).ok().values


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    output = str(tmp_path_factory.mktemp("legacy_resumed"))
    run(script_with_positions, output, stops_halfway=True).ok()
    return run(script_with_positions, output, stops_halfway=False).value


def test_a_script_under_ddp_trains_as_a_plain_loop(ranks, output, plain):
    for rank in ranks:
        assert_close(rank["weights"], plain.weights[4])
    assert_close(weights_in(output / "model.pt.ep1"), plain.weights[2])


def test_the_trainer_says_how_it_was_set_up(ranks, output):
    for number, rank in enumerate(ranks):
        trainer = rank["trainer"]
        assert trainer["rank"] == number
        assert trainer["local_rank"] == number
        assert trainer["world_size"] == 2
        assert trainer["output_dir"] == str(output)
        assert trainer["use_ddp"]
        assert not trainer["use_fsdp"]
        assert not trainer["use_fp16"]
        assert not trainer["use_bf16"]
        assert trainer["max_epoch"] == 2
        assert trainer["avg_nbest_model"] == 2


def test_the_trainer_has_the_last_epochs_counts_and_means(ranks, plain):
    trainer = ranks[0]["trainer"]
    training_loss = mean([plain.loss[3], plain.loss[4]])
    validation_loss = loss_of(plain.weights[4], VALID_SET)
    assert trainer["step_in_epoch"] == 2
    assert trainer["batch_total"] == 4
    assert trainer["train_loss_avg"] == approx(training_loss)
    assert trainer["train_acc_avg"] == approx(training_loss)
    assert trainer["val_loss_avg"] == approx(validation_loss)
    assert trainer["val_acc_avg"] == approx(validation_loss)


def test_the_writer_gets_only_what_is_logged_and_is_closed(ranks, resumed):
    for writer in (ranks[0]["writer"], resumed["writer"]):
        assert writer.scalars["rank0_loss/mine"] == 1.5
        assert writer.scalars["rank0_lr/mine"] == 0.25
        assert writer.scalars["stats_rank0_acc/mine"] == 0.75
        assert writer.scalars["stats_rank0_data_load/mine"] == 0.125
        assert all(tag.endswith("/mine") for tag in writer.scalars)
        assert writer.is_closed


def test_average_checkpoints_returns_the_path_of_the_mean(ranks, resumed, output, plain):
    assert ranks[0]["average"] == str(output / "model.pt.avg2")
    assert_close(weights_in(ranks[0]["average"]), mean_of(plain.weights[2], plain.weights[4]))
    assert [Path(path).name for path in resumed["averages"]] == ["model.pt.avg1", "model.pt.avg5"]


def test_a_script_resumes_in_the_middle_of_a_data_slice(resumed, plain):
    trainer = resumed["at_start"]
    assert trainer["use_fsdp"]
    assert not trainer["use_ddp"]
    assert trainer["start_epoch"] == 0
    assert trainer["start_data_split_i"] == 1
    assert trainer["start_step"] == 1
    assert trainer["step_in_epoch"] == 3
    assert_close(resumed["weights"], plain.weights[4])


def test_a_finished_script_starts_after_its_last_epoch(ranks, output):
    again = run(script_with_keywords, output, ranks=2).value
    assert again["trainer"]["start_epoch"] == 2
    assert_close(again["weights"], ranks[0]["weights"])
