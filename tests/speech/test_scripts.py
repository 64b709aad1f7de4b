"""Scores in every script: what is an error, which rate decides, and when stored scores still stand."""

from types import SimpleNamespace

import jiwer
import numpy as np
import pytest

from ds_train.hooks.events import Transcript
from ds_train.metrics.alignment import align_words, join_pieces
from ds_train.speech.scoring.decoding import SpeechDecoder
from ds_train.speech.scoring.error_rates import character_errors, is_written_without_spaces, stats_of, word_errors


def errors(reference, hypothesis):
    pair = [Transcript("", reference, hypothesis)]
    return character_errors(pair).total, word_errors(pair).total


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("KIRMIZI BİR IŞIK", "kırmızı bir ışık"),
        ("IŞIK", "ışık"),
        ("Ilık", "ILIK"),
        ("İstanbul", "İstanbul".lower()),
        ("I saw İzmir", "i saw izmir"),
        ("STRASSE", "straße"),
        ("ΟΔΌΣ", "οδόσ"),
        ("CAFE\u0301 I\u0302", "café î"),
        ("co\u00adoperate", "cooperate"),
        ("\u200fשלום\u200e \u2067עולם\u2069", "שלום עולם"),
        ("\ufeffzero\u200bwidth\u2060", "zerowidth"),
        ("می\u200cخواهم", "میخواهم"),
        ("ذَهَبَ ٱلْوَلَدُ إِلَىٰ", "ذهب الولد إلى"),
        ("جمـــيل", "جميل"),
        ("שָׁלוֹם", "שלום"),
        ("അവന്\u200d", "അവൻ"),
        ("วันนี้ อากาศดี", "วันนี้อากาศดี"),
        ("น\u0e4d\u0e49\u0e32", "น้ำ"),
        ("ខ្ញុំ\u200bស្រឡាញ់ អ្នក។", "ខ្ញុំស្រឡាញ់អ្នក"),
        ("ｶﾞｲﾄﾞ・ブック", "ガイド ブック"),
        ("пʼять", "п'ять"),
        ("don´t", "don’t"),
        ("1,000 and 1,00,000.50", "1000 and 100000.50"),
        ("1.000.000 1.000,5", "1000000 1000,5"),
        ("10\u202f000", "10000"),
        ("3,5", "3.5"),
        ("1,2,3", "1, 2, 3"),
        ("第3，5个", "第3 5个"),
        ("−5", "-5"),
        ("50 % of 5\u00a0€ or $ 6", "50％ of 5€ or $6"),
        ("COVID-19, pages 3-5 - 7.", "covid 19 pages 3 5 7"),
        ("5%-10%", "5% 10%"),
        ("It was 5. 6 came...7 too", "it was 5 6 came 7 too"),
        ("R&D", "r & d"),
        ("ΚΑΛΗΜΕΡΑ", "καλημέρα"),
        ("ο ΜΑΪΟΣ ήρθε", "ο Μάιος ήρθε"),
        ("كتاب علي", "کتاب علی"),
        ("Ştiinţă", "știință"),
        ("１，２００", "1200"),
        ("٣٥ ۳۵ ३५", "35 35 35"),
        ("togʻ", "tog'"),
        ("5² m²", "5^2 m2"),
        ("1½", "1 1/2"),
    ],
)
def test_another_spelling_of_the_same_words_is_no_error(one, other):
    assert errors(one, other) == errors(other, one) == (0, 0)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("-5", "5"),
        ("it is (-5)", "it is 5"),
        ("温度是-5度", "温度是5度"),
        ("-$5", "$5"),
        ("3.5", "3 5"),
        ("3,5", "35"),
        ("3.141", "3141"),
        ("0,125", "0125"),
        ("٣٫٥", "٣٥"),
        (".5", "5"),
        ("3:30", "330"),
        ("1/2", "12"),
        ("50%", "50"),
        ("٥٠٪", "٥٠"),
        ("$5", "€5"),
        ("+5", "5"),
        ("C#", "C"),
        ("you & me", "you me"),
        ("kır", "kir"),
        ("schön", "schon"),
        ("काम", "कम"),
        ("हैं", "है"),
        ("அவள்", "அவள"),
        ("അവന്\u200d", "അവന്"),
        ("ไม่", "ไม้"),
        ("ကို", "ကု"),
        ("བོད", "བད"),
        ("سأل", "سال"),
        ("が", "か"),
        ("πότε", "ποτέ"),
        ("ΝΑΤΟ πότε", "ΝΑΤΟ ποτέ"),
        ("سړی", "سړي"),
        ("ʻai", "ai"),
        ("5²", "52"),
        ("1½", "11/2"),
        ("10⁻³", "10-3"),
    ],
)
def test_a_difference_in_meaning_is_an_error_in_both_rates(one, other):
    assert min(*errors(one, other), *errors(other, one)) > 0


@pytest.mark.parametrize(("reference", "hypothesis"), [("ฉันดื่มน้ำทุกวัน", "ฉันดื่มน้าทุกวัน"), ("नमस्ते", "नमस्त")])
def test_marks_count_as_characters(reference, hypothesis):
    expected = 100 * jiwer.cer(reference, hypothesis)
    assert character_errors([Transcript("", reference, hypothesis)]).percent == pytest.approx(expected)


def test_a_word_with_marks_is_shown_whole_and_thai_keeps_its_spaces():
    assert align_words("नमस्ते", "नमस्त") == [("नमस्ते", "नमस्त")]
    assert join_pieces(["<|zh|>你 好", "สวัสดี ครับ"]) == "你好 สวัสดี ครับ"


@pytest.mark.parametrize(
    ("references", "expected"),
    [
        (["วันนี้อากาศดี"], True),
        (["ສະບາຍດີ"], True),
        (["ខ្ញុំស្រឡាញ់អ្នក"], True),
        (["မင်္ဂလာပါ"], True),
        (["བཀྲ་ཤིས་བདེ་ལེགས།"], True),
        (["<|ja|><|NEUTRAL|><|Speech|>コーヒーです"], True),
        (["我今天用 iPhone 拍照", "OK"], True),
        (["we had ต้มยำกุ้ง in town", "and flew to 北京"], False),
        (["안녕하세요 여러분"], False),
        (["नमस्ते दुनिया"], False),
        (["xin chào"], False),
        (["", "123"], False),
    ],
)
def test_which_sets_are_written_without_spaces(references, expected):
    assert is_written_without_spaces(iter(references)) == expected


def test_empty_references_give_the_inserted_words_and_no_rate():
    noise = [Transcript("", "", "thank you"), Transcript("", "<|nospeech|> ...", "bye"), Transcript("", "", "")]
    assert stats_of(noise) == {"inserted_words": 3}
    assert stats_of([*noise, Transcript("", "a b", "a b")]) == {"cer": 550, "wer": 150}
    assert stats_of([]) == {}


def fingerprint(references, choices="", limit=0):
    dataset = SimpleNamespace(text=references.__getitem__)
    corpus = SimpleNamespace(usable_ids=lambda: np.arange(len(references)), find=lambda row: (dataset, row))
    return SpeechDecoder(SimpleNamespace(decoding_choices=lambda _: choices), 0, limit).fingerprint(corpus)


def test_stored_scores_stand_unless_a_decoded_reference_is_now_read_differently():
    same = ["I don't know, Mr. O'Neil-Smith!", "<|zh|>我用iPhone，很好。", "コーヒー", "$5 <unk> hel@@ lo", "नमस्ते।", ""]
    assert fingerprint(same) == ""
    assert fingerprint(same, "withitn") == "withitn"
    mark = fingerprint(["straße"])
    assert mark
    assert fingerprint([*same, "3.5"]) == fingerprint(["วันนี้"]) == fingerprint(["", "."]) == mark
    for reference in ["ΚΑΛΗΜΕΡΑ", "کتاب", "يك چاي", "și", "ţară", "１，２００", "٣٥", "togʻ", "5²", "1½"]:
        assert fingerprint([reference]) == mark, reference
    assert fingerprint(["كتاب علي", "καλημέρα", "beş", "第3，5个", "100，200", "１２个"]) == ""
    assert fingerprint(["3.5"], "withitn") not in (mark, "withitn")
    assert fingerprint(["a", "3.5"], limit=1) == ""
