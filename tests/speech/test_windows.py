"""Reading a long recording in pieces."""

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_train.speech.audio.clips import Clip
from ds_train.speech.audio.cues import Cue
from ds_train.speech.audio.reading import stream_audio
from ds_train.speech.audio.windows import cut_into_windows
from ds_train.speech.scoring.transcribing import FileTranscriber
from tests.support import tone_speech

RATE = 1000


@given(length=st.integers(1, 20_000), block=st.integers(50, 9000), seconds=st.integers(1, 5))
def test_the_pieces_add_up_to_the_recording_and_fit_the_window(length, block, seconds):
    samples = np.random.default_rng(length).normal(size=length).astype(np.float32)
    pieces = list(cut_into_windows(np.split(samples, range(block, length, block)), RATE, seconds))
    np.testing.assert_array_equal(np.concatenate(pieces), samples)
    assert max(map(len, pieces)) <= seconds * RATE
    assert len(pieces) == 1 if length <= seconds * RATE else min(map(len, pieces)) >= seconds * RATE // 4


def test_it_cuts_in_pauses_and_not_in_a_short_gap():
    samples = np.random.default_rng(0).normal(size=9000).astype(np.float32)
    samples[2500:2800] *= 0.05
    samples[3500:3550] = 0
    samples[6000:6300] *= 0.05
    first, second, _ = np.cumsum([len(piece) for piece in cut_into_windows([samples], RATE, 4)])
    assert 2500 < first < 2800
    assert 6000 < second < 6300


@pytest.mark.parametrize(("suffix", "rate"), [("wav", 16000), ("flac", 44100)])
def test_a_stream_is_the_whole_file_in_mono_at_the_models_rate(tmp_path, suffix, rate):
    path = tmp_path / f"long.{suffix}"
    soundfile.write(path, np.random.default_rng(0).uniform(-0.3, 0.3, (70 * rate, 2)), rate)
    blocks = list(stream_audio(Clip(str(path)), 16000))
    expected = soxr.resample(soundfile.read(path, dtype="float32")[0].mean(axis=1), rate, 16000)
    assert len(blocks) > 1
    np.testing.assert_allclose(np.concatenate(blocks), expected, atol=1e-4)


class StartsAtOnce:
    """It starts its cue at 0 s whenever the speech begins, as Whisper does."""

    device, batch_size, rate, window_samples = torch.device("cpu"), 1, 8000, 240000

    def transcribe_with_times(self, samples, on_progress):
        return [Cue(0.0, len(samples) / self.rate, "words")]


def test_a_subtitle_does_not_appear_long_before_its_speech(tmp_path):
    tone_speech.speak(tmp_path / "late.wav", tone_speech.sentences(1), pause=20)
    transcriber = FileTranscriber(StartsAtOnce(), 0, 600, lambda _: None, as_subtitles=True)
    (transcript,) = transcriber.transcribe([str(tmp_path / "late.wav")])
    assert 9.7 < transcript.cues[0].start <= 10
