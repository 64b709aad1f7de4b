"""The files beside the weights that make a folder load in stock FunASR, wherever it is moved.

They are config.yaml, configuration.json, and a copy of every file that the recipe names. configuration.json lists
those copies by relative name, under `file_path_metas`, and FunASR lets that override the paths in config.yaml.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ds_train.backends.funasr.families import Family
from ds_train.backends.funasr.model_folder import DATA_KEYS, without_keys, without_run_settings
from ds_train.checkpoint.folder import NEWEST, Assets
from ds_train.config.recipe import Recipe

KeyPath = tuple[str | int, ...]  # leads to a value in the recipe, such as ("tokenizer_conf", "token_list")

_CONFIG = "config.yaml"
_KEYS_WITHOUT_ASSETS = (*DATA_KEYS, "train_conf", "model")
_KEY_THAT_NAMES_A_FILE = re.compile(r"token_lists?|seg_dicts?|bpemodel|remote_code|.*_(file|path|dict|symbols)")
_LONGEST_PATH = 1023
_USUAL_NAMES = {"cmvn_file": "am.mvn", "bpemodel": "bpe.model", "seg_dict": "seg_dict"}
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".gguf")


def for_output_folder(recipe: Recipe, family: Family, output_dir: Path) -> Assets:
    """config.yaml has absolute paths, for scripts that read it with Hydra. An LLM's gigabytes stay where they are."""
    return _collect(without_run_settings(recipe), family, output_dir, copies_weight_folders=False)


def for_export(recipe: Recipe, family: Family) -> Assets:
    """Nothing outside the folder is named."""
    config = without_keys(without_run_settings(recipe), DATA_KEYS)
    return _collect(config, family, Path(), copies_weight_folders=True)


def _collect(config: Recipe, family: Family, root: Path, *, copies_weight_folders: bool) -> Assets:
    """Rewrites the paths in `config`, to those of the copies under `root`."""
    assets: dict[str, str | Path] = {}
    name_of_copy: dict[Path, str] = {}
    metas: dict[str, Any] = {"init_param": NEWEST, "config": _CONFIG}

    for keys, path in list(_find_paths(without_keys(config, _KEYS_WITHOUT_ASSETS))):
        needs_weights = family.reads_llm_weights and "tokenizer" not in str(keys[0])
        if path.is_dir() and needs_weights and not copies_weight_folders:
            _set(config, keys, str(path))
            continue

        if path not in name_of_copy:
            name_of_copy[path] = _choose_name(keys, path, taken=[*name_of_copy.values(), _CONFIG, NEWEST])
        name = name_of_copy[path]
        if path.is_file():
            assets[name] = path
        else:
            for file in _files_in(path, with_weights=needs_weights):
                assets[f"{name}/{file.relative_to(path)}"] = file
        _set(config, keys, str(root / name))
        _set(metas, keys, name)

    config["init_param"] = str(root / NEWEST)
    configuration = {
        "framework": "pytorch",
        "task": "auto-speech-recognition",
        "model": {"type": "funasr"},
        "file_path_metas": _shaped_like(metas, config),
    }
    assets[_CONFIG] = OmegaConf.to_yaml(config)
    assets["configuration.json"] = json.dumps(configuration, indent=2) + "\n"
    return assets


def _find_paths(value: Any, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, Path]]:
    """Each value in the recipe that names a file or a folder that exists."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _find_paths(item, (*keys, key))
    elif isinstance(value, list):
        if keys[-1] != "token_list":  # given as a list, it holds the tokens themselves
            for position, item in enumerate(value):
                yield from _find_paths(item, (*keys, position))
    elif isinstance(value, str) and 1 < len(value) <= _LONGEST_PATH:
        last_name = [str(key) for key in keys if not isinstance(key, int)][-1]
        if last_name == "remote_code":
            value = value.removesuffix(".py") + ".py"
        path = Path(value)
        may_be_path = path.is_absolute() or _KEY_THAT_NAMES_A_FILE.fullmatch(last_name)
        if may_be_path and path.exists():
            yield keys, path.resolve()


def _files_in(folder: Path, *, with_weights: bool) -> Iterator[Path]:
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        is_wanted = with_weights or file.suffix not in _WEIGHT_SUFFIXES
        if file.is_file() and is_wanted and not is_hidden:
            yield file


def _choose_name(keys: KeyPath, path: Path, taken: list[str]) -> str:
    """The name that FunASR's released models use for such a file, if there is one."""
    key = str(keys[-1])
    if key == "token_list":
        name = f"tokens{path.suffix}"
    else:
        without_braces = path.name.replace("{", "").replace("}", "")  # OmegaConf would read ${...} as a reference
        name = _USUAL_NAMES.get(key, without_braces)
    if name in taken:
        return f"{len(taken)}_{name}"
    return name


def _set(tree: Any, keys: KeyPath, value: str) -> None:
    """Dicts that are missing on the way are made."""
    for key in keys[:-1]:
        if isinstance(tree, dict):
            tree.setdefault(key, {})
        tree = tree[key]
    tree[keys[-1]] = value


def _shaped_like(metas: Any, config: Any) -> Any:
    """`metas` has a dict by position where the config has a list, and FunASR needs a list there.

    It replaces a list whole. So only one that is all paths can be overridden, and any other is left out.
    """
    if not isinstance(metas, dict):
        return metas
    if isinstance(config, list):
        is_all_paths = len(metas) == len(config) and all(isinstance(item, str) for item in metas.values())
        if is_all_paths:
            return list(metas.values())
        return None
    shaped = {key: _shaped_like(value, config.get(key)) for key, value in metas.items()}
    return {key: value for key, value in shaped.items() if value}
