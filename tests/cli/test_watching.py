"""While a run goes on: `ds-train status`, the terminal and the report."""

import fcntl
import json
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress

import pyte
import pytest

from ds_train.monitoring.report.page import marked
from ds_train.monitoring.report.runs import RunRecord
from tests.support.processes import ROOT, TIMEOUT, Running, cli, command_line, run, wait_until
from tests.support.runs import hook, json_lines, metrics, recipe, write_lines


@pytest.fixture(scope="module")
def valid(tmp_path_factory, corpus):
    return write_lines(tmp_path_factory.mktemp("valid") / "val.jsonl", json_lines(corpus / "val.jsonl")[:3])


@pytest.fixture(scope="module")
def short(corpus, valid):
    """Give the arguments of a small run: two epochs of four batches, and three utterances to validate."""

    def arguments(output, *overrides):
        batches = "++dataset_conf={batch_type:example,batch_size:3}"
        return recipe(corpus, output, batches, *overrides, name="paraformer", train="val.jsonl", val=valid)

    return arguments


def status(folder):
    return json.loads(cli("status", folder, "--json").ok().output)


def test_status_tells_a_live_run_from_a_killed_one_and_then_from_a_finished_one(tmp_path, short):
    arguments = short(tmp_path, "++train_conf.validate_interval=2", "++train_conf.save_checkpoint_interval=2")
    running = Running(command_line, *arguments, hook("PauseAt", step=3), env={"DS_TRAIN_TEST_REPORT": "1"})
    running.wait_for("paused")
    wait_until(lambda: status(tmp_path)["step"] == 3)
    live = status(tmp_path)
    assert (live["state"], live["pid"]) == ("running", running.processes[0].pid)
    assert 0 < live["done"] < 1
    assert live["seconds_left"] > 0
    assert live["scores"]["valid"]["loss"] == pytest.approx(metrics(tmp_path, "val")[0]["loss"])
    assert "had not finished when this was written, at step 2" in (tmp_path / "report.html").read_text()

    os.kill(running.processes[0].pid, signal.SIGKILL)
    running.finish()
    killed = status(tmp_path)
    assert (killed["state"], killed["seconds_left"]) == ("failed", None)
    assert "killed" in killed["error"]
    assert "carries on from step 2" in cli("status", tmp_path).ok().output

    cli(*arguments).ok()
    finished = status(tmp_path)
    assert (finished["state"], finished["error"], finished["done"]) == ("finished", None, 1)


def start_slowly(*arguments):
    from ds_train.startup import from_recipe

    def pause(*_):
        print("paused", flush=True)
        time.sleep(TIMEOUT)

    from_recipe._open_data = pause
    command_line(*arguments)


def test_status_knows_of_a_run_that_is_starting_or_could_not(tmp_path, short):
    output = tmp_path / "out"
    cli(*short(output, "++optim=adamm")).refused("adamm")
    failed = status(output)
    assert failed["state"] == "failed"
    assert "adamm" in failed["error"]
    assert not output.exists()

    for state_once_killed in ("failed", "finished"):  # a start that is cut short leaves an earlier run as it was
        running = Running(start_slowly, *short(output))
        running.wait_for("paused")
        starting = status(output)
        running.finish(until=lambda _: True)
        assert (starting["state"], starting["activity"], starting["error"]) == ("running", "starting", None)
        assert status(output)["state"] == state_once_killed
        cli(*short(output, "++train_conf.max_steps=1")).ok()


def test_a_report_does_not_make_the_stopped_run_of_an_earlier_release_seem_finished(tmp_path):
    shutil.unpack_archive(ROOT / "tests/promises/stored_runs.tar.gz", tmp_path)
    cli("report", tmp_path / "recipe").ok()
    assert status(tmp_path / "recipe")["state"] == "stopped"
    assert "had not finished" in (tmp_path / "recipe/report.html").read_text()


def test_status_of_a_run_that_was_told_to_stop(tmp_path, short):
    cli(*short(tmp_path, hook("SignalAt", step=2)))
    stopped = status(tmp_path)
    assert (stopped["state"], stopped["step"]) == ("stopped", 2)


@pytest.mark.matrix
def test_status_gives_the_error_of_any_rank(tmp_path, short):
    finished = cli(*short(tmp_path, hook("FailAt", step=2, rank=1)), ranks=2)
    assert 0 not in finished.statuses
    failed = status(tmp_path)
    assert failed["state"] == "failed"
    assert "the disk is on fire" in failed["error"]


def test_status_of_a_folder_without_a_run_is_refused(tmp_path):
    cli("status", tmp_path).refused(str(tmp_path))


def test_status_and_help_import_nothing_slow(tmp_path, short):
    cli(*short(tmp_path, "++train_conf.max_steps=1")).ok()
    for arguments in (["status", tmp_path], ["--help"]):
        command = [sys.executable, "-X", "importtime", "-m", "ds_train", *arguments]
        finished = subprocess.run(command, capture_output=True, text=True, check=True, timeout=TIMEOUT)
        imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
        assert "ds_train.cli" in imported
        assert not imported & {"torch", "deepspeed", "funasr", "numpy", "matplotlib"}


def on_a_terminal(*arguments):
    """Runs a command on a terminal of 80 columns, and returns all that was sent to it."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    os.environ.pop("COLUMNS", None)
    os.dup2(theirs, 1)
    os.dup2(theirs, 2)
    received = bytearray()

    def read():
        while True:
            received.extend(os.read(ours, 65536))

    threading.Thread(target=read, daemon=True).start()
    with suppress(SystemExit):
        command_line(*arguments)
    print("the end", flush=True)
    wait_until(lambda: b"the end" in received)
    return received.decode()


def test_a_terminal_gets_one_bar_and_lines_that_fit_and_the_log_keeps_funasrs_fields(tmp_path, corpus, valid):
    sets = f"++valid_data_set_list={{telephone_calls:{valid},read_speech:{valid}}}"
    arguments = recipe(corpus, tmp_path, sets, "++train_conf.decode=true", "++train_conf.log_interval=1")
    sent = run(on_a_terminal, *arguments).value
    assert re.search(r"\repoch \d/2 +\d+%\|.+\| loss [\d.]+, [\d.,]+x real time, ETA \d", sent)

    screen = pyte.Screen(200, 300)  # wider than the program is told, so that a long line shows
    pyte.Stream(screen).feed(sent)
    shown = [line.rstrip() for line in screen.display]
    assert max(map(len, shown)) <= 80
    assert not any("%|" in line for line in shown), "the bar leaves no trace"
    assert "building the model ..." in shown
    assert any("read_speech wer %" in line for line in shown)
    assert "loss_avg_rank" not in sent
    assert "loss_avg_rank" in (tmp_path / "train.log").read_text()


def test_the_training_curve_has_the_mean_since_the_last_point(tmp_path, short):
    for interval in (1, 2):
        cli(*short(tmp_path / str(interval), f"++train_conf.log_interval={interval}")).ok()
    each_step = {row["step"]: row["loss"] for row in metrics(tmp_path / "1", "train")}
    curve = RunRecord.read(tmp_path / "2", "run").curve("train", "loss")
    assert 2 < len(curve) < len(each_step)
    for (previous, _), (step, mean) in zip([(0, None), *curve], curve, strict=False):
        losses = [each_step[each] for each in range(previous + 1, step + 1)]
        assert min(losses) < mean < max(losses) if len(losses) > 1 else mean == pytest.approx(losses[0])


def test_the_report_opens_with_the_verdict_and_shows_utterances_at_the_start_and_now(tmp_path, corpus, short, valid):
    cli(*short(tmp_path / "base", "++train_conf.max_steps=1")).ok()
    rows = [row | {"key": '"><i>', "target": "<i>" + row["target"]} for row in json_lines(valid)]
    manifest = write_lines(tmp_path / "val.jsonl", rows)
    sets = (f"++train_data_set_list={corpus}/train.jsonl", f"++valid_data_set_list={manifest}")
    options = (f"++output_dir={tmp_path}/tuned", "++train_conf.decode=true", "++train_conf.max_steps=3")
    cli(f"++model={tmp_path}/base", *sets, *options, env={"DS_TRAIN_TEST_REPORT": "1"}).ok()

    page = (tmp_path / "tuned/report.html").read_text()
    start = metrics(tmp_path / "tuned", "val")[0]["cer"]
    assert re.search(rf"valid: (better|worse|the same), CER {start:.2f}% to ", page.split("<h2>")[0])
    assert "had not finished" not in page
    assert len(re.findall("<dt>reference</dt>.*<dt>start</dt>.*<dt>step 3</dt>", page)) >= 3
    assert "<i>" not in page
    assert "&lt;i&gt;" in page


@pytest.mark.parametrize(
    ("reference", "hypothesis", "expected"),
    [
        ("We call it bear.", "we tall it a bear", "we <mark>tall</mark> it <mark>a</mark> bear"),
        ("the big bus", "the bus", "the <del>big</del> bus"),
        ("3141", "3 1 5 1", "3 1 <mark>5</mark> 1"),
        ("你好吗", "你吗", "你 <del>好</del> 吗"),
        ("a b", "a <b>", "a <mark>&lt;b&gt;</mark>"),
    ],
)
def test_errors_are_marked(reference, hypothesis, expected):
    assert marked(reference, hypothesis) == expected
