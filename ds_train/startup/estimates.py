"""Estimates the disk space and the memory that a run will need, for `ds-train check`."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from ds_train.checkpoint.folder import NEWEST
from ds_train.checkpoint.ledger import KEPT_RESUME_POINTS, SHARDS
from ds_train.metrics.memory import size
from ds_train.model.memory import FP32_BYTES, estimate_state
from ds_train.model.parameters import count_parameters, count_trained_parameters
from ds_train.model.precision import Precision
from ds_train.startup.job import PlannedJob
from ds_train.utils.log import log
from ds_train.utils.text import counted

_OTHER_WEIGHT_FILES = 6  # model.pt, the best and the average, and the three files of a save in progress
_SHARDED_TENSORS_PER_PARAMETER = 3  # the fp32 master weight, and Adam's two moments


def check_disk(job: PlannedJob) -> Iterator[str]:
    """Log how much disk space the checkpoints will need, and yield a message if that is more than is free."""
    weight_file = FP32_BYTES * count_parameters(job.model)
    optimizer_state = _SHARDED_TENSORS_PER_PARAMETER * FP32_BYTES * count_trained_parameters(job.model)
    kept = _checkpoints_kept(job)
    needed = (kept + _OTHER_WEIGHT_FILES) * weight_file + (KEPT_RESUME_POINTS + 1) * (weight_file + optimizer_state)

    output_dir = job.settings.output_dir.resolve()
    free = _free_bytes(output_dir)
    earlier_files = [*output_dir.glob(f"{NEWEST}*"), *output_dir.glob(f"{SHARDS}/*/*")]
    already_used = sum(path.stat().st_size for path in earlier_files)
    log.info(f"disk: up to {size(needed)} needed for {counted(kept, 'checkpoint')}, {size(free)} free")
    if needed > free + already_used:
        yield f"the checkpoints need {size(needed)}, and {size(free)} are free. Lower train_conf.keep_nbest_models."


def print_memory(job: PlannedJob, precision: Precision) -> None:
    """Log the memory per rank that the weights, gradients and optimizer need at each ZeRO stage."""
    log.info("memory per rank for weights, gradients and Adam's state, without activations:")
    for stage in range(4):
        cells = []
        for ranks in (1, 2, 8):
            state = estimate_state(job.model, precision, stage=stage, ranks=ranks, offloads=job.engine_config.offloads)
            cells.append(f"{size(state.total):>9} on {ranks}")
        log.info(f"  stage {stage}: {', '.join(cells)} ranks")


def _checkpoints_kept(job: PlannedJob) -> int:
    """Return the most `model.pt.ep*` files that the run will keep at one time."""
    train_conf = job.settings.train_conf
    assert job.loaders.training is not None
    saves_per_epoch = 1
    if train_conf.save_checkpoint_interval > 0:
        batches_per_rank = job.loaders.training.steps_per_epoch * job.engine_config.accum_grad
        saves_per_epoch += batches_per_rank // train_conf.save_checkpoint_interval
    saves = train_conf.total_epochs(job.loaders.training.steps_per_epoch) * saves_per_epoch
    if train_conf.keep_nbest_models <= 0:
        return saves
    return min(saves, train_conf.keep_nbest_models + 1)  # the newest is kept too


def _free_bytes(folder: Path) -> int:
    """Return the free space on the disk that holds this folder. The folder need not exist yet."""
    while not folder.exists():
        folder = folder.parent
    return shutil.disk_usage(folder).free
