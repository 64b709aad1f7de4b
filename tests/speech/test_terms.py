import pytest

from ds_train.hooks.events import Transcript
from ds_train.speech.scoring.terms import TermCounts, count_terms


@pytest.mark.parametrize(
    ("term", "reference", "hypothesis", "found"),
    [
        ("Isparta", "Isparta çok sıcak", "Sparta çok sıcak", 0),
        ("Αθήνα", "πάμε στην Αθήνα", "ΠΑΜΕ ΣΤΗΝ ΑΘΗΝΑ", 1),
        ("غزنی", "غزنی ښار", "غزنی ښار", 1),
    ],
)
def test_a_term_is_counted_whatever_else_the_texts_hold(term, reference, hypothesis, found):
    assert count_terms([term], [Transcript("key", reference, hypothesis)]) == {term: TermCounts(1, found, 0)}
