"""Adds reverberation and recorded noise to training audio, before the back end computes its features."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec import structs

from ds_train.config.settings import DataSettings
from ds_train.data.seeds import derive_seed, host_seed
from ds_train.speech.audio.clips import BadUtterance, Clip
from ds_train.speech.audio.reading import FRAMES_PER_SECOND, duration, read_audio
from ds_train.speech.corpus.index import ManifestIndex
from ds_train.speech.corpus.source import ReadOptions
from ds_train.utils.errors import UserError
from ds_train.utils.log import log, warn_once

_MAX_RESPONSE_SECONDS = 10
_SILENT_POWER = 1e-12


class Augmentation:
    """Applies `dataset_conf.reverb` and then `dataset_conf.noise` to the samples of an utterance.

    The length does not change, so the batch plan stays valid.
    """

    def __init__(self, settings: DataSettings) -> None:
        self._noise = settings.noise
        self._reverb = settings.reverb
        if self._noise:
            self._noises = _Recordings("dataset_conf.noise", self._noise.source, settings)
        if self._reverb:
            self._rooms = _Recordings("dataset_conf.reverb", self._reverb.source, settings)

    def __call__(self, samples: np.ndarray, rate: int) -> np.ndarray:
        """Return the samples with reverberation and noise added, each with its configured probability."""
        # A separate generator leaves the random draws of dither and SpecAugment unchanged. The length is part of
        # the seed so that the clips of one chat get different noise.
        generator = np.random.default_rng(derive_seed(host_seed(), "augmentation", len(samples)))
        if self._reverb and generator.random() < self._reverb.probability:
            samples = reverberate(samples, self._rooms.draw_impulse_response(generator, rate))
        if self._noise and generator.random() < self._noise.probability:
            noise = self._noises.draw_noise(generator, len(samples), rate)
            samples = mix(samples, noise, generator.uniform(*self._noise.snr_db))
        return samples


def mix(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    """Add noise to speech at a signal-to-noise ratio, measured by mean power. Silent noise is not added."""
    if _mean_power(noise) < _SILENT_POWER:
        return speech
    gain = (_mean_power(speech) / _mean_power(noise) / 10 ** (snr_db / 10)) ** 0.5
    return speech + gain * noise


def reverberate(speech: np.ndarray, response: np.ndarray) -> np.ndarray:
    """Convolve speech with a room impulse response, keeping its length, timing and mean power.

    The peak of the response is taken as the direct sound.
    """
    size = 1 << (len(speech) + len(response)).bit_length()
    reverberant = np.fft.irfft(np.fft.rfft(speech, size) * np.fft.rfft(response, size), size)
    delay = int(np.abs(response).argmax())
    reverberant = reverberant[delay : delay + len(speech)]
    if _mean_power(reverberant) == 0:
        return speech
    return (reverberant * (_mean_power(speech) / _mean_power(reverberant)) ** 0.5).astype(np.float32)


def _mean_power(samples: np.ndarray) -> float:
    """Return the mean of the squared samples."""
    return float(np.square(samples, dtype=np.float64).mean())


class _Recordings:
    """The noise recordings or impulse responses of a folder or a manifest, to draw from with equal probability."""

    def __init__(self, setting: str, source: Path, settings: DataSettings) -> None:
        self._setting = setting
        options = replace(ReadOptions.of(settings), remeasure=True, needs_text=False)
        try:
            self._index = ManifestIndex(source, options)
        except UserError as error:
            raise UserError(f"{setting}.source: {error}") from error
        self._rows = np.flatnonzero(self._index.source_len >= 0)
        self._report_unreadable()

    def draw_impulse_response(self, generator: np.random.Generator, rate: int) -> np.ndarray:
        """Read a random impulse response, cut to at most 10 s.

        Only one channel is read, because the mean of several microphones is not a real room response.
        """
        clip, seconds = self._draw(generator)
        if seconds > _MAX_RESPONSE_SECONDS:
            clip = structs.replace(clip, end=clip.start + _MAX_RESPONSE_SECONDS)
        return self._read(structs.replace(clip, channel=clip.channel or 0), rate)

    def draw_noise(self, generator: np.random.Generator, count: int, rate: int) -> np.ndarray:
        """Read `count` samples from a random place in a random recording. A recording that is too short is repeated."""
        clip, seconds = self._draw(generator)
        wanted = count / rate
        if seconds > wanted:
            start = clip.start + generator.uniform(0, seconds - wanted)
            samples = self._read(structs.replace(clip, start=start, end=start + wanted), rate)
        else:
            whole = self._read(clip, rate)
            samples = np.roll(whole, generator.integers(len(whole)))
        return np.resize(samples, count)

    def _draw(self, generator: np.random.Generator) -> tuple[Clip, float]:
        """Return the clip of a random readable recording, and its duration in seconds."""
        row = int(generator.choice(self._rows))
        return self._index.clip(row), int(self._index.source_len[row]) / FRAMES_PER_SECOND

    def _read(self, clip: Clip, rate: int) -> np.ndarray:
        """Read a noise or an impulse response as samples.

        If it is damaged, warn and return silence, so that the utterance is used unchanged.
        """
        try:
            samples = read_audio(clip, rate, min_seconds=0)
        except BadUtterance as error:
            warn_once(f"{self._setting} is not applied when this recording is drawn: {error}")
            samples = np.empty(0, np.float32)
        if len(samples) == 0:
            return np.zeros(1, np.float32)
        return samples

    def _report_unreadable(self) -> None:
        """Warn if some recordings cannot be read, and raise a UserError if none can."""
        index = self._index
        unreadable = np.flatnonzero(index.source_len < 0)
        if len(unreadable) == 0:
            return
        message = f"{self._setting}: {len(unreadable):,} of {len(index):,} recordings cannot be read"
        try:
            duration(index.clip(int(unreadable[0])))
        except BadUtterance as error:
            message += f": {error}"
        if len(self._rows) == 0:
            raise UserError(message)
        log.warning(message)
