"""What the two fingerprints of a corpus notice, and what they do not."""

import pytest

from ds_train.speech.index import ManifestIndex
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
