"""Reads token lists and seg_dicts as editors save them, and converts those that FunASR would misread.

Tokens get the same ids as in FunASR. The converted files are used both to build the model and in saved folders.
"""

import inspect
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.backends.funasr import registry
from ds_train.checkpoint.folder import Assets
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.text import decode

BYTE_ORDER_MARK = "\ufeff"
NO_TOKEN_LIST = "tokenizer_conf.token_list is not set. Add ++tokenizer_conf.token_list=<tokens.txt>."

_TOKEN_AND_ID = re.compile(r"(\S+)[ \t]+([0-9]{1,9})")
_START_OF_A_JSON_LIST = re.compile(r'\s*\[\s*"')

# For each setting of a tokenizer, the key at the top of a recipe that gives it for several tokenizers at once.
_KEY_FOR_ALL = {"token_list": "token_lists", "seg_dict": "seg_dicts"}
_TOKENIZERS_WITH_A_LIST = ("funasr.tokenizer.char_tokenizer", "funasr.tokenizer.sentencepiece_tokenizer")


@dataclass(frozen=True)
class TokenList:
    """A file's tokens, in the order of their ids."""

    path: Path
    tokens: list[str]
    is_json: bool

    @classmethod
    def read(cls, path: Path) -> "TokenList":
        """Read a token list: JSON, one token per line, or lines of a token and its id.

        As in FunASR, a blank line is a token, because skipping it would shift every later id.
        """
        text = _read_verbatim(path)
        if _holds_json(path, text):
            return cls(path, _from_json(text, path), is_json=True)
        lines = [line.rstrip() for line in io.StringIO(text, newline=None)]
        return cls(path, _from_pairs(lines) or lines, is_json=False)

    def is_read_correctly_by_funasr(self, unknown: str) -> bool:
        """Return whether FunASR would read the same tokens from this file.

        In a .txt file the first token may differ, unless it is `unknown`. FunASR keeps a byte-order mark as part of
        that token, which is harmless for a special token such as <blank>.
        """
        try:
            text = self.path.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            return False
        if self.is_json:
            return self.path.suffix == ".json" and text.lstrip()[:1] in "[{" and "\0" not in text
        theirs = [line.rstrip() for line in io.StringIO(text)]
        return self.path.suffix == ".txt" and unknown in theirs and theirs[1:] == self.tokens[1:]

    def require_usable(self, unknown: str) -> None:
        """Raise a UserError if a token is repeated, or the unknown token is missing."""
        first_id: dict[str, int] = {}
        for token_id, token in enumerate(self.tokens):
            if token in first_id:
                raise self._repeated_token_error(token, first_id[token], token_id)
            first_id[token] = token_id
        if unknown not in first_id:
            raise UserError(
                f"{self.path} lacks {unknown}, which tokenizer_conf.unk_symbol names. Add it, or name another token.\n"
                "  A token list has one token a line. If a token's id follows it, the ids count from 0 without a gap."
            )

    def warn_of_blank_line(self) -> None:
        """Warn if the file has a blank line, which FunASR counts as a token."""
        if "" in self.tokens and not self.is_json:
            token_id = self.tokens.index("")
            log.warning(
                f"{self.path}, line {token_id + 1} is blank, and FunASR counts it as a token, with id {token_id}. "
                "Delete it, unless trained weights go with this list."
            )

    def as_text(self, suffix: str) -> str:
        """Return the list as the contents of a file with this suffix, in a form that stock FunASR reads."""
        if suffix == ".json":
            return json.dumps(self.tokens, ensure_ascii=False) + "\n"
        return "".join(f"{token}\n" for token in self.tokens)

    def _repeated_token_error(self, token: str, first_id: int, second_id: int) -> UserError:
        """Return the error for a token that is listed twice."""
        unit = "line"
        if self.is_json:
            unit = "item"
        first = f"{unit} {first_id + 1}"
        second = f"{self.path}, {unit} {second_id + 1}"
        if token:
            return UserError(f"{second}: the token {token!r} is also on {first}. Delete one, or rename it.")
        return UserError(f"{second} is blank, and so is {first}. FunASR counts each as a token. Delete them.")


def is_json_list(path: Path) -> bool:
    """Return whether a token list file holds JSON, whatever its name says."""
    with suppress(UserError):  # a user's own tokenizer may have any format
        return _holds_json(path, _read_verbatim(path))
    return path.suffix == ".json"


def repaired_seg_dict(path: Path) -> str | None:
    """Return a seg_dict's text in a form that FunASR reads, or None if the file needs no repair.

    FunASR needs plain UTF-8, and fails on a blank line.
    """
    text = _read_verbatim(path)
    lines = list(io.StringIO(text, newline=None))
    entries = [line for line in lines if line.strip()]
    if entries == lines and text.encode() == path.read_bytes():
        return None
    return "".join(entries)


def _read_verbatim(path: Path) -> str:
    """Return a text file's contents with all white space kept. Raise a UserError if it cannot be read or decoded.

    `utils.text.read_text` is not used, because it strips blank lines at the end, and in a token list a blank line
    counts as a token.
    """
    try:
        return decode(path.read_bytes())
    except FileNotFoundError as error:
        raise UserError(f"the recipe names a file that is not found: {path}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: the encoding is not UTF-8. Save the file as UTF-8.") from error


def _holds_json(path: Path, text: str) -> bool:
    """Return whether a token list file is to be parsed as JSON, by its .json suffix or by how its text starts.

    A .txt file counts only if all of it is JSON, since its first token may well start with a bracket.
    """
    if path.suffix == ".json":
        return True
    if not _START_OF_A_JSON_LIST.match(text):
        return False
    if path.suffix == ".txt":
        try:
            json.loads(text)
        except json.JSONDecodeError:
            return False
    return True


def _from_json(text: str, path: Path) -> list[str]:
    """Parse a JSON token list, or raise a UserError."""
    try:
        tokens = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    if not isinstance(tokens, list | dict) or any(isinstance(token, list | dict) for token in tokens):
        raise UserError(f"{path} is not a token list: it must hold a JSON array of strings")
    return list(tokens)


def _from_pairs(lines: list[str]) -> list[str]:
    """Return the tokens in id order from lines of "token id", as Kaldi, WeNet and icefall write them.

    Return [] for any other kind of list.
    """
    token_of = {}
    filled_lines = [line for line in lines if line]
    for line in filled_lines:
        match = _TOKEN_AND_ID.fullmatch(line)
        if not match:
            return []
        token_of[int(match[2])] = match[1]
    if sorted(token_of) != list(range(len(filled_lines))):
        return []
    return [token_of[token_id] for token_id in sorted(token_of)]


class _FileSetting(NamedTuple):
    """A place in the recipe that names a file: `holder[key]`."""

    holder: Any
    key: str | int
    path: Path
    unknown: str  # the unknown token of the tokenizer that reads it


class TokenizerFiles:
    """The files of a recipe's stock tokenizers, with repaired versions of those that FunASR would misread."""

    def __init__(self, recipe: Recipe) -> None:
        self.token_lists: dict[Path, TokenList] = {}
        self._repaired_lists: dict[Path, TokenList] = {}
        self._repaired_seg_dicts: dict[Path, str] = {}
        for setting in _file_settings(recipe, "token_list"):
            token_list = TokenList.read(setting.path)
            token_list.require_usable(setting.unknown)
            self.token_lists[setting.path.resolve()] = token_list
            if not token_list.is_read_correctly_by_funasr(setting.unknown):
                self._repaired_lists[setting.path.resolve()] = token_list
        for setting in _file_settings(recipe, "seg_dict"):
            text = repaired_seg_dict(setting.path)
            if text is not None:
                self._repaired_seg_dicts[setting.path.resolve()] = text

    def repair_arguments(self, arguments: Recipe, scratch: Path) -> None:
        """Change the builder's arguments in place to use the repaired token lists and seg_dicts.

        FunASR takes a seg_dict only as a file, so that is written to `scratch`.
        """
        for setting in list(_file_settings(arguments, "token_list")):
            if setting.path.resolve() in self._repaired_lists:
                setting.holder[setting.key] = list(self._repaired_lists[setting.path.resolve()].tokens)
        for number, setting in enumerate(list(_file_settings(arguments, "seg_dict"))):
            if setting.path.resolve() in self._repaired_seg_dicts:
                copy = scratch / f"seg_dict{number}"
                copy.write_text(self._repaired_seg_dicts[setting.path.resolve()], encoding="utf-8")
                setting.holder[setting.key] = str(copy)

    def repair_assets(self, assets: Assets) -> Assets:
        """Return a copy of the files to write, with repaired text for the tokenizer files that FunASR misreads."""
        repaired = dict(assets)
        for name, source in assets.items():
            if not isinstance(source, Path):
                continue
            source = source.resolve()
            if source in self._repaired_lists:
                repaired[name] = self._repaired_lists[source].as_text(Path(name).suffix)
            elif source in self._repaired_seg_dicts:
                repaired[name] = self._repaired_seg_dicts[source]
        return repaired


def _file_settings(recipe: Recipe, key: str) -> Iterator[_FileSetting]:
    """Yield a `_FileSetting` for each recipe entry that names a stock tokenizer's token_list or seg_dict file.

    `key` says which of the two to look for.
    """
    names = recipe.get("tokenizer") or []
    if isinstance(names, str):
        names = names.split(",")
    confs = recipe.get("tokenizer_conf") or {}
    if not isinstance(confs, list):
        confs = [confs] * len(names)
    for_all = recipe.get(_KEY_FOR_ALL[key])

    for number, (name, conf) in enumerate(zip(names, confs, strict=False)):
        if not isinstance(conf, dict) or not _reads_as_stock(name, key):
            continue
        holder: Any = conf
        place: str | int = key
        value = conf.get(key)
        if isinstance(for_all, list) and len(for_all) > max(1, number):
            holder = for_all
            place = number
            value = for_all[number]
        if isinstance(value, str) and value:
            yield _FileSetting(holder, place, Path(value), conf.get("unk_symbol", "<unk>"))


def _reads_as_stock(name: str, key: str) -> bool:
    """Return whether the named tokenizer reads the file for `key` with FunASR's own constructor.

    A user's class with a constructor of its own may have a format of its own.
    """
    tokenizer_class = registry.look_up("tokenizer", name)
    constructor = tokenizer_class.__init__
    if getattr(constructor, "__module__", None) not in _TOKENIZERS_WITH_A_LIST:
        return False
    return key == "token_list" or key in inspect.signature(constructor).parameters
