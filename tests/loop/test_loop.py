"""Validation, intervals, early stopping, and what happens when a rank stalls or runs out of memory."""

import json
import math
import os
import signal
import time
from functools import partial

import psutil
import pytest
import torch

import ds_train
from ds_train.loop import watchdog
from tests.support import toy
from tests.support.clocks import ManualClock, SleeplessClock, with_clock
from tests.support.marks import matrix
from tests.support.processes import Running, cli, run
from tests.support.runs import PLAIN_SGD, SEED, SLOW_START, assert_close, ledger, metrics, recipe, weights


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_validation_equals_a_plain_computation_for_a_set_that_does_not_divide(tmp_path, stage):
    valid = toy.batches(5, seed=2)
    final, _ = run(
        toy.train, tmp_path, toy.batches(4), valid, ranks=2, deepspeed_config=toy.zero_json(tmp_path, stage)
    ).value
    model = toy.Toy()
    model.load_state_dict(final)
    loss, stats, _ = model(torch.cat([batch["x"] for batch in valid]), torch.cat([batch["y"] for batch in valid]))
    (row,) = metrics(tmp_path, "val")
    assert (row["loss"], row["acc"], row["utterances"]) == pytest.approx(
        (loss.item(), stats["acc"].item(), 5), abs=1e-6
    )


def stock_validation(folder, manifest):
    """FunASR's own model, dataset, filterbank and sampler, in one process."""
    from funasr import AutoModel
    from funasr.register import tables

    auto = AutoModel(model=str(folder), device="cpu", disable_update=True, ncpu=1)
    conf = auto.kwargs["dataset_conf"] | {"is_training": False}
    dataset = tables.dataset_classes["AudioDataset"](
        str(manifest), frontend=auto.kwargs["frontend"], tokenizer=auto.kwargs["tokenizer"], **conf
    )
    sampler = tables.batch_sampler_classes[conf["batch_sampler"]](dataset, **conf)["batch_sampler"]
    with torch.no_grad():
        outputs = [auto.model(**dataset.collator([dataset[row] for row in batch])) for batch in sampler]
    total = sum(weight for *_, weight in outputs)
    return len(outputs), {
        key: float(sum(stats[key] * weight for _, stats, weight in outputs) / total) for key in ("loss", "acc")
    }


def test_validation_of_a_real_model_equals_stock_funasrs_numbers(tmp_path, corpus):
    overrides = ("++frontend_conf.dither=0", "++train_conf.max_epoch=1", "++dataset_conf.batch_size=700")
    cli(*recipe(corpus, tmp_path, *overrides, name="conformer"), "--deepspeed_config=zero3", ranks=2).ok()
    batches, expected = run(stock_validation, tmp_path, corpus / "val.jsonl").value
    (row,) = metrics(tmp_path, "val")
    assert batches % 2 == 1
    assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert row["utterances"] == 11


@pytest.mark.parametrize(
    ("name", "stage"), [("paraformer", 0), matrix("paraformer_streaming", 0), matrix("transformer", 2)]
)
def test_one_rank_with_accumulation_matches_two_ranks_with_dropout_and_dither(tmp_path, corpus, name, stage):
    """Stages round the gradient's norm differently, and one bit decides whether Paraformer's last token fires."""

    def train(output, *overrides, ranks=1):
        cli(
            *recipe(corpus, tmp_path / output, *PLAIN_SGD, "++dataset_conf.data_split_num=2", *overrides, name=name),
            ranks=ranks,
        ).ok()
        return tmp_path / output

    one = train("one", "++train_conf.accum_grad=2")
    two = train("two", "++dataset_conf.num_workers=2", f"--deepspeed_config=zero{stage}", ranks=2)
    assert_close(one / "model.pt", two / "model.pt", 1e-5)
    assert [row["loss"] for row in metrics(one, "val")] == pytest.approx(
        [row["loss"] for row in metrics(two, "val")], rel=1e-5
    )
    with pytest.raises(AssertionError):
        assert_close(
            one / "model.pt",
            train("undithered", "++train_conf.accum_grad=2", "++frontend_conf.dither=0") / "model.pt",
            1e-5,
        )


def train_in_fp16(*arguments):
    from deepspeed.accelerator import get_accelerator

    from tests.support.processes import command_line

    get_accelerator().is_fp16_supported = lambda: True
    command_line(*arguments, "++train_conf.use_fp16=true")


@pytest.mark.learns
@pytest.mark.parametrize("stage", [0, matrix(2), matrix(3)])
def test_a_real_model_trains_in_fp16(tmp_path, corpus, stage):
    """DeepSpeed's hardware probe is patched."""
    config = tmp_path / "zero.json"
    config.write_text(json.dumps({"zero_optimization": {"stage": stage}, "fp16": {"initial_scale_power": 6}}))
    learning = (*SLOW_START, "++optim_conf.lr=0.008", "++train_conf.max_epoch=3")
    arguments = recipe(corpus, tmp_path / "out", *learning, name="paraformer")
    finished = run(train_in_fp16, *arguments, "--deepspeed_config", config, ranks=2).ok()
    assert finished.output.count("is skipped") <= 2, "a loss can fall although most of the 12 steps overflow"
    losses = [row["loss"] for row in metrics(tmp_path / "out", "val")]
    assert losses[-1] < 0.9 * losses[0]
    assert {tensor.dtype for tensor in weights(tmp_path / "out/model.pt").values()} == {torch.float32}


def test_intervals_count_one_ranks_batches_and_a_save_is_validated_first(tmp_path):
    options = {"accum_grad": 2, "validate_interval": 3, "save_checkpoint_interval": 7, "log_interval": 4}
    run(toy.train, tmp_path, toy.batches(20), toy.batches(2), ranks=2, **options).ok()
    assert [row["step"] for row in metrics(tmp_path, "train")] == [2, 4, 5]
    assert [row["step"] for row in metrics(tmp_path, "val")] == [2, 3, 4, 5]
    assert [(entry["name"], list(entry["scores"])) for entry in ledger(tmp_path)["checkpoints"]] == [
        ("model.pt.ep0.8", ["valid"]),
        ("model.pt.ep1", ["valid"]),
    ]


def test_running_averages_are_weighted_and_begin_anew_each_epoch(tmp_path):
    data = toy.batches(3)
    _, steps = run(toy.train, tmp_path, data, max_epoch=2).value
    sizes = [len(batch["y"]) for batch in data]
    for epoch in (steps[:3], steps[3:]):
        mean = sum(step.stats["loss"] * size for step, size in zip(epoch, sizes, strict=True)) / sum(sizes)
        assert epoch[-1].slice_stats["loss"] == pytest.approx(mean)


@pytest.mark.learns
def test_early_stopping_counts_epochs_and_holds_after_a_restart(tmp_path):
    contrary = [batch | {"y": (batch["y"] + 1) % 3} for batch in toy.batches(4)]
    options = {"model": toy.Toy(seed=SEED), "max_epoch": 30, "early_stopping_patience": 2}
    train = partial(run, toy.train, tmp_path, toy.batches(4), contrary, **options)
    assert "stopping early" in train().ok().output
    losses = [row["loss"] for row in metrics(tmp_path, "val")]
    assert losses.index(min(losses)) == len(losses) - 3
    assert train().value[1] == []


def test_a_loss_of_900_has_infinite_perplexity_and_the_run_goes_on(tmp_path):
    data = [batch | {"factor": 900.0} for batch in toy.batches(2)]
    assert "(ppl_avg_slice: inf)" in run(toy.train, tmp_path, data).ok().output


def test_fifty_skipped_steps_end_the_run_and_the_checkpoint_stands(tmp_path):
    data = toy.batches(70)
    for batch in data[4:]:
        batch["factor"] = math.nan
    finished = run(toy.train, tmp_path, data, save_checkpoint_interval=4, keep_nbest_models=2)
    assert finished.statuses == [1]
    assert "50 steps in a row were skipped" in finished.output
    assert_close(tmp_path / "model.pt", toy.plain_loop(data[:4], 1)[0], 1e-6)


class Misbehave(ds_train.Hook):
    every_rank = True

    def __init__(self, how):
        self.how = how

    def before_step(self, run):
        if run.progress.step == 1 and ds_train.distributed.rank() == 1:
            if self.how == "sleeps":
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGSTOP if self.how == "freezes" else signal.SIGKILL)


def assert_blames_rank_1(finished, output, verdict):
    assert finished.statuses[0] == 1
    assert f"rank 1 {verdict}" in finished.output
    assert "stack of rank 0:" in (output / "train.log").read_text()


@pytest.mark.matrix
def test_a_stalled_rank_ends_the_job_and_is_named(tmp_path):
    """This is the one stall on the real clock."""
    running = Running(toy.train, tmp_path, toy.batches(8), ranks=2, timeout=6, hooks=[Misbehave("sleeps")])
    assert_blames_rank_1(running.finish(until=lambda statuses: statuses[0] is not None), tmp_path, "stalled")
    assert "time.sleep(600)" in (tmp_path / "train.log").read_text()


def test_a_dead_rank_ends_the_job_and_is_named(tmp_path):
    options = {"ranks": 2, "hooks": [Misbehave("dies")]}
    running = Running(with_clock, SleeplessClock(), toy.train, tmp_path, toy.batches(8), **options)
    assert_blames_rank_1(running.finish(), tmp_path, "died")


def test_a_frozen_rank_ends_the_job_and_is_named(tmp_path):
    clock = ManualClock(tmp_path / "clock")
    options = {"ranks": 2, "timeout": clock.TIMEOUT, "hooks": [Misbehave("freezes")]}
    running = Running(with_clock, clock, toy.train, tmp_path / "out", toy.batches(8), **options)
    rank_1 = psutil.Process(running.processes[1].pid)

    def rank_0_has_ended(statuses):
        if statuses[1] is None and rank_1.status() == psutil.STATUS_STOPPED:
            clock.advance(1)
        return statuses[0] is not None

    assert_blames_rank_1(running.finish(until=rank_0_has_ended), tmp_path / "out", "stalled")


class SlowValidation(toy.Toy):
    def forward(self, **batch):
        if not self.training and ds_train.distributed.is_master():
            watchdog.time.spend(ticks=1)
        return super().forward(**batch)


class SlowSave(ds_train.Hook):
    every_rank = True

    def before_save(self, run):
        ds_train.distributed.all_arrive(60)  # time must not pass until both ranks are in the save
        if ds_train.distributed.is_master():
            watchdog.time.spend(ticks=10)


def test_a_long_validation_or_save_is_not_a_stall(tmp_path):
    """Each of the two takes 10 ticks, and the timeout is 8."""
    clock = ManualClock(tmp_path / "clock")
    options = {"model": SlowValidation(), "hooks": [SlowSave()], "avg_nbest_model": 0, "timeout": clock.TIMEOUT}
    run(with_clock, clock, toy.train, tmp_path / "out", toy.batches(2), toy.batches(20), ranks=2, **options).ok()
    assert metrics(tmp_path / "out", "val")[0]["utterances"] == 20
    assert clock.monotonic() > 2 * clock.TIMEOUT


class Greedy(torch.nn.Module):
    """Really runs out of memory: on more than 1,000 padded frames, or on a chosen call."""

    def __init__(self, on_call=None):
        super().__init__()
        self.scale, self.calls, self.on_call = torch.nn.Parameter(torch.ones(1)), 0, on_call

    def forward(self, frames):
        self.calls += 1
        if frames.max() * len(frames) > 1000 or (self.calls == self.on_call and ds_train.distributed.rank() == 1):
            torch.empty(2**50, dtype=torch.uint8, device=frames.device)
        return self.scale.square(), {}, len(frames)


class Clips(list):
    lengths = range(50, 100)


def train_greedy(output, batch_size, **options):
    data = Clips({"frames": length} for length in Clips.lengths)
    ds_train.train(
        Greedy(**options),
        data,
        output_dir=output,
        batch_type="length",
        batch_size=batch_size,
        max_epoch=3,
        deepspeed_config="zero2",
        timeout=8,
        split_on_oom=False,
    )


def test_a_batch_that_cannot_fit_is_found_before_step_1_with_a_size_that_does(tmp_path):
    finished = run(train_greedy, tmp_path, 3000, ranks=2)
    estimate = int(finished.outputs[0].split("About dataset_conf.batch_size=")[1].split()[0])
    assert not (tmp_path / "metrics.jsonl").exists()
    assert 700 < estimate <= 1000
    run(train_greedy, tmp_path, estimate).ok()


def test_running_out_of_memory_later_names_the_batch_and_leaves_the_checkpoint_whole(tmp_path):
    finished = run(with_clock, SleeplessClock(), train_greedy, tmp_path, 1000, on_call=6, ranks=2)
    assert "out of memory on the batch of" in finished.outputs[1]
    assert "rank 1 died" in finished.outputs[0]
    assert "resuming from" in run(train_greedy, tmp_path, 1000).ok().output
