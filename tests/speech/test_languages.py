"""The spellings of a language that corpora use."""

import pytest

from ds_train.speech.corpus.languages import code_of, wider_code_of

SPELLINGS = {
    "de": ["de", "DE", "deu", "ger", "de-AT", "de_de", "deu_Latn", "German", "Deutsch", "<|de|>", "de DE"],
    "zh": ["cmn_hans_cn", "Mandarin Chinese", "mandarin", "zh-TW", "zho_Hans", "Chinese (China)", "中文"],
    "yue": ["yue_hant_hk", "zh-HK", "zh-yue", "Cantonese Chinese", "Chinese (Hong Kong)"],
    "jw": ["jv", "jw", "jv_id", "jav", "Javanese"],
    "no": ["no", "nb", "nb-NO", "nob", "Norwegian", "Norwegian Bokmål"],
    "nn": ["nn-NO", "Norwegian Nynorsk"],
    "tl": ["fil", "fil_ph", "tl", "tgl", "Filipino", "Tagalog"],
    "he": ["iw", "heb"],
    "sw": ["swh", "Swahili"],
    "lo": ["Lao"],
    "ug": ["ug", "Uyghur"],
    "nospeech": ["<|nospeech|>"],
    "3": ["3"],
    "": [""],
}


@pytest.mark.parametrize("code", SPELLINGS)
def test_each_spelling_gives_the_code_in_whispers_tag(code):
    assert {label: code_of(label) for label in SPELLINGS[code]} == dict.fromkeys(SPELLINGS[code], code)


@pytest.mark.parametrize(
    ("label", "wider"), [("arz_Arab", "ar"), ("Cantonese", "zh"), ("nan-tw", "zh"), ("nan", None), ("ug", None)]
)
def test_a_variety_has_a_wider_language(label, wider):
    assert wider_code_of(label) == wider
