"""The commands, their flags, and the settings of a recipe."""

import json
import runpy
import shutil
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch

import ds_train
from tests.promises import tones
from tests.promises.outputs import assert_close, assert_identical, json_lines, mean_of, metrics, weights_in
from tests.promises.regression import in_groups
from tests.promises.tones import HERE, RECIPE, TRANSCRIPTS
from tests.support.processes import cli, run

TRAINING_FLAGS = "--config-path --config-name --deepspeed_config --deepspeed --local_rank"
FLAGS = {
    "train": TRAINING_FLAGS,
    "check": TRAINING_FLAGS,
    "demo": "--output-dir",
    "average": "--n --by",
    "export": "--checkpoint",
    "evaluate": "--checkpoint --json --batch-size --hypotheses --trust-remote-code",
    "report": "--output",
}
SPELLINGS = {
    "long": ("--config-path", "--config-name", "--deepspeed_config", "--local_rank"),
    "other": ("-cp", "-cn", "--deepspeed-config", "--local-rank"),
}


class Notes(ds_train.Hook):
    """Named in a recipe. Writes what it was told to a JSON file."""

    def __init__(self, path):
        self.path = Path(path)
        self.notes = {"steps": [], "audio_seconds": []}

    def after_step(self, run, report):
        self.notes["steps"].append(run.progress.step)
        self.notes["audio_seconds"].append(report.audio_seconds)

    def after_validation(self, run, report):
        self.notes["examples"] = [[row.key, row.reference, row.hypothesis] for row in report.examples]

    def close(self):
        self.path.write_text(json.dumps(self.notes | {"priority": self.priority}))


def notes_hook(path):
    return f"++train_conf.hooks=[{{_target_:{__name__}.Notes,path:{path},interval:5,priority:7}}]"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Where the commands run."""
    root = tmp_path_factory.mktemp("commands")
    tones.write_corpus(root)
    run(tones.write_initial_weights, root / "initial.pt", cwd=root).ok()
    (root / "accumulate.json").write_text(json.dumps({"gradient_accumulation_steps": 2}))
    return root


@pytest.fixture(scope="module")
def trained(root):
    """Three epochs of four steps."""
    overrides = ["++init_param=initial.pt", "++dataset_conf.shuffle=false", "++train_conf.max_epoch=3"]
    draws_the_report = {"DS_TRAIN_TEST_REPORT": "1"}  # which `cli` otherwise skips, to save time
    cli("train", *RECIPE, "++output_dir=trained", *overrides, cwd=root, env=draws_the_report).ok()
    return root / "trained"


@pytest.fixture(scope="module")
def own_model(root):
    """A run of the class in own_code.py. Its decoder is frozen, and left out of the weight files."""
    shutil.copy(HERE / "own_code.py", root)
    overrides = [
        "++model=CountingTransformer",
        "++trust_remote_code=true",
        "++remote_code=own_code.py",
        "++init_param=initial.pt",
        "++freeze_param=decoder",
        "++train_conf.effective_save_name_excludes=decoder",
        "++train_conf.decode=true",
        "++train_conf.decode_batch_size=3",
        "++dataset_conf.shuffle=false",
        notes_hook("notes.json"),
    ]
    cli(*RECIPE, "++output_dir=own_model", *overrides, cwd=root).ok()
    return root / "own_model"


@pytest.fixture
def copy_of_trained(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def test_help_lists_every_command():
    assert set(FLAGS) <= set(cli("--help").ok().output.split())
    cli("-h").ok()


@pytest.mark.parametrize("command", FLAGS)
def test_a_commands_help_lists_its_flags(command):
    printed = cli(command, "--help").ok().output
    assert [flag for flag in FLAGS[command].split() if flag not in printed] == []


def test_train_gives_the_weights_of_a_plain_loop(root, trained):
    batches = in_groups(TRANSCRIPTS["train"], 2) * 3
    expected = run(tones.plain_loop, weights_in(root / "initial.pt"), batches, cwd=root).value
    assert_close(weights_in(trained / "model.pt.ep3"), expected, tolerance=1e-5)


def test_later_stages_find_their_files(trained):
    for name in ("config.yaml", "model.pt", "model.pt.best", "model.pt.ep1", "model.pt.avg2", "report.html"):
        assert (trained / name).is_file()
    weights, tokens = run(tones.load_with_funasr, trained).value
    assert_identical(weights, weights_in(trained / "model.pt.ep3"))
    assert tokens == tones.TOKENS


def start_as(entry, *arguments):
    sys.argv = [entry, *map(str, arguments)]
    if entry == "launch/train.py":
        runpy.run_path(str(HERE.parents[1] / entry), run_name="__main__")
    elif entry == "python -m ds_train":
        runpy.run_module("ds_train", run_name="__main__")
    else:
        sys.exit(entry_points(group="console_scripts")[entry].load()())


@pytest.mark.parametrize("entry", ["launch/train.py", "python -m ds_train", "ds-train"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_way_to_start_takes_every_spelling_of_the_flags(root, tmp_path, entry, spelling):
    path, name, zero_json, local_rank = SPELLINGS[spelling]
    flags = [path, HERE, name, "tones", zero_json, "accumulate.json", "--deepspeed", local_rank, 0]
    # The deepspeed launcher puts its own word first.
    arguments = [f"{local_rank}=0", f"++output_dir={tmp_path}", *flags, "++train_conf.max_epoch=1"]
    run(start_as, entry, *arguments, cwd=root).ok()
    assert [row["step"] for row in metrics(tmp_path, "val")] == [2]  # four batches, two to a step


@pytest.mark.usefixtures("own_model")
def test_a_recipe_names_a_hook_with_its_arguments(root):
    notes = json.loads((root / "notes.json").read_text())
    assert notes["priority"] == 7
    assert notes["steps"] == [5]
    assert notes["audio_seconds"] == pytest.approx([0.18 + 0.19], abs=0.011)
    assert ["val_ab", "ab", "aaa"] in notes["examples"]


def test_a_missing_init_param_is_status_2(root, tmp_path):
    finished = cli(*RECIPE, f"++output_dir={tmp_path}", "++init_param=missing.pt", cwd=root)
    assert finished.statuses == [2]
    assert "missing.pt" in finished.output


def test_a_first_run_may_name_its_own_model_pt_as_init_param(root, tmp_path):
    cli(*RECIPE, f"++output_dir={tmp_path}", f"++init_param={tmp_path}/model.pt", cwd=root).ok()
    assert (tmp_path / "model.pt.ep2").is_file()


def test_data_split_num_cuts_one_manifest_and_shows_each_utterance_once(root, tmp_path):
    overrides = ["++dataset_conf.data_split_num=3", "++train_conf.max_epoch=1"]
    cli(*RECIPE, f"++output_dir={tmp_path}", *overrides, cwd=root).ok()
    assert [row["step"] for row in metrics(tmp_path, "val")] == [2 + 2 + 1]  # slices of 3, 3 and 2 utterances


def test_every_setting_is_still_a_setting(root, tmp_path):
    """One key is made up, to learn the words of the warning. No other key may get them."""
    recipe = ["--config-path", HERE, "--config-name", "every_setting"]
    printed = cli(*recipe, f"++output_dir={tmp_path}", "++train_conf.made_up_key=1", cwd=root).ok().output
    words_after_the_key = printed.split("made_up_key")[1].split()[:4]
    warning = " ".join(words_after_the_key)
    assert " ".join(printed.split()).count(warning) == 1, printed
    assert "cer" in metrics(tmp_path, "val")[-1]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_check_passes_a_good_recipe_without_training(root, tmp_path, spelling):
    path, name, zero_json, local_rank = SPELLINGS[spelling]
    flags = [path, HERE, name, "tones", zero_json, "zero2", "--deepspeed", local_rank, 0]
    cli("check", *flags, f"++output_dir={tmp_path}", cwd=root).ok()
    assert not (tmp_path / "model.pt").exists()


def test_check_finds_missing_audio(root, tmp_path):
    manifest = tmp_path / "broken.jsonl"
    manifest.write_text((root / "corpus/train.jsonl").read_text().replace(".wav", "_missing.wav"))
    finished = cli("check", *RECIPE, f"++train_data_set_list={manifest}", f"++output_dir={tmp_path}/out", cwd=root)
    assert finished.statuses == [2]
    assert "missing.wav" in finished.output


def epochs_best_first(output):
    by_loss = sorted(metrics(output, "val"), key=lambda row: row["loss"])
    return [weights_in(output / f"model.pt.ep{row['epoch']}") for row in by_loss if row["epoch"]]


def test_average_takes_the_recipes_number_of_the_best(copy_of_trained):
    (copy_of_trained / "model.pt.avg2").unlink()
    cli("average", copy_of_trained).ok()
    assert_close(weights_in(copy_of_trained / "model.pt.avg2"), mean_of(*epochs_best_first(copy_of_trained)[:2]))


def test_average_takes_the_best_or_the_last(root, tmp_path):
    # A huge rate spoils the second epoch, so that the last checkpoint is not the best.
    command = [*RECIPE, f"++output_dir={tmp_path}"]
    cli(*command, "++train_conf.max_epoch=1", cwd=root).ok()
    cli(*command, "++optim_conf.lr=10", cwd=root).ok()
    for flags, expected in [(["--by", "last"], "ep2"), (["--by", "best"], "ep1"), ([], "ep1")]:
        (tmp_path / "model.pt.avg1").unlink(missing_ok=True)
        cli("average", tmp_path, "--n", 1, *flags).ok()
        assert_identical(weights_in(tmp_path / "model.pt.avg1"), weights_in(tmp_path / f"model.pt.{expected}"))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "model.pt.best"),  # the average is as accurate, but has a higher loss
        (["--checkpoint", "model.pt.avg2"], "model.pt.avg2"),
        (["--checkpoint", "model.pt.ep1"], "model.pt.ep1"),
    ],
)
def test_export_writes_the_recommended_or_the_named_checkpoint(trained, tmp_path, flags, expected):
    cli("export", trained, tmp_path / "export", *flags).ok()
    weights, _ = run(tones.load_with_funasr, tmp_path / "export").value
    assert_identical(weights, weights_in(trained / expected))


def test_export_puts_back_the_frozen_tensors(root, own_model, tmp_path):
    name = "decoder.output_layer.weight"
    assert name not in weights_in(own_model / "model.pt")
    cli("export", own_model, tmp_path / "export", "--trust-remote-code").ok()
    assert torch.equal(weights_in(tmp_path / "export/model.pt")[name], weights_in(root / "initial.pt")[name])


def test_evaluate_writes_funasrs_hypotheses_under_the_current_folder(root, copy_of_trained):
    flags = ["--checkpoint", "model.pt", "--json"]
    result = first_json_object(cli("evaluate", copy_of_trained, "corpus/val.jsonl", *flags, cwd=root).ok().output)
    written = root / result["hypotheses"]
    assert written.parent == root / "evaluation"
    expected = run(tones.decode_with_funasr, copy_of_trained, "corpus/val.jsonl", cwd=root).value
    assert any(expected)
    assert [row["hypothesis"] for row in json_lines(written)] == expected
    assert [row["reference"] for row in json_lines(written)] == TRANSCRIPTS["val"]


def test_evaluate_takes_the_named_checkpoint(root, copy_of_trained, tmp_path):
    """That checkpoint hears nothing, where model.pt hears letters."""
    weights = weights_in(copy_of_trained / "model.pt")
    weights["ctc.ctc_lo.bias"][tones.TOKENS.index("<blank>")] = 1000
    torch.save({"state_dict": weights}, copy_of_trained / "model.pt.deaf")
    flags = ["--checkpoint", "model.pt.deaf", "--hypotheses", tmp_path / "heard.jsonl"]
    cli("evaluate", copy_of_trained, "corpus/val.jsonl", *flags, cwd=root).ok()
    assert [row["hypothesis"] for row in json_lines(tmp_path / "heard.jsonl")] == ["", "", ""]


def first_json_object(printed):
    """Standard error, with its progress lines, is in the same text."""
    start = ("\n" + printed).index("\n{")
    result, _ = json.JSONDecoder().raw_decode(printed, start)
    return result


def test_evaluate_prints_json_for_the_folders_own_code_at_a_batch_size(root, own_model, tmp_path):
    hypotheses = tmp_path / "heard.jsonl"
    flags = ["--json", "--batch-size", 1, "--hypotheses", hypotheses, "--trust-remote-code"]
    result = first_json_object(cli("evaluate", own_model, "corpus/val.jsonl", *flags, cwd=root).ok().output)
    # Each of "ab", "ca" and "bca" is heard as "a".
    assert result["cer"] == pytest.approx(100 * 4 / 7)
    assert result["wer"] == 100
    assert result["cer_counts"].items() >= {"substitutions": 0, "deletions": 4, "insertions": 0, "length": 7}.items()
    assert result["wer_counts"]["substitutions"] == 3
    assert result["utterances"] == 3
    assert result["unreadable"] == 0
    assert result["hypotheses"] == str(hypotheses)
    assert result["worst"][0].items() >= {"key": "val_bca", "reference": "bca", "hypothesis": "a"}.items()


def test_report_writes_into_the_first_folder(copy_of_trained):
    (copy_of_trained / "report.html").unlink()
    cli("report", copy_of_trained).ok()
    assert "model.pt.ep3" in (copy_of_trained / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("flag", ["--output", "-o"])
def test_report_compares_runs_in_the_named_file(trained, own_model, tmp_path, flag):
    cli("report", trained, own_model, flag, tmp_path / "page.html").ok()
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "model.pt.ep3" in page
    assert "CountingTransformer" in page


@pytest.mark.matrix
def test_demo_trains_a_model_in_the_named_folder(tmp_path):
    cli("demo", "--output-dir", tmp_path / "demo").ok()
    losses = [row["loss"] for row in metrics(tmp_path / "demo/model", "val")]
    assert losses[-1] < losses[0]
    run(tones.load_with_funasr, tmp_path / "demo/model").ok()
