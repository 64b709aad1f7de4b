import csv
import fcntl
import json
import os
import pty
import struct
import termios
import threading

import pytest

import ds_train
from tests.support import toy
from tests.support.processes import cli, run
from tests.support.runs import SignalAt, metrics, recipe, scalars

EVENTS = [f"{when}_{what}" for what in ("train", "epoch", "step", "validation", "save") for when in ("before", "after")]


class Announcer(ds_train.Hook):
    def __init__(self, label, priority=50, interval=1):
        self.label, self.priority, self.interval, self.steps = label, priority, interval, 0

    def __getattribute__(self, name):
        if name not in EVENTS:
            return super().__getattribute__(name)
        self.steps += name == "after_step"
        return lambda run, *_: print(f"@{self.label} {name} {run.progress.step} {self.steps}")

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def announced(finished):
    return [line[1:].split() for line in finished.output.splitlines() if line.startswith("@")]


def test_events_come_in_order_by_priority_and_interval_on_rank_0(tmp_path):
    hooks = [Announcer("late", 60), Announcer("early", 5, interval=2)]
    said = announced(run(toy.train, tmp_path, toy.batches(4), toy.batches(1), hooks=hooks, ranks=2).ok())
    steps = ["before_step", "after_step"]
    ending = ["before_validation", "after_validation", "after_epoch", "before_save", "after_save", "after_train"]
    assert [event for label, event, *_ in said if label == "late"] == [
        "before_train",
        "before_epoch",
        *steps,
        *steps,
        *ending,
    ]
    assert [(event, step) for label, event, step, _ in said if label == "early" and event in steps] == [
        ("before_step", "1"),
        ("after_step", "2"),
    ]
    assert [label for label, event, *_ in said if event == "before_train"] == ["early", "late"]


def test_a_hooks_state_is_resumed(tmp_path):
    run(toy.train, tmp_path, toy.batches(5), hooks=[Announcer("a"), SignalAt(2)])
    assert announced(run(toy.train, tmp_path, toy.batches(5), hooks=[Announcer("a")]).ok())[-1] == [
        "a",
        "after_train",
        "5",
        "5",
    ]


def test_a_hook_from_the_recipe(tmp_path, corpus):
    hook = "++train_conf.hooks=[{_target_:tests.hooks.test_hooks.Announcer,label:mine,interval:5}]"
    finished = cli(*recipe(corpus, tmp_path, hook, name="paraformer")).ok()
    assert [step for _, event, step, _ in announced(finished) if event == "after_step"] == ["5", "10"]


def test_what_the_built_in_hooks_write(tmp_path):
    options = {"max_epoch": 2, "log_interval": 2, "tensorboard_all_ranks": True, "profile": True}
    finished = run(
        toy.train, tmp_path, toy.batches(8), {"a": toy.batches(1), "b": toy.batches(2)}, ranks=2, **options
    ).ok()
    fields = (
        "loss_avg_rank",
        "loss_avg_slice",
        "ppl_avg_slice",
        "acc_avg_slice",
        "lr:",
        "data_load",
        "forward_time",
        "memory:",
        "eta:",
    )
    assert all(field in finished.outputs[0] for field in fields)
    assert "\r" not in finished.output
    assert "train," not in finished.outputs[1]
    curves = scalars(tmp_path / "tensorboard")
    for tag in (
        "rank0_loss/train",
        "rank0_lr/train",
        "stats_rank0_acc/train",
        "stats_rank0_forward_time/train",
        "loss/train",
    ):
        assert [step for name, step in curves if name == tag] == [2, 4, 6, 8]
    assert {("loss/val_b", 8), ("rank0_loss/val_a", 4), ("epoch/train/loss", 2), ("epoch/b/acc", 1)} <= set(curves)
    assert ("rank1_loss/train", 8) in scalars(tmp_path / "tensorboard/rank1")
    with (tmp_path / "metrics.csv").open() as file:
        assert [(row["epoch"], float(row["b/loss"])) for row in csv.DictReader(file)] == [
            (str(row["epoch"]), row["loss"]) for row in metrics(tmp_path, "val")[1::2]
        ]
    log = (tmp_path / "train.log").read_text()
    assert all(
        words in log
        for words in (
            "before training, memory",
            "after validation, memory",
            "after epoch 2, memory",
            "time, backward_time: last",
        )
    )
    assert any(
        "addmm" in event.get("name", "")
        for event in json.loads((tmp_path / "profile/trace.json").read_text())["traceEvents"]
    )


def on_a_terminal(output):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    os.dup2(terminal, 1)
    shown = bytearray()
    threading.Thread(
        target=lambda: [shown.extend(chunk) for chunk in iter(lambda: os.read(screen, 4096), b"")], daemon=True
    ).start()
    toy.train(output, toy.batches(6), toy.batches(1), max_epoch=2, log_interval=1)
    return shown.decode(errors="replace")


def test_a_terminal_gets_a_bar_and_the_lines_go_to_the_log(tmp_path):
    shown = run(on_a_terminal, tmp_path).value
    assert all(words in shown for words in ("epoch 1/2", "%|", "ETA", "val, set: valid"))
    assert "loss_avg_rank" not in shown
    assert (tmp_path / "train.log").read_text().count("loss_avg_rank") == 12


def test_wandb_offline_gets_the_curves_and_never_the_key(tmp_path, corpus):
    pytest.importorskip("wandb")
    key = "k3y" * 13 + "0"
    env = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": str(tmp_path),
        "WANDB_CONFIG_DIR": str(tmp_path),
    }
    options = ("++train_conf.use_wandb=true", "++train_conf.wandb_project=digits", f"++train_conf.wandb_token={key}")
    cli(*recipe(corpus, tmp_path / "out", *options, name="paraformer"), env=env).ok()
    (record,) = (tmp_path / "out/wandb").glob("offline-run-*/*.wandb")
    assert all(word in record.read_bytes() for word in (b"digits", b"loss/train", b"acc/val"))
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
