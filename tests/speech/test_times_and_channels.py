"""Each text is paired with the span and the channel that its row names, or the corpus is refused."""

import json

import numpy as np
import pytest
import soundfile

from ds_train.config.settings import DataSettings
from ds_train.speech.audio.reading import read_audio
from ds_train.speech.checks.survey import check_sample
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from tests.support.corpora import lhotse_cut, write_parquet, write_table, write_tar
from tests.support.runs import write_lines

RATE = 8000
CALL = np.random.default_rng(0).integers(-9000, 9000, (3 * RATE, 2)).astype(np.float32) / 2**15
MIX = CALL.mean(axis=1)
SPAN = slice(RATE // 2, 7 * RATE // 4)  # 0.5 to 1.75 s


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "call.wav", CALL, RATE)
    soundfile.write(tmp_path / "mono.wav", CALL[:, 0], RATE)
    return tmp_path


def named(rows, audio, text):
    return [{audio: row.get("path", "call.wav"), text: row.get("text", "a")} | without(row) for row in rows]


def without(row):
    return {name: value for name, value in row.items() if name not in ("path", "text")}


def table(folder, rows):
    rows = named(rows, "path", "text")
    return write_table(folder / "a.csv", rows[0], [row.values() for row in rows])


def funasr(folder, rows):
    return write_lines(folder / "a.jsonl", named(rows, "source", "target"))


def nemo(folder, rows):
    return write_lines(folder / "a.json", named(rows, "audio_filepath", "text"))


def parquet_of_paths(folder, rows):
    return write_parquet(folder / "a.parquet", named(rows, "path", "text"))


def chats(folder, rows):
    def chat(row):
        user = f"<|startofspeech|>!{row.get('path', 'call.wav')}<|endofspeech|>"
        answer = {"role": "assistant", "content": row.get("text", "a")}
        return {"messages": [{"role": "user", "content": user}, answer]} | without(row)

    return write_lines(folder / "a.jsonl", map(chat, rows))


def parquet_of_audio(folder, rows):
    audio = {"bytes": (folder / "call.wav").read_bytes(), "path": "call.wav"}
    return write_parquet(folder / "a.parquet", [{"audio": audio, "text": "a"} | row for row in rows])


def tar(folder, rows):
    (row,) = rows
    described = json.dumps({"text": "a"} | row).encode()
    return write_tar(folder / "a.tar", [("u.wav", (folder / "call.wav").read_bytes()), ("u.json", described)])


WITH_PATHS = [table, funasr, nemo, parquet_of_paths, chats]


def heard(path, **columns):
    index = ManifestIndex(path, ReadOptions.of(DataSettings(columns=columns)))
    clips = [read_audio(index.clip(row), RATE) for row in range(len(index))]
    assert index.source_len.tolist() == [100 * len(clip) // RATE for clip in clips]
    return [clip.tolist() for clip in clips]


@pytest.mark.parametrize("write", WITH_PATHS)
@pytest.mark.parametrize(
    "times",
    [
        {"start_ms": 500, "end_ms": 1750},
        {"start_time": 0.5, "end_time": 1.75},
        {"StartTime": 0.5, "EndTime": 1.75},
        {"from": 0.5, "to": 1.75},
        {"tmin": 0.5, "tmax": 1.75},
        {"onset": 0.5, "offset": 1.75},
        {"Begin Time (ms)": 500, "Duration (ms)": 1250},
        {"segment_start_sec": 0.5, "segment_end_sec": 1.75, "start_frame": 12, "end_frame": 44},
        {"start_sample": 4000, "end_sample": 14000},
        {"start": "00:00:00.500", "end": "00:00:01,750"},
        {"start": "0:00.5", "end": "1750ms"},
    ],
    ids=",".join,
)
def test_usual_names_and_units_of_time_choose_the_span(folder, write, times):
    assert heard(write(folder, [times])) == [MIX[SPAN].tolist()]


def test_a_clock_time_counts_its_hours_and_minutes(folder):
    clip = ManifestIndex(table(folder, [{"start": "00:01:02.500", "end": "01:01:02"}])).clip(0)
    assert (clip.start, clip.end) == (62.5, 3662)


@pytest.mark.parametrize("write", WITH_PATHS)
def test_named_columns_of_time_take_the_unit_from_their_name(folder, write):
    path = write(folder, [{"Anfang_ms": 500, "Schluss_ms": 1750}])
    assert heard(path, start="anfang_ms", end="Schluss_ms") == [MIX[SPAN].tolist()]


@pytest.mark.parametrize("write", WITH_PATHS)
@pytest.mark.parametrize(
    "columns",
    [
        {"from": "en", "to": "de"},
        {"from": 15551234567, "to": 15557654321},
        {"start_time": "2024-05-01T10:00:00", "end_time": "2024-05-01T10:00:03"},
        {"start_time": 1714557600, "duration": 3},
        {"start_char": 4, "end_char": 9},
        {"channel": "TED", "channels": 2, "num_channel": 2},
    ],
    ids=str,
)
def test_columns_that_only_have_such_a_name_are_left_alone(folder, write, columns):
    assert heard(write(folder, [columns])) == [MIX.tolist()]


@pytest.mark.parametrize("write", WITH_PATHS)
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"vad_start": 0.5, "vad_end": 1.75}, "vad_start and vad_end may be the times"),
        ({"start_frame": 50, "end_frame": 175}, "the unit of start_frame and end_frame"),
        ({"timestamp": "0:01-0:02"}, "timestamp seems to hold both ends"),
        ({"start_ms": "soon", "end_ms": "later"}, "start_ms must be a number"),
        ({"seg_start": 0.5, "clip_start": 1, "end": 2}, "seg_start and clip_start could each"),
    ],
    ids=lambda value: "",
)
def test_times_that_are_not_clear_are_refused_unless_the_user_opts_out(folder, write, columns, message):
    path = write(folder, [columns])
    with pytest.raises(UserError, match=message):
        heard(path)
    assert heard(path, start=None) == [MIX.tolist()]


@pytest.mark.parametrize(
    ("write", "column"), [(table, "Sekunde"), (funasr, "duration"), (nemo, "pos"), (parquet_of_paths, "t")]
)
def test_several_texts_of_one_clip_that_differ_in_an_unused_number_are_refused(folder, write, column):
    rows = [{"text": "a", column: 1, "age": 30}, {"path": "mono.wav", column: 1, "age": 31}]
    path = write(folder, [*rows, {"text": "b", column: 2, "age": 30}])
    with pytest.raises(
        UserError, match=rf"call.wav has a different text on line \d, and the two rows differ in {column},"
    ):
        ManifestIndex(path)
    assert len(heard(path, start=None)) == 3


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": "a", "by": "Ann"}, {"text": "b", "by": "Bo"}],
        [{"text": "a", "id": 1}, {"text": "b", "id": 2}],
        [{"text": "a", "take": 1}, {"text": "a", "take": 2}],
        [{"text": "a", "language": "de", "words": 1}, {"text": "b c", "language": "en", "words": 2}],
    ],
)
def test_a_clip_may_be_repeated_where_no_time_is_in_sight(folder, rows):
    assert heard(table(folder, rows)) == [MIX.tolist()] * 2


def test_times_in_milliseconds_under_a_plain_name_are_refused_in_a_small_set_too(folder):
    path = table(folder, [{"start": 0, "end": 2}, {"start": 500, "end": 900}, {"start": 900, "end": 1200}])
    with pytest.raises(UserError, match=r"(?s)2 of 3 sampled spans.*start_ms.*columns.start=null"):
        check_sample(ManifestIndex(path), 0.05)


@pytest.mark.parametrize("write", [tar, parquet_of_audio])
def test_audio_that_is_already_cut_ignores_times_and_keeps_its_channel(folder, write):
    row = {"start_ms": 50_000, "end_ms": 53_000, "vad_start": 1, "vad_end": 2, "channel": "B"}
    assert heard(write(folder, [row])) == [CALL[:, 1].tolist()]


@pytest.mark.parametrize("write", WITH_PATHS)
@pytest.mark.parametrize(
    ("name", "values"),
    [("channel", [1, 0]), ("Channel", "BA"), ("channel_id", ["right", "left"]), ("ch", [1.0, 0.0]), ("side", "BA")],
)
def test_a_channel_column_chooses_the_speaker_unless_the_user_opts_out(folder, write, name, values):
    path = write(folder, [{"text": f"side {value}", name: value} for value in values])
    assert heard(path) == [CALL[:, 1].tolist(), CALL[:, 0].tolist()]
    assert heard(path, channel=None) == [MIX.tolist()] * 2


@pytest.mark.parametrize(
    ("values", "message"),
    [([1, 2], "line 3: the channel is 2, and the audio has the channels 0 to 1"), ([0, "agent"], "in some rows only")],
)
def test_channels_that_count_from_one_or_are_not_clear_are_refused(folder, values, message):
    with pytest.raises(UserError, match=message):
        heard(table(folder, [{"channel": value} for value in values]))


def test_a_mono_file_is_read_whichever_side_of_a_call_it_was(folder):
    assert heard(table(folder, [{"path": "mono.wav", "channel": value} for value in "B2"])) == [CALL[:, 0].tolist()] * 2


def test_kaldi_takes_the_channel_from_reco2file_and_channel_or_from_a_segment(folder):
    (folder / "wav.scp").write_text("c-A call.wav\nc-B call.wav\n")
    (folder / "reco2file_and_channel").write_text("c-A call A\nc-B call B\n")
    (folder / "text").write_text("c-A one\nc-B two\n")
    assert heard(folder) == [CALL[:, 0].tolist(), CALL[:, 1].tolist()]
    assert heard(folder, channel=None) == [MIX.tolist()] * 2
    (folder / "segments").write_text("c-A c-B 0.5 1.75\nc-B c-B 0.5 1.75 0\n")
    assert heard(folder) == [CALL[SPAN, 1].tolist(), CALL[SPAN, 0].tolist()]


def test_a_lhotse_supervision_of_the_other_side_is_refused(folder):
    supervision = {"id": "s", "start": 0.5, "duration": 1.25, "text": "a", "channel": 0}
    path = write_lines(folder / "cuts.jsonl", [lhotse_cut(folder / "call.wav", [supervision], channels=(0, 1))])
    with pytest.raises(UserError, match="supervision s is of channel 0, and its cut is of channel 1"):
        heard(path)
    assert heard(path, channel=None) == [CALL[SPAN, 1].tolist()]


@pytest.mark.parametrize("write", [table, funasr])
def test_the_key_and_the_language_can_be_opted_out_of(folder, write):
    path = write(folder, [{"key": "k", "locale": "ug", "language": 7}])
    utterance = ManifestIndex(path, ReadOptions({"key": None, "language": None}))[0]
    assert utterance.key == "call"
    assert not {"language", "locale"} & utterance.fields.keys()
