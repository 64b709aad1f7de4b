"""The source seam: a new corpus format is one class, and gets everything else."""

import csv

from ds_train.speech import sources
from ds_train.speech.sources.base import Source
from ds_train.speech.sources.rows import utterance_from
from tests.support.processes import cli, command_line, run
from tests.support.runs import assert_close, json_lines, recipe


class PipeSeparated(Source):
    def recognises(self, path):
        return path.suffix == ".psv"

    def read(self, path):
        with path.open(newline="") as file:
            for line, (audio, text) in enumerate(csv.reader(file, delimiter="|"), start=1):
                yield line, utterance_from({"source": audio, "target": text}, path, line)


def with_the_new_source(*arguments):
    sources.SOURCES = (PipeSeparated(), *sources.SOURCES)
    command_line(*arguments)


def test_a_new_source_trains_as_the_json_manifest_does_and_its_bad_lines_are_named(tmp_path, corpus):
    lines = [f"{row['source']}|{row['target']}\n" for row in json_lines(corpus / "train.jsonl")]
    (tmp_path / "train.psv").write_text("".join(lines))
    (tmp_path / "val.psv").write_text(lines[0] + "gone.wav|1\n")
    once = "++train_conf.max_epoch=1"
    arguments = recipe(corpus, tmp_path / "new", once, train=tmp_path / "train.psv", val=tmp_path / "val.psv")
    assert "val.psv, line 2: audio file not found" in run(with_the_new_source, *arguments).ok().output
    cli(*recipe(corpus, tmp_path / "json", once)).ok()
    assert_close(tmp_path / "new/model.pt", tmp_path / "json/model.pt")
