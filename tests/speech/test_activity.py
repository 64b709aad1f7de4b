"""Silence and steady noise are told from speech, which must never be taken for either."""

import numpy as np
import pytest
import soundfile

from ds_train.speech.audio.activity import is_pause, is_steady, split_off_steady
from tests.support.runs import json_lines

RATE = 16000


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE))


@pytest.fixture(scope="module")
def speech(corpus):
    return np.concatenate([soundfile.read(row["source"])[0] for row in json_lines(corpus / "val.jsonl")])[: 3 * RATE]


@pytest.mark.parametrize(
    "samples",
    [np.zeros(RATE // 4), hiss(2, 0.3), hiss(60, 0.001), np.sin(np.arange(3 * RATE) * 2 * np.pi * 50 / RATE) / 4],
    ids=["silence", "loud hiss", "long soft hiss", "mains hum"],
)
def test_silence_and_unchanging_noise_are_steady(samples):
    assert is_steady(samples, RATE)


def test_speech_is_not_steady_when_it_is_soft_brief_drowned_or_rare(speech):
    assert not is_steady(speech / 200, RATE)
    assert not is_steady(speech[RATE // 8 : RATE // 3], RATE)
    assert not is_steady(speech + hiss(3, 2 * speech.std()), RATE)
    assert not is_steady(np.pad(speech[:RATE], 30 * RATE) + hiss(61, speech.std()), RATE)


@pytest.mark.parametrize(("before", "after"), [(0, 0), (12, 0), (0, 13), (7, 21)])
def test_long_silences_are_split_off_and_the_speech_stays_whole(speech, before, after):
    samples = np.concatenate([np.zeros(before * RATE), speech, np.zeros(35 * RATE), speech, np.zeros(after * RATE)])
    samples += hiss(len(samples) / RATE, 0.002)
    parts = split_off_steady(samples, RATE)
    assert np.array_equal(np.concatenate(parts), samples)
    spoken = [part for part in parts if not is_steady(part, RATE)]
    assert [np.square(part).sum() for part in spoken] == pytest.approx([np.square(speech).sum()] * 2, rel=0.01)
    assert all(len(part) < 12 * RATE for part in spoken)


def test_a_gap_with_a_distant_speaker_is_no_pause(speech):
    room = hiss(3, speech.std() / 300)
    assert is_pause(room, speech, RATE)
    assert not is_pause(room + speech / 30, speech, RATE)
