"""Subtitles and transcripts beside recordings, as people save them, and the traps of published layouts."""

import random
import re
import shutil

import av
import numpy as np
import pytest
import soundfile

from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from tests.support import corpora, tone_speech
from tests.support.runs import json_lines, write_lines

SPOKEN = tone_speech.sentences(12)
TEXTS = [" ".join(words).capitalize() + "." for words in SPOKEN]


@pytest.fixture
def talk(tmp_path):
    """A recording in a folder of its own, and the true start and end of each sentence."""
    (tmp_path / "talks").mkdir()
    middles = iter(time for _, time in tone_speech.speak(tmp_path / "talks/talk.wav", SPOKEN, pause=0.5))
    times = [[next(middles) for _ in words] for words in SPOKEN]
    return tmp_path / "talks/talk.wav", [(each[0] - 0.125, each[-1] + 0.125) for each in times]


@pytest.fixture(scope="module")
def rows(corpus):
    return json_lines(corpus / "train.jsonl")[:6]


def stamp(seconds, mark=","):
    return f"00:{int(seconds // 60):02}:{seconds % 60:06.3f}".replace(".", mark)


def srt(times, texts=TEXTS):
    cues = enumerate(zip(times, texts, strict=True), start=1)
    return "".join(f"{n}\n{stamp(start)} --> {stamp(end)}\n{text}\n\n" for n, ((start, end), text) in cues)


def vtt(times, texts=TEXTS):
    cues = zip(times, texts, strict=True)
    body = "".join(f"cue\n{stamp(a, '.')[3:]} --> {stamp(b, '.')[3:]} align:start\n{text}\n\n" for (a, b), text in cues)
    return f"WEBVTT\nKind: captions\n\nNOTE made in 2024\n\n{body}"


def scrolling(times):
    return vtt(times, [f"{before}\n{text}".strip() for before, text in zip(["", *TEXTS], TEXTS, strict=False)])


def spans(path, **options):
    index = ManifestIndex(path, ReadOptions(**options))
    return [(index[row].text, index[row].clip.start, index[row].clip.end) for row in range(len(index))]


def texts_of(path, **options):
    return [text for text, _, _ in spans(path, **options)]


NAMES = ["john smith", "Maria de Souza", "Smith, Ann (she/her)"]
SAVED = {
    "windows": ("talk.srt", lambda times: srt(times).replace("\n", "\r\n").encode("utf-8-sig")),
    "utf-16": ("talk.SRT", lambda times: srt(times).encode("utf-16")),
    "no last line": ("talk.wav.srt", lambda times: srt(times).rstrip().encode()),
    "vtt": ("talk.vtt", lambda times: vtt(times).encode()),
    "scrolling": ("talk.en.vtt", lambda times: scrolling(times).encode()),
    "two lines": ("talk.srt", lambda times: srt(times, [text.replace(" ", "\n", 1) for text in TEXTS]).encode()),
    "markup": (
        "talk.srt",
        lambda times: srt(times, [f"{{\\an8}}<i>ANN: {text}</i> [laughs]" for text in TEXTS]).encode(),
    ),
    "voices": ("talk.vtt", lambda times: vtt(times, [f"<v Ann>- <c.red>{text}</c>" for text in TEXTS]).encode()),
    "no numbers": ("talk.srt", lambda times: re.sub(r"(?m)^\d+\n", "", srt(times)).encode()),
    "no header": ("talk.vtt", lambda times: vtt(times).partition("2024\n")[2].encode()),
    "as text": ("Talk.txt", lambda times: srt(times).encode()),
    "meeting": ("talk.vtt", lambda times: vtt(times, [f"{NAMES[n % 3]}: {t}" for n, t in enumerate(TEXTS)]).encode()),
    "music": ("talk.srt", lambda times: srt([(0, 0.1), *times], ["[Music]", *TEXTS]).encode()),
    "out of order": ("talk.srt", lambda times: srt(times[::-1], TEXTS[::-1]).encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_subtitles_give_the_same_spans_however_they_are_saved(talk, way):
    audio, times = talk
    name, content = SAVED[way]
    audio.with_name(name).write_bytes(content(times))
    expected = [(text, round(start, 3), round(end, 3)) for text, (start, end) in zip(TEXTS, times, strict=True)]
    assert spans(audio.parent) == expected
    assert spans(audio) == expected


@pytest.mark.parametrize("seed", range(4))
def test_loose_times_are_moved_so_that_each_cue_has_all_of_its_words_and_no_others(talk, seed):
    audio, times = talk
    rng = random.Random(seed)
    loose = [(max(0, start + rng.uniform(-0.5, 0.4)), end + rng.uniform(-0.4, 0.5)) for start, end in times]
    audio.with_suffix(".srt").write_text(srt(loose))
    found = spans(audio.parent)
    assert [text for text, _, _ in found] == TEXTS
    for (_, start, end), (first, last) in zip(found, times, strict=True):
        assert first - 0.62 <= start <= first
        assert last <= end <= last + 0.62


@pytest.mark.parametrize(
    ("shown", "spoken"),
    [
        (["Remember: never.", "Look: it works.", "Yes.", "No."], None),
        (["他说：我不去", "他说：为什么", "好", "不"], None),
        (["Go from 1 -> 2", "The year was\n1984", "No.", "No.\nI will not."], None),
        (["a", "a\nb", "a\nb\nc", "b\nc\nd"], ["a", "b", "c", "d"]),
        (["a", "a\nb", "b\n[Music]", "[Music]\nc", "c\n "], ["a", "b", "c"]),
    ],
)
def test_cleaning_keeps_each_spoken_word_once(talk, shown, spoken):
    audio, times = talk
    audio.with_suffix(".srt").write_text(srt(times[: len(shown)], shown), encoding="utf-8")
    assert texts_of(audio) == (spoken or [text.replace("\n", " ") for text in shown])


def test_other_files_among_the_recordings_are_not_taken_for_their_texts(talk):
    audio, _ = talk
    for name, text in {"talk.lab": "right", "talk.notes.txt": "a", "talk.2.txt": "b", "talk.srt": ""}.items():
        audio.with_name(name).write_text(text)
    (audio.parent / "exp").mkdir()
    (audio.parent / "exp/train.log").touch()
    write_lines(audio.parent / "exp/held_out.jsonl", [{"source": str(audio), "target": "c"}])
    assert texts_of(audio.parent) == ["right"]


@pytest.mark.parametrize("shift", [-0.3, 0.3])
def test_a_brief_cue_that_misses_its_word_still_gets_it(tmp_path, shift):
    words = tone_speech.speak(tmp_path / "a.wav", [[word] for word in tone_speech.WORDS[:3]], pause=3)
    (tmp_path / "a.srt").write_text(
        srt([(t - 0.125 + shift, t + 0.125 + shift) for _, t in words], [w for w, _ in words])
    )
    for (text, start, end), (word, middle) in zip(spans(tmp_path), words, strict=True):
        assert text == word
        assert middle - 0.7 < start <= middle - 0.125
        assert middle + 0.125 <= end < middle + 0.7


def test_an_stm_recording_in_two_folders_is_refused(tmp_path, rows):
    folder = corpora.stm(tmp_path, rows)
    shutil.copytree(tmp_path / "sph", tmp_path / "other")
    with pytest.raises(UserError, match="could each be its audio"):
        ManifestIndex(folder)


def test_cues_with_no_pause_between_them_are_joined(tmp_path):
    sound = 0.5 * np.sin(np.arange(64000) / 3) * (1.2 + np.sin(np.arange(64000) / 900)) / 2.2
    soundfile.write(tmp_path / "a.wav", np.pad(sound, 16000), 16000)
    (tmp_path / "a.srt").write_text(srt([(1, 3), (3, 5)], ["One half,", "and the other."]))
    assert texts_of(tmp_path) == ["One half, and the other."]


def test_the_audio_of_a_video_is_read(talk):
    audio, times = talk
    samples, rate = soundfile.read(audio, dtype="int16")
    audio.unlink()
    with av.open(audio.with_suffix(".mkv"), "w") as video:
        pictures = video.add_stream("mpeg4", rate=1, width=16, height=16)
        sound = video.add_stream("flac", rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], layout="mono")
        frame.rate, frame.pts = rate, 0
        picture = av.VideoFrame(16, 16)
        picture.pts = 0
        video.mux([*pictures.encode(picture), *pictures.encode(), *sound.encode(frame), *sound.encode()])
    audio.with_suffix(".srt").write_text(srt(times))
    assert texts_of(audio.parent) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        "\r\n\r\n".join(TEXTS).encode("utf-8-sig"),
        "\n".join(TEXTS).encode("utf-16"),
        " ".join(TEXTS).replace(" ", "\n", 9).encode(),
        "\n".join(f"Speaker {number % 2}:\t{text}" for number, text in enumerate(TEXTS)).encode(),
        "\n".join(f"0:{number:02}\n{text}" for number, text in enumerate(TEXTS)).encode(),
        "\n".join(f"[00:00:{number:02}] Ann: {text}" for number, text in enumerate(TEXTS)).encode(),
        "\n".join(f"{number}.000000\t{number}.500000\t{text}" for number, text in enumerate(TEXTS)).encode(),
    ],
    ids=["paragraphs", "utf-16", "wrapped", "speakers", "video site", "times and names", "audacity"],
)
def test_a_transcript_is_the_same_however_it_is_saved(talk, content):
    talk[0].with_suffix(".txt").write_bytes(content)
    assert texts_of(talk[0].parent) == [" ".join(TEXTS)]


def test_wrapped_chinese_gets_no_spaces(talk):
    talk[0].with_suffix(".txt").write_text("今天天\n气很好。\n我们用 GPU\nto train", encoding="utf-8")
    assert texts_of(talk[0].parent) == ["今天天气很好。我们用 GPU to train"]


def test_a_faulty_text_file_costs_only_its_own_recording(talk):
    audio, times = talk
    audio.with_suffix(".srt").write_text(srt(times))
    faulty = {
        "gbk.txt": "你好".encode("gbk"),
        "reversed.srt": srt([(3, 1)], ["Hi"]).encode(),
        "phones.lab": b"0 100 sil\n100 300 a\n",
        "two.en.srt": b"",
        "two.de.srt": b"",
        "none.md": b"",
    }
    for name, content in faulty.items():
        audio.with_name(name).write_bytes(content)
        shutil.copy(audio, audio.with_name(name.partition(".")[0] + ".wav"))
    index = ManifestIndex(audio.parent)
    assert len(index) == len(TEXTS)
    reasons = {row.key: row.reason for row in index.dropped()}
    causes = {"gbk": "UTF-8", "reversed": "must rise", "phones": "two times", "two": "several", "none": "prepare"}
    assert {key: cause in reasons[key] for key, cause in causes.items()} == dict.fromkeys(reasons, True)


def test_a_manifest_in_the_folder_wins_over_texts_beside_the_audio(tmp_path, rows):
    corpora.audio_folder_jsonl(tmp_path, rows)
    next(tmp_path.glob("*.wav")).with_suffix(".txt").write_text("a note")
    assert texts_of(tmp_path) == [row["target"] for row in rows]


@pytest.mark.parametrize("write", [corpora.librispeech, corpora.aishell])
def test_a_folder_of_several_splits_is_refused(tmp_path, rows, write):
    split = write(tmp_path, rows)
    shutil.copytree(split, split.with_name("test-other"))
    with pytest.raises(UserError, match="several splits"):
        ManifestIndex(tmp_path)


@pytest.mark.parametrize(
    ("write", "speakers"),
    [(corpora.librispeech, {"0", "1"}), (corpora.aishell, {"S0000", "S0001"}), (corpora.stm, {"Ann"})],
)
def test_a_layout_names_its_speakers(tmp_path, rows, write, speakers):
    index = ManifestIndex(write(tmp_path, rows))
    assert {index.fields(row)["speaker"] for row in range(len(index))} == speakers


def test_lj_speechs_raw_text_is_chosen_by_its_number(tmp_path, rows):
    assert texts_of(corpora.lj_speech(tmp_path, rows), columns={"target": "2"}) == [
        f'"Raw, {row["key"]}' for row in rows
    ]


def test_speakers_in_the_third_column_of_that_layout_are_not_its_text(tmp_path, rows):
    corpora.lj_speech(tmp_path, rows)
    (tmp_path / "metadata.csv").write_text("".join(f"{row['key']}|{row['target']}|ann\n" for row in rows))
    assert texts_of(tmp_path) == [row["target"] for row in rows]


def test_ted_liums_marks_are_not_words(talk):
    path = talk[0].with_suffix(".stm")
    lines = ["inter_segment_gap 0 1 <o,,unknown>", "ann 1 2 <o, f0, male> <sil> the(2) {NOISE} cat <unk>"]
    path.write_text("".join(f"talk 1 {line}\n" for line in lines))
    assert texts_of(path) == ["the cat"]


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_a_table_without_a_header_is_read_by_column_numbers(tmp_path, rows, separator):
    path = tmp_path / "list.csv"
    path.write_text("".join(separator.join(["Ann", row["source"], f"0{row['target']}"]) + "\n" for row in rows))
    assert texts_of(path, columns={"source": "2", "target": "3"}) == [f"0{row['target']}" for row in rows]
    with pytest.raises(UserError, match="give their numbers"):
        ManifestIndex(path)
