"""Audio that libsndfile cannot read, or whose header does not give its length."""

import io

import av
import numpy as np
import pytest
import soundfile

from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import duration, read_audio

RATE = 16000
PITCHES = [300, 500, 700, 900, 1100, 1300]  # one for each second


def melody():
    """Its first half is also noisy, so that a variable bit rate starts high."""
    time = np.arange(RATE) / RATE
    samples = np.concatenate([0.4 * np.sin(2 * np.pi * hertz * time) for hertz in PITCHES])
    samples[: 3 * RATE] += np.random.default_rng(0).uniform(-0.1, 0.1, 3 * RATE)
    return samples.astype(np.float32)


class Pipe:
    def __init__(self, file):
        self.write = file.write


def encode(path, container, codec, *, piped=False):
    with path.open("wb") as file, av.open(Pipe(file) if piped else file, "w", container) as output:
        stream = output.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(melody()[None], "flt", "mono")
        frame.sample_rate = RATE
        frame.pts = 0
        output.mux([*stream.encode(frame), *stream.encode(None)])


def variable_mp3_without_xing(path):
    whole = io.BytesIO()
    soundfile.write(whole, melody(), RATE, format="MP3", bitrate_mode="VARIABLE", compression_level=0)
    content = whole.getvalue()
    assert b"Xing" in content[:64]
    path.write_bytes(content[content.index(content[:2], 64) :])


KINDS = {
    "a.m4a": lambda path: encode(path, "mp4", "aac"),
    "m4a.wav": lambda path: encode(path, "mp4", "aac"),
    "a.aac": lambda path: encode(path, "adts", "aac"),
    "browser.webm": lambda path: encode(path, "webm", "libopus", piped=True),
    "piped.flac": lambda path: encode(path, "flac", "flac", piped=True),
    "no_xing.mp3": variable_mp3_without_xing,
    "gsm.wav": lambda path: soundfile.write(path, melody(), RATE, "GSM610"),
    "a.pcm": lambda path: path.write_bytes((melody() * 2**15).astype("<i2").tobytes()),
}


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


@pytest.mark.parametrize("name", KINDS)
def test_the_whole_is_read_its_length_is_true_and_a_span_is_the_same_as_in_the_whole(tmp_path, name):
    KINDS[name](tmp_path / name)
    path = str(tmp_path / name)
    whole = read_audio(Clip(path), RATE)
    assert len(whole) / RATE == pytest.approx(6, abs=0.15), "an encoder may pad"
    assert duration(Clip(path)) == pytest.approx(len(whole) / RATE, abs=1e-3)
    assert [pitch(whole[second * RATE :][:RATE]) for second in range(6)] == pytest.approx(PITCHES, abs=3)

    for start in (0.5, 3.5):
        span = read_audio(Clip(path, start, start + 1), RATE)
        assert len(span) == RATE
        # WebM's times are whole milliseconds.
        shifted = [whole[round(start * RATE) + shift :][:RATE] for shift in range(-16, 17)]
        assert min(np.abs(span - each).mean() for each in shifted) < 0.03
    with pytest.raises(BadUtterance, match="outside"):
        read_audio(Clip(path, 5, 9), RATE)


def test_mp3_files_that_were_joined_with_their_tags_are_read_to_the_end(tmp_path):
    path = tmp_path / "a.mp3"
    encode(path, "mp3", "libmp3lame", piped=True)
    assert duration(Clip(str(path))) == soundfile.info(path).duration, "stored runs know it by this length"
    path.write_bytes(path.read_bytes() * 2)
    assert len(read_audio(Clip(str(path)), RATE)) / RATE == pytest.approx(12, abs=0.3)


def test_an_m4a_that_is_cut_short_is_not_taken_for_a_whole_one(tmp_path):
    path = tmp_path / "a.m4a"
    with av.open(str(path), "w", "mp4", options={"movflags": "faststart"}) as output:
        stream = output.add_stream("aac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(melody()[None], "flt", "mono")
        frame.sample_rate = RATE
        output.mux([*stream.encode(frame), *stream.encode(None)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(BadUtterance, match="cut short"):
        read_audio(Clip(str(path)), RATE)


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", melody(), RATE)
    (tmp_path / "a.m4a").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(BadUtterance, match="not a readable audio file"):
        read_audio(Clip("a.m4a"), RATE)
