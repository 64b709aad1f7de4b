"""A replacement for FunASR's `Trainer` class, for users with their own train.py. It uses the same engine and loop.

It iterates over the caller's loaders, so the result depends on the number of ranks, and resuming is not exact.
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
from ds_train.utils.signals import exit_code

__all__ = ["Trainer", "average_checkpoints"]

_HAS_FUNASR = importlib.util.find_spec("funasr") is not None
if _HAS_FUNASR:
    # Importing this gives the caller's datasets speed perturbation without sox.
    import ds_train.backends.funasr.data.audio  # noqa: F401

_IGNORED_KEYWORDS = ("device", "rank", "world_size")  # the trainer detects these itself

_open_trainers: list["Trainer"] = []


class Trainer:
    """A replacement for FunASR's `Trainer` in a user's own train.py, with the same methods and arguments.

    The engine starts on the first call that is given the optimizer, and later calls ignore `model`, `optim` and
    `scheduler`. `scaler` is always ignored, because the engine scales the loss. See docs/migrating.md.

    Args:
        local_rank: Only stored, for scripts that read it. The device is detected.
        use_ddp: Only stored. Gradients are always averaged over the ranks.
        use_fsdp: Use ZeRO stage 3 if no DeepSpeed JSON is given.
        use_fp16: Train in fp16, with dynamic loss scaling.
        output_dir: The folder for checkpoints, logs and metrics.
        keep_freed_memory: Speed up training on CPU, by permanently changing this process's memory allocator.
        **train_conf: Any setting of `train_conf` in docs/settings.md.

    Raises:
        UserError: A setting is invalid, or asks for error rates, which need a recipe.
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
        """Start the engine, and load the output folder's checkpoint if it has one. All ranks must call it.

        This sets `start_epoch`, `start_data_split_i` and `start_step`, from which the caller's loop should continue.

        Args:
            model: The model, plain or wrapped in DDP.
            optim: The optimizer.
            scheduler: The learning rate scheduler, if any.
            scaler: Ignored.

        Raises:
            UserError: The checkpoint does not fit the model, or the engine cannot run the optimizer.
        """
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
        """Train on one data slice, and validate and save at the configured intervals. All ranks must call it.

        This sets `train_loss_avg` and `train_acc_avg`.

        Args:
            model: The model, plain or wrapped in DDP.
            optim: The optimizer.
            scheduler: The learning rate scheduler, if any.
            scaler: Ignored.
            dataloader_train: This rank's training batches, each a dict of the model's arguments.
            dataloader_val: This rank's validation batches.
            epoch: The epoch's number, from 0.
            writer: Ignored. The trainer writes its own TensorBoard files.
            **kwargs: `data_split_i` is the slice's number, `data_split_num` the number of slices, and `start_step` the
                number of batches that the loader has already skipped.

        Raises:
            SystemExit: A signal stopped the run. A checkpoint is saved first.
        """
        trainer = self._open(model, optim, scheduler)
        state = trainer.state
        data_slice = kwargs.get("data_split_i", 0)
        batches_done = kwargs.get("start_step", 0)
        if dataloader_val is not None:
            trainer.validator.caller_loader = dataloader_val

        # The caller's loop decides the epoch and the data slice.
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
        """Run validation, and set `val_loss_avg` and `val_acc_avg`. All ranks must call it.

        Args:
            model: Ignored. The model that started the engine is used.
            dataloader_val: This rank's validation batches.
            epoch: Ignored.
            writer: Ignored. The trainer writes its own TensorBoard files.
            **kwargs: Ignored.

        Raises:
            UserError: Neither `resume_checkpoint` nor `train_epoch` has started the engine yet.
            SystemExit: A signal stopped the run. A checkpoint is saved first.
        """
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
        """Save a checkpoint, and validate first if this step has no scores yet. All ranks must call it.

        Args:
            epoch: The number of finished epochs.
            step: The batches done in the current epoch. Without it, this call also ends the epoch.
            model: The model, plain or wrapped in DDP.
            optim: The optimizer.
            scheduler: The learning rate scheduler, if any.
            scaler: Ignored.
            step_in_epoch: If given with `step`, it is stored in its place.
            **kwargs: Ignored.

        Raises:
            SystemExit: A signal stopped the run during validation. A checkpoint is saved first.
        """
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
        """Log the caller's own values, if `batch_idx + 1` is a multiple of `log_interval`.

        `train_epoch` logs its own steps, so a script needs this only for extra lines. The arguments are those of
        FunASR's method. `loss`, `lr`, `stats` and `speed_stats` also go to `writer`, if that is given.
        """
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
        """Close the engine, and leave the model a plain module with the last step's weights. All ranks must call it.

        Args:
            writer: A TensorBoard writer to close as well.
        """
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
        """Close the trainer and raise SystemExit if a signal has stopped the run."""
        if trainer.signal:
            self.close()
            distributed.all_arrive(60)  # a launcher kills the other ranks as soon as one exits with this code
            raise SystemExit(exit_code(trainer.signal))

    def _open(self, model: Any, optim: Any = None, scheduler: Any = None) -> loop.Trainer:
        """Return the underlying trainer. The first call runs start-up, and needs the optimizer."""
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
    """Average a run's best checkpoints into `model.pt.avg{last_n}`. Call it on one rank only.

    Args:
        output_dir: The run's output folder.
        last_n: How many of the best checkpoints to average.
        **kwargs: Ignored.

    Returns:
        The path of the new file.

    Raises:
        UserError: The folder has no checkpoints to average.
    """
    folder = Path(output_dir)
    is_in_use = any(Path(trainer.output_dir).resolve() == folder.resolve() for trainer in _open_trainers)
    average = average_folder(folder, last_n, is_in_use=is_in_use)
    return str(folder / average.name)


def _parse_arguments(output_dir: str | Path, use_fsdp: bool, use_fp16: bool, keywords: dict[str, Any]) -> Settings:
    """Convert the arguments of `Trainer` to `Settings`.

    Raise a UserError if a setting is invalid, or needs decoding (as WER and CER do), which this trainer cannot do.
    """
    train_conf = {key: value for key, value in keywords.items() if key not in _IGNORED_KEYWORDS}
    # False is only the default, so it is left unset. Otherwise it would be reported as a conflict with a JSON.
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
    """Return two sequences of `Pass`, which change how FunASR's layers compute: required ones, and ones for speed.

    Both are empty if FunASR is not installed. The passes leave other models unchanged.
    """
    if not _HAS_FUNASR:
        return (), ()
    from ds_train.backends.funasr.passes import FAST_PASSES, PASSES

    return PASSES, FAST_PASSES


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the model without its DDP wrapper, and turn off that wrapper's gradient reduction.

    Raise a UserError if any of the model's modules is wrapped in FSDP.
    """
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise UserError("the model is wrapped in FSDP. Pass the plain model, with use_fsdp=True for ZeRO stage 3.")
    if isinstance(model, DistributedDataParallel):
        torch_internals.stop_reducing_gradients(model)  # the engine reduces them
        return model.module
    return model


def _set_epoch(loader: Any, epoch: int) -> None:
    """Call `set_epoch` on the loader's sampler and batch sampler, if they have it."""
    for attribute in ("batch_sampler", "sampler"):
        sampler = getattr(loader, attribute, None)
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
