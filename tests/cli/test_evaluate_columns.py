"""`evaluate` can be told which columns of its corpus to use."""

from types import SimpleNamespace

from ds_train.cli.models import set_columns
from tests.support.processes import cli
from tests.support.runs import json_lines, write_lines


def test_times_beside_audio_that_is_already_cut_can_be_ignored(tmp_path, corpus, whisper):
    rows = json_lines(corpus / "val.jsonl")[:2]
    path = write_lines(tmp_path / "a.jsonl", [row | {"start_time": 60, "end_time": 62} for row in rows])
    command = ("evaluate", whisper, path, "--language", "en", "--hypotheses", tmp_path / "h.jsonl")
    cli(*command).refused("2 of 2 sampled spans")
    cli(*command, "--column", "start=null").ok()
    assert [row["key"] for row in json_lines(tmp_path / "h.jsonl")] == [row["key"] for row in rows]


def test_a_run_that_ignored_its_times_does_not_ignore_those_of_another_corpus(tmp_path):
    (tmp_path / "config.yaml").write_text(f"valid_data_set_list: {tmp_path}/own.csv\n")

    def columns_for(corpus):
        recipe = {"dataset_conf": {"columns": {"start": None, "target": "Inhalt"}}}
        set_columns([SimpleNamespace(folder=tmp_path, recipe=recipe)], tmp_path / corpus, {})
        return recipe["dataset_conf"]["columns"]

    assert columns_for("own.csv") == {"start": None, "target": "Inhalt"}
    assert columns_for("other.csv") == {"target": "Inhalt"}
