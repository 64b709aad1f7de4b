"""`ds_train.train`: trains any module that returns `(loss, stats, weight)` on any map-style dataset."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.data import default_collate

from ds_train import distributed
from ds_train.checkpoint.folder import RunFolder
from ds_train.checkpoint.ledger import StartRecord
from ds_train.config.engine_config import EngineConfig, load_engine_config
from ds_train.config.field_types import DEFAULT_SET
from ds_train.config.misnamed import refuse_misnamed_keywords
from ds_train.config.parsing import parse_settings, warn_of_unknown_keys
from ds_train.config.settings import Settings
from ds_train.data.corpus import Corpus
from ds_train.data.plan import ESPNET_SAMPLER, StockPlanner
from ds_train.data.seeds import random_state_kept
from ds_train.data.torch_dataset import TorchDataset
from ds_train.engine import runtime
from ds_train.engine.optim.optimizers import Optimization, fused_if_possible
from ds_train.hooks.base import Hook
from ds_train.hooks.events import RunResult
from ds_train.resume.first_weights import note_run_ended, record_first_weights
from ds_train.resume.record import record_settings, values_in_effect
from ds_train.startup.job import Data, Job
from ds_train.startup.process import start_process
from ds_train.startup.sequence import open_trainer
from ds_train.task import tensors_in
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.signals import exit_code

Collate = Callable[[list[Any]], Mapping[str, Any]]


def train(
    model: nn.Module,
    train_set: Any,
    valid_set: Any = None,
    *,
    output_dir: str | Path,
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
    batch_size: int | Literal["auto"] = 32,
    batch_type: str = "example",
    collate_fn: Collate = default_collate,
    shuffle: bool = True,
    num_workers: int = 0,
    seed: int = 0,
    deepspeed_config: str | Path | None = None,
    hooks: Sequence[Hook] = (),
    keep_freed_memory: bool = False,
    **train_conf: Any,
) -> RunResult:
    """Train a model, or resume its run from `output_dir`. All ranks must call it. See docs/library.md.

    Args:
        model: A module whose forward returns `(loss, stats, weight)`: the batch's mean loss, a dict of numbers to
            log, and the count that the loss is a mean over. Afterwards it is a plain module again, with the weights
            of the last step.
        train_set: A map-style dataset.
        valid_set: A map-style dataset, or a dict of them by name. Checkpoints are ranked on the first.
        output_dir: The folder for checkpoints, logs and metrics.
        optimizer: A function that makes the optimizer from a list of parameters. The default is Adam with lr=1e-3.
        scheduler: A function that makes the scheduler from the optimizer. The scheduler steps after each update.
        batch_size: The size of a batch, in the unit of `batch_type`, or "auto" for the largest that fits in memory.
        batch_type: "example" counts items. "length" counts padded length, from the dataset's `lengths` attribute.
        collate_fn: A function that makes a dict of the model's arguments from a list of items.
        shuffle: Whether to shuffle the training set in each epoch.
        num_workers: The number of data loader processes per rank.
        seed: The seed for the order of the data and the randomness in each batch, but not for the model's weights.
        deepspeed_config: The path of a DeepSpeed JSON, or the name of a shipped one such as "zero2".
        hooks: Your own hooks, which run in addition to the built-in ones.
        keep_freed_memory: Speed up training on CPU, by permanently changing this process's memory allocator.
        **train_conf: Any setting of `train_conf` in docs/settings.md, such as `max_epoch`.

    Returns:
        The run's result, with the path of the recommended checkpoint and its scores.

    Raises:
        UserError: An argument or the data is invalid, or `output_dir` holds a different run.
        RunError: The run cannot continue for another reason.
        SystemExit: A signal stopped the run. A checkpoint is saved first.
    """
    start_process(keep_freed_memory=keep_freed_memory, device=_device_chosen_for(model))
    if num_workers and any(map(_has_gpu_tensors, [train_set, *_valid_sets_by_name(valid_set).values()])):
        log.warning("the dataset holds tensors on a GPU, which loader workers cannot read, so num_workers is 0")
        num_workers = 0

    dataset_conf = {"batch_type": batch_type, "batch_size": batch_size, "shuffle": shuffle, "num_workers": num_workers}
    if batch_type != "example":
        # A dataset's `lengths` may be in any unit, and only this sampler puts no limit on them.
        dataset_conf["batch_sampler"] = ESPNET_SAMPLER
    recipe = {"output_dir": output_dir, "seed": seed, "train_conf": train_conf, "dataset_conf": dataset_conf}
    settings = parse_settings(recipe)
    refuse_misnamed_keywords(train_conf)
    warn_of_unknown_keys(recipe)
    if settings.train_conf.decodes:
        raise UserError(
            "error rates need a FunASR model. Report your own measure in `stats`, and rank by its name; "
            "a stat called cer or wer goes by model_cer or model_wer."
        )

    engine_config = load_engine_config(settings, str(deepspeed_config or ""))
    _warn_of_unused_arguments(engine_config, optimizer, scheduler)

    data = _wrap_datasets(train_set, valid_set, collate_fn, settings)
    with distributed.together():
        start = None
        if distributed.is_master():
            start = _record_start(model, settings)
    start = distributed.from_master(start)
    assert start is not None
    job = Job(
        model=model,
        settings=settings,
        data=data,
        record=record_settings(recipe, values_in_effect(recipe, settings), engine_config, data.training, start),
        engine_config=engine_config,
        optimization=Optimization(
            optimizer or fused_if_possible(torch.optim.Adam, {}),
            scheduler,
            optimizer_source="the argument `optimizer`",
            scheduler_source="the argument `scheduler`",
        ),
        weights_may_differ=True,
        has_callers_optimizer=not (engine_config.optimizer or engine_config.scheduler),
    )
    with open_trainer(job, hooks) as trainer:
        result = trainer.fit()
        weights = trainer.last_weights()
    trainer.engine.restore_plain_model(weights)
    note_run_ended(model)

    if result.signal:
        distributed.all_arrive(60)  # a launcher kills the other ranks as soon as one exits with this code
        raise SystemExit(exit_code(result.signal))
    return result


def _record_start(model: nn.Module, settings: Settings) -> StartRecord:
    """Return the `StartRecord` of a run: a new run's initial weights, or how a resumed run's model differs from them.

    The record is empty if `resume` names a checkpoint by its path. Otherwise, raise a UserError if the model is a
    differently tuned copy of the run's initial weights. Unrelated weights only get a warning here.
    """
    if isinstance(settings.train_conf.resume, str):  # that checkpoint's weights replace the model's
        return StartRecord()
    return record_first_weights(model, RunFolder(settings.output_dir))


def _device_chosen_for(model: nn.Module) -> str | None:
    """Return the name of the GPU that the caller put the model on, in a single process, and otherwise None."""
    devices = {parameter.device for parameter in model.parameters()}
    if distributed.is_alone() and len(devices) == 1 and torch.device("cpu") not in devices:
        return str(devices.pop())
    return None


def _has_gpu_tensors(dataset: Any) -> bool:
    """Return whether the dataset's first item has a tensor on a GPU. An error in loading it is reported later."""
    if runtime.is_cpu():
        return False
    with random_state_kept(runtime.device()), suppress(Exception):
        return any(not tensor.is_cpu for tensor in tensors_in(dataset[0]))
    return False


def _warn_of_unused_arguments(config: EngineConfig, optimizer: object, scheduler: object) -> None:
    """Warn if the DeepSpeed JSON overrides the caller's `optimizer` or `scheduler` argument."""
    if optimizer and config.optimizer:
        log.warning(f"optimizer {config.optimizer.name} in {config.json.name} wins over the argument `optimizer`")
    if scheduler and config.scheduler:
        log.warning(f"scheduler {config.scheduler.name} in {config.json.name} wins over the argument `scheduler`")


def _valid_sets_by_name(valid_set: Any) -> dict[str, Any]:
    """Return the `valid_set` argument as a dict by name: {} for None, and `DEFAULT_SET` names a single dataset."""
    if valid_set is None:
        return {}
    if isinstance(valid_set, dict):
        return valid_set
    return {DEFAULT_SET: valid_set}


def _wrap_datasets(train_set: Any, valid_set: Any, collate: Collate, settings: Settings) -> Data:
    """Wrap the caller's datasets as a job's `Data`, and fingerprint their items. All ranks must call it."""
    batch_type = settings.dataset_conf.batch_type
    if batch_type != "example" and not hasattr(train_set, "lengths"):
        raise UserError(f"batch_type={batch_type} needs datasets with a `lengths` attribute")

    validation = {
        name: Corpus([TorchDataset(name, dataset, collate)]) for name, dataset in _valid_sets_by_name(valid_set).items()
    }
    training = Corpus([TorchDataset("train", train_set, collate)])
    for corpus in (training, *validation.values()):
        corpus.datasets[0].add_items_to_fingerprint()
    return Data(training, validation, StockPlanner(settings.dataset_conf, settings.seed))
