"""Silence and steady noise are told from speech, which must never be taken for either."""

import numpy as np
import pytest
import soundfile

from ds_train.speech.audio.activity import (
    is_pause,
    is_steady,
    is_word_like,
    sound_bounds,
    split_at_pauses,
    split_off_steady,
    utterance_bounds,
)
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


def test_a_distant_word_in_a_short_gap_is_no_pause(speech):
    room = hiss(0.6, speech.std() / 100)
    assert is_pause(room, speech, RATE)
    assert not is_pause(room + speech[: len(room)] / 15, speech, RATE)


def test_a_soft_speaker_beside_a_loud_one_is_cut_and_timed_alike(speech):
    pause = np.zeros(RATE)
    samples = np.concatenate([speech, pause, speech / 15, pause, speech]) + hiss(11, speech.std() / 300)
    parts = split_at_pauses(samples, RATE)
    assert np.cumsum([len(part) / RATE for part in parts]) == pytest.approx([3.5, 7.5, 11], abs=0.2)
    assert sound_bounds(samples[: 8 * RATE], RATE) == pytest.approx((0, 7), abs=0.25)


def test_one_word_in_noise_is_found(speech):
    word = speech[: RATE // 3]
    assert sound_bounds(np.pad(word, 2 * RATE) + hiss(4 + 1 / 3, word.std() / 3), RATE) == pytest.approx(
        (2, 2.4), abs=0.2
    )


def test_a_bump_does_not_hide_a_soft_utterance_and_a_click_is_no_word(speech):
    bumped = np.concatenate([0.02 * speech, hiss(0.025, 0.5)])
    assert utterance_bounds(bumped, RATE)[0] < 0.2

    background = hiss(5, 0.001)
    assert not is_word_like(np.concatenate([background, hiss(0.01, 0.5), background]), RATE, 1.5)
    assert is_word_like(np.concatenate([background, speech[: RATE // 3], background]), RATE, 1.5)
