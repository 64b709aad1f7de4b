"""Loads `init_param` into a model, and says what was and was not loaded."""

import json
from pathlib import Path

import torch
from torch import nn

from ds_train.checkpoint.folder import NEWEST, RunFolder
from ds_train.checkpoint.weights import Weights, load_weights
from ds_train.config.settings import Settings
from ds_train.data.seeds import derive
from ds_train.engine.saved import read_shards
from ds_train.errors import UserError
from ds_train.funasr_compat.model import Built
from ds_train.log import FILE_ONLY, log
from ds_train.text import read_text


def load_initial_weights(built: Built, settings: Settings) -> bool:
    """Whether the run starts from trained weights."""
    if not settings.init_param:
        return False
    path = Path(settings.init_param).expanduser()
    # Fun-ASR-Nano drops parts that init_param lacks, so it must see that file on every start.
    on_loaded = getattr(built.model, "on_pretrained_model_loaded", None)
    resumes = bool(RunFolder(settings.output_dir).ledger.resume)
    if resumes and not (on_loaded and path.exists()):
        return False
    if not path.exists() and path.resolve() == (settings.output_dir / NEWEST).resolve():
        log.info(f"init_param {path} does not exist yet, so this first run starts from random weights")
        return False
    if not path.exists():
        raise UserError(f"init_param not found: {path}")
    fitting = _fitting_weights(built, settings, path)
    built.model.load_state_dict(fitting, strict=False)
    if on_loaded:
        on_loaded(frozenset(fitting))
    return True


def _fitting_weights(built: Built, settings: Settings, path: Path) -> Weights:
    saved, ours = _read(path), built.model.state_dict()
    old_tokens = _old_tokens(settings, path)
    fitting, missing, misshapen, extended = {}, [], [], []
    for name, tensor in ours.items():
        if name.startswith(tuple(settings.excludes)):
            continue
        source = _source_of(name, saved, settings.scope_map)
        if source is None:
            missing.append(name)
        elif getattr(source, "shape", None) == getattr(tensor, "shape", None):
            fitting[name] = source
        elif _is_by_token(source, old_tokens, tensor, built.tokens):
            is_embedding = isinstance(built.model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
            fitting[name] = _with_new_tokens(
                source, old_tokens, built.tokens or [], is_embedding, derive(settings.seed, name)
            )
            extended.append(name)
        else:
            misshapen.append(f"{name} ({tuple(source.shape)} there, {tuple(tensor.shape)} here)")
    if not fitting:
        raise UserError(
            f"no tensor of init_param {path} fits the model: it has names like {next(iter(saved))}, and the model "
            f"like {next(iter(ours))}. Check the recipe, scope_map and excludes."
        )
    if misshapen and not settings.ignore_init_mismatch:
        raise UserError(f"init_param {path} has another shape for {misshapen[0]}, and ignore_init_mismatch is false")
    excluded = len(ours) - len(fitting) - len(missing) - len(misshapen)
    log.info(
        f"init_param {path}: {len(fitting)} tensors loaded, {len(missing) + len(misshapen)} missed, {excluded} excluded"
    )
    for names, why in ((missing, "are not in init_param"), (misshapen, "have another shape in init_param")):
        if names:
            log.warning(f"{len(names)} tensors {why} and start from random values, such as {names[0]}")
            log.info(f"they are: {', '.join(names)}", extra=FILE_ONLY)
    _report_tokens(old_tokens, built.tokens or [], extended)
    return fitting


def _read(path: Path) -> Weights:
    """FunASR's trainer writes a folder in place of each file when it uses DeepSpeed."""
    if path.is_dir():
        return read_shards(path).weights
    return load_weights(path)


def _source_of(name: str, saved: Weights, scope_map: list[tuple[str, str]]) -> torch.Tensor | None:
    """As in FunASR, a later pair wins over an earlier one, and any pair over the plain name."""
    mapped = [theirs + name.removeprefix(ours) for theirs, ours in reversed(scope_map) if name.startswith(ours)]
    spellings = (prefix + candidate for candidate in [*mapped, name] for prefix in ("", "module."))
    return next((saved[spelling] for spelling in spellings if spelling in saved), None)


def _old_tokens(settings: Settings, weights: Path) -> list[str]:
    beside = (path for path in (weights.parent / "tokens.txt", weights.parent / "tokens.json") if path.is_file())
    path = settings.init_token_list or next(beside, None)
    if path is None:
        return []
    try:
        text = read_text(path)
        return json.loads(text) if path.suffix == ".json" else [line.rstrip() for line in text.split("\n")]
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error


def _is_by_token(old: torch.Tensor, old_tokens: list[str], new: torch.Tensor, new_tokens: list[str] | None) -> bool:
    rest = tuple(old.shape[1:])
    return tuple(old.shape) == (len(old_tokens), *rest) and tuple(new.shape) == (len(new_tokens or []), *rest)


def _with_new_tokens(
    old: torch.Tensor, old_tokens: list[str], new_tokens: list[str], is_embedding: bool, seed: int
) -> torch.Tensor:
    """A new embedding is drawn like the old ones. A new output row starts near their mean, where it cannot
    outscore the token that the model would have chosen."""
    old = old.float()
    noise = torch.randn(len(new_tokens), *old.shape[1:], generator=torch.Generator().manual_seed(seed))
    rows = old.mean(dim=0) + noise * old.std(dim=0) * (1.0 if is_embedding else 0.01)
    old_row = {token: row for row, token in enumerate(old_tokens)}
    kept = [row for row, token in enumerate(new_tokens) if token in old_row]
    rows[kept] = old[[old_row[new_tokens[row]] for row in kept]]
    return rows


def _report_tokens(old: list[str], new: list[str], extended: list[str]) -> None:
    if extended:
        kept = len(set(old) & set(new))
        log.info(
            f"new token list: {len(extended)} tensors keep the rows of {kept} tokens, and {len(new) - kept} are new"
        )
    elif old and len(old) == len(new) and old != new:
        changed = sum(before != now for before, now in zip(old, new, strict=True))
        log.warning(
            f"{changed} tokens differ from those of init_param, in a list of the same size; rows are kept by position"
        )
