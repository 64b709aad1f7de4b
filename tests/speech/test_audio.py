import numpy as np
import pytest
import soundfile

from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import change_speed, read_audio


def tone(rate, seconds=1.0, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def pitch(samples, rate=16000):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (8000, 1), (44100, 2)])
def test_any_format_rate_and_channel_count_gives_the_same_sound(tmp_path, suffix, rate, channels):
    soundfile.write(path := tmp_path / f"a.{suffix}", np.stack([tone(rate)] * channels, axis=1), rate)
    samples = read_audio(Clip(str(path)), 16000)
    assert len(samples) == pytest.approx(16000, abs=2)
    assert (pitch(samples), samples.std()) == pytest.approx((440, 0.5 / 2**0.5), rel=0.05)


def test_only_the_span_of_a_long_recording_is_read(tmp_path, monkeypatch):
    soundfile.write(
        path := tmp_path / "a.wav", np.concatenate([tone(16000, 60), tone(16000, 1, 880), tone(16000, 60)]), 16000
    )
    sizes, read = [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile,
        "read",
        lambda file, frames, **options: (sizes.append(frames), read(file, frames, **options))[1],
    )
    assert pitch(read_audio(Clip(str(path), 60, 61), 16000)) == 880
    assert sizes == [16000]
    with pytest.raises(BadUtterance, match="outside"):
        read_audio(Clip(str(path), 120, 130), 16000)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg"])
def test_a_file_that_is_cut_short_is_not_taken_for_a_whole_one(tmp_path, suffix):
    soundfile.write(path := tmp_path / f"a.{suffix}", np.random.default_rng(0).uniform(-0.5, 0.5, 160000), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(BadUtterance, match="cut short"):
        read_audio(Clip(str(path)), 16000)


def test_a_wav_from_a_streaming_writer_is_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000)
    path.write_bytes(path.read_bytes()[:40] + b"\xff\xff\xff\xff" + path.read_bytes()[44:])
    assert len(read_audio(Clip(str(path)), 16000)) == 16000


def test_the_limit_on_a_clips_length(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.zeros(360_100), 100)
    with pytest.raises(BadUtterance, match="limit of 3600 s"):
        read_audio(Clip(str(path)), 16000)


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_speed_changes_length_and_pitch_together(factor):
    samples = change_speed(tone(16000), 16000, factor)
    assert (len(samples), pitch(samples)) == pytest.approx((16000 / factor, 440 * factor), rel=0.005)
