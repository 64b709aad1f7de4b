"""What the tokenizer loses of the targets. The expected characters are counted by hand."""

import base64
import re
from collections import Counter

import pytest
import sentencepiece

from tests.support.one_launch import cli_each
from tests.support.processes import cli, run
from tests.support.runs import json_lines, recipe, write_lines

DIGITS = "0123456789"
SPECIAL = ["<blank>", "<s>", "</s>", "<unk>"]


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def with_seg_dict(corpus, folder, targets, more_tokens=()):
    lines = [line | {"target": text} for line, text in zip(json_lines(corpus / "train.jsonl"), targets, strict=False)]
    return recipe(
        corpus,
        folder / "out",
        f"++tokenizer_conf.token_list={write(folder / 'tokens.txt', [*SPECIAL, *DIGITS, *more_tokens])}",
        f"++tokenizer_conf.seg_dict={write(folder / 'seg_dict', [f'{digit} {digit}' for digit in DIGITS])}",
        "++train_conf={max_steps:1,avg_nbest_model:0}",
        name="paraformer",
        train=write_lines(folder / "m.jsonl", lines),
    )


def test_a_quotation_mark_costs_only_itself_and_is_counted(tmp_path, corpus):
    arguments = with_seg_dict(corpus, tmp_path, ["1234", "1234", '"""3', "1234", "1234"] * 2)
    facts = ("15.0% of the target characters", "seg_dict", "m.jsonl, line 3", "comes back as '<unk><unk><unk>3'")
    trained, checked = cli_each(arguments, ("check", *arguments))
    assert [fact for fact in facts if fact not in trained.ok().output] == []
    checked.refused(*facts)


@pytest.mark.parametrize("command", [(), pytest.param(("check",), marks=pytest.mark.matrix)], ids=str)
def test_a_word_with_a_token_that_seg_dict_splits_is_named(tmp_path, corpus, command):
    arguments = with_seg_dict(corpus, tmp_path, ["3 4", "3 12 4", "5"], more_tokens=["12", "77"])
    output = cli(*command, *arguments).ok().output
    assert "m.jsonl, line 2: the tokenizer splits words" in output
    assert "never a target: '12'\n" in output
    assert "commonest" not in output


class Texts:
    def __init__(self, texts):
        self.texts = texts

    def targets(self, row):
        return [self.texts[row]]

    def location(self, row):
        return f"line {row + 1}"


class DropsVowels:
    def encode(self, text):
        return [ord(character) for character in text if character not in "aeiou"]

    def decode(self, ids):
        return "".join(map(chr, ids))


class CannotDecode:
    def encode(self, text):
        return [1]


def char_tokenizer(folder, tokens, seg_dict=None, **options):
    from funasr.tokenizer.char_tokenizer import CharTokenizer

    if seg_dict:
        options["seg_dict"] = write(folder / "seg_dict", seg_dict)
    return CharTokenizer(token_list=[*SPECIAL, *tokens], **options)


def tokens_of(folder, text, has_seg_dict):
    from ds_train.backends.funasr.tokenizer.word_breaks import keep_known_text

    entries = ["hello hel@@ lo", "你 你", "好 好"] if has_seg_dict else None
    tokenizer = char_tokenizer(folder, ["hel@@", "lo", "你", "好"], entries)
    keep_known_text(tokenizer)
    return tokenizer.ids2tokens(tokenizer.encode(text))


@pytest.mark.parametrize(
    ("text", "has_seg_dict", "expected"),
    [
        ("“你好", True, "<unk> 你 好"),
        ('"Hello', True, "<unk> hel@@ lo"),
        ("你  好\t你\u3000好", True, "你 好 你 好"),
        ("<你> ... 好", True, "<unk> <unk> 好"),
        ("你\t好", False, "你 好"),
    ],
)
def test_white_space_and_leading_marks_cost_no_known_text(tmp_path, text, has_seg_dict, expected):
    assert run(tokens_of, tmp_path, text, has_seg_dict).value == expected.split()


def sentencepiece_tokenizer(folder):
    from funasr.tokenizer.sentencepiece_tokenizer import SentencepiecesTokenizer

    prefix = folder / "pieces"
    options = {"model_type": "char", "vocab_size": 20, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["ab, c?"]), model_prefix=str(prefix), **options)
    return SentencepiecesTokenizer(f"{prefix}.model")


def wordpiece_tokenizer():
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordPiece({"[UNK]": 0, "[CLS]": 1, "sun": 2, "##ny": 3}, unk_token="[UNK]"))
    core.normalizer = normalizers.Lowercase()
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single="[CLS] $A", special_tokens=[("[CLS]", 1)])
    core.decoder = decoders.WordPiece()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]")


def tiktoken_tokenizer(folder):
    from funasr.tokenizer.whisper_tokenizer import SenseVoiceTokenizer

    ranks = [f"{base64.b64encode(bytes([byte])).decode()} {byte}" for byte in range(256)]
    return SenseVoiceTokenizer(vocab_path=write(folder / "bytes.tiktoken", ranks))


def measure_each_kind(folder):
    from types import SimpleNamespace

    from ds_train.backends.funasr.families import Family
    from ds_train.backends.funasr.tokenizer.vocabularies import vocabularies_of
    from ds_train.speech.checks.vocabulary import TextLoss

    def measure(tokenizer, *texts, family=None):
        vocabulary = vocabularies_of(SimpleNamespace(tokenizer=tokenizer, family=family or Family()))[-1]
        loss = TextLoss(vocabulary)
        loss.add(Texts(texts), range(len(texts)))
        return SimpleNamespace(lost=loss.lost, warns=loss.exceeds(0.01), faults="".join(loss.other_faults()))

    pieces = ["hel@@", "lo", "l@@", "o", "it@@", "'@@", "s", "你", "好", "魔", "搭", "ing"]
    entries = ["hello hel@@ lo", "lo l@@ o", "it's it@@ '@@ s", "its it@@", *(f"{one} {one}" for one in "你好魔搭")]
    released = char_tokenizer(folder, pieces, entries, split_with_space=True)
    phones = char_tokenizer(folder, ["K", "AE1", "T"], ["cat K AE1 T"])
    removing = {"non_linguistic_symbols": ["[noise]"], "remove_non_linguistic_symbols": True}
    two = [char_tokenizer(folder, "abc"), char_tokenizer(folder, "a")]
    return {
        "characters": measure(char_tokenizer(folder, "abc"), "a b c", "aBnuk"),
        "removed on purpose": measure(char_tokenizer(folder, "ab", **removing), "a[noise]b"),
        "released": measure(released, "你好 Hello IT'S lo 魔搭", "<unk> 你"),
        "silent drop": measure(released, "its"),
        "two spaces": measure(released, "你  好"),
        "unspaced word": measure(char_tokenizer(folder, [*pieces, "魔搭"], entries), "你好魔搭"),
        "word without seg_dict": measure(char_tokenizer(folder, ["a", "b", "ab"], split_with_space=True), "a ab"),
        "capitals": measure(char_tokenizer(folder, ["a", "b", "AB"], ["a a", "b b", "AB AB"]), "AB"),
        "phones": measure(phones, "cat cat", "cat dog"),
        "sentencepiece": measure(sentencepiece_tokenizer(folder), "ab\uff0c  c?", "a xyz"),
        "wordpiece": measure(wordpiece_tokenizer(), "SUNNY sun", "sun luck"),
        "tiktoken": measure(tiktoken_tokenizer(folder), "Grüße, 你好 <|zh|> 🙂"),
        "own": measure(DropsVowels(), "tea time"),
        "own without decode": measure(CannotDecode(), "tea"),
        "second": measure(two, "abc"),
        "keywords": measure(two, "abc", family=Family(has_keyword_tokenizer=True)),
        "no keyword": measure(two, "bc", family=Family(has_keyword_tokenizer=True)),
    }


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    return run(measure_each_kind, tmp_path_factory.mktemp("tokenizers")).value


@pytest.mark.parametrize(
    ("kind", "lost"),
    [
        ("characters", "Bnuk"),
        ("removed on purpose", ""),
        ("released", ""),
        ("silent drop", "s"),
        ("phones", "dog"),
        ("sentencepiece", "xyz"),
        ("wordpiece", "luck"),
        ("tiktoken", ""),
        ("own", "eaie"),
        ("own without decode", ""),
        ("second", "bc"),
        ("no keyword", "bc"),
    ],
)
def test_each_kind_of_tokenizer_loses_just_these_characters(measured, kind, lost):
    assert measured[kind].lost == Counter(lost)
    assert measured[kind].warns == bool(lost)
    assert measured[kind].faults == ""


def test_a_tokenizer_of_keywords_may_lose_the_other_words(measured):
    assert not measured["keywords"].warns


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("two spaces", "one plain space"),
        ("unspaced word", "'魔搭'"),
        ("capitals", "'AB'"),
        ("word without seg_dict", "'ab'"),
    ],
)
def test_a_target_that_is_spoilt_without_loss_gets_a_warning(measured, kind, words):
    assert not measured[kind].lost
    assert words in measured[kind].faults


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["paraformer", "sensevoice", "fsmn_kws_mt", "fun_asr_nano"])
def test_sound_recipes_raise_no_alarm(tmp_path, families, name):
    sets = {}
    options = []
    if name == "fun_asr_nano":
        sets = {"train": "train_chat.jsonl", "val": "val_chat.jsonl"}
        options = [f"++audio_{part}_conf.freeze=false" for part in ("encoder", "adaptor")]  # they are random here
    output = cli("check", *recipe(families, tmp_path, *options, name=name, **sets)).ok().output
    assert "0.0% of the target characters" in output
    assert "warning" not in output


@pytest.mark.matrix
def test_what_the_recipes_text_preprocessor_removes_is_no_loss(tmp_path, corpus):
    lines = [line | {"target": "1, 2."} for line in json_lines(corpus / "train.jsonl")]
    manifest = write_lines(tmp_path / "m.jsonl", lines)
    check = ("check", *recipe(corpus, tmp_path, train=manifest))
    preprocessor = "++dataset_conf={preprocessor_text:TextPreprocessRemovePunctuation,preprocessor_text_conf:{}}"
    removed, kept = cli_each((*check, preprocessor), check)
    assert re.findall(r"([\d.]+)% of the target characters", removed.ok().output) == ["0.0", "0.0"]  # train and valid
    assert "warning" not in removed.output
    kept.refused("m.jsonl", "50.0% of the target characters")
