"""Finds an undamaged checkpoint, in an output folder or where `train_conf.resume` points."""

import re
from pathlib import Path
from urllib.parse import urlparse

import torch
from filelock import FileLock

from ds_train import distributed
from ds_train.checkpoint import damage
from ds_train.checkpoint.folder import NEWEST, RunFolder, has_ledger
from ds_train.checkpoint.ledger import SHARDS, ResumePoint
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import log

_DIGEST_IN_NAME = re.compile(r"-([a-f0-9]{8,})\.")


def newest_intact_checkpoint(folder: RunFolder, *, drop_damaged: bool) -> Path:
    """Return the path of the run's newest undamaged sharded checkpoint, or raise a UserError.

    With `drop_damaged`, newer damaged ones are removed from the ledger. All ranks must call it.
    """
    for number, point in enumerate(folder.ledger.resume):
        path = folder.locate(f"{SHARDS}/{point.tag}")
        problem = _damage_on_any_rank(path, point)
        if problem:
            log.warning(f"{path} is damaged ({problem}); trying the checkpoint before it")
            continue
        if number > 0 and drop_damaged:
            _drop_newest(folder, count=number)  # or the next save would keep a damaged one and delete this one
        return path
    raise UserError(
        f"no checkpoint in {folder.path / SHARDS} is whole. To carry on from the weights alone, choose a new "
        f"output_dir and set train_conf.resume={folder.path / NEWEST}"
    )


def named_checkpoint(name: str) -> Path:
    """Return the path of the checkpoint that `train_conf.resume` names, downloading it if needed.

    `name` is a URL, a file, a sharded checkpoint, or an output folder of ds_train or FunASR. All ranks must call it.
    """
    if "://" in name:
        with distributed.together():
            return _download(name)
    path = Path(name).expanduser()
    if not path.exists():
        raise UserError(f"train_conf.resume: not found: {path}")
    if has_ledger(path):
        return newest_intact_checkpoint(RunFolder(path), drop_damaged=False)
    if (path / NEWEST).exists():
        return path / NEWEST
    return path


def folder_to_resume(output_dir: Path, resume: object) -> RunFolder:
    """Return the output folder, or the run that `resume` (`train_conf.resume`) names by path.

    The output folder's own checkpoint comes first, if there is one. A new run gets the output folder.
    """
    own = RunFolder(output_dir)
    if own.ledger.resume or not isinstance(resume, str):
        return own
    source = Path(resume).expanduser()
    folder = next(filter(has_ledger, [source, *source.parents[:2]]), None)
    return RunFolder(folder) if folder else own


def _damage_on_any_rank(path: Path, point: ResumePoint) -> str | None:
    """Return what is wrong with a checkpoint's shards, or None.

    Each rank checks a share of the files. All ranks must call it.
    """
    share = sorted(point.files.items())[distributed.rank() :: distributed.world_size()]
    found = distributed.all_gather_object(damage.check_shards(path, share))
    return next(filter(None, found), None)


def _drop_newest(folder: RunFolder, count: int) -> None:
    """Remove the newest `count` sharded checkpoints from the ledger, and mark them for deletion.

    All ranks must call it.
    """
    with distributed.together():
        if distributed.is_master():
            folder.commit(folder.draft().with_resume_points(count))
    folder.ledger = distributed.from_master(folder.ledger)


def _download(url: str) -> Path:
    """Return a checkpoint's path in torch's hub cache, first downloading it over https if it is not there.

    A download is checked against the hash in its file name.
    """
    name = Path(urlparse(url).path).name
    digest = _DIGEST_IN_NAME.search(name)
    if not url.startswith("https://") or digest is None:
        raise UserError(
            f"train_conf.resume={url}: a URL must be https, and its file name must hold the first 8 or more "
            "digits of the file's SHA-256, as in model-1a2b3c4d.pt"
        )

    path = Path(torch.hub.get_dir()) / "checkpoints" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):  # the ranks of a node share one download
        if not path.exists():
            try:
                torch.hub.download_url_to_file(url, str(path), digest[1], progress=False)
            except (OSError, RuntimeError) as error:
                raise UserError(f"train_conf.resume: cannot download {url}: {one_line(error)}") from error
    return path
