"""The files beside the weights that make a folder load in stock FunASR, wherever it is moved.

They are config.yaml, configuration.json, and a copy of each file in `needed_files`. configuration.json lists
those copies by relative name, under `file_path_metas`, and FunASR lets that override the paths in config.yaml.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ds_train.backends.funasr import registry
from ds_train.backends.funasr.export import needed_keys
from ds_train.backends.funasr.families import Family
from ds_train.backends.funasr.loading import needed_files
from ds_train.backends.funasr.loading.model_folder import (
    CONFIGURATION,
    DECODING_KEY,
    for_publishing,
    without_run_settings,
)
from ds_train.backends.funasr.loading.needed_files import KeyPath
from ds_train.backends.funasr.loading.own_code import OwnCode
from ds_train.backends.funasr.tokenizer.files import is_json_list
from ds_train.checkpoint.folder import NEWEST, RECIPE, Assets, is_reserved
from ds_train.config.inheriting import without_keys
from ds_train.config.recipe import Recipe
from ds_train.utils.log import log
from ds_train.utils.redaction import redacted, secret_settings
from ds_train.utils.text import read_text

_PATHS_IN_TRANSFORMERS = ("name_or_path", "tokenizer_file", "special_tokens_map_file")
_USUAL_NAMES = {"cmvn_file": "am.mvn", "bpemodel": "bpe.model", "seg_dict": "seg_dict"}


def for_output_folder(recipe: Recipe, family: Family, output_dir: Path, decoding: dict[str, Any]) -> Assets:
    """Return the files, other than weights, to write into an output folder: for each name, a text or a path to copy.

    `decoding` holds the decoding settings that follow from the training data. config.yaml has absolute paths, for
    scripts that read it with Hydra. The weights of a pretrained component, such as an LLM, are not copied.
    """
    notes = {DECODING_KEY: decoding} if decoding else {}
    return _collect(without_run_settings(recipe), family, output_dir, notes, is_export=False)


def for_export(recipe: Recipe, family: Family, decoding: dict[str, Any], notes: dict[str, Any]) -> Assets:
    """Return the files to write beside an export's model.pt: for each name, a text or a path to copy.

    They refer to nothing outside the export. `decoding` goes into config.yaml, so that FunASR decodes with it by
    default. `notes` are extra entries for configuration.json, where FunASR ignores them.
    """
    config = needed_keys.only_needed(for_publishing(recipe), _read_own_code(recipe)) | decoding
    return _collect(config, family, Path(), notes, is_export=True)


def _collect(config: Recipe, family: Family, root: Path, notes: dict[str, Any], *, is_export: bool) -> Assets:
    """Return config.yaml, configuration.json and every file that the model needs, by their names in the folder.

    The paths in `config` are changed in place to those of the copies under `root`.
    """
    own_code = _read_own_code(config)
    # The user's modules import each other by name, so those names are taken first.
    assets: dict[str, str | Path] = {}
    name_of_copy = {}
    for name, file in own_code.files.items():
        if is_reserved(name) or name == CONFIGURATION:
            log.warning(f"remote_code needs {file}, which is not copied, since the output has a {name} of its own")
        else:
            assets[name] = file
            name_of_copy[file] = name
    metas: dict[str, Any] = {"init_param": NEWEST, "config": RECIPE}

    for keys, path in list(needed_files.needed_paths(config, own_code)):
        needs_weights = _needs_weights(keys, family)
        if needs_weights and not is_export and needed_files.is_pretrained_model(path, keys, own_code):
            _set_nested(config, keys, str(path))
            continue

        if path not in name_of_copy:
            taken = [*name_of_copy.values(), CONFIGURATION]
            name_of_copy[path] = _choose_name(keys, path, taken)
        name = name_of_copy[path]
        if path.is_file():
            assets[name] = path
        else:
            for file in needed_files.files_in(path, keys, own_code, with_weights=needs_weights):
                assets[f"{name}/{file.relative_to(path)}"] = _without_training_details(file) if is_export else file
        _set_nested(config, keys, str(root / name))
        _set_nested(metas, keys, name)

    if is_export:
        _clear_unneeded_paths(config)
    config["init_param"] = str(root / NEWEST)
    configuration = {
        "framework": "pytorch",
        "task": "auto-speech-recognition",
        "model": {"type": "funasr"},
        "file_path_metas": _shaped_like(metas, config),
        **notes,
    }
    secrets = secret_settings(config)
    if secrets:
        log.info(f"these look like secrets, and are left out of {RECIPE}: {', '.join(secrets)}")
    assets[RECIPE] = OmegaConf.to_yaml(redacted(config))
    assets[CONFIGURATION] = json.dumps(configuration, indent=2) + "\n"
    return assets


def _read_own_code(config: Recipe) -> OwnCode:
    """Analyze the recipe's `remote_code`. The result is empty if the recipe has none."""
    for _, path in needed_files.needed_paths({"remote_code": config.get("remote_code")}, OwnCode()):
        return OwnCode.read(path)
    return OwnCode()


def _without_training_details(file: Path) -> str | Path:
    """Return a pretrained component's config as text, without the paths and settings of the run that made it.

    Return the path itself for a file that can be copied as it is.
    """
    if file.name in ("config.json", "tokenizer_config.json"):
        with suppress(ValueError, TypeError):
            values = json.loads(read_text(file))
            origins = [key for key in values if key.endswith(_PATHS_IN_TRANSFORMERS)]
            if origins:
                return json.dumps(without_keys(values, origins), indent=2) + "\n"
    if file.name == RECIPE and (file.parent / NEWEST).is_file():
        loaded: Any = OmegaConf.to_container(OmegaConf.load(file), resolve=True)
        if registry.is_registered("model", loaded.get("model")):
            config = needed_keys.only_needed(for_publishing(loaded), _read_own_code(loaded))
            for keys, value in needed_files.strings_in(config):
                # The file name is enough: FunASR replaces it with the path of the file in the component's folder.
                if _is_a_path(value):
                    _set_nested(config, keys, Path(value).name)
            return OmegaConf.to_yaml(redacted(config))
    return file


def _is_a_path(text: str) -> bool:
    """Return whether a string starts with `/` or `~/`, and has a slash after its first character.

    So `/data/x` and `~/x` count as paths, and `/x` does not: a prompt may start with a slash too.
    """
    return text.startswith(("/", "~/")) and "/" in text[1:]


def _needs_weights(keys: KeyPath, family: Family) -> bool:
    """Return whether building the model reads the weights in this setting's folder, and not only its config."""
    if any("tokenizer" in str(key) for key in keys):
        return False
    return keys[0] != "llm_conf" or family.reads_llm_weights


def _clear_unneeded_paths(config: Recipe) -> None:
    """Set to None, in place, the paths in the recipe that loading the model does not need.

    They are useless on another machine, and may reveal too much about this one.
    """
    for keys, value in needed_files.strings_in(config):
        names_data = keys[0] == "dataset_conf" and str(keys[-1]).rpartition("_")[2] in ("path", "dir", "file")
        # A needed file that is missing keeps its path, so that the export fails to load and the loss is noticed.
        if (names_data or _is_a_path(value)) and not needed_files.is_read_by_funasr(keys):
            log.info(f"{'.'.join(map(str, keys))} is set to null: loading the model does not read {value}")
            _set_nested(config, keys, None)


def _choose_name(keys: KeyPath, path: Path, taken: list[str]) -> str:
    """Return an unused file name for the copy of `path`, preferring the name in FunASR's released models."""
    key = needed_files.setting_name(keys)
    if key in ("token_list", "token_lists"):
        number = keys[-1] if key == "token_lists" else ""
        suffix = ".json" if is_json_list(path) else ".txt"  # FunASR reads a token list only with these suffixes
        name = f"tokens{number}{suffix}"
    else:
        without_braces = path.name.replace("{", "").replace("}", "")  # OmegaConf would read ${...} as a reference
        name = _USUAL_NAMES.get(key, without_braces)
    if name in taken or is_reserved(name):
        return f"{len(taken)}_{name}"
    return name


def _set_nested(tree: Any, keys: KeyPath, value: str | None) -> None:
    """Set the value at `keys` in nested dicts and lists, and create missing dicts on the way."""
    for key in keys[:-1]:
        if isinstance(tree, dict):
            tree.setdefault(key, {})
        tree = tree[key]
    tree[keys[-1]] = value


def _shaped_like(metas: Any, config: Any) -> Any:
    """Return a copy of `metas` in which a dict keyed by list position becomes a list, wherever `config` has a list.

    `metas` is the `file_path_metas` of configuration.json. FunASR replaces a list as a whole, so only a list that holds
    nothing but paths can be overridden. Any other list is left out.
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
