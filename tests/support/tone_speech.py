"""A toy language in which a word is a tone of its own loudness, and a stand-in transcriber that hears it."""

import random
import zlib

import numpy as np
import soundfile
import torch

RATE = 8000
_LEVELS = np.linspace(0.3, 0.9, 300)
_TONE = np.sin(2 * np.pi * 440 * np.arange(RATE // 4) / RATE)


def _made_up_words():
    rng = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]
    words = dict.fromkeys("".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(2000))
    return list(words)[: len(_LEVELS)]


WORDS = _made_up_words()
CHINESE = [chr(0x4E00 + 7 * number) for number in range(len(_LEVELS))]


def sentences(count, seed=0, words=WORDS):
    rng = random.Random(seed)
    return [rng.choices(words, k=rng.randint(4, 10)) for _ in range(count)]


def speak(path, spoken, words=WORDS, pause=0.9):
    """Write the sentences as one recording. Return each word with the time of its middle."""
    level_of = dict(zip(words, _LEVELS, strict=True))
    times = []
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for sentence in spoken:
            file.write(np.zeros(round(pause / 2 * RATE)))
            for word in sentence:
                times.append((word, (file.frames + len(_TONE) / 2) / RATE))
                file.write(np.concatenate([level_of[word] * _TONE, np.zeros(RATE // 8)]))
            file.write(np.zeros(round(pause / 2 * RATE)))
    return times


class StandIn:
    """It hears this share of the words wrongly. Which ones depends only on the clip."""

    device = torch.device("cpu")
    batch_size = 16
    rate = RATE

    def __init__(self, error_rate=0.0, words=WORDS):
        self.error_rate = error_rate
        self.words = words
        self.clips_heard = 0

    def transcribe_samples(self, clips, hints):
        self.clips_heard += len(clips)
        return [self._hear(samples) for samples in clips]

    def _hear(self, samples):
        rng = random.Random(zlib.crc32(samples.tobytes()))
        loud = np.flatnonzero(np.abs(samples) > 0.15)
        heard = []
        for tone in np.split(loud, np.flatnonzero(np.diff(loud) > RATE // 20) + 1):
            if len(tone) > RATE // 20:
                level = np.abs(samples[tone[0] + 200 : tone[-1] - 200]).max()
                word = self.words[np.abs(_LEVELS - level).argmin()]
                heard.append(rng.choice(self.words) if rng.random() < self.error_rate else word)
        return " ".join(heard)
