"""One damaged or missing file never blocks a run or erases another."""

import contextlib
import csv
import io
import os
import shutil
from pathlib import Path

import pytest

from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import cli
from tests.support.runs import SignalAt, assert_close, hook, json_lines, ledger, metrics, recipe, weights, write_lines


def cut_at_a_line(path):
    first_half = path.read_bytes()[: path.stat().st_size // 2]
    os.truncate(path, first_half.rfind(b"\n") + 1)


DAMAGES = {
    "deleted": os.remove,
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "cut at the end of a line": cut_at_a_line,
}
# Each kind of file, and the commands that depend on it and so must say something.
FILES = {
    "ledger.json": "train average export report",
    "ledger.json.bak": "",
    "model.pt": "train",
    "model.pt.best": "train export",  # the recommended checkpoint of this run
    "model.pt.ep1": "average",
    "model.pt.ep2": "average",
    "model.pt.avg3": "train",
    "config.yaml": "train average export report",
    "configuration.json": "train export",
    "tokens.txt": "train export",
    "am.mvn": "train export",
    "ds_state/latest": "",
    "ds_state/NEWEST/*model_states.pt": "train export",
    "ds_state/NEWEST/*optim_states.pt": "train export",
    "ds_state/OLDER/*model_states.pt": "",
    "metrics.jsonl": "report",
    "metrics.csv": "",
    "tensorboard/events*": "",
    "bad_data.jsonl": "",
    "train.log": "",
    "report.html": "",
    ".lock": "",
}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def stored(tmp_path_factory, corpus):
    """A run of three epochs, as it was when it was stopped in the third, and when it had finished."""
    root = tmp_path_factory.mktemp("damage")
    (root / "cmvn").write_text(
        f"<AddShift>\n<LearnRateCoef> 0 [ {'-9 ' * 560}]\n<Rescale>\n<LearnRateCoef> 0 [ {'0.3 ' * 560}]\n"
    )
    lines = json_lines(corpus / "train.jsonl")[:4]
    manifest = write_lines(root / "train.jsonl", [*lines, lines[0] | {"source": "gone.wav", "key": "gone"}])
    options = (
        "++encoder_conf.num_blocks=1",
        "++decoder_conf.num_blocks=1",
        "++dataset_conf.batch_type=example",
        "++dataset_conf.batch_size=3",
        "++train_conf={max_epoch:3,keep_nbest_models:3,avg_nbest_model:3,effective_save_name_excludes:encoder.}",
        "++freeze_param=encoder",
        f"++frontend_conf.cmvn_file={root}/cmvn",
        "--deepspeed_config=zero1",
    )
    command = recipe(corpus, root / "out", *options, name="paraformer", train=manifest)
    draws = {"DS_TRAIN_TEST_REPORT": "1"}
    assert cli(*command, hook("SignalAt", step=5)).statuses == [143]
    shutil.copytree(root / "out", root / "stopped")
    cli(*command, env=draws).ok()
    cli("export", root / "out", root / "whole_export").ok()
    shutil.move(root / "out", root / "finished")
    return root, command


def find(output, pattern):
    newest, older = (point["tag"] for point in ledger(output)["resume"])
    return next(output.glob(pattern.replace("NEWEST", newest).replace("OLDER", older)), None)


def in_this_process(*arguments):
    from ds_train.cli import main
    from ds_train.utils.log import warn_once

    warn_once.cache_clear()
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        return main([str(argument) for argument in arguments]), printed.getvalue()


def damage_and_run(root, command, state, pattern, damage, name):
    """Returns the status, what was printed, and the folder's files before the command."""
    output = root / "out"
    for folder in (output, root / "export"):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(root / state, output)
    path = find(output, pattern)
    if path is None:
        return None
    DAMAGES[damage](path)
    before = contents(output)
    arguments = {
        "train": command,
        "average": ("average", output),
        "export": ("export", output, root / "export"),
        "report": ("report", output, "-o", root / "page.html"),
    }
    return (*in_this_process(*arguments[name]), before, str(path.relative_to(output)))


def check_export(root):
    exported = contents(root / "export")
    whole = contents(root / "whole_export")
    assert exported.keys() == whole.keys()
    assert all(exported[name] == whole[name] for name in ("tokens.txt", "am.mvn", "configuration.json"))
    assert_close(root / "export/model.pt", root / "whole_export/model.pt")


def check_training(root, damaged):
    output = root / "out"
    whole = root / "finished"
    assert_close(output / "model.pt", whole / "model.pt")
    for name in ("config.yaml", "configuration.json", "tokens.txt", "am.mvn"):
        assert (output / name).read_bytes() == (whole / name).read_bytes()
    assert not list(output.glob("funasr_original"))
    if ".ep" not in damaged:
        for name in ("model.pt.best", "model.pt.avg3"):
            assert_close(output / name, whole / name)
    if damaged != "metrics.jsonl":
        assert metrics(output, "val") == metrics(whole, "val")
    if damaged != "metrics.csv":
        assert (output / "metrics.csv").read_text() == (whole / "metrics.csv").read_text()


@pytest.mark.parametrize("pattern", [name if name == "ledger.json" else matrix(name) for name in FILES])
def test_each_file_with_each_damage_under_each_command(warm, stored, pattern):
    root, command = stored
    commands = [("stopped", "train"), *(("finished", name) for name in ("train", "average", "export", "report"))]
    for damage in DAMAGES:
        for state, name in commands:
            outcome = warm.run(damage_and_run, root, command, state, pattern, damage, name).value
            if outcome is None:  # a stopped run has no average or report yet
                continue
            status, printed, before, damaged = outcome
            case = f"{damaged} {damage}, {name} on a {state} run:\n{printed}"
            after = contents(root / "out")
            assert status in (0, 2), case
            assert "Traceback" not in printed, case
            if name in FILES[pattern].split():
                said = [line for line in printed.splitlines() if line.startswith(("warning: ", "error: "))]
                assert any(Path(damaged).name in line for line in said), case
            if status == 2:
                assert name == "export", case
                assert after == before, case
                assert not (root / "export").exists(), case
                continue
            replaced = ("ds_state/", "tensorboard/") if name == "train" else ()
            assert {path for path in before if not path.startswith(replaced)} <= after.keys(), case
            if name == "export":
                check_export(root)
            if name == "train":
                check_training(root, damaged)


def test_a_folder_that_has_lost_its_ledger_and_the_copy_is_refused_untouched(warm, tmp_path):
    warm.run(toy.train, tmp_path, toy.batches(2), toy.batches(1)).ok()
    for name in ("ledger.json", "ledger.json.bak"):
        (tmp_path / name).unlink()
    before = contents(tmp_path)
    assert "ledger.json is missing" in warm.run(toy.train, tmp_path, toy.batches(2), toy.batches(1), max_epoch=2).output
    assert contents(tmp_path) == before


def mean_of(folder, epochs):
    states = [weights(folder / f"model.pt.ep{epoch}") for epoch in epochs]
    return {name: sum(state[name] for state in states) / len(states) for name in states[0]}


def flip_a_byte(path):
    stored = weights(path)["head.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(stored, stored[::-1]))


def test_lost_checkpoints_are_left_out_of_the_average_and_of_its_count(warm, tmp_path):
    def train(**options):
        return warm.run(toy.train, tmp_path, toy.batches(2), toy.batches(1), max_epoch=7, avg_nbest_model=7, **options)

    assert train(hooks=[SignalAt(13)]).statuses == [143]
    (tmp_path / "model.pt.ep1").unlink()
    (tmp_path / "model.pt.ep2").unlink()
    os.truncate(tmp_path / "model.pt.ep3", 500)
    flip_a_byte(tmp_path / "model.pt.ep4")
    printed = train().ok().output
    assert "average of 3 (model.pt.avg7)" in printed
    assert printed.count("is left out of the average") == 4
    assert_close(tmp_path / "model.pt.avg7", mean_of(tmp_path, [5, 6, 7]), 1e-6)
    assert "already finished" in train().ok().output


def test_a_best_checkpoint_that_is_gone_gives_way_and_costs_no_other_its_place(warm, tmp_path):
    contrary = [batch | {"y": (batch["y"] + 1) % 3} for batch in toy.batches(2)]
    options = {"keep_nbest_models": 1, "avg_nbest_model": 1, "avg_keep_nbest_models_type": "loss"}
    warm.run(toy.train, tmp_path, toy.batches(2), contrary, max_epoch=2, **options).ok()
    for name in ("model.pt.ep1", "model.pt.best"):
        (tmp_path / name).unlink()
    warm.run(toy.train, tmp_path, toy.batches(2), contrary, max_epoch=4, **options).ok()
    best = min(metrics(tmp_path, "val")[1:], key=lambda row: row["loss"])
    assert best["loss"] > metrics(tmp_path, "val")[0]["loss"], "the one that is gone has to be the best"
    for name in ("model.pt.best", "model.pt.avg1"):
        assert_close(tmp_path / name, tmp_path / f"model.pt.ep{best['epoch']}")


def test_a_file_that_fails_its_checksum_is_not_tuned_from_and_is_repaired(tmp_path, corpus):
    command = recipe(corpus, tmp_path / "out", "++train_conf.max_epoch=1", name="paraformer", train="val.jsonl")
    cli(*command).ok()
    path = tmp_path / "out/model.pt"
    stored = weights(path)["decoder.output_layer.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(stored, bytes(len(stored))))
    cli(*command, f"++init_param={path}", f"++output_dir={tmp_path}/next").refused("model.pt fails its checksum")
    cli(*command).ok()
    assert_close(path, tmp_path / "out/model.pt.ep1")


def test_a_run_finishes_although_unfreezing_changed_what_its_files_hold(warm, tmp_path):
    options = {"effective_save_name_excludes": "frozen", "avg_nbest_model": 2}
    warm.run(toy.train, tmp_path, toy.batches(2), **options).ok()
    finished = warm.run(toy.train, tmp_path, toy.batches(2), model=toy.Toy().requires_grad_(), max_epoch=3, **options)
    finished.ok()
    warm.cli("average", tmp_path, "--n", 3).ok()
    assert_close(tmp_path / "model.pt.avg3", mean_of(tmp_path, [2, 3]), 1e-6)
    # The shards now hold that layer as it has been trained since.
    warm.cli("export", tmp_path, tmp_path / "export", "--checkpoint", "model.pt.ep1").refused(
        "without its frozen tensors"
    )


def with_semicolons(text):
    return text.replace(",", ";").replace(".", ",")


SAVED_AGAIN = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "semicolons and decimal commas": lambda text: with_semicolons(text).encode("utf-8-sig"),
    "a line that names the separator": lambda text: f"sep=;\r\n{with_semicolons(text)};;;\r\n".encode(),
    "a local code page": lambda text: ("第一次\n" + text).encode("gbk"),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "a title and quotes": lambda text: ("My run\n" + text.replace("epoch", '"Epoch"')).encode(),
}


def resave_and_resume(folder):
    data = (toy.batches(2), {"=1+1": toy.batches(1), "train": toy.batches(2)})
    toy.train(folder / "whole", *data, max_epoch=3)
    for name, encode in SAVED_AGAIN.items():
        toy.train(folder / name, *data, max_epoch=2)
        path = folder / name / "metrics.csv"
        path.write_bytes(encode(path.read_text()))
        path = folder / name / "metrics.jsonl"
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
        toy.train(folder / name, *data, max_epoch=3)


def test_metrics_files_that_were_saved_again_keep_their_rows_and_no_name_is_a_formula(warm, tmp_path):
    warm.run(resave_and_resume, tmp_path).ok()
    expected = (tmp_path / "whole/metrics.csv").read_text()
    for name in SAVED_AGAIN:
        assert (tmp_path / name / "metrics.csv").read_text() == expected, name
        assert metrics(tmp_path / name, "val") == metrics(tmp_path / "whole", "val")
        assert (tmp_path / name / "metrics.csv.orig").exists() == ("title" in name or "code page" in name)
    rows = list(csv.DictReader(io.StringIO(expected)))
    assert not any(column.startswith("=") for column in rows[0])
    validated = metrics(tmp_path / "whole", "val")
    assert [float(row["'=1+1/loss"]) for row in rows] == [row["loss"] for row in validated[::2]]
    assert [float(row["val_train/loss"]) for row in rows] == [row["loss"] for row in validated[1::2]]


def test_a_new_run_sets_aside_metrics_that_it_did_not_write(warm, tmp_path):
    for name in ("metrics.jsonl", "metrics.csv"):
        (tmp_path / name).write_text("mine\n")
    warm.run(toy.train, tmp_path, toy.batches(2)).ok()
    assert [path.read_text() for path in tmp_path.glob("metrics.*.orig")] == ["mine\n"] * 2
