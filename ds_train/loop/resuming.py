"""Finds the state that a run starts from, and checks that it still means something."""

import re
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlparse

import torch
from filelock import FileLock
from torch import nn

from ds_train import distributed
from ds_train.checkpoint.folder import LEDGER, NEWEST, RunFolder
from ds_train.checkpoint.ledger import SHARDS, ResumePoint
from ds_train.checkpoint.weights import Weights
from ds_train.engine.saved import CLIENT_KEY, SavedState, read_shards
from ds_train.errors import UserError, one_line
from ds_train.log import log
from ds_train.loop import takeover
from ds_train.loop.state import Due, Fingerprints, Plateau, RunState
from ds_train.metrics.totals import Totals


@dataclass(frozen=True)
class Start:
    state: RunState
    saved: SavedState | None = None


def find_start(folder: RunFolder, resume: bool | str, model: nn.Module, now: Fingerprints, slices: int) -> Start:
    """Collective. Loads the saved weights into the model. The folder's own checkpoints come before `resume`."""
    is_ours = bool(folder.ledger.resume)
    funasr_file = None if is_ours else distributed.from_master(takeover.find_checkpoint(folder))
    if resume is False and (is_ours or funasr_file):
        raise UserError(
            f"train_conf.resume=false, but {folder.path} already has checkpoints. "
            "Choose another output_dir, delete this one, or set train_conf.resume=true."
        )
    source = _newest_whole(folder, prune=True) if is_ours else funasr_file or _outside_source(resume)
    if source is None:
        return Start(RunState(fingerprints=now))
    with distributed.together():
        is_shards = source.is_dir()
        saved = takeover.adopt(read_shards(source) if is_shards else takeover.read_file(source, model), source)
        state = RunState.from_plain_values(saved.extras[CLIENT_KEY]["run"])
        _require_same_model(model, saved.weights, source, may_lack_frozen=not is_shards)
        if state.fingerprints.vocabulary not in ("", now.vocabulary):
            raise UserError(f"the token list is not the one that {source} was trained with. {_START_ANEW}")
        model.load_state_dict(saved.weights, strict=False)
    if funasr_file:
        with distributed.together():
            takeover.move_originals(folder)
    if not is_ours:
        # Rank and save what came from outside first, so that this folder stands on its own.
        state = replace(state, due=replace(state.due, validation=True, save=True), hooks={}, start_scores={})
    log.info(f"resuming from {source}: {state.progress.epoch} epochs and {state.progress.step} steps are done")
    return Start(_adapted(state, now, slices), saved)


_START_ANEW = "To start from its weights, choose a new output_dir and set init_param."


def _newest_whole(folder: RunFolder, *, prune: bool) -> Path:
    for number, point in enumerate(folder.ledger.resume):
        path = folder.locate(f"{SHARDS}/{point.tag}")
        damage = next(filter(None, distributed.gather(_damage(path, point))), None)
        if damage is None:
            if number and prune:  # or the next save would keep the damaged one, and drop this
                with distributed.together():
                    if distributed.is_master():
                        folder.commit(folder.draft().with_resume_points(number))
                folder.ledger = distributed.from_master(folder.ledger)
            return path
        log.warning(f"{path} is damaged ({damage}); trying the checkpoint before it")
    raise UserError(
        f"no checkpoint in {folder.path / SHARDS} is whole. To carry on from the weights alone, choose a new "
        f"output_dir and set train_conf.resume={folder.path / NEWEST}"
    )


def _damage(path: Path, point: ResumePoint) -> str | None:
    """Each rank checks its share of the files, against the checksums that torch writes into them."""
    for name, size in sorted(point.files.items())[distributed.rank() :: distributed.world_size()]:
        try:
            if (path / name).stat().st_size != size:
                return f"{name} has the wrong size"
            with zipfile.ZipFile(path / name) as archive:
                if archive.testzip() is not None:
                    return f"{name} fails its checksum"
        except (OSError, zipfile.BadZipFile, zlib.error, ValueError, NotImplementedError, EOFError) as error:
            return f"{name}: {one_line(error)}"
    return None


def _outside_source(resume: bool | str) -> Path | None:
    if isinstance(resume, bool):
        return None
    if "://" in resume:
        with distributed.together():
            return _download(resume)
    path = Path(resume).expanduser()
    if not path.exists():
        raise UserError(f"train_conf.resume: not found: {path}")
    if (path / LEDGER).exists():
        return _newest_whole(RunFolder(path), prune=False)
    return path / NEWEST if (path / NEWEST).exists() else path


def _download(url: str) -> Path:
    name = Path(urlparse(url).path).name
    digest = re.search(r"-([a-f0-9]{8,})\.", name)
    if not url.startswith("https://") or digest is None:
        raise UserError(
            f"train_conf.resume={url}: a URL must be https, and its file name must hold the first 8 or more "
            "digits of the file's SHA-256, as in model-1a2b3c4d.pt"
        )
    path = Path(torch.hub.get_dir()) / "checkpoints" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            try:
                torch.hub.download_url_to_file(url, str(path), digest[1], progress=False)
            except (OSError, RuntimeError) as error:
                raise UserError(f"train_conf.resume: cannot download {url}: {one_line(error)}") from error
    return path


def _require_same_model(model: nn.Module, saved: Weights, source: Path, *, may_lack_frozen: bool) -> None:
    ours = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}
    changes = [f"{name} is gone" for name in saved if name not in ours and isinstance(saved[name], torch.Tensor)]
    for name, tensor in ours.items():
        if name not in saved:
            changes += [] if may_lack_frozen and not tensor.requires_grad else [f"{name} is new"]
        elif saved[name].shape != tensor.shape:
            changes.append(f"{name} was {tuple(saved[name].shape)} and is now {tuple(tensor.shape)}")
    if changes:
        raise UserError(
            f"the model is not the one in {source}: {changes[0]} ({len(changes)} tensors differ). {_START_ANEW}"
        )


def _adapted(state: RunState, now: Fingerprints, slices: int) -> RunState:
    then, progress = state.fingerprints, state.progress
    if then.plan != now.plan:
        if then.plan:
            restart = f"; epoch {progress.epoch + 1} starts its data slice again" if progress.batches_done else ""
            log.warning(f"the training data, the batching or the seed has changed since the checkpoint{restart}")
        if not state.due.epoch_end:
            progress = replace(progress, data_slice=min(progress.data_slice, slices - 1), batches_done=0)
            due = Due(state.due.validation, state.due.save)
            state = replace(state, progress=progress, due=due, slice_totals=Totals())
    if then.validation not in ("", now.validation):
        log.warning(
            "the validation set has changed since the checkpoint, so ranking and early stopping begin anew. "
            "Earlier model.pt.ep* files stay, but are no longer averaged or pruned."
        )
        state = replace(state, plateau=Plateau(), start_scores={})
    return replace(state, fingerprints=now)
