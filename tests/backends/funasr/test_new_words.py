"""`dataset_conf.new_tokens`, from the recipe to what stock FunASR decodes from the export."""

import json

import jiwer
import pytest
import sentencepiece
import torch

from ds_train.metrics.normalization import words
from ds_train.speech.word_lists import read_words
from ds_train.utils.errors import UserError
from tests.backends.funasr.test_families import family_recipe
from tests.support.marks import matrix
from tests.support.one_launch import run_each
from tests.support.processes import cli, run
from tests.support.runs import LEARNS, json_lines, recipe, stock_decode, weights, write_lines

NEW_WORDS = "++dataset_conf.new_tokens=[kilo,Zulu]"
STILL = ("++optim_conf.lr=0", "++train_conf.max_steps=1")
SENSEVOICE_LEARNS = (
    *(option for option in LEARNS if "decoder" not in option and "ctc_weight" not in option),
    "++frontend_conf={lfr_m:5,lfr_n:4}",
    "++encoder_conf.tp_blocks=0",
)


def worded(vowels, split, path, separator, *, only_old=False):
    """The vowels 4 and 5 are the new words."""
    names = {"4": "kilo", "5": "Zulu"}
    rows = [row for row in json_lines(vowels / f"{split}.jsonl") if not (only_old and set(row["target"]) & set(names))]
    spelt = [row | {"target": separator.join(names.get(digit, digit) for digit in row["target"])} for row in rows]
    return write_lines(path, spelt)


def stock_tokens(folder, texts):
    from funasr import AutoModel

    tokenizer = AutoModel(model=str(folder), device="cpu", disable_update=True, ncpu=1).kwargs["tokenizer"]
    return [tokenizer.encode(text) for text in texts]


@pytest.mark.matrix
@pytest.mark.learns
@pytest.mark.parametrize("kind", ["seg_dict", "sentencepiece", "characters"])
def test_stock_funasr_decodes_new_words_from_the_export(tmp_path, vowels, families, kind):
    name, options, separator = "transformer", LEARNS, " "
    if kind == "seg_dict":
        (tmp_path / "seg_dict").write_text("".join(f"{digit} {digit}\n" for digit in "0123456789") + "kilo 1 2\n")
        options = (*LEARNS, f"++tokenizer_conf.seg_dict={tmp_path}/seg_dict")
    elif kind == "sentencepiece":
        name, options, separator = "sensevoice", SENSEVOICE_LEARNS, ""
    old = worded(vowels, "train", tmp_path / "old.jsonl", separator, only_old=True)
    few = write_lines(tmp_path / "few.jsonl", json_lines(old)[:8])
    cli(*recipe(vowels, tmp_path / "base", *options, "++train_conf.max_epoch=2", name=name, train=old, val=few)).ok()

    new = worded(vowels, "train", tmp_path / "new.jsonl", separator)
    tune = (f"++model={tmp_path}/base", f"++train_data_set_list={new}", f"++output_dir={tmp_path}/tuned", NEW_WORDS)
    output = cli(*tune, "++train_conf.max_epoch=8").ok().output
    assert "and 2 are new" in output and "lost" not in output
    cli("export", tmp_path / "tuned", tmp_path / "export").ok()

    rows = json_lines(worded(vowels, "val", tmp_path / "val.jsonl", separator))
    batch_size = 1 if kind == "sentencepiece" else 16
    heard, _ = run(stock_decode, [row["source"] for row in rows], batch_size, model=str(tmp_path / "export")).value
    expected, actual = (["".join(words(text)) for text in side] for side in ([row["target"] for row in rows], heard))
    assert jiwer.cer(expected, actual) < 0.2
    assert "kilo" in "".join(actual) and "zulu" in "".join(actual)

    texts = [separator.join("9031"), "<|en|>"] if kind == "sentencepiece" else [separator.join("9031")]
    before, after = run_each(stock_tokens, (tmp_path / "base", texts), (tmp_path / "export", texts))
    assert before == after


def test_old_rows_stay_a_final_unk_stays_last_and_a_second_stage_keeps_the_words(tmp_path, corpus):
    cli(*recipe(corpus, tmp_path / "base", *STILL, name="paraformer")).ok()
    data = f"++train_data_set_list={corpus}/val.jsonl"
    (tmp_path / "words.txt").write_text("kilo\n7\nZulu\n")
    new_words = f"++dataset_conf.new_tokens={tmp_path}/words.txt"
    first = (f"++model={tmp_path}/base", data, f"++output_dir={tmp_path}/first", new_words)
    cli(*first, *STILL).ok()
    old = (corpus / "tokens.txt").read_text().split()
    assert (tmp_path / "first/tokens.txt").read_text().split() == [*old[:-1], "kilo", "Zulu", "<unk>"]
    before, after = (weights(tmp_path / name / "model.pt")["decoder.output_layer.weight"] for name in ("base", "first"))
    assert torch.equal(after[[*range(len(old) - 1), -1]], before)

    assert "resuming" in cli(*first, *STILL, "++train_conf.max_steps=2", ranks=2).ok().output
    (tmp_path / "words.txt").unlink()
    cli(f"++model={tmp_path}/first", data, f"++output_dir={tmp_path}/second", *STILL).ok()
    assert run(stock_tokens, tmp_path / "second", ["1 Zulu"]).value == [[old.index("1"), len(old)]]


def training_tokens(arguments, texts):
    from ds_train.backends.funasr.loading.model_folder import without_run_settings
    from ds_train.backends.funasr.model import build_parts
    from ds_train.backends.funasr.tokenizer.new_words import with_new_words
    from ds_train.config.recipe import load_recipe

    before = load_recipe(str(arguments[1]), arguments[3], arguments[4:])
    after = with_new_words(before, ["魔搭", "魔搭社区", "cat"])
    after = without_run_settings(after)  # as a second stage inherits it
    return [[" ".join(build_parts(each).tokenizer.text2tokens(text)) for text in texts] for each in (before, after)]


def test_a_seg_dicts_new_word_is_found_in_text_without_spaces(tmp_path, corpus):
    (tmp_path / "seg_dict").write_text("1 1\n2 2\nlocate 2 1\n", encoding="utf-8")
    arguments = recipe(corpus, tmp_path, f"++tokenizer_conf.seg_dict={tmp_path}/seg_dict")
    others = ["locate 12", "2魔1", "'21 cats"]
    before, after = run(training_tokens, arguments, ["1魔搭，2魔搭社区Cat", *others]).value
    assert after[0] == "1 魔搭 <unk> 2 魔搭社区 cat"
    assert after[1:] == before[1:]


@pytest.mark.parametrize("model_type", ["bpe", matrix("unigram")])
def test_sentencepiece_takes_a_new_word_whole_and_cuts_other_text_as_before(tmp_path, corpus, model_type):
    sentences = ["we call it bear", "zero three five one", "a look at the kiln", "我用手机", "he is lucky to locate it"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*sentences, "12345"]),  # the corpus is written in those digits
        model_prefix=str(tmp_path / "old"),
        model_type=model_type,
        vocab_size=60,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    tokenizer = ("++tokenizer=SentencepiecesTokenizer", "~tokenizer_conf.token_list")
    files = (f"++tokenizer_conf.bpemodel={tmp_path}/old.model", "++dataset_conf.new_tokens='cat,Zulu,魔搭'")
    cli(*recipe(corpus, tmp_path / "out", *tokenizer, *files, *STILL, name="transformer")).ok()

    old, new = (sentencepiece.SentencePieceProcessor(str(tmp_path / name)) for name in ("old.model", "out/bpe.model"))
    assert new.encode(sentences) == old.encode(sentences)
    text = "Zulu call it cat 我用魔搭"
    assert [piece for piece in new.encode(text) if piece >= len(old)] == [len(old) + 1, len(old), len(old) + 2]
    assert new.decode(new.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "new_tokens", "words"),
    [
        ("fun_asr_nano", "[kilo]", ["needs no dataset_conf.new_tokens", "byte-level"]),
        matrix("paraformer", "[kilo,kilogram]", ["'kilogram' starts with 'kilo'"]),
        matrix("fsmn_kws", "[kilo]", ["has not grown to fit"]),
        matrix("fsmn_kws_mt", "[kilo]", ["needs one CharTokenizer"]),
        matrix("paraformer", "words.txt", ["file not found: words.txt"]),
    ],
)
def test_what_cannot_take_new_words_says_why(tmp_path, families, name, new_tokens, words):
    cli(*family_recipe(families, tmp_path / "out", name, f"++dataset_conf.new_tokens={new_tokens}")).refused(*words)


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("words.txt", "kilo\r\n\r\n 魔搭 \r\nkilo\r\n", "utf-16"),
        ("words.csv", '"kilo",,\n,,\n魔搭,,\n', "utf-8-sig"),
        ("words.csv", "sep=;\nWord;\nkilo;\n魔搭;\n", "utf-8"),
        ("words.txt", "kilo; 魔搭", "utf-8"),
        ("words.json", json.dumps(["kilo", "魔搭"]), "utf-8"),
    ],
)
def test_a_file_of_words_is_read_as_people_save_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding=encoding, newline="")
    assert read_words(str(tmp_path / name)) == ["kilo", "魔搭"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My new words\nkilo\n", "line 1: 'My new words' is not one word"),
        ("a\nb\t3\n", "line 2 has 2"),
        ("\n", "no word"),
    ],
)
def test_a_file_that_could_mean_several_things_is_refused(tmp_path, text, message):
    (tmp_path / "words.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_words(str(tmp_path / "words.txt"))
