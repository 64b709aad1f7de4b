"""A new corpus format is one class, and gets everything else."""

from msgspec.structs import astuple

from ds_train import UserError
from ds_train.speech.corpus import formats
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.rows.utterances import utterance_from
from ds_train.speech.corpus.source import Source
from ds_train.utils.text import read_lines
from tests.support.processes import cli, command_line, run
from tests.support.runs import assert_close, json_lines, recipe


class PipeSeparated(Source):
    def recognises(self, path):
        return path.suffix == ".psv"

    def read(self, path):
        for number, line in read_lines(path):
            cells = line.split("|")
            if len(cells) != 2:
                raise UserError(f"{path}, line {number}: expected: audio|text")
            yield number, utterance_from({"source": cells[0], "target": cells[1]}, path, number)


def test_a_cached_index_is_built_again_when_its_source_has_a_new_version(tmp_path, monkeypatch):
    source = PipeSeparated()
    monkeypatch.setattr(formats, "SOURCES", (source,))
    path = tmp_path / "a.psv"
    path.write_text("a.wav|old\n")
    ManifestIndex(path)
    source.read = lambda path: [(1, utterance_from({"source": "a.wav", "target": "new"}, path, 1))]
    assert ManifestIndex(path)[0].text == "old"
    source.version += 1
    assert ManifestIndex(path)[0].text == "new"


def test_a_source_may_give_real_numbers(tmp_path):
    utterance = utterance_from({"source": "a.wav", "target": "x", "start": 1, "end": 1.29}, tmp_path, 1)
    assert (astuple(utterance.clip)[:3], utterance.frames) == (("a.wav", 1.0, 1.29), 29)


def with_the_new_source(*arguments):
    formats.SOURCES = (PipeSeparated(), *formats.SOURCES)
    command_line(*arguments)


def test_a_new_source_trains_as_the_json_manifest_does_and_its_bad_lines_are_named(tmp_path, corpus):
    lines = [f"{row['source']}|{row['target']}\n" for row in json_lines(corpus / "val.jsonl")]
    (tmp_path / "train.psv").write_text("".join(lines))
    (tmp_path / "val.psv").write_text(lines[0] + "gone.wav|1\n")
    once = "++train_conf.max_epoch=1"
    arguments = recipe(corpus, tmp_path / "new", once, train=tmp_path / "train.psv", val=tmp_path / "val.psv")
    assert "val.psv, line 2: audio file not found" in run(with_the_new_source, *arguments).ok().output
    cli(*recipe(corpus, tmp_path / "json", once, train="val.jsonl")).ok()
    assert_close(tmp_path / "new/model.pt", tmp_path / "json/model.pt")
