"""One optimizer step on a DeepSpeed engine, the same at every stage and world size."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ds_train import distributed, torch_internals
from ds_train.checkpoint.weights import Weights
from ds_train.config.engine_config import EngineConfig
from ds_train.engine import live_weights, runtime
from ds_train.engine.deepspeed_config import deepspeed_config
from ds_train.engine.internals import set_up, stepping
from ds_train.engine.internals.partitions import Partition, find_partitions
from ds_train.engine.internals.scaling import LossScaler, UnshardedLossScaler, ZeroLossScaler
from ds_train.engine.internals.shard_writer import write_shards
from ds_train.engine.layer_order import LayerOrder
from ds_train.engine.managed_optimizer import ManagedOptimizer
from ds_train.engine.optimizers import Optimization
from ds_train.engine.saved_state import CLIENT_KEY, SavedState, WrittenShards, engine_record
from ds_train.log import quietly
from ds_train.model.emulation import emulate_if_needed
from ds_train.model.parameters import tied_names, trained_parameters
from ds_train.model.passes import applied
from ds_train.model.precision import Precision, precision_passes
from ds_train.patching import Patches
from ds_train.task import ModelOutput, map_tensors


@dataclass(frozen=True)
class Update:
    """What became of an optimizer step."""

    applied: bool  # false if it was skipped, because the gradient was not finite
    grad_norm: float  # before clipping


class Engine:
    """A model and its optimizer under DeepSpeed. The loop drives it like this:

        with engine.accumulating():
            for each batch: engine.backward(engine.forward(inputs).loss, weight, is_last=...)
        engine.step(the sum of the weights, over all ranks)

    The update follows the weighted mean of the batches' gradients, however they were split among ranks.
    After an error in a forward or a backward, the step's gradients are dropped, and the engine can go on.
    """

    def __init__(
        self,
        model: nn.Module,
        config: EngineConfig,
        precision: Precision,
        optimization: Optimization,
        saved: SavedState | None = None,
    ) -> None:
        """The model must already hold its weights: DeepSpeed would undo a later load at the first step."""
        self.model = model
        self.config = config
        self.precision = precision
        self.device = runtime.device()
        self.layer_order = LayerOrder()
        self._ties = tied_names(model)
        self._is_closed = False
        self._was_interrupted = False
        self._own_attributes = {parameter: set(vars(parameter)) for parameter in model.parameters()}
        self.loss_scaler = LossScaler()
        self._weight_unit: float | None = 1.0  # batches' weights are divided by this before backward

        self._patches = Patches()
        try:
            self._set_up_optimizer(optimization, saved)
            self._start_deepspeed()
            self._optimizer.attach(self._partitions())
            if precision.scales_loss:
                self._set_up_loss_scaling(saved)
        except BaseException:
            self._patches.close()  # a caller who is refused gets the optimizer's groups back too
            raise

    # A step

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """To be entered around the forwards and backwards of one step."""
        with self._recovering():
            if self.config.stage not in (1, 2):
                yield
                return
            # These stages pair gradients across ranks by their order of arrival, so ranks that used different
            # parameters would mix them up. Reduce at the end instead, all parameters, in one fixed order.
            with stepping.reducing_at_the_end(self._deepspeed):
                yield
                for parameter in self._trained.values():
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)

    def forward(self, inputs: Mapping[str, Any]) -> ModelOutput:
        on_device = map_tensors(inputs, lambda tensor: tensor.to(self.device, non_blocking=True))
        with self._recovering(), emulate_if_needed(self.precision.dtype, self.device):
            return ModelOutput.parse(self._deepspeed(**on_device))

    def backward(self, loss: torch.Tensor, weight: torch.Tensor, *, is_last: bool) -> None:
        """Add weight * ∇loss to the gradient. A loss that is not finite, or a weight of NaN, skips the step."""
        if self._weight_unit is None:
            self._weight_unit = self._choose_weight_unit(weight)
        factor = (weight / self._weight_unit).float()
        # An infinite loss can have a finite gradient. NaN reaches every rank through the reduction.
        factor = factor.where(loss.isfinite(), math.nan)
        self._deepspeed.set_gradient_accumulation_boundary(is_last)
        with emulate_if_needed(self.precision.dtype, self.device):
            self._deepspeed.backward(loss * factor, scale_wrt_gas=False)

    def step(self, total_weight: float) -> Update:
        """Divide the gradient by the weight of all batches on all ranks, clip it, and run the optimizer."""
        if not total_weight > 0:
            total_weight = 1.0
        # `backward` has already divided by the unit, and DeepSpeed by the number of ranks.
        divisor = total_weight / (self._weight_unit or 1.0) / distributed.world_size()
        self._deepspeed.set_gradient_accumulation_boundary(True)
        with self._optimizer.stepping():
            if self.config.stage == 0:
                update = self._step_unsharded(divisor)
            else:
                update = self._step_sharded(divisor)
        for parameter in self._not_stepped:
            parameter.grad = None  # DeepSpeed clears only the optimizer's
        if update.applied:
            self.schedule.advance()
        return update

    def _step_sharded(self, divisor: float) -> Update:
        stepping.step_with_gradients_divided(self._deepspeed, divisor)
        if not self._deepspeed.was_step_applied():
            return Update(applied=False, grad_norm=math.inf)
        return Update(applied=True, grad_norm=float(self._deepspeed.get_global_grad_norm()))

    def _step_unsharded(self, divisor: float) -> Update:
        """At stage 0 DeepSpeed would apply a gradient that is not finite, so checking and clipping happen here."""
        gradients = [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]
        raw_norm = torch.nn.utils.get_total_norm(self._in_fp32(gradients), self.config.grad_clip_type)
        norm_on_device = raw_norm / (divisor * self.loss_scaler.scale)
        norm = norm_on_device.item()

        if math.isfinite(norm):
            max_norm = self.config.grad_clip or math.inf
            clip_factor = (max_norm / (norm_on_device + 1e-6)).clamp(max=1.0)
            torch_internals.multiply_all(gradients, clip_factor / divisor)
            self._deepspeed.step()
        elif self.precision.scales_loss:
            gradients[0].fill_(math.inf)  # the scaler has to see the overflow, to skip and to lower the scale
            self._deepspeed.step()
        else:
            self._deepspeed.zero_grad()
        return Update(applied=math.isfinite(norm), grad_norm=norm)

    def _in_fp32(self, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.precision.half_weights:
            return [gradient.float() for gradient in gradients]
        return gradients

    def _choose_weight_unit(self, weight: torch.Tensor) -> float:
        """Collective. About a step's weight, or token counts would use up fp16's range. A power of two is exact."""
        step_weight = distributed.from_master(weight.nan_to_num(1.0).item()) * self.config.accum_grad
        return 2.0 ** math.ceil(math.log2(max(step_weight, 1.0)))

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        self._recover()
        try:
            yield
        except BaseException:
            self._was_interrupted = True
            raise

    def _recover(self) -> None:
        """Not at the error itself: this may wait for other ranks, and most errors end the run."""
        if self._was_interrupted:
            stepping.discard_unfinished_step(self._deepspeed)
            self.layer_order.take_checksum()
        self._was_interrupted = False

    # Weights and checkpoints

    def gather_weights(self, *, on_every_rank: bool = False) -> Weights:
        """Collective: the exact fp32 weights, on the host. Without `on_every_rank`, only rank 0 gets any."""
        self._recover()
        local_masters: live_weights.Masters = {}
        sharded_masters = set()
        if self.config.stage == 0:
            local_masters = {self._trained[part.name]: part.master for part in self._partitions()}
        elif self.config.stage == 3 or self.precision.half_weights:
            sharded_masters = set(self._trained.values())
        keep = on_every_rank or distributed.is_master()
        return live_weights.gather_weights(self.model, local_masters, sharded_masters, keep=keep)

    def load_for_validation(self, weights: Weights) -> None:
        """Collective. Put other weights in the model, to score them. Training cannot go on after this."""
        live_weights.overwrite_weights(self.model, weights)
        runtime.synchronize()  # stage 3 gathers on a stream of its own, which would not wait for these copies

    def save(self, folder: Path, run_state: dict[str, Any]) -> WrittenShards:
        """Collective: a tagged DeepSpeed checkpoint, with our state under one key of `client_state`."""
        self._recover()
        scaling = self.loss_scaler.state_dict()
        if self.precision.scales_loss:
            scaling["reference"] = self._weight_unit
        record = {"stage": self.config.stage, **self._optimizer.record(), "ties": self._ties, "scaling": scaling}
        client_state = {CLIENT_KEY: {"engine": record, "run": run_state}}
        return write_shards(self._deepspeed, self.optimizer, self._not_stepped, folder, client_state)

    def close(self) -> None:
        """Take the engine's hooks off the model. Its parameters stay as the engine left them, perhaps in shards."""
        if not self._is_closed:
            self._deepspeed.destroy()
            self._patches.close()
        self._is_closed = True

    def restore_plain_model(self, weights: Weights) -> None:
        """Close, and leave the model an ordinary fp32 module that holds these weights."""
        self.close()
        live_weights.make_parameters_plain(self.model, weights, self.device, self._own_attributes)

    # Setting up

    def _set_up_optimizer(self, optimization: Optimization, saved: SavedState | None) -> None:
        for parameter in trained_parameters(self.model):  # a frozen LLM may stay in the half precision that it came in
            parameter.data = parameter.data.float()
        has_masters = self.config.stage > 0 or self.precision.half_weights
        with distributed.together():
            self._optimizer = ManagedOptimizer(
                self.model, self.config, optimization, saved, self._patches, has_masters=has_masters
            )
        self.optimizer = self._optimizer.optimizer
        self.schedule = self._optimizer.schedule
        self._trained = self._optimizer.parameters
        self._not_stepped = [each for name, each in self.model.named_parameters() if name not in self._trained]

    def _start_deepspeed(self) -> None:
        model = self.model
        model.zero_grad()  # what the caller's model came with is no part of the first step
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()  # DeepSpeed cannot broadcast others, such as channels-last
        exact_weights = {}
        if self.precision.half_weights:
            exact_weights = {name: parameter.data for name, parameter in self._trained.items()}

        self._patches.enter_context(set_up.stage_3_attributes_removed_afterwards(model))
        self._patches.enter_context(applied(model, precision_passes(self.precision, self.device), self.device))
        config = deepspeed_config(self.config, self.precision, model)
        with quietly():
            self._deepspeed = set_up.initialize(model, self.optimizer, config)

        if self.precision.half_weights:
            self._correct_half_precision_set_up(exact_weights)
        if self.config.stage == 3:
            set_up.share_masters_with_weights(self._deepspeed)
            self.layer_order.watch(model, self._patches)

    def _correct_half_precision_set_up(self, exact_weights: Weights) -> None:
        # DeepSpeed makes its masters from the half weights, which have lost precision.
        for part in self._partitions():
            values = exact_weights[part.name].flatten()
            part.write(part.master, values[part.start : part.start + part.count])

    def _set_up_loss_scaling(self, checkpoint: SavedState | None) -> None:
        saved = {}
        if checkpoint:
            saved = engine_record(checkpoint.extras).get("scaling", {})
        self._weight_unit = saved.get("reference")  # in a new run, the first backward chooses it
        if self.config.stage == 0:
            self.loss_scaler = UnshardedLossScaler(self._deepspeed, self.config.loss_scale_options, saved)
        else:
            self.loss_scaler = ZeroLossScaler(self._deepspeed, saved)

    def _partitions(self) -> list[Partition]:
        return find_partitions(self._deepspeed, self.optimizer, self._trained)
