"""FunASR's `Trainer` class, for people with their own train.py: a thin face on the same engine and loop.

It iterates the caller's loaders, so the result depends on the number of ranks, and a resume is not exact.
"""

import importlib
import importlib.util
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from ds_train import distributed
from ds_train import log as logs
from ds_train.build import open_trainer
from ds_train.checkpoint.averaging import average_folder
from ds_train.checkpoint.ledger import Scores, first_set
from ds_train.config.recipe import parse_settings, warn_of_unknown_keys
from ds_train.config.settings import DEFAULT_SET
from ds_train.config.zero import load_engine_config
from ds_train.data.caller_loader import windows_from
from ds_train.engine import runtime
from ds_train.engine.optimizers import Optimization
from ds_train.errors import UserError
from ds_train.loop import trainer as loop
from ds_train.loop.job import Job
from ds_train.loop.stopping import launchers

__all__ = ["Trainer", "average_checkpoints"]

_HAS_FUNASR = importlib.util.find_spec("funasr") is not None
if _HAS_FUNASR:
    importlib.import_module("ds_train.funasr_compat.audio")  # the caller's datasets get speed perturbation without sox

_running: list["Trainer"] = []


class Trainer:
    def __init__(
        self,
        local_rank: int = 0,
        use_ddp: bool = False,
        use_fsdp: bool = False,
        use_fp16: bool = False,
        output_dir: str | Path = "./",
        **train_conf: Any,
    ) -> None:
        launchers()
        logs.set_up()
        runtime.start()
        train_conf = {key: value for key, value in train_conf.items() if key not in ("device", "rank", "world_size")}
        given = {name: True for name, is_on in (("use_fsdp", use_fsdp), ("use_fp16", use_fp16)) if is_on}
        recipe = {"output_dir": output_dir, "train_conf": train_conf | given}
        self._settings = parse_settings(recipe)
        warn_of_unknown_keys(recipe)
        train = self._settings.train_conf
        if train.decodes:
            raise UserError("error rates need the recipe: use launch/train.py, or rank by acc or loss")
        self.local_rank, self.rank, self.world_size = local_rank, distributed.rank(), distributed.world_size()
        self.use_ddp, self.use_fsdp, self.use_fp16, self.use_bf16 = use_ddp, use_fsdp, use_fp16, train.use_bf16
        self.output_dir, self.device = str(output_dir), runtime.device()
        self.max_epoch, self.avg_nbest_model = train.max_epoch, train.avg_nbest_model
        self.start_epoch = self.start_data_split_i = self.start_step = self.step_in_epoch = self.batch_total = 0
        self.train_loss_avg = self.train_acc_avg = self.val_loss_avg = self.val_acc_avg = 0.0
        self._stack = ExitStack()
        self._loop: loop.Trainer | None = None
        self._scored: tuple[int, Scores] = (-1, {})
        self._validation_loader: Any = None

    def resume_checkpoint(
        self, model: Any = None, optim: Any = None, scheduler: Any = None, scaler: Any = None
    ) -> None:
        """Sets `start_epoch`, `start_data_split_i` and `start_step`. The engine scales the loss, not `scaler`."""
        at = self._started(model, optim, scheduler).state.progress
        self.start_epoch, self.start_data_split_i = at.epoch, at.data_slice
        self.start_step, self.step_in_epoch = at.batches_done // self.world_size, at.step_in_epoch

    def train_epoch(
        self,
        model: Any = None,
        optim: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        dataloader_train: Any = None,
        dataloader_val: Any = None,
        epoch: int = 0,
        writer: Any = None,
        **kwargs: Any,
    ) -> None:
        """One data slice, with validation and saves at their intervals. A signal saves and raises SystemExit."""
        trainer = self._started(model, optim, scheduler)
        state, data_slice, done = trainer.state, kwargs.get("data_split_i", 0), kwargs.get("start_step", 0)
        self._validation_loader = self._validation_loader if dataloader_val is None else dataloader_val
        if epoch != state.progress.epoch:
            state.end_epoch()
        elif not done:
            state.end_slice()
        state.progress = replace(state.progress, epoch=epoch, data_slice=data_slice)
        trainer.run.data_slices = kwargs.get("data_split_num", 1)
        _set_epoch(dataloader_train, epoch)
        before = state.progress.step_in_epoch
        with trainer.watchdog.watching():
            trainer.train(windows_from(dataloader_train, trainer.engine.config.accum_grad, epoch, data_slice, done))
        if trainer.signal:
            self.close()
            raise SystemExit(128 + trainer.signal)
        means = state.slice_totals.means()
        self.train_loss_avg, self.train_acc_avg = means.get("loss", 0.0), means.get("acc", 0.0)
        self.step_in_epoch = state.progress.step_in_epoch
        self.batch_total += self.step_in_epoch - before

    def validate_epoch(
        self, model: Any = None, dataloader_val: Any = None, epoch: int = 0, writer: Any = None, **kwargs: Any
    ) -> None:
        trainer = self._started(model)
        self._validation_loader = dataloader_val
        with trainer.watchdog.watching():
            scores = trainer.validate()
        self._scored = (trainer.state.progress.step, scores)
        stats = {name: value for name, value in first_set(scores).items() if value is not None}
        self.val_loss_avg, self.val_acc_avg = stats.get("loss", math.nan), stats.get("acc", math.nan)

    def save_checkpoint(
        self,
        epoch: int,
        step: int | None = None,
        model: Any = None,
        optim: Any = None,
        scheduler: Any = None,
        scaler: Any = None,
        step_in_epoch: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Without `step`, this ends the epoch: `epoch` is the number of epochs done."""
        trainer = self._started(model, optim, scheduler)
        scored_at, scores = self._scored
        scores = scores if scored_at == trainer.state.progress.step else trainer.validate()
        if step is None:
            trainer.end_epoch(scores)
        within = 0 if step is None else step_in_epoch or step
        trainer.state.progress = replace(trainer.state.progress, epoch=epoch, step_in_epoch=within)
        trainer.save(scores)
        trainer.saver.wait()

    def log(
        self,
        epoch: int = 0,
        batch_idx: int = 0,
        step_in_epoch: int = 0,
        batch_num_epoch: int = -1,
        lr: float = 0.0,
        loss: Any = 0.0,
        speed_stats: Mapping[str, Any] | None = None,
        stats: Mapping[str, Any] | None = None,
        writer: Any = None,
        tag: str = "train",
        data_split_i: int = 0,
        data_split_num: int = 1,
        log_step: int | None = None,
        **kwargs: Any,
    ) -> None:
        """A line of the caller's own, every `log_interval` batches. The loop logs its steps by itself."""
        if (batch_idx + 1) % self._settings.train_conf.log_interval:
            return
        values = {
            name: float(value) for name, value in {**(stats or {}), **(speed_stats or {})}.items() if value is not None
        }
        logs.log.info(
            f"{tag}, epoch: {epoch}/{self.max_epoch}, data_slice: {data_split_i}/{data_split_num}, step_in_slice: "
            f"{(batch_idx if log_step is None else log_step) + 1}/{batch_num_epoch}, step_in_epoch: {step_in_epoch}, "
            f"(loss_avg_rank: {float(loss):.3f}), (lr: {lr:.3e}), {values}"
        )
        curves = {f"rank{self.rank}_loss": float(loss), f"rank{self.rank}_lr": lr}
        curves |= {f"stats_rank{self.rank}_{name}": value for name, value in values.items()}
        for name, value in curves.items() if writer is not None else ():
            writer.add_scalar(f"{name}/{tag}", value, self.batch_total)

    def close(self, writer: Any = None) -> None:
        """Leaves the model a plain module with the weights of the last step."""
        if trainer := self._loop:
            trainer.saver.wait()
            weights = trainer.last_weights()
            self._stack.close()
            trainer.engine.release(weights)
            _running.remove(self)
        self._loop = None
        if writer is not None:
            writer.close()

    def _started(self, model: Any, optim: Any = None, scheduler: Any = None) -> loop.Trainer:
        if self._loop is None:
            if optim is None:
                raise UserError("the engine needs the optimizer: call resume_checkpoint or train_epoch first")
            plain = _unwrapped(model)
            if _HAS_FUNASR:
                importlib.import_module("ds_train.funasr_compat.patches").prepare_for_engine(
                    plain, fast=self._settings.train_conf.fast
                )
            distributed.synchronize_params(plain)
            job = Job(plain, self._settings, load_engine_config(self._settings), Optimization.of(optim, scheduler))
            with ExitStack() as stack:
                self._loop = trainer = stack.enter_context(open_trainer(job))
                stack.enter_context(trainer.running({}))
                self._stack = stack.pop_all()
            trainer.validator.loaders = self._validation_windows
            _running.append(self)
        return self._loop

    def _validation_windows(self) -> dict[str, Any]:
        return {} if self._validation_loader is None else {DEFAULT_SET: windows_from(self._validation_loader, 1)}


def average_checkpoints(output_dir: str | Path, last_n: int = 5, **kwargs: Any) -> str:
    """Averages the best `last_n` into `model.pt.avg{last_n}`, and returns its path. Call it on one rank."""
    path = Path(output_dir)
    owners = [trainer._loop for trainer in _running if Path(trainer.output_dir).resolve() == path.resolve()]
    return str(path / average_folder(path, last_n, is_in_use=bool(owners)).name)


def _unwrapped(model: nn.Module) -> nn.Module:
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise UserError("the model is wrapped in FSDP. Pass the plain model, with use_fsdp=True for ZeRO stage 3.")
    if isinstance(model, DistributedDataParallel):
        model._remove_autograd_hooks()  # the engine reduces the gradients
        return model.module
    return model


def _set_epoch(loader: Any, epoch: int) -> None:
    for sampler in (getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)):
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
