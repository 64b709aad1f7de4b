"""One corpus in every format, and each format's traps."""

import gzip
import json
import os
import pickle
import resource
import shutil
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import soundfile

from ds_train.errors import UserError
from ds_train.speech.audio import read_audio
from ds_train.speech.clips import BadUtterance
from ds_train.speech.index import ManifestIndex
from ds_train.speech.sources.base import ReadOptions
from tests.support import corpora
from tests.support.corpora import audio_bytes, gzipped, lhotse_cut, write_parquet, write_tar
from tests.support.marks import matrix
from tests.support.processes import cli, run
from tests.support.runs import PLAIN_SGD, assert_close, hook, json_lines, metrics, recipe, write_lines


@pytest.fixture(scope="module")
def rows(corpus):
    return [{key: row[key] for key in ("key", "source", "target")} for row in json_lines(corpus / "train.jsonl")]


def name_of(writer):
    return writer.__name__


def contents(path, **options):
    index = ManifestIndex(path, ReadOptions(**options))
    return [
        (index[row].text, index.source_len[row], read_audio(index.clip(row), 16000).tobytes())
        for row in range(len(index))
    ]


def expected_contents(rows):
    samples = [soundfile.read(row["source"], dtype="float32")[0] for row in rows]
    return [(row["target"], len(each) // 160, each.tobytes()) for row, each in zip(rows, samples, strict=True)]


@pytest.mark.parametrize("write", corpora.WRITERS, ids=name_of)
def test_each_format_gives_the_same_texts_lengths_and_samples(tmp_path, rows, write):
    path = write(tmp_path, rows)
    assert contents(path) == expected_contents(rows)
    assert contents(path) == expected_contents(rows), "from the cache"


def train_with_a_stop(corpus, output, path):
    """It begins on one rank, and carries on in mid-epoch on two."""
    options = (*PLAIN_SGD, "++train_conf.max_epoch=1", "++dataset_conf.num_workers=1")
    arguments = recipe(corpus, output, *options, name="transformer", train=path, val=path)
    assert cli(*arguments, "++train_conf.accum_grad=2", hook("SignalAt", step=1)).statuses == [143]
    assert "warning" not in cli(*arguments, ranks=2).ok().output
    return output


@pytest.fixture(scope="module")
def jsonl_run(tmp_path_factory, corpus, rows):
    folder = tmp_path_factory.mktemp("jsonl")
    path = write_lines(folder / "a.jsonl", rows)
    options = (*PLAIN_SGD, "++train_conf.max_epoch=1", "++train_conf.accum_grad=2")
    cli(*recipe(corpus, folder / "out", *options, name="transformer", train=path, val=path)).ok()
    return folder / "out"


@pytest.mark.parametrize(
    "write", [each if each is corpora.parquet else matrix(each) for each in corpora.WRITERS], ids=name_of
)
def test_each_format_trains_to_the_weights_of_its_jsonl_and_resumes_on_other_ranks(
    tmp_path, corpus, rows, jsonl_run, write
):
    output = train_with_a_stop(corpus, tmp_path / "out", write(tmp_path, rows))
    assert_close(output / "model.pt", jsonl_run / "model.pt")
    assert metrics(output, "val")[0]["loss"] == pytest.approx(metrics(jsonl_run, "val")[0]["loss"], rel=1e-6)
    assert not list(output.rglob("*.audio"))


def test_offset_and_duration_beside_source_choose_a_span(tmp_path, rows):
    lines = json_lines(corpora.nemo_spans(tmp_path, rows))
    lines = [line | {"source": line["audio_filepath"], "target": line["text"], "source_len": 9000} for line in lines]
    assert contents(write_lines(tmp_path / "m.jsonl", lines)) == expected_contents(rows)


def test_one_folder_is_chosen_for_a_file_and_a_namesake_elsewhere_is_not_used(tmp_path, rows, monkeypatch):
    path = corpora.wenet_list(tmp_path, rows)
    elsewhere = tmp_path / "elsewhere"
    first = corpora.copied(rows[:1], elsewhere / "wav")[0]
    (tmp_path / "wav" / first).unlink()
    monkeypatch.chdir(elsewhere)
    said = []
    monkeypatch.setattr("ds_train.speech.index.log", SimpleNamespace(info=said.append))
    index = ManifestIndex(path)
    assert said == [f"paths   in {path} start from {tmp_path}"]
    assert Path(index.clip(1).path).parent == tmp_path / "wav"
    with pytest.raises(BadUtterance, match="not found"):
        read_audio(index.clip(0), 16000)


def test_an_audio_folders_own_files_win_over_those_in_the_current_folder(tmp_path, rows, monkeypatch):
    path = corpora.audio_folder(tmp_path / "train", rows)
    for name in corpora.copied(rows, tmp_path / "data"):
        soundfile.write(tmp_path / "data" / name, np.zeros(4000), 16000)
    monkeypatch.chdir(tmp_path)
    assert contents(path) == expected_contents(rows)


@pytest.mark.parametrize("names", [("train-0.parquet", "test-0.parquet"), ("train.tsv", "validated.tsv")])
def test_a_folder_of_several_splits_is_refused(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"several splits.*glob"):
        ManifestIndex(tmp_path)


def test_a_stray_file_in_a_folder_is_never_taken_for_the_corpus(tmp_path, rows):
    write_lines(tmp_path / "rejected.jsonl", rows[:1])
    assert len(ManifestIndex(corpora.audio_folder(tmp_path, rows))) == len(rows)
    (tmp_path / "metadata.csv").rename(tmp_path / "all.csv")
    with pytest.raises(UserError, match=r"several kinds of file: all\.csv, rejected\.jsonl"):
        ManifestIndex(tmp_path)


def test_a_field_that_names_a_web_page_does_not_keep_the_index_from_the_cache(tmp_path, rows, monkeypatch):
    monkeypatch.setenv("DS_TRAIN_CACHE", str(tmp_path / "cache"))
    ManifestIndex(write_lines(tmp_path / "m.jsonl", [rows[0] | {"url": "https://host/watch?v=s3cr3t"}]))
    [cached] = tmp_path.glob("cache/*.index")
    assert b"s3cr3t" not in cached.read_bytes()


def test_a_new_shard_is_noticed(tmp_path, rows):
    write_lines(tmp_path / "1.jsonl", rows[:2])
    assert len(ManifestIndex(tmp_path / "*.jsonl")) == 2
    write_lines(tmp_path / "2.jsonl", rows[2:5])
    assert len(ManifestIndex(tmp_path / "*.jsonl")) == 5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", b"PK\3\4...", "a workbook.*CSV"),
        ("a.csv", b"PK\3\4...[Content_Types].xml", "a workbook.*CSV"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "a workbook.*CSV"),
        ("a.zip", b"PK\3\4...", "unzip"),
        ("a.wav", b"RIFF", "is audio"),
        ("a.parquet", b"version https://git-lfs", "not a whole parquet file"),
        ("a.jsonl.gz", gzip.compress(b'{"source": "a", "target": "b"}\n' * 900)[:-9], "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        ManifestIndex(tmp_path / name)


@pytest.mark.parametrize(("mode", "program"), [("gz", "gunzip"), ("bz2", "bunzip2"), ("xz", "unxz")])
def test_a_compressed_tar_is_refused_with_the_way_to_unpack_it(tmp_path, mode, program):
    with pytest.raises(UserError, match=f"Unpack it with: {program}"):
        ManifestIndex(write_tar(tmp_path / f"a.tar.{mode}", [("a.txt", b"1")], f"w:{mode}"))


def test_a_tar_of_a_folder_is_read_and_nothing_is_written_where_its_members_point(tmp_path, rows):
    names = [f"../{tmp_path.name}-out/a", f"{tmp_path}/b"]
    members = [("README.txt", b"hello"), ("._a.wav", b"\0\5")]
    members += [(f"{name}.WAV", audio_bytes(row)) for name, row in zip(names, rows, strict=False)]
    members += [
        (f"{name}.txt", f"{row['target']}\r\n".encode("utf-8-sig")) for name, row in zip(names, rows, strict=False)
    ]
    assert contents(write_tar(tmp_path / "a.tar", members)) == expected_contents(rows[:2])
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]
    assert not Path(f"{tmp_path}-out").exists()


def test_a_tar_that_is_cut_anywhere_or_lacks_a_text_is_refused(tmp_path, rows):
    members = [(f"{number}.{kind}", b"1" * 600) for number in range(2) for kind in ("txt", "wav")]
    path = write_tar(tmp_path / "a.tar", members)
    whole = path.read_bytes()
    for size in range(0, 4 * 3 * tarfile.BLOCKSIZE + 1, 256):
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match="not a whole"):
            ManifestIndex(path)
    with pytest.raises(UserError, match=r"member 1\.wav: the shard has no 1\.txt"):
        ManifestIndex(write_tar(path, members[:2] + members[3:]))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_in_a_kaldi_archive_is_not_loaded(tmp_path):
    (tmp_path / "a.ark").write_bytes(b"u PKL" + pickle.dumps(Trap(tmp_path / "ran")))
    path = write_lines(tmp_path / "m.jsonl", [{"source": "a.ark:2", "target": "1"}])
    with pytest.raises(BadUtterance, match="a pickle"):
        contents(path)
    assert not (tmp_path / "ran").exists()


SUPERVISION = {"id": "s", "start": 0, "duration": 1, "text": "1"}
COMMAND = {"sources": [{"type": "command", "channels": [0], "source": "touch ran"}]}


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ({"id": "m", "tracks": [], "type": "MixedCut"}, "cut m is a MixedCut"),
        (lhotse_cut("a.wav", [SUPERVISION], recording=None, features={}), "features alone"),
        (lhotse_cut("a.wav", [SUPERVISION], recording=COMMAND), "commands are never run"),
        (lhotse_cut("a.wav", [SUPERVISION], recording={"transforms": [{"name": "Speed"}]}), "the transform Speed"),
        (lhotse_cut("a.wav", [SUPERVISION | {"text": None}]), "supervision s has no text"),
        (lhotse_cut("a.wav", [{"id": "s", "text": "1"}]), "not a cut as lhotse writes one"),
        (SUPERVISION | {"recording_id": "r", "channel": 0}, "lhotse cut simple"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_cuts_that_cannot_be_read_are_refused_by_name(tmp_path, cut, message):
    (tmp_path / "cuts.json").write_text(json.dumps([cut], indent=1))
    with pytest.raises(UserError, match=f"cuts.json, line 2: .*{message}"):
        ManifestIndex(tmp_path / "cuts.json")


def test_the_copy_of_parquets_audio_is_made_once_and_again_when_it_is_damaged(tmp_path, rows, monkeypatch):
    monkeypatch.setenv("DS_TRAIN_CACHE", str(tmp_path / "cache"))
    path = corpora.parquet(tmp_path, rows[:5])
    ManifestIndex(path)
    [copy] = tmp_path.glob("cache/*.audio")
    with copy.open("rb") as first:
        ManifestIndex(path)
        assert copy.stat().st_ino == os.fstat(first.fileno()).st_ino
    os.truncate(copy, 5000)
    assert contents(path) == expected_contents(rows[:5])


def test_parquet_is_refused_without_the_space_or_the_extra(tmp_path, rows, monkeypatch):
    monkeypatch.setenv("DS_TRAIN_CACHE", str(tmp_path / "cache"))
    path = corpora.parquet(tmp_path, rows)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"are free.*DS_TRAIN_CACHE"):
        ManifestIndex(path)
    assert not list(tmp_path.glob("cache/*.audio"))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(UserError, match="the extra `parquet`"):
        ManifestIndex(path)


def repeated_gzip(path, start, block, count):
    path.write_bytes(gzip.compress(start) + gzip.compress(block) * count)
    return path


def one_value_in_every_row(path, row, count):
    import pyarrow

    indices = pyarrow.array(np.zeros(count, np.int32))
    columns = {name: pyarrow.DictionaryArray.from_arrays(indices, [value]) for name, value in row.items()}
    pyarrow.parquet.write_table(pyarrow.table(columns), path, compression="zstd", store_schema=False)
    return path


LINE = b'{"source": "a.wav", "target": "1", "source_len": 9}\n'
BOMBS = {
    "a long line": lambda path: repeated_gzip(path / "a.jsonl.gz", b'{"a": "', b"x" * 2**24, 200),
    "blank lines": lambda path: repeated_gzip(path / "a.jsonl.gz", LINE, b"\n" * 2**24, 200),
    "many rows": lambda path: repeated_gzip(path / "a.jsonl.gz", LINE, LINE * 2**18, 200),
    "an array": lambda path: repeated_gzip(path / "a.json.gz", b"[", b"[]," * 2**22, 200),
    "a table": lambda path: repeated_gzip(path / "a.csv.gz", b"path,text\n", b",\n" * 2**23, 200),
    "a long cell": lambda path: write_parquet(
        path / "a.parquet", [{"path": "a", "text": "x" * 2**26}], compression="zstd"
    ),
    "parquet rows": lambda path: one_value_in_every_row(path / "a.parquet", {"path": "a", "text": "1"}, 10**7),
    "parquet audio": lambda path: one_value_in_every_row(
        path / "a.parquet", {"audio": bytes(2**23), "text": "1"}, 5000
    ),
}


def index_under_a_cap(path):
    import pyarrow.parquet  # noqa: F401  (its libraries are mapped before the cap is set)

    cap = psutil.Process().memory_info().data + 2**31
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with pytest.raises(UserError, match="the limit of"):
        ManifestIndex(path)


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_small_file_that_unpacks_past_the_limits_is_refused_under_a_cap_on_memory(tmp_path, bomb):
    path = BOMBS[bomb](tmp_path)
    assert path.stat().st_size < 2**24
    run(index_under_a_cap, path, env={"DS_TRAIN_CACHE": str(tmp_path / "cache")}).ok()
    assert sum(file.stat().st_size for file in tmp_path.glob("cache/*")) == 0


def test_a_gzipped_table_is_read(tmp_path, rows):
    assert contents(gzipped(corpora.table(tmp_path, rows))) == expected_contents(rows)


@pytest.mark.matrix
def test_check_tells_utterances_of_one_archive_apart_and_evaluate_reads_shards(tmp_path, corpus, rows, jsonl_run):
    lines = (corpora.kaldi_archive(tmp_path, rows) / "wav.scp").read_text().splitlines()
    entries = [row | {"source": line.split()[1]} for row, line in zip(rows, lines, strict=True)]
    sets = {
        "train": write_lines(tmp_path / "t.jsonl", entries[:30]),
        "val": write_lines(tmp_path / "v.jsonl", entries[28:]),
    }
    cli("check", *recipe(corpus, tmp_path / "out", **sets)).refused(
        "2 utterances of valid are also in the training set"
    )

    paths = [corpora.webdataset(tmp_path, rows[:4]), write_lines(tmp_path / "a.jsonl", rows[:4])]
    for number, path in enumerate(paths):
        cli("evaluate", jsonl_run, path, "--hypotheses", tmp_path / f"{number}.txt").ok()
    assert len(json_lines(tmp_path / "0.txt")) == 4
    texts = [
        [(row["key"], row["reference"], row["hypothesis"]) for row in json_lines(tmp_path / name)]
        for name in ("0.txt", "1.txt")
    ]
    assert texts[0] == texts[1]
