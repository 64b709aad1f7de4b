"""FunASR's `Trainer` class, for people with their own train.py: a thin face on the same engine and loop.

It iterates the caller's loaders, so the result depends on the number of ranks, and a resume is not exact.
"""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from ds_train import distributed
from ds_train.checkpoint.averaging import average_folder
from ds_train.checkpoint.ledger import Scores, first_set
from ds_train.config.engine_config import load_engine_config
from ds_train.config.parsing import parse_settings, warn_of_unknown_keys
from ds_train.config.settings import Settings
from ds_train.data.caller_loader import steps_from
from ds_train.engine import runtime
from ds_train.engine.optim.optimizers import Optimization
from ds_train.loop import trainer as loop
from ds_train.model.passes import Pass
from ds_train.startup.job import Job
from ds_train.startup.process import start_process
from ds_train.startup.sequence import open_trainer
from ds_train.utils import torch_internals
from ds_train.utils.errors import UserError
from ds_train.utils.log import log
from ds_train.utils.signals import exit_status

__all__ = ["Trainer", "average_checkpoints"]

_HAS_FUNASR = importlib.util.find_spec("funasr") is not None
if _HAS_FUNASR:
    # Importing this gives the caller's datasets speed perturbation without sox.
    import ds_train.backends.funasr.data.audio  # noqa: F401

_KEYWORDS_THAT_WE_FIND_OUT_OURSELVES = ("device", "rank", "world_size")

_open_trainers: list["Trainer"] = []


class Trainer:
    """Takes the place of FunASR's class in a user's own train.py, with the same methods and arguments.

    The engine starts on the first call that is given the optimizer. See docs/migrating.md.
    """

    def __init__(
        self,
        local_rank: int = 0,
        use_ddp: bool = False,
        use_fsdp: bool = False,
        use_fp16: bool = False,
        output_dir: str | Path = "./",
        *,
        keep_freed_memory: bool = False,
        **train_conf: Any,
    ) -> None:
        start_process(keep_freed_memory=keep_freed_memory)
        self._settings = _parse_arguments(output_dir, use_fsdp, use_fp16, train_conf)
        self._cleanup = ExitStack()
        self._loop: loop.Trainer | None = None
        self._scores_by_step: dict[int, Scores] = {}  # of the last call of `validate_epoch`

        # Scripts read and write these, as they do on FunASR's class.
        self.local_rank = local_rank
        self.rank = distributed.rank()
        self.world_size = distributed.world_size()
        self.device = runtime.device()
        self.output_dir = str(output_dir)
        self.use_ddp = use_ddp
        self.use_fsdp = use_fsdp
        self.use_fp16 = use_fp16
        self.use_bf16 = self._settings.train_conf.use_bf16
        self.max_epoch = self._settings.train_conf.max_epoch
        self.avg_nbest_model = self._settings.train_conf.avg_nbest_model
        self.start_epoch = 0
        self.start_data_split_i = 0
        self.start_step = 0
        self.step_in_epoch = 0
        self.batch_total = 0
        self.train_loss_avg = 0.0
        self.train_acc_avg = 0.0
        self.val_loss_avg = 0.0
        self.val_acc_avg = 0.0

    def resume_checkpoint(
        self, model: Any = None, optim: Any = None, scheduler: Any = None, scaler: Any = None
    ) -> None:
        """Sets `start_epoch`, `start_data_split_i` and `start_step`. The engine scales the loss, not `scaler`."""
        progress = self._open(model, optim, scheduler).state.progress
        self.start_epoch = progress.epoch
        self.start_data_split_i = progress.data_slice
        self.start_step = progress.batches_done // self.world_size
        self.step_in_epoch = progress.step_in_epoch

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
        trainer = self._open(model, optim, scheduler)
        state = trainer.state
        data_slice = kwargs.get("data_split_i", 0)
        batches_done = kwargs.get("start_step", 0)
        if dataloader_val is not None:
            trainer.validator.caller_loader = dataloader_val

        # The caller's loop decides where the run stands.
        if epoch != state.progress.epoch:
            state.end_epoch()
        elif not batches_done:
            state.end_slice()
        state.progress = replace(state.progress, epoch=epoch, data_slice=data_slice)
        trainer.run.data_slices = kwargs.get("data_split_num", 1)
        _set_epoch(dataloader_train, epoch)

        batches_before = state.progress.step_in_epoch
        steps = steps_from(dataloader_train, trainer.engine.config.accum_grad, epoch, data_slice, batches_done)
        with trainer.watchdog.watching():
            trainer.train(steps)
        self._exit_if_stopped(trainer)

        means = state.slice_totals.means()
        self.train_loss_avg = means.get("loss", 0.0)
        self.train_acc_avg = means.get("acc", 0.0)
        self.step_in_epoch = state.progress.step_in_epoch
        self.batch_total += self.step_in_epoch - batches_before

    def validate_epoch(
        self, model: Any = None, dataloader_val: Any = None, epoch: int = 0, writer: Any = None, **kwargs: Any
    ) -> None:
        """Sets `val_loss_avg` and `val_acc_avg`. A signal saves and raises SystemExit."""
        trainer = self._open(model)
        trainer.validator.caller_loader = dataloader_val
        with trainer.watchdog.watching():
            scores = trainer.validate()
        self._exit_if_stopped(trainer)
        self._scores_by_step = {trainer.state.progress.step: scores}

        stats = {name: value for name, value in first_set(scores).items() if value is not None}
        self.val_loss_avg = stats.get("loss", math.nan)
        self.val_acc_avg = stats.get("acc", math.nan)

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
        trainer = self._open(model, optim, scheduler)
        state = trainer.state
        scores = self._scores_by_step.get(state.progress.step)
        if scores is None:
            scores = trainer.validate()
            self._exit_if_stopped(trainer)

        if step is None:
            trainer.end_epoch(scores)
            state.progress = replace(state.progress, epoch=epoch)
        else:
            state.progress = replace(state.progress, epoch=epoch, step_in_epoch=step_in_epoch or step)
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
        if (batch_idx + 1) % self._settings.train_conf.log_interval != 0:
            return
        if log_step is None:
            log_step = batch_idx
        given = {**(stats or {}), **(speed_stats or {})}
        values = {name: float(value) for name, value in given.items() if value is not None}
        log.info(
            f"{tag}, epoch: {epoch}/{self.max_epoch}, data_slice: {data_split_i}/{data_split_num}, "
            f"step_in_slice: {log_step + 1}/{batch_num_epoch}, step_in_epoch: {step_in_epoch}, "
            f"(loss_avg_rank: {float(loss):.3f}), (lr: {lr:.3e}), {values}"
        )

        if writer is not None:
            writer.add_scalar(f"rank{self.rank}_loss/{tag}", float(loss), self.batch_total)
            writer.add_scalar(f"rank{self.rank}_lr/{tag}", lr, self.batch_total)
            for name, value in values.items():
                writer.add_scalar(f"stats_rank{self.rank}_{name}/{tag}", value, self.batch_total)

    def close(self, writer: Any = None) -> None:
        """Leaves the model a plain module with the weights of the last step."""
        trainer = self._loop
        if trainer is not None:
            trainer.saver.wait()
            weights = trainer.last_weights()
            self._cleanup.close()
            trainer.engine.restore_plain_model(weights)
            _open_trainers.remove(self)
            self._loop = None
        if writer is not None:
            writer.close()

    def _exit_if_stopped(self, trainer: loop.Trainer) -> None:
        if trainer.signal:
            self.close()
            distributed.all_arrive(60)  # a launcher kills the other ranks as soon as one exits with this status
            raise SystemExit(exit_status(trainer.signal))

    def _open(self, model: Any, optim: Any = None, scheduler: Any = None) -> loop.Trainer:
        """Runs start-up on the first call."""
        if self._loop is not None:
            return self._loop
        if optim is None:
            raise UserError("the engine needs the optimizer: call resume_checkpoint or train_epoch first")

        passes, fast_passes = _funasr_passes()
        job = Job(
            model=_unwrapped(model),
            settings=self._settings,
            engine_config=load_engine_config(self._settings),
            optimization=Optimization.from_instances(optim, scheduler),
            passes=passes,
            fast_passes=fast_passes,
            weights_may_differ=True,
        )
        with ExitStack() as cleanup:
            trainer = cleanup.enter_context(open_trainer(job))
            cleanup.enter_context(trainer.running())
            self._cleanup = cleanup.pop_all()  # from here on, `close` leaves these blocks
        self._loop = trainer
        _open_trainers.append(self)
        return trainer


def average_checkpoints(output_dir: str | Path, last_n: int = 5, **kwargs: Any) -> str:
    """Averages the best `last_n` into `model.pt.avg{last_n}`, and returns its path. Call it on one rank."""
    folder = Path(output_dir)
    is_in_use = any(Path(trainer.output_dir).resolve() == folder.resolve() for trainer in _open_trainers)
    average = average_folder(folder, last_n, is_in_use=is_in_use)
    return str(folder / average.name)


def _parse_arguments(output_dir: str | Path, use_fsdp: bool, use_fp16: bool, keywords: dict[str, Any]) -> Settings:
    train_conf = {key: value for key, value in keywords.items() if key not in _KEYWORDS_THAT_WE_FIND_OUT_OURSELVES}
    # A default of False is no choice, and must not be reported as conflicting with a JSON.
    if use_fsdp:
        train_conf["use_fsdp"] = True
    if use_fp16:
        train_conf["use_fp16"] = True

    recipe = {"output_dir": output_dir, "train_conf": train_conf}
    settings = parse_settings(recipe)
    warn_of_unknown_keys(recipe)
    if settings.train_conf.decodes:
        raise UserError("error rates need the recipe: use launch/train.py, or rank by acc or loss")
    return settings


def _funasr_passes() -> tuple[Sequence[Pass], Sequence[Pass]]:
    """The caller's model is probably FunASR's. On any other, these passes find nothing to change."""
    if not _HAS_FUNASR:
        return (), ()
    from ds_train.backends.funasr.passes import FAST_PASSES, PASSES

    return PASSES, FAST_PASSES


def _unwrapped(model: nn.Module) -> nn.Module:
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise UserError("the model is wrapped in FSDP. Pass the plain model, with use_fsdp=True for ZeRO stage 3.")
    if isinstance(model, DistributedDataParallel):
        torch_internals.stop_reducing_gradients(model)  # the engine reduces them
        return model.module
    return model


def _set_epoch(loader: Any, epoch: int) -> None:
    for attribute in ("batch_sampler", "sampler"):
        sampler = getattr(loader, attribute, None)
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
