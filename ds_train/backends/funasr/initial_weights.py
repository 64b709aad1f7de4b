"""Loads `init_param` into a model, and says what was and was not loaded."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.funasr.new_tokens import TokenChange, read_old_tokens
from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.settings import Settings
from ds_train.data.seeds import derive_seed
from ds_train.engine.shards import read_shards
from ds_train.errors import UserError
from ds_train.log import FILE_ONLY, log


@dataclass
class _Match:
    """What `init_param` has for each of the model's tensors."""

    weights: Weights = field(default_factory=dict)  # ready to load
    converted: int = 0  # of those, to a new token list
    missing: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    excluded: int = 0


def load_initial_weights(parts: ModelParts, settings: Settings) -> bool:
    """Returns whether it loaded any."""
    if not settings.init_param:
        return False
    path = Path(settings.init_param).expanduser()
    on_loaded = getattr(parts.model, "on_pretrained_model_loaded", None)

    # A resumed run has its own weights. But Fun-ASR-Nano drops the parts that init_param lacks, so must always see it.
    resumes = bool(RunFolder(settings.output_dir).ledger.resume)
    if resumes and not (on_loaded and path.exists()):
        return False
    if not path.exists():
        if path.resolve() != (settings.output_dir / NEWEST).resolve():
            raise UserError(f"init_param not found: {path}")
        log.info(f"init_param {path} does not exist yet, so this first run starts from random weights")
        return False

    weights = _weights_for_model(path, parts, settings)
    parts.model.load_state_dict(weights, strict=False)
    if on_loaded:
        on_loaded(frozenset(weights))
    return True


def _weights_for_model(path: Path, parts: ModelParts, settings: Settings) -> Weights:
    saved = _read(path)
    tokens = TokenChange(read_old_tokens(path, settings.init_token_list), parts.tokens)
    match = _match(saved, parts.model, tokens, settings)
    if not match.weights:
        raise UserError(
            f"no tensor of init_param {path} fits the model: it has names like {next(iter(saved))}, and the model "
            f"like {next(iter(parts.model.state_dict()))}. Check the recipe, scope_map and excludes."
        )
    if match.misshapen and not settings.ignore_init_mismatch:
        raise UserError(
            f"init_param {path} has another shape for {match.misshapen[0]}, and ignore_init_mismatch is false"
        )

    missed = len(match.missing) + len(match.misshapen)
    log.info(f"init_param {path}: {len(match.weights)} tensors loaded, {missed} missed, {match.excluded} excluded")
    _warn_of_random_tensors(match.missing, "are not in init_param")
    _warn_of_random_tensors(match.misshapen, "have another shape in init_param")
    tokens.report(match.converted)
    return match.weights


def _read(path: Path) -> Weights:
    """FunASR's trainer writes a folder in place of each file when it uses DeepSpeed."""
    if path.is_dir():
        return read_shards(path).weights
    return load_weights(path)


def _match(saved: Weights, model: nn.Module, tokens: TokenChange, settings: Settings) -> _Match:
    match = _Match()
    for name, wanted in model.state_dict().items():
        if name.startswith(tuple(settings.excludes)):
            match.excluded += 1
            continue
        found = _find_saved(name, saved, settings.scope_map)
        if found is None:
            match.missing.append(name)
        elif getattr(found, "shape", None) == getattr(wanted, "shape", None):  # a module's extra state has no shape
            match.weights[name] = found
        elif tokens.explains(found, wanted):
            owner = model.get_submodule(name.rpartition(".")[0])
            seed = derive_seed(settings.seed, name)
            match.weights[name] = tokens.convert(found, seed, is_embedding=isinstance(owner, nn.Embedding))
            match.converted += 1
        else:
            match.misshapen.append(f"{name} ({tuple(found.shape)} there, {tuple(wanted.shape)} here)")
    return match


def _find_saved(name: str, saved: Weights, scope_map: list[tuple[str, str]]) -> torch.Tensor | None:
    """As in FunASR, a later pair of `scope_map` wins over an earlier one, and any pair over the plain name."""
    candidates = []
    for prefix_in_file, prefix_in_model in reversed(scope_map):
        if name.startswith(prefix_in_model):
            candidates.append(prefix_in_file + name.removeprefix(prefix_in_model))
    candidates.append(name)

    for candidate in candidates:
        for spelling in (candidate, f"module.{candidate}"):  # as DistributedDataParallel saves it
            if spelling in saved:
                return saved[spelling]
    return None


def _warn_of_random_tensors(names: list[str], why: str) -> None:
    if names:
        log.warning(f"{len(names)} tensors {why} and start from random values, such as {names[0]}")
        log.info(f"they are: {', '.join(names)}", extra=FILE_ONLY)
