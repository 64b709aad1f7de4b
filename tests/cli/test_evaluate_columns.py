"""`evaluate` can be told which columns of its corpus to use."""

from tests.support.processes import cli
from tests.support.runs import json_lines, write_lines


def test_times_beside_audio_that_is_already_cut_can_be_ignored(tmp_path, corpus, whisper):
    rows = json_lines(corpus / "val.jsonl")[:2]
    path = write_lines(tmp_path / "a.jsonl", [row | {"start_time": 60, "end_time": 62} for row in rows])
    command = ("evaluate", whisper, path, "--language", "en", "--hypotheses", tmp_path / "h.jsonl")
    cli(*command).refused("2 of 2 sampled spans")
    cli(*command, "--column", "start=null").ok()
    assert [row["key"] for row in json_lines(tmp_path / "h.jsonl")] == [row["key"] for row in rows]
