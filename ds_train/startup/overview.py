"""Prints the short summary of a run at start-up, and the warnings that follow from it."""

import os
import socket
from collections.abc import Iterator

import numpy as np
from torch import nn

from ds_train import distributed
from ds_train.config.engine_config import EngineConfig
from ds_train.config.settings import DataSettings, TrainSettings
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import advice_on_long_recordings, hours
from ds_train.data.loaders import TrainingLoader
from ds_train.data.plan import BUFFER_SAMPLERS
from ds_train.engine import devices, runtime
from ds_train.model.parameters import count_parameters
from ds_train.model.precision import Precision, is_emulated
from ds_train.speech.checks.inventory import describe_files
from ds_train.speech.dataset import SpeechDataset
from ds_train.startup.job import PlannedJob
from ds_train.startup.optimizer_check import RateForecast
from ds_train.utils import terminal
from ds_train.utils.log import log
from ds_train.utils.text import counted

_THREADS_OF_A_CORE = 2
_TOLERATED_PADDING = 0.2
_AMPLE_SORT_SIZE = 1024


def print_overview(job: PlannedJob, precision: Precision, forecast: RateForecast | None) -> None:
    """Log a table of the model, engine, data, run length and output folder, and then warnings about them.

    All ranks must call it.
    """
    rows = [("model", _describe_model(job.model)), ("engine", _describe_engine(job.engine_config, precision))]
    rows += _device_rows()
    warnings = [note for corpus in job.loaders.corpora for note in _filter_warnings(corpus)]
    warnings += _cpu_binding_warnings(job.settings.dataset_conf.num_workers)
    if is_emulated(precision.dtype, runtime.device()):
        warnings.append(f"this CPU has no instructions for {precision.name}, which makes it slower than fp32")

    training = job.loaders.training
    if training is not None:
        rows.append(("train", _describe_corpus(training.corpus, job.settings.seed)))
        rows += _file_rows(training.corpus)
        if training.corpus.hours() > 0 and job.data and job.data.pads_to_longest:
            rows.append(("padding", _describe_padding(training, job.settings.dataset_conf)))
        for name, loader in job.loaders.validation.items():
            rows.append((name, _describe_corpus(loader.corpus, job.settings.seed)))
            rows += _file_rows(loader.corpus)

        steps = _describe_length(training.steps_per_epoch, job.settings.train_conf)
        if forecast and forecast.ends_in_warm_up:
            warnings.append(forecast.text)
        elif forecast:
            steps += f"; {forecast.text}"
        rows.append(("steps", steps))
        if not job.loaders.validation:
            advice = ""
            if _is_speech(training.corpus):
                advice = ". To hold some of the training data out, add ++valid_data_set_list=auto."
            warnings.append(f"there is no validation set, so the newest checkpoints count as the best{advice}")
    rows.append(("output", _describe_output(job)))

    log.info(terminal.table([list(row) for row in rows], justify="left"))
    for warning in warnings:
        log.warning(warning)


def _describe_model(model: nn.Module) -> str:
    """Return a line with the model's class, its parameter count and how much of it is frozen."""
    text = f"{type(model).__name__}, {_short_count(count_parameters(model))} parameters"
    frozen_sizes = [parameter.numel() for parameter in model.parameters() if not parameter.requires_grad]
    if frozen_sizes:
        text += f"; {counted(len(frozen_sizes), 'tensor')} frozen ({_short_count(sum(frozen_sizes))} parameters)"
    return text


def _describe_engine(config: EngineConfig, precision: Precision) -> str:
    """Return a line with the number of ranks, the device, the ZeRO stage, the precision and `accum_grad`."""
    ranks = counted(distributed.world_size(), "rank")
    stage = f"ZeRO stage {config.stage}"
    if config.offloads:
        stage += " with offload"
    return f"{ranks} on {runtime.device().type}, {stage}, {precision.name}, accum_grad {config.accum_grad}"


def _device_rows() -> list[tuple[str, str]]:
    """Return a table row for each rank, with its accelerator and host, or none on CPU. All ranks must call it."""
    own = f"{devices.describe(runtime.device())} on {socket.gethostname()}"
    by_rank = distributed.all_gather_object(own)
    if runtime.is_cpu():
        return []
    return [(f"rank {rank}", text) for rank, text in enumerate(by_rank)]


def _cpu_binding_warnings(workers: int) -> list[str]:
    """Return a list with one warning if Open MPI has bound this rank and its loader workers to one core, or []."""
    cores = len(distributed.usable_cores())
    is_bound_by_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ and cores <= _THREADS_OF_A_CORE < (os.cpu_count() or 1)
    if workers and is_bound_by_mpi:
        return ["Open MPI has bound each rank, with its loader workers, to one core. Give mpirun --bind-to none."]
    return []


def _describe_corpus(corpus: Corpus, seed: int) -> str:
    """Return a line with the corpus's size, its slices, and the items per epoch if repeat factors change that."""
    total_hours = corpus.hours()
    if total_hours > 0:
        text = f"{corpus.size:,} utterances, {total_hours:.2f} hours"
    else:
        text = f"{corpus.size:,} items"
    if corpus.slices > 1:
        text += f", in {corpus.slices} slices"
    shown = sum(len(corpus.slice_ids(seed, 0, data_slice)) for data_slice in range(corpus.slices))
    if shown != corpus.size:
        text += f"; {shown:,} shown per epoch"
    return text


def _is_speech(corpus: Corpus) -> bool:
    """Return whether the corpus was read from a recipe's manifests, and is not a caller's own dataset."""
    return isinstance(corpus.datasets[0], SpeechDataset)


def _file_rows(corpus: Corpus) -> list[tuple[str, str]]:
    """Return a list with one table row that names a speech corpus's files, or [] for other data."""
    datasets = [dataset for dataset in corpus.datasets if isinstance(dataset, SpeechDataset)]
    return [("", f"from {describe_files(datasets)}")] if datasets else []


def _describe_length(steps_per_epoch: int, settings: TrainSettings) -> str:
    """Return a line with the steps per epoch and the length of the run."""
    text = f"{counted(steps_per_epoch, 'step')} per epoch"
    total_steps = settings.total_steps(steps_per_epoch)
    if total_steps == settings.max_steps:
        return f"{text}, {total_steps:,} steps in all"
    return f"{text}, {counted(settings.epoch_limit, 'epoch')}"


def _describe_padding(training: TrainingLoader, settings: DataSettings) -> str:
    """Return a line with the share of padding in the first epoch's batches, and advice if sorting would lower it."""
    lengths = training.corpus.source_len
    frames = sum(plan.per_batch(np.add, lengths).sum() for plan in training.first_epoch_plans)
    padded = sum(plan.per_batch(np.maximum, lengths) @ plan.batch_sizes for plan in training.first_epoch_plans)
    share = 1 - frames / padded
    text = f"{share:.0%} of the batches' frames"
    could_sort_more = settings.batch_sampler in BUFFER_SAMPLERS and settings.sort_size < _AMPLE_SORT_SIZE
    if share > _TOLERATED_PADDING and could_sort_more and settings.batch_type != "example":
        text += f"; dataset_conf.sort_size={_AMPLE_SORT_SIZE} would cut that"
    return text


def _describe_output(job: PlannedJob) -> str:
    """Return a line with the output folder and the files that are copied into it.

    Users share this folder, so they should know what is in it besides the weights.
    """
    text = str(job.settings.output_dir)
    if not job.assets:
        return text
    entries = []
    for name in job.assets:
        first_part, slash, _ = name.partition("/")
        entries.append(first_part + slash)
    return f"{text}, with {', '.join(dict.fromkeys(entries))}"


def _filter_warnings(corpus: Corpus) -> Iterator[str]:
    """Yield a warning for each length limit that leaves out utterances of this corpus."""
    for dataset in corpus.datasets:
        for limit in dataset.filters:
            yield (
                f"{dataset.name}: {len(limit.rows):,} of {len(dataset.source_len):,} utterances "
                f"({hours(dataset.source_len[limit.rows]):.2f} hours) are left out: {limit.reason}"
                + advice_on_long_recordings(dataset, limit.rows)
            )


def _short_count(number: int) -> str:
    """Format a parameter count, in millions if it is large."""
    if number < 100_000:
        return f"{number:,}"
    return f"{number / 1e6:,.2f}M"
