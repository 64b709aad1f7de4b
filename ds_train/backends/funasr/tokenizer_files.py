"""Gives FunASR a recipe's token lists and seg_dicts in a form that it reads, to build with and to save."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ds_train.backends.funasr import registry
from ds_train.backends.funasr.token_files import TokenList, repaired_seg_dict
from ds_train.checkpoint.folder import Assets
from ds_train.config.recipe import Recipe

# For each setting of a tokenizer, the key at the top of a recipe that gives it for several tokenizers at once.
_KEY_FOR_ALL = {"token_list": "token_lists", "seg_dict": "seg_dicts"}
_TOKENIZERS_WITH_A_LIST = ("funasr.tokenizer.char_tokenizer", "funasr.tokenizer.sentencepiece_tokenizer")


class _Setting(NamedTuple):
    """A place in the recipe that names a file: `holder[key]`."""

    holder: Any
    key: str | int
    path: Path
    unknown: str  # the unknown token of the tokenizer that reads it


class TokenizerFiles:
    """The files of a recipe's stock tokenizers. One that FunASR reads rightly is left to it."""

    def __init__(self, recipe: Recipe) -> None:
        self.token_lists: dict[Path, TokenList] = {}
        self._repaired_lists: dict[Path, TokenList] = {}
        self._repaired_seg_dicts: dict[Path, str] = {}
        for setting in _settings(recipe, "token_list"):
            token_list = TokenList.read(setting.path)
            token_list.require_usable(setting.unknown)
            self.token_lists[setting.path.resolve()] = token_list
            if not token_list.is_read_alike_by_funasr(setting.unknown):
                self._repaired_lists[setting.path.resolve()] = token_list
        for setting in _settings(recipe, "seg_dict"):
            text = repaired_seg_dict(setting.path)
            if text is not None:
                self._repaired_seg_dicts[setting.path.resolve()] = text

    def repair_arguments(self, arguments: Recipe, scratch: Path) -> None:
        """In place. FunASR takes a seg_dict only as a file, so that is written to `scratch`."""
        for setting in list(_settings(arguments, "token_list")):
            if setting.path.resolve() in self._repaired_lists:
                setting.holder[setting.key] = list(self._repaired_lists[setting.path.resolve()].tokens)
        for number, setting in enumerate(list(_settings(arguments, "seg_dict"))):
            if setting.path.resolve() in self._repaired_seg_dicts:
                copy = scratch / f"seg_dict{number}"
                copy.write_text(self._repaired_seg_dicts[setting.path.resolve()], encoding="utf-8")
                setting.holder[setting.key] = str(copy)

    def repair_assets(self, assets: Assets) -> Assets:
        """So that the output folder loads in stock FunASR."""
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


def _settings(recipe: Recipe, key: str) -> Iterator[_Setting]:
    """Where FunASR's builder would find `key` for each tokenizer, if that is a path."""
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
            yield _Setting(holder, place, Path(value), conf.get("unk_symbol", "<unk>"))


def _reads_as_stock(name: str, key: str) -> bool:
    """A user's class with a constructor of its own may have a format of its own."""
    tokenizer_class = registry.look_up("tokenizer", name)
    constructor = tokenizer_class.__init__
    if getattr(constructor, "__module__", None) not in _TOKENIZERS_WITH_A_LIST:
        return False
    return key == "token_list" or key in inspect.signature(constructor).parameters
