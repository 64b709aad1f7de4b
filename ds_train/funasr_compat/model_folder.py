"""Model folders: reading the one that `model` names, and making ours load wherever it is moved."""

import copy
import io
import json
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from funasr.download.download_model_from_hub import download_model
from omegaconf import OmegaConf

from ds_train import distributed
from ds_train.checkpoint.folder import NEWEST, Assets
from ds_train.config.recipe import Recipe
from ds_train.errors import UserError, one_line
from ds_train.funasr_compat import registry

# These describe one run, and would mislead whatever loads or tunes its model.
_OF_ONE_RUN = """
    output_dir model_path config init_param init_token_list scope_map excludes device backend trust_remote_code
    is_training check_latest deepspeed_config use_deepspeed
""".split()
_TRAIN_CONF_OF_ONE_RUN = "resume deepspeed_config use_deepspeed hooks wandb_token effective_save_name_excludes".split()
_OF_ONE_MACHINE = ("use_fp16", "use_bf16", "use_fsdp", "use_wandb", "fast", "profile")
_DATA = ("train_data_set_list", "valid_data_set_list")
_NAMES_A_FILE = re.compile(r"token_lists?|seg_dicts?|bpemodel|remote_code|.*_(file|path|dict|symbols)")
_USUAL_NAMES = {"token_list": "tokens{}", "cmvn_file": "am.mvn", "bpemodel": "bpe.model", "seg_dict": "seg_dict"}
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".gguf")


def resolve(recipe: Recipe) -> Recipe:
    """Collective. Where `model` is a folder or a hub name, lay the recipe over that model's own."""
    name = recipe.get("model")
    if not isinstance(name, str):
        raise UserError("no model is given. Pass --config-path and --config-name, or ++model=<folder or hub name>.")
    is_class = registry.is_registered("model", name) or (recipe.get("trust_remote_code") and "model_conf" in recipe)
    if "/" not in name and (is_class or ("model_conf" in recipe and not Path(name).is_dir())):
        return {"model_conf": {}} | recipe
    parent = read_folder(_download_once_per_node(recipe))
    parent_tokens = (parent.get("tokenizer_conf") or {}) if isinstance(parent.get("tokenizer_conf"), dict) else {}
    ours = {key: value for key, value in recipe.items() if key != "model"}
    if "init_param" not in ours and isinstance(parent_tokens.get("token_list"), str):
        ours.setdefault("init_token_list", parent_tokens["token_list"])
    merged: Any = OmegaConf.to_container(OmegaConf.merge(parent, ours))
    return merged


def read_folder(folder: Path) -> Recipe:
    """A folder's recipe, with the folder's own weights and assets."""
    if not any((folder / name).is_file() for name in ("config.yaml", "configuration.json")):
        raise UserError(f"{folder} is not a model folder: it has neither config.yaml nor configuration.json")
    try:
        loaded = download_model(model=str(folder.resolve()), check_latest=False, trust_remote_code=False)
    except Exception as error:
        raise UserError(f"cannot read the model folder {folder}: {one_line(error)}") from error
    # FunASR's own output folders keep the init_param that they were tuned from.
    listed = Path(loaded.get("init_param") or "")
    weights = listed if listed.is_file() and listed.resolve().is_relative_to(folder.resolve()) else folder / NEWEST
    recipe = {key: value for key, value in _without_run(loaded).items() if key not in _DATA}
    recipe["train_conf"] = {key: x for key, x in (recipe.get("train_conf") or {}).items() if key not in _OF_ONE_MACHINE}
    return {"model_conf": {}} | recipe | {"init_param": str(weights), "model_path": str(folder)}


def _download_once_per_node(recipe: Recipe) -> Path:
    name, host = recipe["model"], socket.gethostname()
    is_first = distributed.gather(host).index(host) == distributed.rank() if distributed.world_size() > 1 else True
    with distributed.together():
        folder = Path(name).expanduser()
        if not folder.exists() and name.startswith((".", "/", "~")):
            raise UserError(f"model folder not found: {name}")
        if is_first and not folder.exists():
            folder = _download(recipe)
    return next(theirs for their_host, theirs in distributed.gather((host, folder)) if their_host == host)


def _download(recipe: Recipe) -> Path:
    options = {key: recipe[key] for key in ("model", "hub", "model_revision") if key in recipe}
    with redirect_stdout(io.StringIO()) as printed:  # FunASR prints a failure, and carries on
        folder = Path(download_model(**options, is_training=True, check_latest=False).get("model_path", ""))
    if not folder.name or not folder.is_dir():
        cause = " ".join(printed.getvalue().split())[-300:]
        raise UserError(f"model={recipe['model']} is not a model class, a folder or a model on the hub. {cause}")
    return folder


def _without_run(recipe: Mapping[str, Any]) -> Recipe:
    kept = {key: copy.deepcopy(value) for key, value in recipe.items() if key not in _OF_ONE_RUN}
    if isinstance(kept.get("train_conf"), dict):
        kept["train_conf"] = {key: x for key, x in kept["train_conf"].items() if key not in _TRAIN_CONF_OF_ONE_RUN}
    return kept


def assets(recipe: Recipe, home: Path | None, *, reads_llm_weights: bool) -> Assets:
    """config.yaml, configuration.json and every file that the recipe names.

    config.yaml points into `home`, for scripts that read it with Hydra. configuration.json overrides those paths
    wherever the folder is. With no home this is an export, which names nothing outside itself.
    """
    config = {key: value for key, value in _without_run(recipe).items() if home or key not in _DATA}
    found: dict[str, str | Path] = {}
    names: dict[Path, str] = {}
    metas: dict[str, Any] = {"init_param": NEWEST, "config": "config.yaml"}
    for trail, path in list(_paths(config)):
        is_light = not reads_llm_weights or "tokenizer" in str(trail[0])
        if home and path.is_dir() and not is_light:
            _put(config, trail, str(path))  # gigabytes that only an export copies
            continue
        name = names.setdefault(path, _free_name(trail, path, taken=[*names.values(), "config.yaml", NEWEST]))
        files = (
            {name: path}
            if path.is_file()
            else {f"{name}/{file.relative_to(path)}": file for file in _files(path, is_light)}
        )
        found |= files
        _put(config, trail, str(home / name) if home else name)
        _put(metas, trail, name)
    config["init_param"] = str(home / NEWEST) if home else NEWEST
    listing = {"framework": "pytorch", "task": "auto-speech-recognition", "model": {"type": "funasr"}}
    return found | {
        "config.yaml": OmegaConf.to_yaml(config),
        "configuration.json": json.dumps(listing | {"file_path_metas": _metas(metas, config)}, indent=2) + "\n",
    }


Trail = tuple[str | int, ...]


def _paths(value: Any, trail: Trail = ()) -> Iterator[tuple[Trail, Path]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if trail or key not in (*_DATA, "train_conf", "model"):
                yield from _paths(item, (*trail, key))
    elif isinstance(value, str) and 1 < len(value) < 1024 and not _is_token(trail):
        key = next(str(part) for part in reversed(trail) if not isinstance(part, int))
        path = Path(value.removesuffix(".py") + ".py" if key == "remote_code" else value)
        if (_NAMES_A_FILE.fullmatch(key) or path.is_absolute()) and path.exists():
            yield trail, path.resolve()


def _is_token(trail: Trail) -> bool:
    return len(trail) > 1 and trail[-2] == "token_list"


def _files(folder: Path, without_weights: bool) -> list[Path]:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    visible = [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]
    return [file for file in visible if not (without_weights and file.suffix in _WEIGHT_SUFFIXES)]


def _free_name(trail: Trail, path: Path, taken: list[str]) -> str:
    name = _USUAL_NAMES.get(str(trail[-1]), path.name.replace("{", "").replace("}", "")).format(path.suffix)
    return f"{len(taken)}_{name}" if name in taken else name


def _put(tree: Any, trail: Trail, value: str) -> None:
    for key in trail[:-1]:
        tree = tree.setdefault(key, {}) if isinstance(tree, dict) else tree[key]
    tree[trail[-1]] = value


def _metas(metas: Any, config: Any) -> Any:
    """FunASR replaces a list whole, so a list of sections cannot have one of its paths overridden."""
    if not isinstance(metas, dict):
        return metas
    if isinstance(config, list):
        return (
            list(metas.values())
            if all(isinstance(x, str) for x in metas.values()) and len(metas) == len(config)
            else None
        )
    shaped = {key: _metas(value, config.get(key)) for key, value in metas.items()}
    return {key: value for key, value in shaped.items() if value}
