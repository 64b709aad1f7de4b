"""Implements `dataset_conf.batch_size=auto`: finds the largest batch size that fits in memory on every rank."""

import math
import socket
from dataclasses import replace

import numpy as np
import psutil

from ds_train import distributed
from ds_train.data.plan import StockPlanner
from ds_train.engine import runtime
from ds_train.engine.optim.from_config import overridden_by_json
from ds_train.model.precision import Precision
from ds_train.resume.finding import folder_to_resume
from ds_train.startup.job import Job
from ds_train.startup.precision import confirm_precision
from ds_train.startup.probe import IF_ONE_DOES_NOT_FIT, MemoryProbe
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

_SHARE_OF_THE_HOST_FOR_ACTIVATIONS = 1 / 3  # backward, the loader and the allocator need the rest


def with_batch_size_chosen(job: Job, precision: Precision) -> tuple[Job, Precision]:
    """Return the job with a number in place of `batch_size=auto`, and the precision that the model can run in.

    A resumed run keeps its first number, because another would change its batches. All ranks must call it.
    """
    assert job.data is not None
    conf = job.settings.dataset_conf
    with distributed.together():
        ledger = folder_to_resume(job.settings.output_dir, job.settings.train_conf.resume).ledger
    batch_size = distributed.from_master(ledger.auto_batch_size.get(conf.batch_type))
    if batch_size:
        log.info(f"dataset_conf.batch_size=auto stays {batch_size}, as at the run's first start")
    else:
        batch_size, precision = _search_on_all_ranks(job, precision)
        log.info(f"dataset_conf.batch_size=auto is {batch_size}: the largest that fits in memory, less a margin")

    conf = conf.model_copy(update={"batch_size": batch_size})
    settings = job.settings.model_copy(update={"dataset_conf": conf})
    assert isinstance(job.data.planner, StockPlanner)
    data = replace(job.data, planner=replace(job.data.planner, settings=conf))
    return replace(job, settings=settings, data=data, auto_batch_size={conf.batch_type: batch_size}), precision


def _search_on_all_ranks(job: Job, precision: Precision) -> tuple[int, Precision]:
    """Return the largest batch size that fits on every rank, less a safety margin, and the confirmed precision.

    The longest items are tried, because attention makes them the most expensive way to fill a batch. All ranks must
    call it.
    """
    assert job.data is not None
    lengths = job.data.training.source_len
    ids = job.data.training.usable_ids()
    ids = ids[np.argsort(-lengths[ids], kind="stable")]
    batches_in_a_step = distributed.world_size() * job.engine_config.accum_grad
    ids = ids[: max(1, len(ids) // batches_in_a_step)]  # so that every rank still gets its batches
    longest = int(lengths[ids[0]])
    probe = MemoryProbe(job, overridden_by_json(job.optimization, job.engine_config, total_steps=1))

    def probe_longest_item(precision: Precision) -> None:
        probe.require_room_for_state(precision)
        if not probe.fits(ids[:1], precision):
            raise UserError(f"out of memory on the longest utterance alone ({longest} frames). {IF_ONE_DOES_NOT_FIT}")

    precision = confirm_precision(precision, probe_longest_item)
    probe.activation_limit = _activation_limit(probe.footprint(precision).in_step)
    with distributed.together():
        count = 1
        while count < len(ids) and probe.fits(ids[: 2 * count], precision):
            count = min(2 * count, len(ids))
        count = probe.count_that_fits(ids[: 2 * count], precision, fitting=count)
    return probe.batch_size_for(min(distributed.all_gather_object(count)), longest), precision


def _activation_limit(state_bytes: float) -> float:
    """Return how many bytes of activations the batch size search may use on CPU, or infinity on a GPU.

    A GPU raises an error when it is full, but a host kills the process. All ranks must call it.
    """
    if not runtime.is_cpu():
        return math.inf
    ranks_here = distributed.all_gather_object(socket.gethostname()).count(socket.gethostname())
    free = psutil.virtual_memory().available / ranks_here
    return (free - state_bytes) * _SHARE_OF_THE_HOST_FOR_ACTIVATIONS
