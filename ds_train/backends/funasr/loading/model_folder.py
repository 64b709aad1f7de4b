"""Finds and reads a FunASR model folder, and merges a user's recipe with the folder's own."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from funasr.download.download_model_from_hub import download_model

from ds_train import distributed
from ds_train.backends.funasr import registry
from ds_train.backends.funasr.loading import hubs, trust
from ds_train.backends.funasr.loading.needed_files import needed_paths
from ds_train.backends.funasr.loading.own_code import OwnCode
from ds_train.checkpoint.exports import recipe_in
from ds_train.checkpoint.folder import NEWEST, RECIPE, RunFolder
from ds_train.checkpoint.ledger import DamagedLedger
from ds_train.config.inheriting import inheritable, laid_over, without_keys, without_settings
from ds_train.config.recipe import Recipe
from ds_train.config.settings import DEFAULT_OUTPUT_DIR
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.text import read_text, refuse_stream

CONFIGURATION = "configuration.json"
DECODING_KEY = "taught_decoding"  # in configuration.json: the decoding settings that follow from the training data

_DATA_KEYS = ("train_data_set_list", "valid_data_set_list")

# These settings describe one run. They would be wrong for a program that later loads or tunes the model.
_KEYS_OF_ONE_RUN = """
    output_dir model_path config init_param init_token_list scope_map excludes device backend trust_remote_code
    is_training check_latest deepspeed_config use_deepspeed
""".split()
_TRAIN_KEYS_OF_ONE_RUN = "resume deepspeed_config use_deepspeed hooks effective_save_name_excludes".split()
_DATA_KEYS_OF_ONE_RUN = ("noise", "reverb", "new_tokens")
# A folder records these, but a run that starts from it does not inherit them.
_TRAIN_KEYS_OF_ONE_MACHINE = "use_fp16 use_bf16 use_fsdp use_wandb fast compile cuda_graphs profile".split()
_LIMITS_OF_ONE_RUN = ("max_steps", "max_hours", "max_forgetting")
# These describe the corpus, the account or the machines that a model was trained with, or its own base model.
_KEYS_OF_ONE_TRAINING = """
    model_revision dataset_conf.data_split_num dataset_conf.remeasure dataset_conf.max_bad_fraction
    train_conf.wandb_project train_conf.wandb_team train_conf.wandb_exp_name train_conf.wandb_token
    train_conf.timeout train_conf.tensorboard_all_ranks
""".split()
# These describe the training corpus. Decoding uses them, but a new run has its own corpus and does not inherit them.
_KEYS_OF_ONE_CORPUS = ("language", "use_itn", "itn", "text_norm", "prompt", "chat_prompt", "dataset_conf.columns")

WINDOW_KEY = "window_seconds"  # in an export's configuration.json, since an export has no ledger
_DEFAULT_WINDOW_SECONDS = 20.0
_MIN_WINDOW_SECONDS = 2.0


def resolve_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe merged over that of the pretrained model that it names, by folder or by hub name.

    The model is downloaded if needed, and refused if it has code that the user has not trusted. A recipe that names a
    model class inherits nothing. All ranks must call it.
    """
    if not isinstance(recipe.get("model"), str):
        raise UserError("no model is given. Pass --config-path and --config-name, or ++model=<folder or hub name>.")
    for _, path in needed_paths(recipe, OwnCode()):
        refuse_stream(path)
    if _names_a_class(recipe):
        return {"model_conf": {}} | recipe

    base = read_folder(find(recipe))
    resumed = _recipe_of_resumed_run(recipe)
    if not recipe.get("trust_remote_code"):
        if "trust_remote_code" not in recipe and not resumed:
            trust.refuse_own_code(base, f"{trust.SETTING}. With ++trust_remote_code=false, FunASR's classes are used")
        trust.refuse_hidden_code(base, trust.SETTING)
    base = inheritable(base, [*_KEYS_OF_ONE_TRAINING, *_KEYS_OF_ONE_CORPUS], resumed)

    overrides = without_keys(recipe, ["model"])
    base_tokenizer = base.get("tokenizer_conf")
    uses_folders_weights = "init_param" not in overrides
    if uses_folders_weights and isinstance(base_tokenizer, dict) and isinstance(base_tokenizer.get("token_list"), str):
        overrides.setdefault("init_token_list", base_tokenizer["token_list"])
    return laid_over(base, overrides)


def find(recipe: Recipe) -> Path:
    """Return the folder of the recipe's `model`.

    A hub's model is downloaded once on each node. All ranks must call it.
    """
    return distributed.once_per_node(lambda: _find_or_download(recipe))


def read_folder(folder: Path) -> Recipe:
    """Return a model folder's recipe, with paths to the folder's own weights and assets.

    The settings of the run that made it are left out, and its stored decoding settings are added. Raise a UserError if
    the folder is damaged, or is not a model folder.
    """
    if not any((folder / name).is_file() for name in (RECIPE, CONFIGURATION)):
        raise UserError(
            f"{folder} is not a model folder: it has neither config.yaml nor configuration.json, "
            "nor a config.json with a model_type"
        )
    with suppress(DamagedLedger):  # the model loads without the ledger
        RunFolder(folder).require_intact_assets()
    try:
        loaded = download_model(model=str(folder.resolve()), check_latest=False, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"cannot read the model folder {folder}: {one_line(error)}") from error

    recipe: Recipe = {"model_conf": {}} | without_keys(without_run_settings(loaded), [*_DATA_KEYS, "optim_groups"])
    not_inherited = [*_TRAIN_KEYS_OF_ONE_MACHINE, *_LIMITS_OF_ONE_RUN]
    recipe["train_conf"] = without_keys(recipe.get("train_conf") or {}, not_inherited)
    recipe["init_param"] = str(_own_weights(folder, Path(loaded.get("init_param") or "")))
    recipe["model_path"] = str(folder)
    return recipe | _stored_decoding(folder)


def window_seconds(folder: Path) -> float:
    """Return the longest piece of audio, in seconds, that the folder's model should decode at once.

    This is the longest utterance that it was trained on, kept between 2 and 20 s, or 20 s if that is unknown. A model
    that was trained only on short utterances does badly on long ones.
    """
    with suppress(DamagedLedger):  # the model loads without the ledger
        provenance = RunFolder(folder).ledger.provenance
        if provenance and (provenance.base is None or provenance.base_window_seconds):
            longest = max(provenance.longest_seconds, provenance.base_window_seconds or _MIN_WINDOW_SECONDS)
            return min(longest, _DEFAULT_WINDOW_SECONDS)
    return _read_configuration(folder).get(WINDOW_KEY, _DEFAULT_WINDOW_SECONDS)


def for_publishing(recipe: Mapping[str, Any]) -> Recipe:
    """Return a deep copy of the recipe without the settings of one run, its data, its machines and its account."""
    train_keys = [f"train_conf.{key}" for key in (*_TRAIN_KEYS_OF_ONE_MACHINE, *_LIMITS_OF_ONE_RUN)]
    return without_settings(without_run_settings(recipe), [*_DATA_KEYS, *_KEYS_OF_ONE_TRAINING, *train_keys])


def without_run_settings(recipe: Mapping[str, Any]) -> Recipe:
    """Return a deep copy of the recipe without the settings that apply to one run only, such as `output_dir`."""
    kept = copy.deepcopy(without_keys(recipe, _KEYS_OF_ONE_RUN))
    if isinstance(kept.get("train_conf"), dict):
        kept["train_conf"] = without_keys(kept["train_conf"], _TRAIN_KEYS_OF_ONE_RUN)
    if isinstance(kept.get("dataset_conf"), dict):
        kept["dataset_conf"] = without_keys(kept["dataset_conf"], _DATA_KEYS_OF_ONE_RUN)
    return kept


def _read_configuration(folder: Path) -> dict[str, Any]:
    """Return the contents of the folder's configuration.json, or an empty dict if there is none."""
    path = folder / CONFIGURATION
    return json.loads(read_text(path)) if path.is_file() else {}


def _stored_decoding(folder: Path) -> Recipe:
    """Return the decoding settings that a run derived from its training data and stored in the folder."""
    stored = _read_configuration(folder).get(DECODING_KEY, {})
    return {key: value for key, value in stored.items() if key in _KEYS_OF_ONE_CORPUS}


def _recipe_of_resumed_run(recipe: Recipe) -> Recipe:
    """Return the config.yaml of the run (ours or FunASR's) that this recipe resumes, or {} for a new run."""
    folders = [Path(recipe.get("output_dir") or DEFAULT_OUTPUT_DIR)]
    resume = (recipe.get("train_conf") or {}).get("resume")
    if isinstance(resume, str):
        named = Path(resume).expanduser()
        folders.append(named if (named / RECIPE).is_file() else named.parent)
    for folder in folders:
        stored = recipe_in(folder)  # start-up reports a damaged file later
        if stored and any(folder.glob(f"{NEWEST}*")):
            return stored
    return {}


def _names_a_class(recipe: Recipe) -> bool:
    """Return whether the recipe's `model` is a class name, and not a folder or a hub name."""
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
    """Return the folder's weight file: `listed` if that is inside the folder, and otherwise model.pt.

    FunASR's own output folders list the `init_param` that they were tuned from, which is elsewhere.
    """
    if listed.is_file() and listed.parent.resolve().is_relative_to(folder.resolve()):  # the file may be a link
        return listed
    return folder / NEWEST


def _find_or_download(recipe: Recipe) -> Path:
    """Return the local folder of the recipe's `model`, downloading it from its hub if needed."""
    name = recipe["model"]
    folder = Path(name).expanduser()
    if folder.exists():
        return folder
    if name.startswith((".", "/", "~")):
        raise UserError(f"model folder not found: {name}")
    return hubs.fetch(recipe)
