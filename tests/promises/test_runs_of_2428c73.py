"""Runs stored by 2428c73 resume, export and report. runs_of_2428c73.py says how they were made."""

import json

import pytest

from tests.promises import tones
from tests.promises.outputs import assert_close, assert_identical, weights_in
from tests.promises.runs_of_2428c73 import CARRYING_ON, COMMANDS, unpacked
from tests.support import tiny_whisper
from tests.support.processes import cli, run


@pytest.fixture
def root(tmp_path):
    return unpacked(tmp_path)


def checkpoints(folder):
    return json.loads((folder / "ledger.json").read_text())["checkpoints"]


@pytest.mark.parametrize("name", COMMANDS)
def test_it_carries_on_to_the_weights_that_its_own_release_reached(root, name):
    stored = checkpoints(root / name)
    printed = cli(*COMMANDS[name], *CARRYING_ON[name], cwd=root).ok().output
    assert "has changed" not in printed
    assert_close(weights_in(root / name / "model.pt"), weights_in(root / f"expected/{name}.pt"), tolerance=1e-5)
    assert stored[-1] in checkpoints(root / name)


@pytest.mark.parametrize("name", ["lora", "blend"])
def test_a_finished_one_is_still_finished(root, name):
    assert "already finished" in cli(*COMMANDS[name], cwd=root).ok().output


@pytest.mark.parametrize(
    ("name", "overrides", "words"),
    [
        ("lora", ["++language=en", "++train_conf.max_epoch=3"], "language was de and is now en"),
        ("lora", ["++lora_conf.lora_alpha=4", "++train_conf.max_epoch=3"], "lora_alpha was 8 and is now 4"),
        ("blend", ["++optim_conf.lr=0.5"], "optim_conf.lr was 0.01 and is now 0.5"),
        ("blend", ["++train_data_set_list=corpus/val.jsonl"], "the training data"),
    ],
)
def test_its_recipe_tells_what_has_changed(root, name, overrides, words):
    cli(*COMMANDS[name], *overrides, cwd=root).refused(words)


def test_its_count_of_utterances_tells_that_a_manifest_was_cut(root):
    manifest = root / "corpus/train.jsonl"
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[:4]))
    cli(*COMMANDS["blend"], cwd=root).refused("the training data")


@pytest.mark.parametrize(("name", "checkpoint"), [("blend", "model.pt.blend"), ("tar", "model.pt.ep1")])
def test_funasr_loads_its_export(root, name, checkpoint):
    cli("export", name, "export", cwd=root).ok()
    weights, _ = run(tones.load_with_funasr, root / "export").value
    assert_identical(weights, weights_in(root / name / checkpoint))


def test_transformers_loads_its_export_with_lora_merged(root):
    cli("export", "lora", "export", "--checkpoint", "model.pt", cwd=root).ok()
    merged_by_its_release = run(tiny_whisper.state_dict, root / "lora").value
    assert_close(run(tiny_whisper.state_dict, root / "export").value, merged_by_its_release)


def test_the_report_shows_them(root):
    cli("report", *COMMANDS, "-o", "page.html", cwd=root).ok()
    page = (root / "page.html").read_text(encoding="utf-8")
    assert "lora_conf.lora_alpha" in page
    assert "Blends of the starting and the tuned weights" in page
    assert "train.tar" in page
