"""Decides what `train_conf.fast` means for a job: which faster layers it gets, and whether bf16 would be a gain."""

from contextlib import suppress
from dataclasses import replace
from itertools import compress
from statistics import fmean

from torch import nn

from ds_train import distributed
from ds_train.engine import runtime
from ds_train.model.fast_layers import FAST_LAYERS
from ds_train.model.passes import Pass
from ds_train.resume.finding import folder_to_resume
from ds_train.startup.graphs import stacks_to_replay
from ds_train.startup.job import Job
from ds_train.utils.errors import UserError

_NARROWEST_FOR_BF16 = 256  # in narrower layers, the casts cost more than bf16 saves
# A batch's frames times the weights of an average linear layer. Below this, a fast GPU waits for the host's launches.
_LEAST_WORK_FOR_BF16 = 2e10


def as_the_run_began(job: Job) -> Job:
    """Return the job with the defaults for speed of the run that it resumes, if any. All ranks must call it.

    For a run that began before faster layers were the default, an unset `train_conf.fast` means false.
    """
    settings = job.settings
    with distributed.together():
        ledger = folder_to_resume(settings.output_dir, settings.train_conf.resume).ledger
    if distributed.from_master(ledger.fast_by_default or not ledger.resume):
        return job
    job = replace(job, fast_by_default=False)
    if settings.train_conf.fast is not None:
        return job
    train_conf = settings.train_conf.model_copy(update={"fast": False})
    record = job.record and job.record.model_copy(update={"values": job.record.values | {"train_conf.fast": "false"}})
    return replace(job, settings=settings.model_copy(update={"train_conf": train_conf}), record=record)


def passes_for_speed(job: Job) -> list[Pass]:
    """Return the passes that `train_conf.fast` chooses: none, those that change only rounding, or all."""
    fast = job.settings.train_conf.fast
    if fast is False:
        return []
    return [*job.fast_passes, *(FAST_LAYERS if fast else ())]


def why_bf16_is_slower(job: Job) -> str:
    """Return why bf16 autocast would slow this job down on a device that has bf16, or "" if it would not.

    This is a rule and not a timing, so that the same command always gives the same weights.
    """
    layers = [layer for layer in job.model.modules() if isinstance(layer, nn.Linear)]
    if not (layers and job.fast_by_default):  # a run from before this rule keeps its precision
        return ""
    sizes = [layer.in_features * layer.out_features for layer in layers]
    if runtime.is_cpu():
        is_wide = [min(layer.in_features, layer.out_features) >= _NARROWEST_FOR_BF16 for layer in layers]
        return "" if 2 * sum(compress(sizes, is_wide)) > sum(sizes) else "this model's layers are too narrow to gain"

    # Graphs and compiling do not count, because a resumed run may turn them on or off, and must keep its precision.
    conf = job.settings.dataset_conf
    counts_frames = job.data is not None and conf.batch_type != "example" and conf.batch_size != "auto"
    if counts_frames and int(conf.batch_size) * fmean(sizes) < _LEAST_WORK_FOR_BF16:
        return "with batches this small, its casts would cost a GPU more than it saves"
    return ""


def untried_speed_up(job: Job) -> str:
    """Return the switch in `train_conf` that is off and is most likely to make the job's steps faster, or ""."""
    conf = job.settings.train_conf
    if not (conf.cuda_graphs or conf.compile):
        with suppress(UserError):
            if stacks_to_replay(job):
                return "cuda_graphs"
    if not conf.fast:
        return "fast"
    can_compile = not runtime.is_cpu() and job.engine_config.stage < 3
    return "compile" if can_compile and not (conf.cuda_graphs or conf.compile) else ""
