"""Where names alone do not settle what a corpus means, its values and its audio do."""

import numpy as np
import pytest
import soundfile

from ds_train.speech.audio.reading import read_audio
from ds_train.speech.checks import inventory
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from tests.speech.test_nothing_ignored import texts, write_tables
from tests.speech.test_times_and_channels import (
    CALL,
    MIX,
    RATE,
    SPAN,
    chats,
    funasr,
    nemo,
    parquet_of_paths,
    table,
    tar,
)
from tests.support.corpora import write_parquet, write_table
from tests.support.runs import write_lines

WRITERS = [table, funasr, nemo, parquet_of_paths, chats]
WHOLE, LEFT, RIGHT = MIX.tolist(), CALL[:, 0].tolist(), CALL[:, 1].tolist()


@pytest.fixture
def folder(tmp_path):
    for name in ("call.wav", "other.wav"):
        soundfile.write(tmp_path / name, CALL, RATE)
    soundfile.write(tmp_path / "mono.wav", np.ascontiguousarray(CALL[:, 0]), RATE)
    return tmp_path


def heard(path, **columns):
    """Read a corpus as a stock dataset does."""
    index = ManifestIndex(path, ReadOptions(columns))
    check_sample(index, 0.05)
    return [read_audio(index.clip(row), RATE).tolist() for row in range(len(index))]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(("start", "end"), [("start", "end"), ("StartMs", "EndMs"), ("vad_start", "vad_end"), "se"])
def test_a_null_start_is_refused_for_a_file_with_several_spans_unless_a_users_class_reads_it(folder, write, start, end):
    path = write(folder, [{"text": "a", start: 0, end: 1, "lang": "de"}, {"text": "b", start: 1, end: 2, "lang": "en"}])
    assert len(ManifestIndex(path, ReadOptions({"start": None}))) == 2
    with pytest.raises(UserError, match=f"differ in {start} and {end}.*paired with the whole file"):
        heard(path, start=None)


@pytest.mark.parametrize("change", [{"path": "other.wav", "start": 2}, {"text": "a", "start": 2}, {"take": 2}])
def test_a_null_start_is_accepted_for_audio_that_is_cut(folder, change):
    row = {"text": "a", "start": 1, "end": 9, "take": 1}
    assert heard(table(folder, [row, row | {"text": "b"} | change]), start=None) == [WHOLE] * 2


@pytest.mark.parametrize("write", [write_lines, write_parquet])
@pytest.mark.parametrize("name", ["audio", "wav"])
def test_times_and_a_channel_beside_a_nested_path_are_used(folder, write, name):
    audio = {"path": "call.wav", "start_time": 0.5, "end_time": 1.75, "channel": 1}
    path = write(folder / "a.data", [{name: audio, "sentence": "a", "duration": 1.25}])
    assert heard(path) == [CALL[SPAN, 1].tolist()]


@pytest.mark.parametrize("write", [funasr, nemo, parquet_of_paths, chats])
def test_other_nested_times_are_refused_until_they_are_named(folder, write):
    path = write(folder, [{"meta": {"start": 0.5, "end": 1.75}}])
    with pytest.raises(UserError, match=r"meta\.start and meta\.end may be the times"):
        heard(path)
    assert heard(path, start="meta.start", end="meta.end") == [MIX[SPAN].tolist()]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "columns",
    [
        {"tc_in": "00:00:01.000", "tc_out": "00:00:02.000"},
        {"alku": "00:00:01.000", "loppu": "00:00:02.000"},
        {"start_idx": 8000, "end_idx": 16000},
        {"st": 0, "et": 2},
        {"t1": 500, "t2": 1500},
        {"timestamp": 1, "duration": 1.5},
        {"start_vad": 1, "end_vad": 2},
    ],
    ids=",".join,
)
def test_doubtful_times_that_mark_a_part_of_the_file_are_refused(folder, write, columns):
    path = write(folder, [columns])
    with pytest.raises(UserError, match=f"{' and '.join(columns)} may be the times"):
        heard(path)
    assert heard(path, start=None) == [WHOLE]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "columns",
    [
        {"start_CER": 0.5, "end_CER": 2.0},
        {"start_silence": 0.2, "end_silence": 0.9},
        {"start_silence_ms": 200, "end_silence_ms": 900},
        {"start_idx": 0, "end_idx": 2},
        {"st": 100, "et": 103},
        {"t1": 0, "t2": 3},
        {"timestamp": 1714557600, "duration": 3},
        {"timestamp": 1, "duration": 3},
    ],
    ids=str,
)
def test_numbers_that_mark_no_part_of_the_file_are_left_alone(folder, write, columns):
    assert heard(write(folder, [columns])) == [WHOLE]


def test_nested_times_of_audio_that_is_cut_are_left_alone(folder):
    assert heard(funasr(folder, [{"meta": {"start": 100, "end": 103}}])) == [WHOLE]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(("name", "values"), [("channel", ["FR", "FL"]), ("channel_num", [1, 0])])
def test_channels_that_are_clear_are_read(folder, write, name, values):
    assert heard(write(folder, [{"text": str(value), name: value} for value in values])) == [RIGHT, LEFT]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("has_spans", [False, True])
@pytest.mark.parametrize(
    ("name", "values"), [("channel", ["agent", "customer"]), ("channel_num", [1, 2]), ("channel_id", [12, 13])]
)
def test_channels_of_one_file_that_are_not_clear_are_refused(folder, write, has_spans, name, values):
    rows = [{"text": str(value), name: value} for value in values]
    if has_spans:
        rows = [row | {"start": start, "end": 3} for start, row in enumerate(rows)]
    with pytest.raises(UserError, match=f"{name} is '{values[1]}' here and '{values[0]}' on line"):
        heard(write(folder, rows))
    assert heard(write(folder, rows), channel=None)[0] == WHOLE


def test_the_sides_of_a_mono_call_need_no_channel(folder):
    rows = [{"path": "mono.wav", "text": side, "channel": side} for side in ("agent", "customer")]
    assert heard(table(folder, rows)) == [LEFT] * 2


@pytest.mark.parametrize(
    ("name", "values"),
    [("channel_id", [12, 12]), ("channel_id", [1, 40]), ("channel_num", [2, 2]), ("channel", ["TED", "BBC"])],
)
def test_a_broadcaster_or_a_count_is_no_channel_and_keeps_the_fingerprint(folder, name, values):
    files = [{"path": "call.wav"}, {"path": "other.wav"}]
    plain = ManifestIndex(funasr(folder, files)).fingerprint
    path = table(folder, [file | {name: value} for file, value in zip(files, values, strict=True)])
    assert heard(path) == [WHOLE] * 2
    assert ManifestIndex(path).fingerprint == plain


@pytest.mark.parametrize(
    "content",
    [
        "path,text,notes\na.wav,hello, world",
        "path,text,speaker,notes\na.wav,hello, world,bob",
        "path,text,speaker,notes\na.wav,one, two, three",
        "path;text;notes\na.wav;hello; world",
        "path,text,notes\na.wav,in May, 2020\nb.wav,two,",
    ],
)
def test_a_text_that_runs_on_into_the_next_column_is_refused(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match="line 2: the text seems to run on"):
        texts(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "content",
    [
        "path, text, notes\na.wav, hello, world",
        "path,text,notes\na.wav, hello, world",
        "path,text, notes\na.wav,hello, world",
        'path,text,notes\na.wav,"hello", world',
        'path,text,notes\na.wav,hello,"big, wide world"',
        "path,text,speaker,notes\na.wav,hello,bob, loud",
        "path,text,snr\na.wav,hello, 3.5",
        "text,path\nhello, a.wav",
    ],
)
def test_spaces_after_separators_are_otherwise_harmless(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert texts(tmp_path / "a.csv") == ["hello"]


def in_folders(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return write_tables(folder, names)


@pytest.mark.parametrize(
    "names",
    [
        "train_10h train_100h",
        "train_10k train_50k",
        "datav1 datav2",
        "datasetv1 datasetv2",
        "data_rev1 data_rev2",
        "data_v1.0 data_v1.1",
        "de fa",
        "train-00000-of-00001 train-00000-of-00002 train-00001-of-00002",
        "train-00000-of-00001-0123456789abcdef train-00000-of-00001-fedcba9876543210",
        "v1/metadata v2/metadata",
        "v1 v2",
        "data_v_1 data_v_2",
        "corpus-1.0 corpus-1.1",
        "fold1 fold2",
        "train_fold_0 train_fold_1",
        "fold1/data fold2/data",
        "fold1/metadata fold2/metadata",
        "labels_seed1 labels_seed2",
        "round1 round2",
        "labels_2024-01-05 labels_2024-02-01",
        "labels_20240105 labels_20240201",
        "labels_240105 labels_240201",
        "labels_05.01.2024 labels_01.02.2024",
        "labels_2024-01 labels_2024-02",
        "labels2023 labels2024",
        "labels_20240105_093000 labels_20240105_174500",
        "labels_1704412800 labels_1706745600",
        "2024-01-05/part-0 2024-02-01/part-0",
        "trainset/metadata testset/metadata",
    ],
)
def test_editions_of_a_corpus_are_not_merged(tmp_path, names):
    with pytest.raises(UserError, match="holds several"):
        texts(in_folders(tmp_path, [f"{name}.csv" for name in names.split()]))


@pytest.mark.parametrize(
    "names",
    [
        "part_aa part_ab",
        "xaa xab xac",
        "0a 00 ff",
        "dev1 dev2",
        "wav1 wav2",
        "shard_000001 shard_000002",
        "part-0001 part-0002",
        "data.1 data.2",
        "cuts.000000 cuts.000001",
        "shard_2023 shard_2024",
        "data_1899 data_1900 data_2024",
        "export_2024-01-05_1 export_2024-01-05_2",
        "20240105_000000 20240105_010000",
        "part1_2024-01-05 part2_2024-01-06",
        "date=2024-01-05/part-0 date=2024-02-01/part-0",
        "fold1_part1 fold1_part2",
        "train_v2_100h_1 train_v2_100h_2",
        "a1-0-of-1 a2-0-of-2 a2-1-of-2",
        "train/alice/metadata train/bob/metadata",
    ],
)
def test_parts_of_a_corpus_are_merged(tmp_path, names):
    files = [f"{name}.csv" for name in names.split()]
    assert sorted(texts(in_folders(tmp_path, files))) == sorted(files)


@pytest.mark.parametrize("given", ["", "train-*"])
@pytest.mark.parametrize(
    ("numbers", "message"),
    [("02", r" \(number 1\)"), ("13", r" \(number 2\)"), ("12", ""), ("012", None), ("123", None)],
)
def test_a_missing_shard_is_refused_unless_the_others_are_listed(tmp_path, given, numbers, message):
    names = [f"train-0000{number}-of-00003.csv" for number in numbers]
    path = write_tables(tmp_path, names) / given
    if message is not None:
        with pytest.raises(UserError, match=rf"train-\*: 1 of 3 shards not found{message}\.\n.*text file"):
            texts(path)
        path = tmp_path / "shards.txt"
        path.write_text("\n".join(names))
    assert texts(path) == names


def test_a_glob_may_choose_some_shards_and_that_is_said_at_start_up_and_in_a_check(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("ds_train.speech.corpus.index.warn_once", warnings.append)
    write_tables(tmp_path, [f"train-0000{number}-of-00003.csv" for number in "02"])
    index = ManifestIndex(tmp_path / "train-0000[02]-*")
    line = f"{tmp_path}/train-*: 1 of 3 shards not found (number 1), so only a part of the corpus is used"
    assert warnings == [line]
    assert line in inventory.describe_use(index)


def test_numbered_files_that_list_the_same_clips_are_not_merged(tmp_path):
    def write(name, clips):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_table(tmp_path / name, ["path", "text"], [[f"{clip}.wav", clip] for clip in clips])

    write("labels1.csv", "abc")
    write("labels2.csv", "cde")
    assert texts(tmp_path) == list("abccde")
    write("labels3.csv", "fghbai")
    with pytest.raises(UserError, match=r"labels1.csv and labels3.csv list 2 of the same clips.*\*.csv"):
        texts(tmp_path)
    assert texts(tmp_path / "*.csv") == list("abccdefghbai")


def test_audio_folders_whose_own_files_have_the_same_names_are_merged(tmp_path):
    for speaker in ("ann", "bo"):
        (tmp_path / speaker).mkdir()
        for name in "12":
            soundfile.write(tmp_path / speaker / f"{name}.wav", CALL, RATE)
        write_table(tmp_path / speaker / "metadata.csv", ["file_name", "text"], [["1.wav", "a"], ["2.wav", "b"]])
    assert texts(tmp_path) == list("abab")


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("channel", ["FR", "DE", "US"]),
        ("channel", ["DE", "FR"]),
        ("channel", ["FL", "TX"]),
        ("channel", ["FR"] * 130 + ["DE"]),
        ("channel", ["DE"] * 130 + ["FR"]),
        ("channel", ["Channel 1", "BBC", "ITV"]),
        ("channel", ["TED", "A", "Vox"]),
        ("tv_channel", [1, 0]),
        ("is_dual_channel", [1]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_country_or_a_broadcaster_that_is_spelt_like_a_channel_is_not_one(folder, write, name, values):
    plain = ManifestIndex(write(folder, [{} for _ in values])).fingerprint
    index = ManifestIndex(write(folder, [{name: value} for value in values]))
    assert [index.clip(row).channel for row in range(len(index))] == [None] * len(values)
    assert f"columns not used: {name}" in inventory.describe_use(index)
    assert write is chats or index.fingerprint == plain  # a chat's holds its whole record


def test_a_column_of_countries_leaves_the_choice_to_the_audio_channel(folder):
    rows = [{"channel": "FR", "audio_channel": 0}, {"channel": "DE", "audio_channel": 1}]
    assert heard(table(folder, rows)) == [LEFT, RIGHT]


def test_fr_alone_is_refused_for_stereo_audio_until_the_user_says_what_it_is(folder):
    path = table(folder, [{"channel": "FR"}])
    with pytest.raises(UserError, match=r"(?s)'FR' in every row.*columns.channel=channel.*columns.channel=null"):
        heard(path)
    assert heard(path, channel="channel") == [RIGHT]
    assert heard(path, channel=None) == [WHOLE]
    assert heard(table(folder, [{"path": "mono.wav", "channel": "FR"}])) == [LEFT]


@pytest.mark.parametrize("values", ["B unknown", "unknown B", "FR FC", "x y z A B", "0 1 5 6"])
def test_channels_among_other_values_are_refused(folder, values):
    with pytest.raises(UserError, match=r"columns\.channel=null"):
        heard(table(folder, [{"channel": value} for value in values.split()]))


@pytest.mark.parametrize("write", [tar, chats, funasr])
@pytest.mark.parametrize("row", [{"meta": {"channel": 1}}, {"audio": {"channel": "B"}}, {"a": {"b": {"channel": [1]}}}])
def test_a_nested_channel_is_used(folder, write, row):
    path = write(folder, [row])
    assert heard(path) == [RIGHT]
    assert heard(path, channel=None) == [WHOLE]


def test_a_channel_deep_in_a_struct_of_parquet_is_used(folder):
    rows = [{"a": {"b": {"channel": 1}}}, {"a": {"b": None}}]
    assert heard(parquet_of_paths(folder, rows)) == [RIGHT, WHOLE]


@pytest.mark.parametrize("is_mono", [False, True])
def test_a_nested_channel_changes_a_tars_fingerprints_only_if_it_changes_the_audio(folder, is_mono):
    if is_mono:
        (folder / "mono.wav").replace(folder / "call.wav")
    plain, nested = (ManifestIndex(tar(folder, [row])) for row in ({}, {"meta": {"channel": 1}}))
    assert (plain.fingerprint == nested.fingerprint) == is_mono
    assert (plain.contents_fingerprint == nested.contents_fingerprint) == is_mono


def test_a_tar_ignores_nested_times_and_keeps_its_channel_as_noise_too(folder):
    path = tar(folder, [{"audio": {"start": 1, "end": 2, "channel": 1}}])
    assert heard(path) == [RIGHT]
    assert ManifestIndex(path, ReadOptions(needs_text=False)).clip(0).channel == 1


def chat_of(folder, beside_each_audio, **columns):
    messages = []
    for beside in beside_each_audio:
        messages.append({"role": "user", "content": "<|startofspeech|>!call.wav<|endofspeech|>"} | beside)
        messages.append({"role": "assistant", "content": "a"})
    return write_lines(folder / "a.jsonl", [{"messages": messages} | columns])


@pytest.mark.parametrize("turns", [1, 2])
@pytest.mark.parametrize("place", ["record", "object", "message", "lists"])
def test_a_chats_times_are_used_for_one_audio_and_refused_for_several_unless_start_is_null(folder, place, turns):
    span = {"start": 0.5, "end": 1.75}
    lists = {name: [time] * turns for name, time in span.items()}
    columns = {"record": span, "object": {"audio": span}, "message": {}, "lists": lists}[place]
    path = chat_of(folder, [span if place == "message" else {}] * turns, **columns)
    if turns == 1:
        assert heard(path) == [MIX[SPAN].tolist()]
    else:
        with pytest.raises(UserError, match=r"(?s)exactly one audio file.*columns.start=null"):
            heard(path)
    assert heard(path, start=None) == [WHOLE]


def test_chats_may_ask_about_several_spans_of_a_whole_file_with_a_null_start(folder):
    def chat(start):
        question = f"What is said from {start} s on? <|startofspeech|>!call.wav<|endofspeech|>"
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": str(start)}]
        return {"messages": messages, "start": start, "end": start + 1}

    assert heard(write_lines(folder / "a.jsonl", [chat(0), chat(1)]), start=None) == [WHOLE] * 2


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(("name", "edge", "part"), [("start", 0, slice(2 * RATE)), ("end", -1, slice(RATE, None))])
def test_an_empty_start_or_end_is_refused_until_the_edge_of_the_file_is_written(folder, write, name, edge, part):
    span = {"start": 1, "end": 2}
    with pytest.raises(UserError, match=rf"line \d: {name} is empty.*write {edge} for the {name}"):
        heard(write(folder, [span, span | {name: None}]))
    rows = [span | {name: edge}, {"start": None, "end": None}]
    assert heard(write(folder, rows)) == [MIX[part].tolist(), WHOLE]
