"""What a run will need of the disk and of memory, for `ds-train check`."""

import shutil
from collections.abc import Iterator

from ds_train.checkpoint.folder import NEWEST
from ds_train.checkpoint.ledger import KEPT_RESUME_POINTS, SHARDS
from ds_train.engine.trial import model_state_bytes
from ds_train.log import log
from ds_train.loop.job import Job
from ds_train.metrics.memory import size


def check_disk(job: Job) -> Iterator[str]:
    """Prints the estimate, and yields a problem if there is one."""
    train, feed = job.settings.train_conf, job.feeds.training
    assert feed is not None
    weights = 4 * sum(parameter.numel() for parameter in job.model.parameters())
    trained = 4 * sum(parameter.numel() for parameter in job.model.parameters() if parameter.requires_grad)
    interval = train.save_checkpoint_interval
    saves = train.max_epoch * (1 + (feed.steps_per_epoch * job.engine.accum_grad // interval if interval > 0 else 0))
    kept = min(saves, train.keep_nbest_models + 1) if train.keep_nbest_models > 0 else saves
    # Beside those: model.pt, the best and the average, and one save in the making.
    needed = (kept + 6) * weights + (KEPT_RESUME_POINTS + 1) * (weights + 3 * trained)
    output = job.settings.output_dir.resolve()
    used = sum(path.stat().st_size for path in [*output.glob(f"{NEWEST}*"), *output.glob(f"{SHARDS}/*/*")])
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
    log.info(f"disk: up to {size(needed)} needed for {kept} checkpoints, {size(free)} free")
    if needed > free + used:
        yield f"the checkpoints need {size(needed)}, and {size(free)} are free. Lower train_conf.keep_nbest_models."


def print_memory(job: Job) -> None:
    log.info("memory per rank for weights, gradients and Adam's state; activations come on top:")
    for stage in range(4):
        cells = [
            f"{size(sum(model_state_bytes(job.model, job.engine, stage, ranks))):>9} on {ranks}" for ranks in (1, 2, 8)
        ]
        log.info(f"  stage {stage}: {', '.join(cells)} ranks")
