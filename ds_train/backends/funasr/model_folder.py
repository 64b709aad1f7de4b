"""Reads the model folder that `model` names, downloading it if need be, and lays a recipe over its own."""

import copy
import io
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from funasr.download.download_model_from_hub import download_model

from ds_train import distributed
from ds_train.backends.funasr import registry
from ds_train.backends.funasr.needed_files import needed_paths
from ds_train.backends.funasr.own_code import OwnCode
from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.ledger import DamagedLedger
from ds_train.config.inheriting import laid_over, without_keys
from ds_train.config.recipe import Recipe
from ds_train.errors import UserError, one_line
from ds_train.log import announce
from ds_train.text import refuse_stream

DATA_KEYS = ("train_data_set_list", "valid_data_set_list")

# These describe one run, and would mislead whatever loads or tunes its model.
_KEYS_OF_ONE_RUN = """
    output_dir model_path config init_param init_token_list scope_map excludes device backend trust_remote_code
    is_training check_latest deepspeed_config use_deepspeed
""".split()
_TRAIN_KEYS_OF_ONE_RUN = "resume deepspeed_config use_deepspeed hooks effective_save_name_excludes".split()
_DATA_KEYS_OF_ONE_RUN = ("noise", "reverb", "new_tokens")
# A folder records these, but a run that starts from it does not inherit them.
_TRAIN_KEYS_OF_ONE_MACHINE = ("use_fp16", "use_bf16", "use_fsdp", "use_wandb", "fast", "compile", "profile")
_LIMITS_OF_ONE_RUN = ("max_steps", "max_hours", "max_forgetting")


def resolve_recipe(recipe: Recipe) -> Recipe:
    """Collective."""
    if not isinstance(recipe.get("model"), str):
        raise UserError("no model is given. Pass --config-path and --config-name, or ++model=<folder or hub name>.")
    for _, path in needed_paths(recipe, OwnCode()):
        refuse_stream(path)
    if _names_a_class(recipe):
        return {"model_conf": {}} | recipe

    base = read_folder(find(recipe))
    overrides = without_keys(recipe, ["model"])
    base_tokenizer = base.get("tokenizer_conf")
    uses_folders_weights = "init_param" not in overrides
    if uses_folders_weights and isinstance(base_tokenizer, dict) and isinstance(base_tokenizer.get("token_list"), str):
        overrides.setdefault("init_token_list", base_tokenizer["token_list"])
    return laid_over(base, overrides)


def find(recipe: Recipe) -> Path:
    """Collective. A hub's model is downloaded once on each node."""
    return distributed.once_per_node(lambda: _find_or_download(recipe))


def read_folder(folder: Path) -> Recipe:
    """A folder's recipe, with the folder's own weights and assets."""
    if not any((folder / name).is_file() for name in ("config.yaml", "configuration.json")):
        raise UserError(
            f"{folder} is not a model folder: it has neither config.yaml nor configuration.json, "
            "nor a Whisper's config.json"
        )
    with suppress(DamagedLedger):  # the model does not depend on it
        RunFolder(folder).require_whole_assets()
    try:
        loaded = download_model(model=str(folder.resolve()), check_latest=False, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"cannot read the model folder {folder}: {one_line(error)}") from error

    recipe: Recipe = {"model_conf": {}} | without_keys(without_run_settings(loaded), [*DATA_KEYS, "optim_groups"])
    not_inherited = [*_TRAIN_KEYS_OF_ONE_MACHINE, *_LIMITS_OF_ONE_RUN]
    recipe["train_conf"] = without_keys(recipe.get("train_conf") or {}, not_inherited)
    recipe["init_param"] = str(_own_weights(folder, Path(loaded.get("init_param") or "")))
    recipe["model_path"] = str(folder)
    return recipe


def without_run_settings(recipe: Mapping[str, Any]) -> Recipe:
    """A deep copy."""
    kept = copy.deepcopy(without_keys(recipe, _KEYS_OF_ONE_RUN))
    if isinstance(kept.get("train_conf"), dict):
        kept["train_conf"] = without_keys(kept["train_conf"], _TRAIN_KEYS_OF_ONE_RUN)
    if isinstance(kept.get("dataset_conf"), dict):
        kept["dataset_conf"] = without_keys(kept["dataset_conf"], _DATA_KEYS_OF_ONE_RUN)
    return kept


def _names_a_class(recipe: Recipe) -> bool:
    """As opposed to a folder or a hub name."""
    name = recipe["model"]
    if "/" in name:
        return False
    if registry.is_registered("model", name):
        return True
    # A recipe that configures its model means a class: one that remote code will register, or a misspelt one.
    if "model_conf" not in recipe:
        return False
    return bool(recipe.get("trust_remote_code")) or not Path(name).is_dir()


def _own_weights(folder: Path, listed: Path) -> Path:
    """FunASR's own output folders list the init_param that they were tuned from, which lies elsewhere."""
    if listed.is_file() and listed.resolve().is_relative_to(folder.resolve()):
        return listed
    return folder / NEWEST


def _find_or_download(recipe: Recipe) -> Path:
    name = recipe["model"]
    folder = Path(name).expanduser()
    if folder.exists():
        return folder
    if name.startswith((".", "/", "~")):
        raise UserError(f"model folder not found: {name}")
    return _download(recipe)


def _download(recipe: Recipe) -> Path:
    announce(f"fetching {recipe['model']}")
    options = {key: recipe[key] for key in ("model", "hub", "model_revision") if key in recipe}
    with redirect_stdout(io.StringIO()) as printed:  # FunASR prints a failure, and carries on
        downloaded = download_model(**options, is_training=True, check_latest=False)
    folder = Path(downloaded.get("model_path", ""))
    if not folder.name or not folder.is_dir():
        cause = " ".join(printed.getvalue().split())[-300:]
        raise UserError(f"model={recipe['model']} is not a model class, a folder or a model on the hub. {cause}")
    return folder
