"""Loads `init_param` into a model, and logs what was and was not loaded."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.funasr.tokenizer.embedding_rows import TokenChange, read_old_tokens
from ds_train.checkpoint.exports import recipe_in
from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.ledger import DamagedLedger
from ds_train.checkpoint.weights import LEFT_OUT_KEY, Weights, load_file, load_weights
from ds_train.config.settings import Settings, TrainSettings
from ds_train.data.seeds import derive_seed
from ds_train.engine.shards import read_shards, with_frozen_weights
from ds_train.model.meta_device import is_on_meta_device, load_weights_into
from ds_train.resume.origins import Origins
from ds_train.utils.errors import UserError
from ds_train.utils.log import FILE_ONLY, log


@dataclass
class _Match:
    """The result of matching the tensors of `init_param` to the model's."""

    weights: Weights = field(default_factory=dict)  # ready to load
    converted: int = 0  # how many of the weights were converted to a new token list
    missing: list[str] = field(default_factory=list)
    wrong_shape: list[str] = field(default_factory=list)
    excluded: int = 0


def load_initial_weights(parts: ModelParts, settings: Settings, *, resumes: bool) -> Origins:
    """Load `init_param`, if there is one, into the model, and return where each tensor's values came from.

    A resumed run usually loads nothing here, and its tensors count as coming from the output folder.
    """
    origins = Origins()
    _note_pretrained_components(parts, origins)
    if settings.init_param:
        _load_init_param(Path(settings.init_param).expanduser(), parts, settings, origins, resumes=resumes)
    if resumes:
        origins.note_loaded(parts.model.state_dict(), str(settings.output_dir))
    return origins


def _note_pretrained_components(parts: ModelParts, origins: Origins) -> None:
    """Record in `origins` the components whose weights were loaded when the model was built.

    For example, `llm` is loaded from `llm_conf.init_param_path`.
    """
    for name, component in parts.model.named_children():
        conf = parts.options.get(f"{name}_conf")
        if not isinstance(conf, Mapping) or (name == "llm" and not parts.family.reads_llm_weights):
            continue
        source = conf.get("init_param_path")
        if not source and conf.get("hub"):
            source = parts.options.get(name)
        if source:
            origins.note_loaded(component.state_dict(prefix=f"{name}."), str(source))


def _load_init_param(path: Path, parts: ModelParts, settings: Settings, origins: Origins, *, resumes: bool) -> None:
    """Load the weights at `path` into the model, and record them in `origins`.

    A resumed run loads nothing, unless the file exists and the model has `on_pretrained_model_loaded`. For a new run, a
    missing file is a UserError, unless it is the model.pt that this run will write.
    """
    on_loaded = getattr(parts.model, "on_pretrained_model_loaded", None)
    # A resumed run has its own weights. Fun-ASR-Nano still needs init_param: it drops the parts that the file lacks.
    if resumes and not (on_loaded and path.exists()):
        return
    if not path.exists():
        if path.resolve() != (settings.output_dir / NEWEST).resolve():
            raise UserError(f"init_param not found: {path}")
        log.info(f"init_param {path} does not exist yet, so this first run starts from random weights")
        return

    weights = _weights_for_model(path, parts, settings, origins)
    load_weights_into(parts.model, weights)
    origins.note_loaded(weights, str(path))
    origins.starts_trained = True
    if on_loaded:
        on_loaded(frozenset(weights))


def _weights_for_model(path: Path, parts: ModelParts, settings: Settings, origins: Origins) -> Weights:
    """Read `init_param`, and return the tensors that fit the model, under the model's names.

    Token rows are converted if the token list has changed. Missing and mismatched tensors are logged, and those that
    were left out on purpose are recorded in `origins`. Raise a UserError if none fits, or if a shape differs and
    `ignore_init_mismatch` is false.
    """
    on_meta_device = is_on_meta_device(parts.model)
    saved = _read_weights(path, on_meta_device=on_meta_device)
    whole = with_frozen_weights(path, saved, shapes_only=on_meta_device)
    if whole is not None and len(whole) > len(saved):
        log.info(f"init_param {path}: {len(whole) - len(saved)} frozen tensors that it lacks come from its ds_state/")
        saved = whole
    tokens = TokenChange(read_old_tokens(path, settings.init_token_list), parts.tokens)
    match = _match_tensors(saved, parts.model, tokens, settings)
    if not match.weights:
        raise UserError(
            f"no tensor of init_param {path} fits the model: it has names like {next(iter(saved))}, and the model "
            f"like {next(iter(parts.model.state_dict()))}. Check the recipe, scope_map and excludes."
        )
    if match.wrong_shape and not settings.ignore_init_mismatch:
        raise UserError(
            f"init_param {path} has another shape for {match.wrong_shape[0]}, and ignore_init_mismatch is false"
        )

    missed = len(match.missing) + len(match.wrong_shape)
    log.info(f"init_param {path}: {len(match.weights)} tensors loaded, {missed} missed, {match.excluded} excluded")
    left_out = _left_out_of(path, saved, match.missing, settings)
    origins.left_out_of |= dict.fromkeys(left_out, str(path))
    if whole is None:
        origins.left_out_if_frozen |= dict.fromkeys(match.missing, str(path))

    random = [name for name in match.missing if name not in origins.sources and name not in left_out]
    _warn_of_random_tensors(random, "are not in init_param")
    _warn_of_random_tensors(match.wrong_shape, "have another shape in init_param")
    tokens.report(match.converted)
    return match.weights


def _read_weights(path: Path, *, on_meta_device: bool) -> Weights:
    """Read weights from a file, or from the folder of shards that FunASR's trainer writes with DeepSpeed."""
    if path.is_dir():
        return read_shards(path, shapes_only=on_meta_device).weights
    weights = load_weights(path)
    with suppress(DamagedLedger):
        RunFolder(path.parent).require_intact_weights(path.name)
    return weights


def _left_out_of(path: Path, saved: Weights, missing: list[str], settings: Settings) -> set[str]:
    """Return the names of those `missing` tensors that were left out on purpose when the weight file was saved."""
    if not missing:
        return set()
    listed = set()
    if path.is_file():
        listed = set(load_file(path).get(LEFT_OUT_KEY, ()))
    # A released model may be complete although its recipe excludes a prefix. Then missing tensors are new, as LoRA is.
    prefixes = tuple(
        prefix
        for prefix in _prefixes_that_funasr_left_out(path.parent)
        if not any(name.removeprefix("module.").startswith(prefix) for name in saved)
    )

    left_out = set()
    for name in missing:
        for candidate in _names_in_file(name, settings.scope_map):
            if candidate in listed or candidate.startswith(prefixes):
                left_out.add(name)
    return left_out


def _prefixes_that_funasr_left_out(folder: Path) -> tuple[str, ...]:
    """Return the prefixes of the tensors that FunASR's trainer did not save, which only its config.yaml records."""
    try:
        train_conf = recipe_in(folder)["train_conf"]
        settings = TrainSettings(effective_save_name_excludes=train_conf["effective_save_name_excludes"])
    except (LookupError, TypeError, ValueError):
        return ()
    return tuple(settings.effective_save_name_excludes)


def _match_tensors(saved: Weights, model: nn.Module, tokens: TokenChange, settings: Settings) -> _Match:
    """Match the model's tensors to saved ones, and return those to load and what is missing, mismatched or excluded.

    Token rows are converted if the token list has changed.
    """
    match = _Match()
    for name, wanted in model.state_dict().items():
        if name.startswith(tuple(settings.excludes)):
            match.excluded += 1
            continue
        found = _find_saved(name, saved, settings.scope_map)
        if found is None:
            match.missing.append(name)
        # A module's extra state has no shape.
        elif getattr(found, "shape", None) == getattr(wanted, "shape", None) and not tokens.needs_reordering(
            name, found
        ):
            match.weights[name] = found
        elif tokens.can_convert(found, wanted):
            owner = model.get_submodule(name.rpartition(".")[0])
            seed = derive_seed(settings.seed, name)
            match.weights[name] = tokens.convert(found, seed, is_embedding=isinstance(owner, nn.Embedding))
            match.converted += 1
        else:
            match.wrong_shape.append(f"{name} ({tuple(found.shape)} there, {tuple(wanted.shape)} here)")
    return match


def _names_in_file(name: str, scope_map: list[tuple[str, str]]) -> list[str]:
    """Return the names that a model's tensor may have in the file, in order of priority.

    As in FunASR, a later pair of `scope_map` wins over an earlier one, and any pair over the plain name.
    """
    candidates = []
    for prefix_in_file, prefix_in_model in reversed(scope_map):
        if name.startswith(prefix_in_model):
            candidates.append(prefix_in_file + name.removeprefix(prefix_in_model))
    return [*candidates, name]


def _find_saved(name: str, saved: Weights, scope_map: list[tuple[str, str]]) -> torch.Tensor | None:
    """Return the saved tensor for one of the model's tensor names, using `scope_map`, or None."""
    for candidate in _names_in_file(name, scope_map):
        for spelling in (candidate, f"module.{candidate}"):  # as DistributedDataParallel saves it
            if spelling in saved:
                return saved[spelling]
    return None


def _warn_of_random_tensors(names: list[str], why: str) -> None:
    """Warn that the named tensors, if there are any, keep their random initial values."""
    if names:
        log.warning(f"{len(names)} tensors {why} and start from random values, such as {names[0]}")
        log.info(f"they are: {', '.join(names)}", extra=FILE_ONLY)
