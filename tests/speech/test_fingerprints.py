"""What the two fingerprints of a corpus notice, and what they do not."""

import hashlib

import numpy as np
import pytest
import soundfile

from ds_train.speech.corpus.index import ManifestIndex
from tests.support.runs import write_lines

ROWS = [
    {"key": "a", "source": "a.wav", "target": "one", "source_len": 100},
    {"key": "b", "source": "b.wav", "target": "two", "start": 1, "end": 2},
]


def contents_fingerprint(path, rows):
    return ManifestIndex(write_lines(path, rows)).contents_fingerprint


def test_the_contents_are_the_same_in_another_order_and_folder(tmp_path):
    moved = [row | {"source": f"/elsewhere/{row['source']}", "speaker": "Ann"} for row in reversed(ROWS)]
    assert contents_fingerprint(tmp_path / "a.jsonl", ROWS) == contents_fingerprint(tmp_path / "b.jsonl", moved)


@pytest.mark.parametrize(
    "change",
    [
        {"key": "c"},
        {"target": "too"},
        {"end": 3},
        {"start": 2, "end": 3},
        {"channel": 1},
        {"language": "de"},
        {"with_or_wo_itn": "<|withitn|>"},
    ],
    ids=str,
)
def test_the_contents_change_with_any_utterance(tmp_path, change):
    changed = [ROWS[0], ROWS[1] | change]
    assert contents_fingerprint(tmp_path / "a.jsonl", ROWS) != contents_fingerprint(tmp_path / "b.jsonl", changed)


def test_an_utterance_that_is_listed_twice_more_changes_the_contents(tmp_path):
    more = ROWS + ROWS[:1] * 2
    assert contents_fingerprint(tmp_path / "a.jsonl", ROWS) != contents_fingerprint(tmp_path / "b.jsonl", more)


@pytest.mark.parametrize(
    ("columns", "is_kept"),
    [
        ({}, True),
        ({"start": 1, "end": 2}, True),
        ({"offset": 1, "duration": 1}, True),
        ({"channel": "B", "source": "mono.wav"}, True),
        ({"start_time": "2024-05-01 10:00:00", "channel": "TED", "duration": 1}, True),
        ({"channel": "B"}, False),
        ({"start_time": 1, "end_time": 2}, False),
    ],
    ids=str,
)
def test_the_stored_fingerprint_changes_only_where_other_audio_is_read(tmp_path, columns, is_kept):
    soundfile.write(tmp_path / "mono.wav", np.zeros(48000), 16000)
    soundfile.write(tmp_path / "stereo.wav", np.zeros((48000, 2)), 16000)
    row = {"key": "a", "source": "stereo.wav", "target": "one", "source_len": 100} | columns
    stored = hashlib.sha256(b"a\0one\x00100\0").hexdigest()
    assert (ManifestIndex(write_lines(tmp_path / "a.jsonl", [row])).fingerprint == stored) == is_kept
