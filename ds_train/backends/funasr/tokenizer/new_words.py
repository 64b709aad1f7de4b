"""Writes tokenizer files that include the words of `dataset_conf.new_tokens`. embedding_rows.py grows the tensors."""

import copy
import json
import tempfile
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from funasr.tokenizer.char_tokenizer import CharTokenizer
from funasr.tokenizer.sentencepiece_tokenizer import SentencepiecesTokenizer
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from ds_train.backends.funasr import registry
from ds_train.backends.funasr.tokenizer.embedding_rows import read_old_tokens
from ds_train.backends.funasr.tokenizer.files import NO_TOKEN_LIST, TokenList, repaired_seg_dict
from ds_train.backends.funasr.tokenizer.vocabularies import is_wide
from ds_train.backends.funasr.tokenizer.word_breaks import ADDED_WORDS
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import log
from ds_train.utils.text import read_lines, read_text

_BYTE_LEVEL_TOKENIZERS = ("HuggingfaceTokenizer", "WhisperTokenizer", "SenseVoiceTokenizer")
_WORD_START = "▁"
_SHOWN = 5

Conf = dict[str, Any]  # a tokenizer_conf


def with_new_words(recipe: Recipe, words: list[str]) -> Recipe:
    """Write tokenizer files that have a token for each word, and return a copy of the recipe that points to them.

    The files are temporary and last as long as the process. The output folder gets copies. The old tokens become
    `init_token_list`, so that the initial weights can be extended.
    """
    add_words = _word_adder_for(recipe.get("tokenizer"))
    recipe = copy.deepcopy(recipe)
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    conf = recipe.get("tokenizer_conf") or {}
    old_tokens, added = add_words(conf, words, folder)
    log.info(f"new_tokens: {added:,} of {len(words):,} words get a new token, beside the model's {len(old_tokens):,}")

    init_param = recipe.get("init_param")
    if init_param and not recipe.get("init_token_list"):
        # A list beside the weights may be shorter than the recipe's. A SentencePiece model does not use that list.
        beside_weights = read_old_tokens(Path(init_param).expanduser(), None) if conf.get("token_list") else []
        recipe["init_token_list"] = _write_tokens(beside_weights or old_tokens, folder / "old_tokens.json")
    return recipe


def _word_adder_for(name: object) -> Callable[[Conf, list[str], Path], tuple[list[str], int]]:
    """Return the function that adds words to the named tokenizer, or raise a UserError if there is none.

    That function changes the conf in place, and returns the old tokens and the number of tokens added.
    """
    if name in _BYTE_LEVEL_TOKENIZERS:
        raise UserError(
            "this model needs no dataset_conf.new_tokens: its tokenizer is byte-level, and can encode any word. "
            "Remove the setting, and train on speech that has the words."
        )
    if isinstance(name, str) and "," not in name:
        tokenizer_class = registry.look_up("tokenizer", name)
        if tokenizer_class is CharTokenizer:
            return _add_to_char_tokenizer
        if tokenizer_class is SentencepiecesTokenizer:
            return _add_to_sentencepiece
    raise UserError(
        f"dataset_conf.new_tokens needs one CharTokenizer or SentencepiecesTokenizer, and the recipe has {name}. "
        "Give a longer tokenizer_conf.token_list instead."
    )


# A character model


def _add_to_char_tokenizer(conf: Conf, words: list[str], folder: Path) -> tuple[list[str], int]:
    """Add words to a CharTokenizer: write its new files into `folder`, and point `conf` to them.

    Return the old tokens, and the number of tokens added.
    """
    tokens = _token_list(conf)
    seg_dict = conf.get("seg_dict") or conf.pop("seg_dict_file", None)
    if seg_dict:
        words = _merge_case_variants(tokens, words)
        conf["seg_dict"] = _write_lines(folder / "seg_dict", _seg_dict_with(Path(seg_dict), words))
        conf[ADDED_WORDS] = list(dict.fromkeys([*conf.get(ADDED_WORDS, []), *words]))
    elif any(len(word) > 1 for word in words):
        symbols = _symbols_with(conf, [word for word in words if len(word) > 1])
        conf["non_linguistic_symbols"] = _write_lines(folder / "whole_words.txt", symbols)

    known = set(tokens)
    new_tokens = [word for word in words if word not in known]
    _extend_token_list(conf, tokens, new_tokens, folder)
    return tokens, len(new_tokens)


def _merge_case_variants(tokens: list[str], words: list[str]) -> list[str]:
    """Return one spelling for words that differ only in case, using an existing lower-case token if there is one.

    A seg_dict is looked up in lower case, so such spellings are one word.
    """
    known = set(tokens)
    spellings: dict[str, str] = {}
    for word in words:
        is_old_in_lower_case = word not in known and word.lower() in known
        spellings.setdefault(word.lower(), word.lower() if is_old_in_lower_case else word)
    return list(spellings.values())


def _seg_dict_with(path: Path, words: list[str]) -> list[str]:
    """Return the lines of a seg_dict, with each of the words mapped to its own token."""
    entries = {word.lower(): f"{word.lower()}\t{word}" for word in words}
    text = repaired_seg_dict(path) or read_text(path)
    kept = [line for line in text.split("\n") if line.strip() and line.split()[0] not in entries]
    return [*kept, *entries.values()]


def _symbols_with(conf: Conf, words: list[str]) -> list[str]:
    """Return the conf's `non_linguistic_symbols` with the words added.

    Without a seg_dict, these symbols are the only strings that FunASR does not split into characters.
    """
    if conf.get("remove_non_linguistic_symbols"):
        raise UserError(
            "dataset_conf.new_tokens needs a tokenizer_conf.seg_dict here: without one it adds words as "
            "non_linguistic_symbols, which this recipe removes"
        )
    old = conf.get("non_linguistic_symbols") or []
    if isinstance(old, str):
        old = [line for _, line in read_lines(Path(old))]
    symbols = sorted({*old, *words})
    for shorter, longer in pairwise(symbols):
        if longer.startswith(shorter) and (shorter in words or longer in words):
            raise UserError(
                f"dataset_conf.new_tokens: {longer!r} starts with {shorter!r}, and without a tokenizer_conf.seg_dict "
                "FunASR may match either one. Leave one out."
            )
    return symbols


# A SentencePiece model


def _add_to_sentencepiece(conf: Conf, words: list[str], folder: Path) -> tuple[list[str], int]:
    """Add words to a SentencePiece model: write the new model into `folder`, and point `conf` to it.

    Return the old tokens, and the number of tokens added.
    """
    try:
        processor = SentencePieceProcessor(model_file=str(conf.get("bpemodel")))
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot read tokenizer_conf.bpemodel={conf.get('bpemodel')}: {one_line(error)}") from error
    model = sentencepiece_model_pb2.ModelProto.FromString(processor.serialized_model_proto())
    pieces = [piece.piece for piece in model.pieces]

    known = set(pieces)
    wanted = dict.fromkeys(_piece_for(word, processor) for word in words)
    new_pieces = [piece for piece in wanted if piece not in known]
    _warn_of_pieces_that_are_cut(pieces, new_pieces)
    place = _place_for_new_tokens(pieces, pieces[processor.unk_id()])
    for number, piece in enumerate(new_pieces):
        entry = model.SentencePiece(piece=piece, score=0, type=model.SentencePiece.USER_DEFINED)
        model.pieces.insert(place + number, entry)
    conf["bpemodel"] = str(folder / "bpe.model")
    (folder / "bpe.model").write_bytes(model.SerializeToString())

    if conf.get("token_list"):  # the list sets the model's size, although the ids come from SentencePiece
        tokens = _token_list(conf)
        if len(tokens) != len(pieces):
            raise UserError("dataset_conf.new_tokens needs a token_list with one token for each SentencePiece piece")
        conf["token_list"] = _write_tokens([*tokens[:place], *new_pieces, *tokens[place:]], folder / "tokens.json")
        return tokens, len(new_pieces)
    return pieces, len(new_pieces)


def _piece_for(word: str, processor: SentencePieceProcessor) -> str:
    """Return the SentencePiece piece for a word, normalized by the model's own rules.

    A word in a script without spaces gets no word-start mark, so that it matches anywhere.
    """
    piece = processor.normalize(word)
    bare = piece.removeprefix(_WORD_START)
    if not bare:
        raise UserError(f"dataset_conf.new_tokens: nothing is left of {word!r} after SentencePiece's normalisation")
    return bare if is_wide(bare[0]) else piece


def _warn_of_pieces_that_are_cut(pieces: list[str], new_pieces: list[str]) -> None:
    """Warn about new pieces that occur inside existing ones.

    SentencePiece has no end-of-word mark, so it will split longer words at such a piece.
    """
    all_pieces = "\n".join(pieces)
    inside_others = [piece.removeprefix(_WORD_START) for piece in new_pieces if piece in all_pieces]
    if inside_others:
        log.warning(
            f"new_tokens: {', '.join(inside_others[:_SHOWN])} also occur within longer pieces of the model, "
            "and words with those may now be cut differently"
        )


# Token lists


def _token_list(conf: Conf) -> list[str]:
    """Return the tokens of the conf's `token_list`, which is a list or a file."""
    listed = conf.get("token_list")
    if not listed:
        raise UserError(NO_TOKEN_LIST)
    if isinstance(listed, list):
        return [str(token) for token in listed]
    token_list = TokenList.read(Path(listed))
    token_list.require_usable(conf.get("unk_symbol", "<unk>"))
    return token_list.tokens


def _extend_token_list(conf: Conf, tokens: list[str], new_tokens: list[str], folder: Path) -> None:
    """Write a token list with the new tokens added into `folder`, and point `conf` to it."""
    place = _place_for_new_tokens(tokens, conf.get("unk_symbol", "<unk>"))
    suffix = ".txt" if str(conf["token_list"]).endswith(".txt") else ".json"
    conf["token_list"] = _write_tokens([*tokens[:place], *new_tokens, *tokens[place:]], folder / f"tokens{suffix}")


def _place_for_new_tokens(tokens: list[str], unknown: str) -> int:
    """Return the index at which to insert new tokens: at the end, but before a final unknown token.

    The ids that a model has built in then stay the same, and FunASR expects a final unknown token to stay last.
    """
    if tokens[-1] == unknown:
        return len(tokens) - 1
    return len(tokens)


def _write_tokens(tokens: list[str], path: Path) -> str:
    """Write a token list as JSON or as lines, according to the path's suffix, and return the path."""
    if path.suffix == ".json":
        return _write_lines(path, [json.dumps(tokens, ensure_ascii=False)])
    return _write_lines(path, tokens)


def _write_lines(path: Path, lines: list[str]) -> str:
    """Write lines to a UTF-8 file, and return its path."""
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    """Return the process's temporary folder. Every call returns the same one, and it is deleted at exit."""
    return tempfile.TemporaryDirectory(prefix="ds_train_")
