import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_train.hooks.events import Transcript
from ds_train.speech.scoring.error_rates import Errors, character_errors, word_errors, words

SENTENCE = st.lists(st.sampled_from(["a", "bb", "abc", "7"]), max_size=6).map(" ".join)


@given(st.lists(st.tuples(SENTENCE.filter(bool), SENTENCE), min_size=1, max_size=4))
def test_rates_equal_jiwers(pairs):
    rows, sides = [Transcript("", *pair) for pair in pairs], [list(side) for side in zip(*pairs, strict=True)]
    assert word_errors(rows).percent == pytest.approx(100 * jiwer.wer(*sides))
    assert character_errors(rows).percent == pytest.approx(
        100 * jiwer.cer(*([text.replace(" ", "") for text in side] for side in sides))
    )


def test_each_kind_of_error_is_counted():
    assert word_errors([Transcript("", "a b c d e f", "x a b d e y")]) == Errors(1, 1, 1, 6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|zh|><|NEUTRAL|>我用iPhone，很好。", ["我", "用", "iphone", "很", "好"]),
        ("Don't STOP,now!", ["dont", "stop", "now"]),
        ("ＡＢ１ hel@@ lo</s>", ["ab1", "hello"]),
        ("a<unk>", ["a\ufffd"]),
    ],
)
def test_normalisation(text, expected):
    assert words(text) == expected
