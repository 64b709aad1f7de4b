"""Quick checks of the engine's config, the data and the output disk, which run before training starts."""

import time
import uuid
from pathlib import Path

from ds_train import distributed
from ds_train.engine.deepspeed_config import check_config, check_model
from ds_train.speech.checks import silence
from ds_train.speech.dataset import SpeechDataset
from ds_train.startup.job import Job, PlannedJob
from ds_train.utils.errors import UserError

_NETWORK_DISK_SECONDS = 5  # a network file system shows a new file late


def check_engine(job: Job) -> None:
    """Raise a UserError if the engine cannot run this model with this DeepSpeed config. All ranks must call it."""
    with distributed.together():
        check_config(job.engine_config)
        check_model(job.model, job.engine_config)
        if job.settings.train_conf.compile and job.engine_config.stage == 3:
            raise UserError(
                "train_conf.compile does not work at ZeRO stage 3, which gathers weights between a block's layers. "
                "Use stage 2, or leave it off."
            )


def check_data(job: PlannedJob) -> None:
    """Raise a UserError if the ranks see different data, or if the training audio is silent.

    Silent clips and empty transcripts in a validation set are only logged. All ranks must call it.
    """
    if len(set(distributed.all_gather_object(job.fingerprints))) > 1:
        raise UserError("the ranks do not see the same data or token list. Give every node the same files.")
    if job.data is None or not isinstance(job.data.training.datasets[0], SpeechDataset):
        return
    with distributed.together():
        if distributed.is_master():
            silence.check_training_data(job.data.training, job.settings.seed)
            for corpus in job.data.validation.values():
                silence.log_validation_faults(corpus)


def require_shared_disk(output_dir: Path) -> None:
    """Raise a UserError unless every rank sees rank 0's output folder. All ranks must call it."""
    ranks = ranks_that_do_not_see(output_dir)
    if ranks:
        raise UserError(
            f"rank {ranks[0]} does not see rank 0's {output_dir}. All nodes need output_dir on a shared disk."
        )


def ranks_that_do_not_see(folder: Path) -> list[int]:
    """Return the ranks that cannot see a file that rank 0 creates in this folder. All ranks must call it."""
    if distributed.world_size() == 1:
        return []
    # If this process is killed, the next start removes the marker because of its suffix.
    marker = folder / distributed.from_master(f".{uuid.uuid4().hex}.partial")
    with distributed.together():
        if distributed.is_master():
            marker.touch()

    seen_by_rank = distributed.all_gather_object(_appears(marker))
    if distributed.is_master():
        marker.unlink()
    return [rank for rank, seen in enumerate(seen_by_rank) if not seen]


def _appears(file: Path) -> bool:
    """Wait a few seconds for a marker file to become visible, and return whether it did."""
    deadline = time.monotonic() + _NETWORK_DISK_SECONDS
    # The folder is listed, because NFS caches the answer that a file does not exist.
    while file not in file.parent.glob(".*.partial"):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.2)
    return True
