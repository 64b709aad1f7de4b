"""No file, row or column of a corpus is dropped, merged or swapped in silence."""

import json
import shutil

import numpy as np
import pytest
import soundfile

from ds_train.config.settings import DataSettings
from ds_train.data.corpus import Corpus
from ds_train.speech.audio.reading import read_audio
from ds_train.speech.checks import inventory, silence
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.speech.dataset import SpeechDataset
from ds_train.utils.errors import UserError
from tests.support.corpora import lhotse_cut, write_parquet, write_table, write_tar
from tests.support.runs import write_lines

SPEECH = np.random.default_rng(0).integers(-9000, 9000, 4000).astype(np.float32) / 2**15


class Listed(SpeechDataset):
    """A dataset of no back end."""

    load = collate = verify = None

    def __init__(self, path, **columns):
        super().__init__(ManifestIndex(path, ReadOptions(columns)), [])

    def text(self, row):
        return self.index[row].text

    def clip(self, row):
        return self.index.clip(row)


def texts(path, **columns):
    dataset = Listed(path, **columns)
    return [dataset.text(row) for row in range(len(dataset))]


def write_tables(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        write_table(folder / name, ["path", "text"], [["a.wav", name]])
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["trainset.csv", "testset.csv"],
        ["data.csv", "data_old.csv"],
        ["data.csv", "data (1).csv"],
        ["data_v1.csv", "data_v2.csv"],
        ["data_v10.csv", "data_v11.csv"],
        ["part1.csv", "part2.csv", "rejected.csv"],
        ["new/metadata.csv", "old/metadata.csv"],
    ],
    ids=" ".join,
)
def test_a_folder_of_files_with_different_names_is_refused_and_a_glob_reads_them(tmp_path, names):
    with pytest.raises(UserError, match=r"holds several.*glob"):
        ManifestIndex(write_tables(tmp_path, names))
    assert sorted(texts(tmp_path / "**/*.csv")) == sorted(names)


@pytest.mark.parametrize(
    "names",
    [
        ["part2.csv", "part10.csv"],
        ["train-00000-of-00002-9f3c2a1bde.csv", "train-00001-of-00002-abcdefabcd.csv"],
        ["0b1e4f3a-aaaa-4bcd-9e1f-1234567890ab.csv", "c21e4f3a-12aa-4000-beef-ba0987654321.csv"],
        ["shard_1/metadata.csv", "shard_2/metadata.csv"],
    ],
    ids=" ".join,
)
def test_shards_of_one_name_are_merged_and_listed(tmp_path, names):
    assert texts(write_tables(tmp_path, names)) == names
    listed = inventory.describe_files([Listed(tmp_path)])
    assert [name for name in names if name not in listed] == []


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "lists/a.jsonl"])
def test_a_path_that_leads_to_two_different_files_is_refused_with_both(tmp_path, monkeypatch, name):
    own, other = tmp_path / "corpus/wav/1.wav", tmp_path / "current/wav/1.wav"
    path = tmp_path / "corpus" / name
    for file in (own, other, path):
        file.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(own, SPEECH, 16000)
    path.write_text("path,text\nwav/1.wav,a" if name == "a.csv" else '{"source": "wav/1.wav", "target": "a"}')
    monkeypatch.chdir(tmp_path / "current")
    shutil.copy(own, other)
    assert read_audio(ManifestIndex(path).clip(0), 16000).tolist() == SPEECH.tolist()
    soundfile.write(other, -SPEECH, 16000)
    with pytest.raises(UserError, match=f"{other}\n  {own}\n"):
        ManifestIndex(path)


def test_aishell_in_a_path_leaves_the_spaces_unless_a_back_end_asks(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"source": "/aishell/a.wav", "target": "good day"}])
    assert ManifestIndex(path, ReadOptions.of(DataSettings(), 16000))[0].text == "good day"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,text,notes\na.wav,hello, world,", "line 2: 4 cells under 3 columns"),
        ("path,text,notes\na.wav,hello,world,\nb.wav,bye,", "line 2: 4 cells under 3 columns"),
        ("path,text,notes\na.wav,hello, world,\nb.wav,bye, now,", "line 2: 4 cells under 3 columns"),
        ("path,text,speaker\na.wav,one,s1\npath,speaker,text\nb.wav,s2,two", "line 3: a second header"),
        ("path,text\na.wav,one\nSentence,File Name\ntwo,b.wav", "line 3: a second header"),
        ("a.wav,one\npath,text\nb.wav,two", "line 1: this row stands above the header"),
    ],
    ids=lambda value: "",
)
def test_a_table_whose_cells_have_moved_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        ManifestIndex(tmp_path / "a.csv")


def test_a_header_that_is_repeated_in_another_case_is_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("path,text\na.wav,one\nPath,Text\nb.wav,file")
    assert texts(tmp_path / "a.csv") == ["one", "file"]


def kaldi(folder):
    (folder / "wav.scp").write_text("u1 a.wav\n")
    (folder / "text").write_text("u1 one\nu2 two\nu3 three\n")
    return folder, [("u2", "text", 2), ("u3", "text", 3)]


def kaldi_segments(folder):
    (folder / "wav.scp").write_text("r1 a.wav\nr2 b.wav\n")
    (folder / "segments").write_text("u1 r1 0 1\n")
    (folder / "text").write_text("u1 one\nu2 two\n")
    return folder, [("u2", "text", 2), ("r2", "wav.scp", 2)]


def lhotse(folder):
    supervision = {"id": "s", "start": 0, "duration": 1, "text": "one"}
    cuts = [lhotse_cut("a.wav", [], id="c1"), lhotse_cut("a.wav", [supervision])]
    return write_lines(folder / "cuts.jsonl", cuts), [("c1", "cuts.jsonl", 1)]


def tar(folder):
    members = [("s.1.wav", b"RIFF"), ("s.1.txt", b"one"), ("s.2.txt", b"two")]
    return write_tar(folder / "a.tar", members), [("s.2.txt", "a.tar", None)]


@pytest.mark.parametrize("write", [kaldi, kaldi_segments, lhotse, tar])
def test_rows_that_give_no_utterance_are_counted_and_listed_also_from_the_cache(tmp_path, monkeypatch, write):
    path, expected = write(tmp_path)
    assert texts(path) == ["one"]
    warnings = []
    monkeypatch.setattr("ds_train.speech.corpus.index.log.warning", warnings.append)
    listed = [row.location for row in Listed(path).dropped()]
    assert [(row.key, row.manifest, row.line) for row in listed] == [
        (key, str(tmp_path / name), line) for key, name, line in expected
    ]
    assert sum(int(warning.split(": ")[1].split()[0]) for warning in warnings) == len(expected)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".tar", ".embedded.parquet"])
def test_text_wins_over_target_in_every_format_where_source_is_not_the_audio(tmp_path, suffix):
    row = {"audio": "a.wav", "source": "youtube", "text": "hello", "target": "hallo"}
    path = tmp_path / f"a{suffix}"
    writers = {
        ".csv": lambda: write_table(path, row, [row.values()]),
        ".jsonl": lambda: write_lines(path, [row]),
        ".parquet": lambda: write_parquet(path, [row]),
        ".tar": lambda: write_tar(path, [("a.wav", b"RIFF"), ("a.json", json.dumps(row).encode())]),
        ".embedded.parquet": lambda: write_parquet(path, [row | {"audio": {"bytes": b"RIFF", "path": "a.wav"}}]),
    }
    assert texts(writers[suffix]()) == ["hello"]


@pytest.mark.parametrize(
    "row",
    [
        {"audio": {"array": SPEECH.tolist(), "sampling_rate": 8000}},
        {"audio": {"path": "gone.mp3", "array": SPEECH, "sampling_rate": 8000}},
        {"audio": {"array": (SPEECH * 2**15).astype(np.int16), "sampling_rate": 8000}},
        {"audio": {"array": [SPEECH.tolist()] * 2, "sampling_rate": 8000}},
        {"audio": SPEECH, "sampling_rate": 8000},
    ],
    ids=["doubles", "with a path", "integers", "two channels", "a column of each"],
)
def test_parquet_with_arrays_of_samples_is_read(tmp_path, row):
    index = ManifestIndex(write_parquet(tmp_path / "a.parquet", [row | {"text": "a"}] * 2))
    assert index.source_len.tolist() == [50, 50]
    assert read_audio(index.clip(1), 8000).tolist() == SPEECH.tolist()


def test_a_named_column_that_no_set_has_is_refused_and_one_that_some_lack_is_said_at_each_start(tmp_path, monkeypatch):
    train = write_table(tmp_path / "t.csv", ["path", "text", "normalized"], [["a.wav", "One!", "one"]])
    valid = write_lines(tmp_path / "v.jsonl", [{"source": "a.wav", "target": "two"}])
    with pytest.raises(UserError, match=r"columns.target is normalised.*Did you mean normalized"):
        inventory.require_named_columns([Listed(train), Listed(valid)], {"target": "normalised"})

    Listed(valid, target="normalized")
    warnings = []
    monkeypatch.setattr("ds_train.speech.corpus.index.warn_once", warnings.append)
    datasets = [Listed(path, target="normalized") for path in (train, valid)]
    inventory.require_named_columns(datasets, {"target": "normalized"})
    assert warnings == [f"{valid} has no column normalized (dataset_conf.columns.target), so target is used"]


def test_a_named_key_that_only_some_lines_have_is_refused(tmp_path):
    rows = [{"wav": "a.wav", "text": "One!", "clean": "one"}, {"wav": "b.wav", "text": "Two!"}]
    with pytest.raises(UserError, match="some rows lack clean"):
        texts(write_lines(tmp_path / "a.jsonl", rows), target="clean")


def test_the_files_and_columns_that_are_used_and_not_used_are_named(tmp_path):
    header = ["file_name", "Text", "start_ms", "end_ms", "channel", "votes"]
    write_table(tmp_path / "metadata.csv", header, [["a.wav", "one", 0, 900, "A", 3]])
    write_tables(tmp_path, ["extra.csv"])
    assert list(inventory.describe_use(ManifestIndex(tmp_path))) == [
        f"files used: {tmp_path}/metadata.csv",
        f"files not used: {tmp_path}/extra.csv",
        "columns used: file_name (as source), Text (as target), start_ms (as start), end_ms (as end), channel",
        "columns not used: votes",
    ]


FAULTS = {
    "have an empty target": (SPEECH, " "),
    "are digital silence": (np.zeros(4000), "a"),
    "have channels that cancel": (np.stack([SPEECH, -SPEECH], axis=1), "a"),
}


def dataset_of(path, samples, text, count):
    soundfile.write(path.with_suffix(".wav"), samples, 16000)
    return Listed(write_lines(path, [{"source": str(path.with_suffix(".wav")), "target": text}] * count))


@pytest.mark.parametrize("fault", FAULTS)
def test_data_without_speech_is_counted_and_refused_only_as_most_of_the_training_data(tmp_path, monkeypatch, fault):
    said = []
    monkeypatch.setattr(silence.log, "warning", said.append)
    monkeypatch.setattr(silence.log, "info", said.append)
    faulty = dataset_of(tmp_path / "faulty.jsonl", *FAULTS[fault], count=6)
    quiet_stereo = np.stack([SPEECH / 500, np.zeros(4000)], axis=1)
    sound = dataset_of(tmp_path / "sound.jsonl", quiet_stereo, "a", count=4)
    with pytest.raises(UserError, match=f"6 of 10 utterances {fault}.*faulty.jsonl, line 1"):
        silence.check_training_data(Corpus([sound, faulty]), seed=0)

    silence.check_training_data(Corpus([sound, faulty], repeats=[1, 0.5]), seed=0)
    silence.log_validation_faults(Corpus([faulty]))
    assert len(said) == 2
    assert f"3 of 7 utterances {fault}" in said[0]
    assert f"6 of 6 utterances {fault}" in said[1]
