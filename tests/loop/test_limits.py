"""`max_steps` and `max_hours`."""

import pytest

from ds_train import distributed
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import SignalAt, assert_close, ledger, metrics, recipe

DATA = toy.batches(8)
NO_TIME = 1e-9


def plain_weights(steps, per_step):
    return toy.plain_loop((DATA * 100)[: steps * per_step], per_step)[0]


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), matrix(2, 3)])
def test_max_steps_ends_within_an_epoch_and_can_be_raised(tmp_path, ranks, stage):
    options = {"max_epoch": 5, "deepspeed_config": toy.zero_json(tmp_path, stage), "ranks": ranks}
    output = tmp_path / "out"
    run(toy.train, output, DATA, DATA, max_steps=3, **options).ok()
    assert_close(output / "model.pt.avg10", plain_weights(3, ranks), 1e-6)
    assert [row["step"] for row in metrics(output, "val")] == [3]
    assert "raise train_conf.max_steps" in run(toy.train, output, DATA, DATA, max_steps=3, **options).ok().output

    run(toy.train, output, DATA, DATA, max_steps=11, **options).ok()
    assert_close(output / "model.pt", plain_weights(11, ranks), 1e-6)


def test_the_first_of_max_steps_and_max_epoch_ends_the_run(tmp_path):
    _, steps = run(toy.train, tmp_path, DATA, max_steps=100, max_epoch=2).value
    assert len(steps) == 16


def test_max_steps_outlasts_the_epochs_of_a_models_folder(tmp_path, corpus):
    cli(*recipe(corpus, tmp_path / "base", "++train_conf.max_steps=1", "++train_conf.max_epoch=1")).ok()
    tune = (f"++model={tmp_path}/base", f"++train_data_set_list={corpus}/val.jsonl", "++dataset_conf.batch_size=99999")
    cli(*tune, f"++output_dir={tmp_path}/tuned", "++train_conf.max_steps=3").ok()
    assert [entry["step"] for entry in ledger(tmp_path / "tuned")["checkpoints"]][-1] == 3


def test_a_stopped_run_is_ended_by_lowering_max_steps(tmp_path):
    assert run(toy.train, tmp_path, DATA, DATA, hooks=[SignalAt(5)]).statuses == [143]
    run(toy.train, tmp_path, DATA, DATA, max_steps=2).ok()
    assert_close(tmp_path / "model.pt.avg10", plain_weights(5, 1), 1e-6)


def own_loop(output):
    from ds_train.legacy import Trainer

    model = toy.Toy()
    optim = toy.SGD(model.parameters())
    parts = {"model": model, "optim": optim, "scheduler": toy.DECAY(optim)}
    trainer = Trainer(output_dir=output, max_epoch=3, max_steps=10, grad_clip=0.5)
    for epoch in range(3):
        trainer.train_epoch(**parts, dataloader_train=DATA, dataloader_val=DATA, epoch=epoch)
        trainer.save_checkpoint(epoch + 1, **parts)
    trainer.close()
    return model.state_dict()


def test_a_users_own_loop_takes_no_step_past_max_steps(tmp_path):
    assert_close(run(own_loop, tmp_path).value, plain_weights(10, 1), 1e-6)


def with_one_rank_out_of_time(output):
    toy.train(output, DATA, DATA, max_hours=NO_TIME if distributed.rank() == 1 else 1000)
    return "finished"


def test_each_start_under_max_hours_gets_further_and_has_status_0(tmp_path):
    for step in range(1, 5):
        finished = run(with_one_rank_out_of_time, tmp_path, ranks=2).ok()
        assert finished.values == [None, None]
        assert ledger(tmp_path)["resume"][0]["step"] == step
    assert run(with_one_rank_out_of_time, tmp_path, ranks=2).value == "finished"
    assert_close(tmp_path / "model.pt.avg10", plain_weights(4, 2), 1e-6)


def test_the_command_stops_at_max_hours_and_carries_on_exactly(tmp_path, corpus):
    once = "++train_conf.max_epoch=1"
    output = cli(*recipe(corpus, tmp_path / "cut", once, f"++train_conf.max_hours={NO_TIME}")).ok().output
    assert "stopping at train_conf.max_hours=1e-09 after step 1; run the same command" in output
    for name in ("cut", "whole"):
        cli(*recipe(corpus, tmp_path / name, once, "++train_conf.max_hours=1")).ok()
    assert_close(tmp_path / "cut/model.pt", tmp_path / "whole/model.pt")
