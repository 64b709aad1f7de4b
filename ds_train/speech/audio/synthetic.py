"""A speech-like corpus that needs no download: strings of vowels, from speakers of different pitch and size."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from ds_train.speech.audio.reading import FRAMES_PER_SECOND

RATE = 16000
_FORMANTS_HZ = ((750, 1200), (480, 1950), (280, 2400), (500, 850), (300, 700))  # of a, e, i, o and u
_FORMANT_HALF_WIDTH_HZ = 90
_HIGHEST_HARMONIC_HZ = 3500
_PITCH_FALL = 0.15  # the pitch drops by twice this fraction in a second
_PEAK_AMPLITUDE = 0.4
_NOISE_DEVIATION = 0.002

# The ranges that an utterance is drawn from. A range of whole numbers leaves out its upper end.
_VOWEL_COUNT = (2, 7)
_PITCH_HZ = (95, 220)
_FORMANT_SCALE = (0.93, 1.07)  # the speaker's size: a shorter vocal tract has higher formants
_VOWEL_SECONDS = (0.14, 0.24)
_PAUSE_SAMPLES = (1000, 2000)


def write_corpus(
    folder: Path, sizes: Mapping[str, int], names: Sequence[str] = "aeiou"
) -> dict[str, list[dict[str, Any]]]:
    """Write a synthetic vowel corpus: audio, manifests and tokens.txt. Return each split's manifest rows.

    `sizes` gives the number of utterances in each split, and the same sizes give the same files. `names` is how
    transcripts spell the five vowels.
    """
    formants_by_name = dict(zip(names, _FORMANTS_HZ, strict=True))
    manifests = {}
    for seed, (split, count) in enumerate(sizes.items()):
        (folder / split).mkdir(parents=True, exist_ok=True)
        generator = np.random.default_rng(seed)
        rows = []
        for index in range(count):
            path = folder.resolve() / split / f"{split}_{index:04d}.wav"
            rows.append(_write_utterance(path, formants_by_name, generator))
        lines = [json.dumps(row) + "\n" for row in rows]
        (folder / f"{split}.jsonl").write_text("".join(lines))
        manifests[split] = rows

    tokens = ["<blank>", "<s>", "</s>", *names, "<unk>"]
    (folder / "tokens.txt").write_text("\n".join(tokens) + "\n")
    return manifests


def _write_utterance(
    path: Path, formants_by_name: Mapping[str, tuple[int, int]], generator: np.random.Generator
) -> dict[str, Any]:
    """Write a WAV of a few synthetic vowels in a random voice, and return its manifest row."""
    vowel_count = generator.integers(*_VOWEL_COUNT)
    vowels = generator.choice(list(formants_by_name), vowel_count).tolist()
    pitch = generator.uniform(*_PITCH_HZ)
    formant_scale = generator.uniform(*_FORMANT_SCALE)

    leading_silence = np.zeros(RATE // 10)
    parts = [leading_silence]
    for vowel in vowels:
        formants = formant_scale * np.array(formants_by_name[vowel])
        seconds = generator.uniform(*_VOWEL_SECONDS)
        parts.append(_vowel(formants, pitch, seconds))
        pause = np.zeros(generator.integers(*_PAUSE_SAMPLES))
        parts.append(pause)
    samples = np.concatenate(parts)
    noise = generator.normal(0, _NOISE_DEVIATION, len(samples))
    soundfile.write(path, samples + noise, RATE, subtype="PCM_16")

    return {
        "key": path.stem,
        "source": str(path),
        "target": " ".join(vowels),
        "source_len": len(samples) * FRAMES_PER_SECOND // RATE,
        "target_len": len(vowels),
    }


def _vowel(formants: np.ndarray, pitch: float, seconds: float) -> np.ndarray:
    """Synthesize the samples of one vowel: harmonics of a falling pitch, loudest near the formants."""
    times = np.arange(int(seconds * RATE)) / RATE
    harmonics = np.arange(1, int(_HIGHEST_HARMONIC_HZ / pitch)) * pitch

    distances = (harmonics[:, None] - formants) / _FORMANT_HALF_WIDTH_HZ  # (harmonics, formants)
    resonances = 1 / (1 + distances**2)
    gains = resonances.sum(axis=1)

    slowing_times = times - _PITCH_FALL * times**2
    phases = 2 * np.pi * harmonics[:, None] * slowing_times  # (harmonics, samples)
    wave = gains @ np.sin(phases)

    wave = _PEAK_AMPLITUDE * wave / np.abs(wave).max()
    # A vowel that began or ended at full loudness would click.
    envelope = np.sin(np.pi * times / seconds) ** 0.5
    return wave * envelope


def background_noise(length: int, rate: int, generator: np.random.Generator) -> np.ndarray:
    """Return noise of a random colour and level, which may also swell, buzz like an engine, or crackle."""
    times = np.arange(length) / rate
    octaves = np.log2(np.fft.rfftfreq(length, 1 / rate).clip(min=20) / 20)
    decibels = _random_curve(octaves, generator) * 6 - octaves * generator.uniform(0, 6)  # from white noise to brown
    noise = np.fft.irfft(np.fft.rfft(generator.standard_normal(length)) * 10 ** (decibels / 20), length)
    noise /= noise.std()
    if generator.random() < 0.4:
        pitch = generator.uniform(40, 200) * 2 ** (_random_curve(times / 2, generator) / 4)
        noise += generator.uniform(1, 6) * (np.cumsum(pitch / rate) % 1 - 0.5)  # a sawtooth
    if generator.random() < 0.4:
        noise *= 1 + generator.exponential(20, length) * (generator.random(length) < 10 / rate)
    if generator.random() < 0.5:
        noise *= 2 ** _random_curve(times * generator.uniform(0.3, 3), generator)
    return (noise / noise.std() * 10 ** generator.uniform(-3, -0.8)).clip(-1, 1).astype(np.float32)


def _random_curve(places: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the values, at these rising places, of a line through a random normal value at each whole number."""
    knots = np.arange(places[-1] + 2)
    return np.interp(places, knots, generator.standard_normal(len(knots)))
