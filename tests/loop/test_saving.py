"""A fault at each file operation of a save."""

import errno
import os
import resource
import shutil
import signal
import sys
from functools import partial

import psutil
import pytest
import torch

import ds_train
from tests.support import toy
from tests.support.processes import Running, run
from tests.support.runs import SEED, assert_close, ledger, metrics, snapshot, weights

DATA, VALID = toy.batches(2), toy.batches(2, seed=2)
OPTIONS = {"max_epoch": 3, "keep_nbest_models": 1, "avg_nbest_model": 1, "deepspeed_config": "zero2"}
EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.truncate")


class LastSave(ds_train.Hook):
    """Calls `action` before each file operation, from the start of the last save to the end of the average.

    That save also prunes. `action` gets the operation's number, which starts at 0.
    """

    def __init__(self, action):
        self.action, self.count, self.armed = action, 0, False

    def before_save(self, run):
        self.armed = run.progress.step == 6

    def after_train(self, run, result):
        self.armed = False

    def before_operation(self):
        if self.armed:
            self.count += 1
            self.action(self.count - 1)


def intercept(output, hooks):
    """Tell the last of the hooks of each file operation, for as long as this process lives."""

    def audit(event, arguments):
        if event in EVENTS and (str(output) in str(arguments[0]) or event in ("os.remove", "os.rmdir")):
            hooks[-1].before_operation()

    fsync = os.fsync
    os.fsync = lambda descriptor: (hooks[-1].before_operation(), fsync(descriptor))
    sys.addaudithook(audit)


def fail_each_operation(folder, code):
    """Train in folder `n` with an error at operation `n`. Return the number of the first run that has no error."""

    def fail(number):
        if number == nth:
            raise OSError(code, os.strerror(code))

    hooks = []
    intercept(folder, hooks)
    nth = -1
    while not hooks or hooks[-1].count > nth:
        nth += 1
        hooks.append(LastSave(fail))
        try:
            toy.train(folder / str(nth), DATA, VALID, hooks=hooks[-1:], **OPTIONS)
        except ds_train.RunError as error:
            assert os.strerror(code) in str(error)
    return nth


def signal_at_operations(output, number, first=0):
    """Train, and send this process the signal before each file operation from the `first` on."""

    def send(nth):
        if nth >= first:
            signal.raise_signal(number)

    intercept(output, hooks := [LastSave(send)])
    toy.train(output, DATA, VALID, hooks=hooks, **OPTIONS)


def resume_all(outputs):
    return [len(toy.train(output, DATA, VALID, **OPTIONS)[1]) for output in outputs]


def listing(output):
    return sorted(path.relative_to(output) for path in output.rglob("*") if "tfevents" not in path.name)


def assert_all_resume(outputs, whole):
    """Check that each folder has readable weights now, and ends as the uninterrupted run did once it is resumed."""
    for output in outputs:
        assert weights(output / "model.pt").keys() == weights(whole / "model.pt").keys()
    assert set(run(resume_all, outputs).value) == {0, 2}, "the last epoch is done again at most"
    for output in outputs:
        assert listing(output) == listing(whole)
        for name in ("model.pt", "model.pt.best", "model.pt.avg1"):
            assert_close(output / name, whole / name)
        assert [row["step"] for row in metrics(output, "val")] == [2, 4, 6]


@pytest.mark.matrix
@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC], ids=errno.errorcode.get)
def test_an_error_at_each_file_operation_leaves_a_run_that_resumes(tmp_path, code):
    count = run(fail_each_operation, tmp_path, code).value
    assert count > 40
    assert_all_resume([tmp_path / str(nth) for nth in range(count)], whole=tmp_path / str(count))


def is_frozen(pid):
    """Return whether every thread of the process has stopped."""
    try:
        threads = psutil.Process(pid).threads()
        return all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in threads)
    except psutil.NoSuchProcess:
        return False


def test_a_kill_at_each_file_operation_leaves_a_run_that_resumes(tmp_path):
    """A frozen process's folder holds just what a kill would leave, so one run that freezes often gives every case."""
    whole = tmp_path / "whole"
    running = Running(signal_at_operations, whole, signal.SIGSTOP)
    pid = running.processes[0].pid
    states, outputs = [], []

    def copy_if_frozen(statuses):
        if is_frozen(pid):
            state = (listing(whole), snapshot(whole))
            if state not in states:  # reading or flushing a file changes nothing
                outputs.append(shutil.copytree(whole, tmp_path / str(len(states))))
            states.append(state)
            os.kill(pid, signal.SIGCONT)

    running.finish(until=copy_if_frozen).ok()
    assert len(states) > 40
    killed = tmp_path / "killed"
    assert run(signal_at_operations, killed, signal.SIGKILL, first=len(states) // 2).statuses == [-signal.SIGKILL]
    assert_all_resume([*outputs, killed], whole)


class FillTheDisk(ds_train.Hook):
    """The kernel cuts rank 1's writes short, in the middle of a file."""

    every_rank = True

    def before_save(self, run):
        if run.progress.epoch == 2 and ds_train.distributed.rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_write_that_fails_on_one_rank_stops_all_and_names_the_checkpoint_that_stands(tmp_path, stage):
    train = partial(run, toy.train, tmp_path, DATA, ranks=2, max_epoch=2, deepspeed_config=f"zero{stage}")
    assert "File too large\n  The checkpoint of step 1 is intact" in train(hooks=[FillTheDisk()]).outputs[0]
    assert not list(tmp_path.glob(".staging*"))
    assert_close(train().value[0], toy.plain_loop(DATA, per_step=2, epochs=2)[0], 1e-6)


@pytest.mark.learns
def test_pruning_keeps_the_best_the_newest_two_sets_of_shards_and_what_is_not_ours(tmp_path):
    foreign = ["model.pt.ep99", "model.pt.ep2", "notes.txt", "ds_state/checkpoint-77/mine"]
    for name in foreign:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    contrary = [batch | {"y": (batch["y"] + 1) % 3} for batch in DATA]
    options = {"max_epoch": 6, "keep_nbest_models": 2, "avg_nbest_model": 2, "avg_keep_nbest_models_type": "loss"}
    run(toy.train, tmp_path, DATA, contrary, model=toy.Toy(seed=SEED), **options).ok()
    best = [f"model.pt.ep{row['epoch']}" for row in sorted(metrics(tmp_path, "val"), key=lambda row: row["loss"])[:2]]
    assert "model.pt.ep6" not in best
    assert {path.name for path in tmp_path.glob("model.pt.ep*")} == {
        *best,
        "model.pt.ep6",
        "model.pt.ep99",
        "model.pt.ep2.orig",
    }
    assert {path.name for path in (tmp_path / "ds_state").iterdir()} == {
        "checkpoint-10",
        "checkpoint-12",
        "checkpoint-77",
        "latest",
    }
    assert (tmp_path / "model.pt.ep2.orig").read_text() == "model.pt.ep2"
    assert_close(tmp_path / "model.pt.best", tmp_path / best[0])
    assert_close(tmp_path / "model.pt", tmp_path / "model.pt.ep6")
    assert not any(path.is_symlink() or path.stat().st_nlink > 1 for path in tmp_path.glob("model.pt*"))
    first, second = (weights(tmp_path / name) for name in best)
    assert_close(tmp_path / "model.pt.avg2", {name: (first[name] + second[name]) / 2 for name in first}, 1e-7)
    assert ledger(tmp_path)["average"]["sources"] == best


def deepspeeds_own_view(shards):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    tag = (shards / "latest").read_text()
    state = torch.load(next((shards / tag).glob("*model_states.pt")), weights_only=False)
    return get_fp32_state_dict_from_zero_checkpoint(str(shards)), state["ds_train"]["run"]["progress"]


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeeds_own_tools_read_the_shards(tmp_path, stage):
    run(toy.train, tmp_path, DATA, ranks=2, deepspeed_config=f"zero{stage}").ok()
    theirs, progress = run(deepspeeds_own_view, tmp_path / "ds_state").value
    assert_close(tmp_path / "model.pt", theirs)
    assert progress["step"] == 1


class Wide(toy.Toy):
    def __init__(self):
        super().__init__()
        self.ballast = torch.nn.Parameter(torch.zeros(1_000_000))


def test_a_ranks_shard_holds_only_its_own_part(tmp_path):
    """In fp32 that part is a view of the whole weights."""
    options = {"model": Wide(), "optimizer": torch.optim.SGD, "deepspeed_config": "zero2", "ranks": 2}
    run(toy.train, tmp_path, toy.batches(2), **options).ok()
    [shard] = tmp_path.glob("ds_state/*/zero_pp_rank_1_*")
    assert shard.stat().st_size == pytest.approx(2e6, rel=0.05)
