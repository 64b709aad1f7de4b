"""Creates the hooks of a run."""

from collections.abc import Sequence

from ds_train import distributed
from ds_train.config.field_types import DEFAULT_SET
from ds_train.hooks.base import Hook, hook_from_recipe
from ds_train.hooks.console import Console, EpochSummary
from ds_train.hooks.metrics_csv import MetricsCsv
from ds_train.hooks.metrics_jsonl import MetricsJsonl
from ds_train.hooks.report import Report
from ds_train.hooks.resources import Memory, Profile, Timing
from ds_train.hooks.tensorboard import TensorBoard
from ds_train.hooks.wandb import WeightsAndBiases
from ds_train.startup.job import Job
from ds_train.startup.speed import untried_speed_up


def make_hooks(job: Job, caller_hooks: Sequence[Hook] = ()) -> list[Hook]:
    """Return the training loop's hooks: the built-in ones, then the recipe's, then the caller's.

    Hooks of equal priority run in this order. All ranks must call it.
    """
    with distributed.together():
        built_in = _built_in_hooks(job)
        from_recipe = [hook_from_recipe(entry) for entry in job.settings.train_conf.hooks]
    return [*built_in, *from_recipe, *caller_hooks]


def _built_in_hooks(job: Job) -> list[Hook]:
    """Return the hooks for logs, metrics, resource use and the report, with the profiler and W&B if they are on.

    Checkpoints store each hook's state under its class name, so renaming a class needs a migration.
    """
    train_conf = job.settings.train_conf
    validation_sets = job.data.validation if job.data else {}
    hooks = [
        Console(),
        MetricsJsonl(),
        MetricsCsv(),
        TensorBoard(train_conf.tensorboard_all_ranks),
        EpochSummary(),
        Timing(job.settings, untried_speed_up(job)),
        Memory(),
        Report(last_set=[DEFAULT_SET, *validation_sets][-1]),
    ]
    if train_conf.profile:
        hooks.append(Profile())
    if train_conf.use_wandb:
        hooks.append(WeightsAndBiases(train_conf))
    return hooks
