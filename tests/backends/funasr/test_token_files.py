"""Token lists and seg_dicts as people save them. Stock FunASR, on a clean file, gives the expected ids."""

import json

import pytest
import torch

from tests.support.marks import matrix
from tests.support.one_launch import cli_all, run_each
from tests.support.processes import cli, run
from tests.support.runs import RECIPES, assert_close, json_lines, recipe, stock_decode, weights

TOKENS = ["<blank>", "<s>", "</s>", *"0123456789", "<unk>"]
PLAIN = "".join(f"{token}\n" for token in TOKENS)
PAIRS = "".join(f"{token} {number}\n" for number, token in reversed(list(enumerate(TOKENS))))
SEG_DICT = "".join(f"{digit} {digit}\n" for digit in "1234567890")
ONCE = "++train_conf={max_steps:1,avg_nbest_model:1}"

SAME_TOKENS = {
    "tokens.list": PLAIN.encode(),
    "tokens": PLAIN.encode(),
    "crlf.txt": PLAIN.replace("\n", "\r\n").encode(),
    "utf16.txt": PLAIN.encode("utf-16"),
    "bom.list": PLAIN.encode("utf-8-sig"),
    "pairs.txt": PAIRS.encode(),
    "bom.json": json.dumps(TOKENS).encode("utf-8-sig"),
    "utf16.json": json.dumps(TOKENS).encode("utf-16-le"),
    "array.vocab": json.dumps(TOKENS).encode(),
}
READ_BY_FUNASR = {
    "blank_inside.txt": PLAIN.replace("0\n", "\n0\n").encode(),
    "blank_at_the_end.txt": f"{PLAIN}\n".encode(),
    "bom.txt": PLAIN.encode("utf-8-sig"),
}
REFUSED = {
    "two_blanks.txt": (f"\n{PLAIN} \n".encode(), "line 16 is blank, and so is line 1"),
    "twice.txt": (f"{PLAIN}1\n".encode(), "line 15: the token '1' is also on line 5"),
    "gbk.txt": (f"{PLAIN}你\n".encode("gbk"), "line 15: the encoding is not UTF-8"),
    "counts.txt": (PLAIN.replace("\n", " 7\n").encode(), "lacks <unk>"),
    "number.json": (b"7", "not a token list"),
}


def build_with_each(folder):
    """For each file: the tokens of our model or the error, and those of FunASR's tokenizer where it has any."""
    from funasr.tokenizer.char_tokenizer import CharTokenizer

    from ds_train.backends.funasr.model import build_parts
    from ds_train.config.recipe import load_recipe
    from ds_train.utils.errors import UserError

    values = load_recipe(str(RECIPES), "fsmn_kws", [])
    ours = {}
    for path in folder.iterdir():
        values["tokenizer_conf"]["token_list"] = str(path)
        try:
            ours[path.name] = build_parts(values).tokens
        except UserError as error:
            ours[path.name] = str(error)
    theirs = {name: CharTokenizer(token_list=str(folder / name)).token_list for name in READ_BY_FUNASR}
    return ours, theirs


@pytest.fixture(scope="module")
def built(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("lists")
    for name, content in (SAME_TOKENS | READ_BY_FUNASR | {name: case[0] for name, case in REFUSED.items()}).items():
        (folder / name).write_bytes(content)
    return run(build_with_each, folder).value


@pytest.mark.parametrize("name", SAME_TOKENS)
def test_any_suffix_encoding_and_layout_give_the_same_ids(built, name):
    ours, _ = built
    assert ours[name] == TOKENS


@pytest.mark.parametrize("name", READ_BY_FUNASR)
def test_a_list_that_funasr_reads_keeps_funasrs_tokens(built, name):
    ours, theirs = built
    assert ours[name] == theirs[name]


@pytest.mark.parametrize("name", REFUSED)
def test_a_list_that_cannot_be_used_is_refused_with_its_line(built, name):
    ours, _ = built
    assert name in ours[name]
    assert REFUSED[name][1] in ours[name]


def test_a_blank_line_is_named_and_its_row_is_carried_over_to_a_longer_list(tmp_path, corpus):
    (tmp_path / "old.txt").write_text(f"{PLAIN}\n")
    (tmp_path / "new.txt").write_text(f"{PLAIN}a\nb\n")
    old = recipe(corpus, tmp_path / "old", ONCE, f"++tokenizer_conf.token_list={tmp_path}/old.txt")
    still = (ONCE, "++optim_conf.lr=0.0", f"++init_param={tmp_path}/old/model.pt")
    new = recipe(corpus, tmp_path / "new", *still, f"++tokenizer_conf.token_list={tmp_path}/new.txt")
    printed, _ = cli_all(old, new)
    assert printed.count("old.txt, line 15 is blank") == 1

    before = weights(tmp_path / "old/model.pt")["decoder.output_layer.weight"]
    after = weights(tmp_path / "new/model.pt")["decoder.output_layer.weight"]
    assert (len(before), len(after)) == (15, 16)
    assert torch.equal(after[:14], before[:14])


def stock_ids(folder):
    from funasr import AutoModel

    tokenizer = AutoModel(model=str(folder), device="cpu", disable_update=True).kwargs["tokenizer"]
    return tokenizer.encode("1 90")


@pytest.mark.parametrize("name", ["utf16.txt", matrix("tokens.list"), matrix("pairs.txt"), matrix("bom.json")])
def test_the_output_and_its_export_load_in_stock_funasr(tmp_path, corpus, name):
    (tmp_path / name).write_bytes(SAME_TOKENS[name])
    (tmp_path / "words").write_text(f"{SEG_DICT}\n", encoding="utf-8-sig")
    files = (f"++tokenizer_conf.token_list={tmp_path / name}", f"++tokenizer_conf.seg_dict={tmp_path}/words")
    assert "are lost" not in cli(*recipe(corpus, tmp_path / "out", ONCE, *files)).ok().output
    cli("export", tmp_path / "out", tmp_path / "export").ok()
    assert run_each(stock_ids, [tmp_path / "out"], [tmp_path / "export"]) == [[4, 12, 3]] * 2


def stock_token_lists(folder):
    from funasr import AutoModel

    tokenizers = AutoModel(model=str(folder), device="cpu", disable_update=True).kwargs["tokenizer"]
    return [tokenizer.token_list for tokenizer in tokenizers]


@pytest.mark.matrix
def test_each_list_of_several_tokenizers_is_read_and_saved_for_stock_funasr(tmp_path, corpus):
    (tmp_path / "all.txt").write_text(PAIRS)
    (tmp_path / "keywords.txt").write_text("<blank>\n1\n2\n<unk>\n", encoding="utf-16")
    lists = f"++token_lists=[{tmp_path}/all.txt,{tmp_path}/keywords.txt]"
    cli(*recipe(corpus, tmp_path / "out", ONCE, lists, name="fsmn_kws_mt")).ok()
    (tmp_path / "all.txt").unlink()
    (tmp_path / "keywords.txt").unlink()
    assert run(stock_token_lists, tmp_path / "out").value == [TOKENS, ["<blank>", "1", "2", "<unk>"]]

    source = json_lines(corpus / "val.jsonl")[0]["source"]
    options = {"model": str(tmp_path / "out"), "keywords": "12", "output_dir": str(tmp_path / "heard")}
    _, loaded = run(stock_decode, [source], **options).value
    assert_close(loaded, tmp_path / "out/model.pt")
