"""Train any module that returns `(loss, stats, weight)` on any dataset."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from ds_train import distributed, log
from ds_train.build import open_trainer
from ds_train.config.recipe import parse_settings, warn_of_unknown_keys
from ds_train.config.settings import DEFAULT_SET
from ds_train.config.zero import load_engine_config
from ds_train.data.corpus import Corpus
from ds_train.data.plan import ESPNET_SAMPLER, Planner
from ds_train.data.torch_dataset import TorchDataset
from ds_train.engine import runtime
from ds_train.engine.optimizers import Optimization, fused
from ds_train.errors import UserError
from ds_train.hooks.base import Hook
from ds_train.hooks.events import RunResult
from ds_train.loop.job import Data, Job
from ds_train.loop.stopping import launchers


def train(
    model: nn.Module,
    train_set: Any,
    valid_set: Any = None,
    *,
    output_dir: str | Path,
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
    batch_size: int = 32,
    batch_type: str = "example",
    collate_fn: Callable[[list[Any]], Mapping[str, Any]] = default_collate,
    shuffle: bool = True,
    num_workers: int = 0,
    seed: int = 0,
    deepspeed_config: str | Path | None = None,
    hooks: Sequence[Hook] = (),
    **train_conf: Any,
) -> RunResult:
    """Train, or carry on from `output_dir`. Every rank calls this. See docs/library.md.

    The datasets are map-style, and `collate_fn` makes a dict of the model's arguments from their items.
    `valid_set` may be a dict of named sets. Other keywords are `train_conf` settings, such as `max_epoch`.
    Afterwards the model is a plain module again, with the weights of the last step.
    A signal that stops the run raises SystemExit, after the save, so that the script does not go on.
    """
    launchers()
    log.set_up()
    runtime.start()
    # A dataset's `lengths` count whatever it likes, so FunASR's limits on frames do not apply.
    sampler = "BatchSampler" if batch_type == "example" else ESPNET_SAMPLER
    batching = {
        "batch_sampler": sampler,
        "batch_type": batch_type,
        "batch_size": batch_size,
        "shuffle": shuffle,
        "num_workers": num_workers,
    }
    recipe = {"output_dir": output_dir, "seed": seed, "train_conf": train_conf, "dataset_conf": batching}
    settings = parse_settings(recipe)
    warn_of_unknown_keys(recipe)
    if batch_type != "example" and not hasattr(train_set, "lengths"):
        raise UserError(f"batch_type={batch_type} needs datasets with a `lengths` attribute")
    if settings.train_conf.decodes:
        raise UserError("error rates need a FunASR model; report your own measure in `stats`, or from a hook")
    named = valid_set if isinstance(valid_set, dict) else {} if valid_set is None else {DEFAULT_SET: valid_set}
    validation = {name: Corpus([TorchDataset(name, dataset, collate_fn)]) for name, dataset in named.items()}
    data = Data(
        Corpus([TorchDataset("train", train_set, collate_fn)]), validation, Planner(settings.dataset_conf, seed)
    )
    engine = load_engine_config(settings, str(deepspeed_config) if deepspeed_config else None)
    optimization = Optimization(optimizer or fused(torch.optim.Adam, {}), scheduler)
    distributed.synchronize_params(model)
    with open_trainer(Job(model, settings, engine, optimization, data), hooks) as trainer:
        result = trainer.fit({})
        weights = trainer.last_weights()
    trainer.engine.release(weights)
    if result.signal:
        distributed.all_arrive(60)
        raise SystemExit(128 + result.signal)
    return result
