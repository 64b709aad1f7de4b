"""The steps of `ds-train prepare`, with a stand-in for the model, on recordings whose every word has a known time."""

import base64
import io
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from ds_train.speech.audio.reading import read_audio
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.speech.preparing import outputs, summary, verdicts
from ds_train.speech.preparing.listening import Listener
from ds_train.speech.preparing.matching import Transcript
from ds_train.speech.preparing.pipeline import prepare
from ds_train.speech.preparing.review import review_page
from tests.support import corpora
from tests.support.runs import json_lines, write_lines
from tests.support.tone_speech import CHINESE, RATE, WORDS, StandIn, sentences, speak


def prepared(source, model=None, journal_in=None):
    folder = journal_in or source.parent / "prepared"
    folder.mkdir(exist_ok=True)
    index = ManifestIndex(source, ReadOptions(remeasure=True, keeps_unlabelled=True, keeps_line_breaks=True))
    return prepare(index, Listener(model or StandIn(), "stand-in", 20, outputs.open_folder(folder)))


def kept(result):
    return [line.utterance for line in result.lines if not line.verdict.reason]


def rejected(result):
    return {line.utterance.key: line.verdict.reason for line in result.lines if line.verdict.reason}


def recording(folder, spoken, text, words=WORDS):
    (folder / "talks").mkdir()
    (folder / "talks/talk.txt").write_text(text, encoding="utf-8")
    return folder / "talks", speak(folder / "talks/talk.wav", spoken, words)


def said_in(clip, times):
    return [word for word, time in times if clip.start < time < clip.end]


def written(spoken):
    return [f'"{" ".join(words).capitalize()}!"' for words in spoken]


def plain(text):
    return text.lower().replace('"', "").replace("!", "").split()


def clips(folder, spoken):
    rows = []
    for number, words in enumerate(spoken):
        speak(folder / f"{number}.wav", [words])
        rows.append({"key": f"u{number}", "source": f"{number}.wav", "target": " ".join(words), "speaker": "Ann"})
    return rows


@pytest.mark.parametrize("error_rate", [0, 0.3])
def test_a_long_recording_is_cut_into_spans_with_their_own_words_as_they_are_written(tmp_path, error_rate):
    spoken = sentences(60)
    lines = written(spoken)
    source, times = recording(tmp_path, spoken, "\n".join(["Chapter the First.", *lines[:30], "[music]", *lines[31:]]))
    result = prepared(source, StandIn(error_rate))
    for span in kept(result):
        assert plain(span.text) == said_in(span.clip, times)
        assert span.text[0] == span.text[-1] == '"'
        assert span.clip.end - span.clip.start <= 20
    if error_rate:
        assert sum(len(span.text) for span in kept(result)) > 0.85 * sum(map(len, lines))
    else:
        assert " ".join(span.text for span in kept(result)) == " ".join(lines[:30] + lines[31:])
        assert list(rejected(result).values()) == [verdicts.NOT_SPOKEN, verdicts.NOT_IN_THE_TRANSCRIPT]


def test_notes_between_all_the_sentences_are_left_out(tmp_path):
    spoken = sentences(20)
    source, _ = recording(tmp_path, spoken, "\n(door opens) 00:01:02\n".join(written(spoken)))
    assert " ".join(span.text for span in kept(prepared(source))) == " ".join(written(spoken))


def test_chinese_is_cut_between_characters_and_gets_no_spaces(tmp_path):
    spoken = sentences(40, words=CHINESE)
    lines = ["".join(words) for words in spoken]
    source, times = recording(tmp_path, spoken, "第一章标题" + "".join(lines[:9] + lines[10:]), CHINESE)
    spans = kept(prepared(source, StandIn(0.1, CHINESE)))
    assert [span.text for span in spans] == ["".join(said_in(span.clip, times)) for span in spans]
    assert sum(len(span.text) for span in spans) > 0.85 * sum(map(len, lines))


@pytest.mark.parametrize("lacking", ["audio", "transcript"])
def test_the_alignment_finds_its_place_again_after_a_whole_chapter_that_one_side_lacks(tmp_path, lacking):
    first, chapter, last = sentences(15, 1), sentences(250, 2), sentences(40, 3)
    spoken = first + chapter * (lacking != "audio") + last
    source, times = recording(tmp_path, spoken, " ".join(written(first + chapter * (lacking != "transcript") + last)))
    spans = kept(prepared(source, StandIn(0.15)))
    exact = sum(len(plain(span.text)) for span in spans if plain(span.text) == said_in(span.clip, times))
    assert exact == sum(len(plain(span.text)) for span in spans)
    assert exact > 0.8 * sum(map(len, first + last))


def test_another_recordings_transcript_gives_nothing_and_a_warning(tmp_path):
    source, _ = recording(tmp_path, sentences(40, 1), " ".join(written(sentences(40, 2))))
    result = prepared(source)
    assert kept(result) == []
    assert "only 0% of the long transcripts" in next(summary.warnings(result))


def test_speech_without_any_pause_is_still_cut_to_fit_the_model(tmp_path):
    sound = np.sin(np.arange(70 * RATE) / 3) * (0.6 + 0.3 * np.sin(np.arange(70 * RATE) / 900))
    soundfile.write(tmp_path / "a.wav", sound, RATE)
    lines = prepared(tmp_path / "a.wav").lines
    assert sum(line.seconds for line in lines) == pytest.approx(70, abs=0.1)
    assert max(line.seconds for line in lines) <= 20


@given(st.text(alphabet="ab1 2.,-'\"“”()。你好ก้¿?\n", max_size=30))
def test_cutting_a_transcript_anywhere_loses_no_character(text):
    transcript = Transcript(text)
    parts = [transcript.text_between(token, token + 1) for token in range(len(transcript))]
    assert "".join("".join(parts).split()) == ("".join(text.split()) if parts else "")


def test_punctuation_stays_with_its_word():
    transcript = Transcript("He said: “Don't, Mr. O'Neil!” ¿Qué? 他说：「好。」 (yes) « oui »")
    parts = [transcript.text_between(token, token + 1) for token in range(len(transcript))]
    expected = ["He", "said:", "“Don't,", "Mr.", "O'Neil!”", "¿Qué?", "他", "说：", "「好。」", "(yes)", "« oui »"]
    assert parts == expected


@pytest.mark.parametrize(("text", "ends"), [("a b\nc\nd e", [2, 3]), ("A b\nc. D\ne.", [3])])
def test_a_line_break_ends_a_sentence_only_without_punctuation(text, ends):
    assert list(filter(Transcript(text).ends_a_sentence, range(1, 5))) == ends


def test_wrong_and_partial_labels_are_rejected_and_hard_speech_stays(tmp_path):
    rows = clips(tmp_path, [words for words in sentences(160) if len(words) > 6][:60])
    swapped = {f"u{number}": rows[number + 1]["target"] for number in range(0, 60, 10)}
    manifest = write_lines(
        tmp_path / "m.jsonl", [row | {"target": swapped.get(row["key"], row["target"])} for row in rows]
    )
    result = prepared(manifest, StandIn(0.3))
    assert swapped.keys() <= rejected(result).keys()
    assert len(rejected(result)) <= len(swapped) + 3
    assert all((line.verdict.score < 0.5) == bool(line.verdict.reason) for line in result.lines)

    rows[3]["target"] = " ".join(rows[3]["target"].split()[:3])
    rows[4]["target"] += " " + rows[9]["target"]
    result = prepared(write_lines(manifest, rows), journal_in=tmp_path / "other")
    assert rejected(result) == dict.fromkeys(["u3", "u4"], verdicts.PARTLY_WRONG_TEXT)


def test_a_poor_model_rejects_no_label_and_says_so(tmp_path):
    result = prepared(write_lines(tmp_path / "m.jsonl", clips(tmp_path, sentences(20))), StandIn(0.95))
    assert rejected(result) == {}
    (warning,) = summary.warnings(result)
    assert "cannot judge" in warning
    assert "tune the model" in warning


class Stuck(StandIn):
    def _hear(self, samples):
        return "and so on " * 9 if len(samples) < 2 * RATE else super()._hear(samples)


def test_audio_without_text_is_transcribed_without_its_silence_noise_loops_and_doubts(tmp_path):
    source = tmp_path / "raw"
    source.mkdir()
    times = speak(source / "talk.wav", sentences(12))
    soundfile.write(source / "silence.wav", np.zeros(40 * RATE), RATE)
    soundfile.write(source / "hiss.wav", np.random.default_rng(0).normal(0, 0.1, 5 * RATE), RATE)
    speak(source / "loop.wav", [WORDS[:2]])
    (source / "broken.wav").write_bytes(b"not audio")
    result = prepared(source, Stuck())
    assert [span.text.split() for span in kept(result)] == [said_in(span.clip, times) for span in kept(result)]
    assert [span.fields for span in kept(result)] == [{"labelled_by": "model"}] * 12
    expected = {"broken": verdicts.UNREADABLE, "hiss": verdicts.NO_SPEECH, "silence": verdicts.NO_SPEECH}
    assert rejected(result) == expected | {"loop": verdicts.LOOP}

    unsure = prepared(source / "talk.wav", StandIn(0.6), tmp_path / "other")
    assert list(rejected(unsure).values()).count(verdicts.DOUBTFUL) > 9


class Killed(StandIn):
    def transcribe_samples(self, clips, *args, **kwargs):
        if self.clips_heard >= 32:
            raise KeyboardInterrupt
        return super().transcribe_samples(clips, *args, **kwargs)


def test_a_stopped_job_does_only_what_is_left_and_a_changed_file_is_heard_again(tmp_path):
    manifest = write_lines(tmp_path / "m.jsonl", clips(tmp_path, sentences(50)))
    with pytest.raises(KeyboardInterrupt):
        prepared(manifest, Killed(0.2))
    with (tmp_path / "prepared/.hypotheses.jsonl").open("a") as journal:
        journal.write('\n{"id": "half a li')
    model = StandIn(0.2)
    assert prepared(manifest, model) == prepared(manifest, StandIn(0.2), tmp_path / "whole")
    assert model.clips_heard == 18

    speak(tmp_path / "7.wav", sentences(1, 99))
    assert "u7" in rejected(prepared(manifest, model))
    assert model.clips_heard == 19


@pytest.mark.matrix
def test_a_longer_recording_needs_more_memory_only_for_its_text(tmp_path):
    peaks = []
    for count in (50, 300):
        (folder := tmp_path / str(count)).mkdir()
        source, _ = recording(folder, sentences(count), " ".join(written(sentences(count))))
        tracemalloc.start()
        prepared(source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2**21  # the added audio alone takes 28 MB


@pytest.mark.parametrize("write", corpora.WRITERS, ids=lambda write: write.__name__)
def test_the_result_names_the_same_audio_and_text_as_a_source_in_any_format(tmp_path, corpus, write):
    def contents(path):
        index = ManifestIndex(path)
        return [(index[n].key, index[n].text, read_audio(index.clip(n), 16000).tobytes()) for n in range(len(index))]

    (tmp_path / "source").mkdir()
    source = write(tmp_path / "source", json_lines(corpus / "train.jsonl")[:6])
    lines = prepared(source, journal_in=tmp_path / "out").lines
    (tmp_path / "out/all.jsonl").write_text(outputs.as_manifest(lines))
    assert contents(tmp_path / "out/all.jsonl") == contents(source)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_its_audio_marks_the_difference_and_keeps_text_as_text(tmp_path):
    rows = clips(tmp_path, sentences(8))
    hostile = '<script>alert(1)</script> & <img src="x">'
    rows[2] |= {"key": f"<b{hostile}", "target": hostile}
    rows[5]["source"] = "<svg>.wav"
    page = Page(review_page(prepared(write_lines(tmp_path / "m.jsonl", rows)), "<iframe>", "<object>"))
    assert page.tags.isdisjoint(["script", "img", "svg", "iframe", "object"])
    assert hostile in page.text
    assert "not found: <svg>.wav" in page.text
    assert "mark" in page.tags
    assert len(page.sources) == 7
    played, rate = soundfile.read(io.BytesIO(base64.b64decode(page.sources[0].removeprefix("data:audio/mpeg;base64,"))))
    assert len(played) / rate == pytest.approx(soundfile.info(tmp_path / "2.wav").duration, abs=0.1)
