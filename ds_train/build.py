"""From a recipe to a job, and from a job to a trainer: the one place that knows every part."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import torch

from ds_train import distributed, log
from ds_train.checkpoint.folder import RunFolder
from ds_train.config.recipe import Recipe, parse_settings, warn_of_unknown_keys
from ds_train.config.settings import Settings
from ds_train.config.zero import EngineConfig, load_engine_config
from ds_train.data.manifest import list_manifests
from ds_train.engine.deepspeed_config import check_config, check_model
from ds_train.engine.engine import Engine
from ds_train.engine.optimizers import Optimization
from ds_train.engine.tuning import tuned
from ds_train.errors import UserError
from ds_train.hooks.base import Hook, hook_from_recipe
from ds_train.hooks.console import Console, EpochSummary
from ds_train.hooks.metrics_files import MetricsCsv, MetricsJsonl
from ds_train.hooks.report import Report
from ds_train.hooks.resources import Memory, Profile, Timing
from ds_train.hooks.tensorboard import TensorBoard
from ds_train.hooks.wandb import WeightsAndBiases
from ds_train.loop import preflight
from ds_train.loop.decoding import Decoding
from ds_train.loop.job import Job
from ds_train.loop.overview import print_overview
from ds_train.loop.resuming import find_start
from ds_train.loop.state import Due
from ds_train.loop.trainer import Trainer

if TYPE_CHECKING:
    from ds_train.funasr_compat.model import Built


def job_from_recipe(recipe: Recipe, json_path: str | None) -> "tuple[Job, Built]":
    """Collective."""
    # Importing FunASR takes many seconds, so mistakes that can be found without it are found first.
    with distributed.together(), log.muted():
        early = parse_settings(recipe)
        check_config(load_engine_config(early, json_path))
        if not early.train_data_set_list:
            raise UserError("train_data_set_list is not set. Add ++train_data_set_list=<train.jsonl>.")
        for path in [*early.train_data_set_list, *early.valid_data_set_list.values()]:
            list_manifests(path)
    from ds_train.funasr_compat import job, model_folder

    warn_of_unknown_keys(recipe)
    recipe = model_folder.resolve(recipe)
    settings = parse_settings(recipe)
    _set_backend_flags(settings)
    return job.make_job(recipe, settings, load_engine_config(settings, json_path))


@contextmanager
def open_trainer(job: Job, hooks: Sequence[Hook] = ()) -> Iterator[Trainer]:
    """Collective. Takes the output folder, resumes if there is anything to resume, and starts the engine."""
    settings, train, model = job.settings, job.settings.train_conf, job.model
    with ExitStack() as stack:
        stack.callback(log.write_to, None)
        with distributed.together():
            all_hooks = [*_built_in_hooks(settings), *map(hook_from_recipe, train.hooks), *hooks]
        config, optimization = stack.enter_context(_prepared(job))
        with distributed.together():
            folder = RunFolder(settings.output_dir)
            if distributed.is_master():
                stack.enter_context(folder.locked())
        folder.ledger = distributed.from_master(folder.ledger)
        preflight.require_shared_disk(folder.path)
        start = find_start(folder, train.resume, model, job.fingerprints, job.feeds.slices)
        state = start.state
        if start.saved is None and job.starts_trained:
            state.due = Due(validation=True)
        if job.feeds.training and state.progress.epoch < train.max_epoch:
            config = preflight.try_hardest_batch(model, config, job.feeds.training, settings.dataset_conf)
        engine = Engine(model, config, optimization, start.saved)
        stack.callback(engine.release)
        del start  # it holds a whole copy of the weights
        limits = (train.decode_batch_size, train.decode_max_utterances, settings.seed)
        decoding = Decoding(job.transcriber, *limits) if job.transcriber else None
        yield Trainer(engine, folder, state, settings, job.feeds, all_hooks, decoding)


def rehearse(job: Job) -> None:
    """The checks of start-up, without touching the output folder."""
    for entry in job.settings.train_conf.hooks:
        hook_from_recipe(entry)
    with _prepared(job) as (config, _):
        if job.feeds.training:
            preflight.try_hardest_batch(job.model, config, job.feeds.training, job.settings.dataset_conf)


@contextmanager
def _prepared(job: Job) -> Iterator[tuple[EngineConfig, Optimization]]:
    with distributed.together():
        check_config(job.engine)
        check_model(job.model, job.engine)
    if len(set(distributed.gather(job.fingerprints))) > 1:
        raise UserError("the ranks do not see the same data or token list. Give every node the same files.")
    with tuned(job.model, job.engine, job.settings.train_conf) as config:
        optimization = job.optimization.overruled_by(config, job.total_steps)
        print_overview(job, config, optimization)
        yield config, optimization


def _built_in_hooks(settings: Settings) -> list[Hook]:
    train = settings.train_conf
    hooks = [Console(), MetricsJsonl(), MetricsCsv(), TensorBoard(train.tensorboard_all_ranks), EpochSummary()]
    hooks += [Timing(settings.dataset_conf.num_workers), Memory(), Report()]
    return hooks + ([Profile()] if train.profile else []) + ([WeightsAndBiases(train)] if train.use_wandb else [])


def _set_backend_flags(settings: Settings) -> None:
    torch.backends.cudnn.enabled = settings.cudnn_enabled
    torch.backends.cudnn.benchmark = settings.cudnn_benchmark
    torch.backends.cudnn.deterministic = settings.cudnn_deterministic
    torch.backends.cuda.matmul.allow_tf32 = settings.enable_tf32
