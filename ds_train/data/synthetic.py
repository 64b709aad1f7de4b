"""A speech-like corpus that needs no download: strings of vowels, from speakers of different pitch and size."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

RATE = 16000
_FORMANTS_HZ = {"a": (750, 1200), "e": (480, 1950), "i": (280, 2400), "o": (500, 850), "u": (300, 700)}


def write_corpus(folder: Path, sizes: Mapping[str, int]) -> dict[str, list[dict[str, Any]]]:
    """Writes audio, a manifest for each split, and tokens.txt. The same sizes give the same files."""
    manifests = {}
    for number, (split, count) in enumerate(sizes.items()):
        (folder / split).mkdir(parents=True, exist_ok=True)
        generator = np.random.default_rng(number)
        manifests[split] = [
            _write_utterance(folder.resolve() / split / f"{split}_{n:04d}.wav", generator) for n in range(count)
        ]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in manifests[split]))
    (folder / "tokens.txt").write_text("\n".join(["<blank>", "<s>", "</s>", *_FORMANTS_HZ, "<unk>"]) + "\n")
    return manifests


def _write_utterance(path: Path, generator: np.random.Generator) -> dict[str, Any]:
    vowels = generator.choice(list(_FORMANTS_HZ), generator.integers(2, 7)).tolist()
    pitch, tract = generator.uniform(95, 220), generator.uniform(0.93, 1.07)
    parts = [np.zeros(RATE // 10)]
    for vowel in vowels:
        formants = tract * np.array(_FORMANTS_HZ[vowel])
        parts += [_vowel(formants, pitch, generator.uniform(0.14, 0.24)), np.zeros(generator.integers(1000, 2000))]
    samples = np.concatenate(parts)
    soundfile.write(path, samples + generator.normal(0, 0.002, len(samples)), RATE, subtype="PCM_16")
    lengths = {"source_len": len(samples) * 100 // RATE, "target_len": len(vowels)}
    return {"key": path.stem, "source": str(path), "target": " ".join(vowels), **lengths}


def _vowel(formants: np.ndarray, pitch: float, seconds: float) -> np.ndarray:
    """The harmonics of a falling pitch, each as loud as the formants near it make it."""
    times = np.arange(int(seconds * RATE)) / RATE
    harmonics = np.arange(1, int(3500 / pitch)) * pitch
    gains = (1 / (1 + ((harmonics[:, None] - formants) / 90) ** 2)).sum(axis=1)
    wave = gains @ np.sin(2 * np.pi * harmonics[:, None] * (times - 0.15 * times**2))
    return 0.4 * wave / np.abs(wave).max() * np.sin(np.pi * times / seconds) ** 0.5
