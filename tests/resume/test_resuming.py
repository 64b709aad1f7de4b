"""A run that is stopped, in any way and on any layout, ends where the uninterrupted run does."""

import os
import shutil
import signal
import time
from collections import Counter
from functools import partial

import pytest
import torch

import ds_train
from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import Running, cli, command_line, run
from tests.support.runs import (
    SignalAt,
    assert_close,
    hook,
    json_lines,
    ledger,
    metrics,
    recipe,
    scalars,
    snapshot,
    write_lines,
)

OFTEN = (
    "++encoder_conf.num_blocks=1",
    "++decoder_conf.num_blocks=1",
    "++dataset_conf.num_workers=2",
    "++dataset_conf.data_split_num=2",
    "++dataset_conf.batch_size=450",
    "++train_conf.log_interval=1",
    "++train_conf.save_checkpoint_interval=2",
    "++train_conf.keep_nbest_models=3",
)


def killed_inside_a_save(*arguments):
    """Rank 0 dies with a new save's shards and weights written, and its copies not."""
    copy = shutil.copyfile

    def die(source, target):
        if "model.pt" in str(target):
            os.kill(os.getpid(), signal.SIGKILL)
        return copy(source, target)

    shutil.copyfile = die
    command_line(*arguments)


def timeless(output):
    return [{key: x for key, x in row.items() if "second" not in key} for row in json_lines(output / "metrics.jsonl")]


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), matrix(2, 2), matrix(2, 3)])
def test_a_real_model_that_is_killed_or_stopped_ends_bit_for_bit_the_same(tmp_path, corpus, ranks, stage):
    valid = write_lines(tmp_path / "val.jsonl", json_lines(corpus / "val.jsonl")[:5])

    def arguments(name, *overrides):
        return (*recipe(corpus, tmp_path / name, *OFTEN, *overrides, val=valid), f"--deepspeed_config=zero{stage}")

    whole, last = tmp_path / "whole", ranks - 1
    cli(*arguments("whole"), ranks=ranks).ok()
    assert metrics(whole, "train")[5]["epoch"] == 1, "both kills have to fall within the first epoch"
    for step, rank in ((4, 0), (6, last)):
        assert (
            -signal.SIGKILL
            in cli(*arguments("killed", hook("SignalAt", step=step, name="SIGKILL", rank=rank)), ranks=ranks).statuses
        )
    assert run(killed_inside_a_save, *arguments("killed"), ranks=ranks).statuses[0] == -signal.SIGKILL
    assert list((tmp_path / "killed").glob(".staging-*/model.pt.ep*"))
    for step in (3, 4):  # between two saves, and on one
        assert cli(*arguments("stopped", hook("SignalAt", step=step, rank=last)), ranks=ranks).statuses == [143] * ranks
    for output in (tmp_path / "killed", tmp_path / "stopped"):
        assert "0 epochs and 4 steps are done" in cli(*arguments(output.name), ranks=ranks).ok().output
        assert sorted(path.name for path in output.iterdir()) == sorted(path.name for path in whole.iterdir())
        for name in ("model.pt", "model.pt.best", "model.pt.avg2"):
            assert_close(output / name, whole / name)
        assert ledger(output)["checkpoints"] == ledger(whole)["checkpoints"]
        assert timeless(output) == timeless(whole)
        assert (output / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()
        assert Counter(scalars(output / "tensorboard")) == Counter(set(scalars(whole / "tensorboard")))


def stop_then_carry_on(warm, tmp_path, before, after, **options):
    """Each side is (ranks, stage, offload), with four batches a step."""
    data, runs = toy.batches(22), []
    for (ranks, stage, offload), hooks in ((before, [SignalAt(3)]), (after, [])):
        config = toy.zero_json(tmp_path, stage, offload, **options.get("json", {}))
        settings = {key: value for key, value in options.items() if key != "json"} | {
            "accum_grad": 4 // ranks,
            "max_epoch": 2,
        }
        runs.append(
            warm.run(toy.train, tmp_path / "out", data, ranks=ranks, deepspeed_config=config, hooks=hooks, **settings)
        )
    assert set(runs[0].statuses) == {143}, runs[0].output
    return runs[1].ok(), data


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, False), (3, False), (2, True), (3, True)])
@pytest.mark.parametrize("ranks", [(2, 1), (1, 2)], ids=["2 then 1", "1 then 2"])
def test_resuming_at_another_world_size(warm, tmp_path, stage, offload, ranks):
    other_frozen_weights = toy.Toy()
    other_frozen_weights.frozen.weight.data += 1
    config = toy.zero_json(tmp_path, stage, offload)
    train = partial(
        warm.run, toy.train, tmp_path / "out", data := toy.batches(22), deepspeed_config=config, max_epoch=2
    )
    assert set(train(ranks=ranks[0], accum_grad=4 // ranks[0], hooks=[SignalAt(3)]).statuses) == {143}
    actual, steps = train(ranks=ranks[1], accum_grad=4 // ranks[1], model=other_frozen_weights).value
    assert len(steps) == 9
    assert_close(actual, toy.plain_loop(data, per_step=4, epochs=2)[0], 1e-6)


@pytest.mark.parametrize("stages", [(0, 2), (2, 3), (3, 0), (3, 1)])
def test_resuming_at_another_stage_keeps_the_optimizer_too(warm, tmp_path, stages):
    finished, data = stop_then_carry_on(warm, tmp_path, (2, stages[0], False), (2, stages[1], False), optimizer=None)
    assert f"warning: saved at ZeRO stage {stages[0]}" in finished.output
    assert_close(finished.value[0], toy.plain_loop(data, per_step=4, epochs=2, optimizer=torch.optim.Adam)[0], 1e-6)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize(
    "json",
    [{"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 4}}],
    ids=["bf16", "fp16"],
)
def test_half_precision_resumes_exactly_with_its_loss_scale(warm, tmp_path, stage, json):
    """For fp16, DeepSpeed's hardware probe is patched."""
    options = {"optimizer": None, "fp16_probe": True}
    finished, data = stop_then_carry_on(warm, tmp_path, (2, stage, False), (2, stage, False), json=json, **options)
    config = toy.zero_json(tmp_path, stage, **json)
    whole, steps = warm.run(
        toy.train, tmp_path / "whole", data, ranks=2, deepspeed_config=config, accum_grad=2, max_epoch=2, **options
    ).value
    assert_close(finished.value[0], whole)
    assert [step.loss_scale for step in finished.value[1]] == [step.loss_scale for step in steps[3:]]
    assert "bf16" in json or steps[-1].loss_scale > 16


class Counted(list):
    def __getitem__(self, index):
        print(f"read {index};")
        return super().__getitem__(index)


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGUSR1", 143)])
def test_a_signal_to_one_rank_saves_without_ranking_and_skipped_batches_are_not_read(warm, tmp_path, name, status):
    train = partial(warm.run, toy.train, tmp_path, Counted(toy.batches(10)), toy.batches(1), ranks=2)
    assert train(hooks=[SignalAt(3, name, rank=1)]).statuses == [status, status]
    assert (ledger(tmp_path)["checkpoints"], [point["tag"] for point in ledger(tmp_path)["resume"]]) == (
        [],
        ["checkpoint-3"],
    )
    output = train().ok().output.split("resuming from")[1]  # before that, a fixed sample is read to recognise the data
    assert [output.count(f"read {index};") for index in range(1, 10)] == [0] * 5 + [1] * 4  # 0 is the memory probe's


class Stuck(ds_train.Hook):
    def before_step(self, run):
        print("stuck")
        time.sleep(600)


def test_a_second_ctrl_c_leaves_at_once_and_a_second_run_is_kept_out(tmp_path):
    running = Running(toy.train, tmp_path, toy.batches(2), hooks=[Stuck()])
    running.wait_for("stuck")
    assert "another run is using" in run(toy.train, tmp_path, toy.batches(2)).output
    os.kill(running.processes[0].pid, signal.SIGINT)
    time.sleep(1.5)
    assert running.processes[0].is_alive()
    os.kill(running.processes[0].pid, signal.SIGINT)
    assert running.finish().statuses == [130]


def test_a_finished_command_changes_nothing_and_more_epochs_carry_on(warm, tmp_path, corpus):
    def train(output, *overrides, launch=warm.cli):
        return launch(*recipe(corpus, output, *overrides, train="val.jsonl"))

    short, long = tmp_path / "short", tmp_path / "long"
    train(short, "++train_conf.max_epoch=1", launch=cli).ok()
    before = snapshot(short)
    assert "already finished" in train(short, "++train_conf.max_epoch=1").ok().output
    train(short, "++train_conf.resume=false").refused("resume=false", "another output_dir")
    train(short, "++encoder_conf.linear_units=48").refused("the model is not the one", "(64, 32)", "init_param")
    swapped = tmp_path / "swapped.txt"
    swapped.write_text((corpus / "tokens.txt").read_text().replace("1\n2", "2\n1"))
    train(short, f"++tokenizer_conf.token_list={swapped}").refused("token list")
    assert snapshot(short) == before
    for output in (short, long):
        train(output).ok()
    assert_close(short / "model.pt.avg2", long / "model.pt.avg2")


def test_changed_data_and_a_changed_optimizer_are_named(warm, tmp_path):
    assert warm.run(
        toy.train, tmp_path, toy.batches(8), toy.batches(2), hooks=[SignalAt(5)], save_checkpoint_interval=4
    ).statuses == [143]
    finished = warm.run(toy.train, tmp_path, toy.batches(6), toy.batches(3), optimizer=None).ok()
    assert len(finished.value[1]) == 6
    for words in (
        "the training data, the batching or the seed has changed",
        "validation set has changed",
        "it was SGD, and is now Adam",
    ):
        assert words in finished.output
    assert [entry["name"] for entry in ledger(tmp_path)["checkpoints"]] == ["model.pt.ep1"]
    assert (tmp_path / "model.pt.ep0.4").exists()


def flip_a_weight(path):
    stored = toy.Toy().frozen.weight.detach().numpy().tobytes()
    assert stored in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(stored, stored[::-1]))


@pytest.mark.parametrize(
    "damage", [os.remove, partial(os.truncate, length=100), flip_a_weight], ids=["gone", "cut", "flipped"]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(warm, tmp_path, damage):
    train = partial(
        warm.run, toy.train, tmp_path, data := toy.batches(4), toy.batches(2), deepspeed_config="zero2", ranks=2
    )
    train(max_epoch=2).ok()
    damage(tmp_path / "ds_state/checkpoint-4/mp_rank_00_model_states.pt")
    finished = train(max_epoch=3).ok()
    assert "checkpoint-4 is damaged" in finished.output
    assert_close(finished.value[0], toy.plain_loop(data, per_step=2, epochs=3)[0], 1e-6)
    assert [row["step"] for row in metrics(tmp_path, "val")] == [2, 4, 6]


def train_on_different_data(output):
    toy.train(output, toy.batches(3 + ds_train.distributed.rank()))


def test_ranks_that_see_different_data_are_told_so(tmp_path):
    assert all(
        "do not see the same data" in output for output in run(train_on_different_data, tmp_path, ranks=2).outputs
    )


def train_with_a_fast_clock(*arguments):
    """A rank waits for seconds, in case a network disk is slow to show a file."""
    monotonic = time.monotonic
    time.monotonic = lambda: 20 * monotonic()
    toy.train(*arguments)


def test_nodes_without_a_shared_disk_are_told_so(tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
    finished = run(train_with_a_fast_clock, "out", toy.batches(2), ranks=2, cwd=lambda rank: tmp_path / str(rank))
    assert all("All nodes need output_dir on a shared disk" in output for output in finished.outputs)
