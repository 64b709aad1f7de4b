"""The README's commands on real models: results are whole, and exports and caches stay as they were."""

import json
import shutil

import pytest

from ds_train.checkpoint.exports import protected_place
from tests.support.processes import cli, command_line, run
from tests.support.runs import json_lines, metrics, recipe, snapshot, write_lines
from tests.support.tiny_whisper import tune

pytestmark = pytest.mark.matrix


@pytest.fixture(scope="module")
def folder(tmp_path_factory, whisper, corpus):
    """A tuned Whisper in `exp` and its export in `tuned`. It validates on a set named `auth`, and on one of noise."""
    folder = tmp_path_factory.mktemp("published")
    rows = json_lines(corpus / "val.jsonl")[:3]
    write_lines(folder / "val.jsonl", rows)
    write_lines(folder / "noise.jsonl", [row | {"target": ""} for row in rows])
    command = [word for word in tune(whisper, corpus, "exp") if "valid_data" not in word]
    sets = "++valid_data_set_list={auth:val.jsonl,noise:noise.jsonl}"
    cli(*command, sets, "++train_conf.max_steps=1", cwd=folder, env={"DS_TRAIN_TEST_REPORT": "1"}).ok()
    cli("export", "exp", "tuned", "--checkpoint", "model.pt", cwd=folder).ok()
    return folder


def test_validation_keeps_the_set_named_auth_and_counts_the_words_inserted_in_noise(folder):
    last = {row["set"]: row for row in metrics(folder / "exp", "val")}
    assert last["auth"]["wer"] > 0
    assert not last["noise"].keys() & {"cer", "wer"}
    assert "<h3>auth</h3>" in (folder / "exp/report.html").read_text()

    before = snapshot(folder / "tuned")
    result = json.loads(cli("evaluate", "tuned", "noise.jsonl", "--json", cwd=folder).ok().output.splitlines()[-1])
    assert snapshot(folder / "tuned") == before
    rows = json_lines(folder / result["hypotheses"])
    assert last["noise"]["inserted_words"] == result["inserted_words"] == sum(row["word_errors"] for row in rows) > 0


def test_an_export_is_known_without_its_readme_too(tmp_path, folder):
    bare = shutil.copytree(folder / "tuned", tmp_path / "bare", ignore=shutil.ignore_patterns("README.md"))
    assert protected_place(folder / "tuned/x")
    assert protected_place(bare / "x")
    assert not protected_place(folder / "exp/x")


def with_cached_hubs(downloads, *arguments):
    """Each hub's download gives a prepared folder."""
    from funasr.download import download_model_from_hub as hubs

    hubs.get_or_download_model_dir = lambda *_, **__: str(downloads / "ms")
    hubs.get_or_download_model_dir_hf = lambda *_, **__: str(downloads / "hf")
    command_line(*arguments)


def test_an_export_with_code_stays_clean_and_its_base_comes_from_the_runs_hub(tmp_path, corpus):
    (tmp_path / "mine.py").write_text("")
    settings = ("--hub=hf", "++trust_remote_code=true", f"++remote_code={tmp_path}/mine.py", "++train_conf.max_steps=1")
    cli(*recipe(corpus, tmp_path / "exp", *settings, name="transformer")).ok()
    cli("export", tmp_path / "exp", tmp_path / "tuned", "--trust-remote-code").ok()
    (tmp_path / "mine.py").unlink()
    shutil.copytree(tmp_path / "tuned", tmp_path / "hf")
    before = snapshot(tmp_path / "tuned")

    command = ("evaluate", "tuned", corpus / "val.jsonl", "--against=paraformer-zh", "--trust-remote-code", "--json")
    output = run(with_cached_hubs, tmp_path, *command, cwd=tmp_path).ok().output
    result = json.loads(output.splitlines()[-1])
    assert result["against"]["cer"] == result["cer"]
    assert snapshot(tmp_path / "tuned") == before
