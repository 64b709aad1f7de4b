"""One optimizer step on a DeepSpeed engine, the same at every stage and world size."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deepspeed
import torch
from torch import nn

from ds_train import distributed, torch_internals
from ds_train.checkpoint.weights import Weights
from ds_train.config.engine_config import EngineConfig
from ds_train.engine import live_weights, restoring, runtime
from ds_train.engine.deepspeed_config import deepspeed_config
from ds_train.engine.internals import set_up, stepping
from ds_train.engine.internals.partitions import Partition, find_partitions
from ds_train.engine.internals.scaling import LossScaler, UnshardedLossScaler, ZeroLossScaler
from ds_train.engine.internals.shard_writer import write_shards
from ds_train.engine.layer_order import LayerOrder
from ds_train.engine.optimizers import Optimization, Schedule
from ds_train.engine.saved_state import CLIENT_KEY, SavedState, WrittenShards, engine_record
from ds_train.log import log, quietly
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
        self._patches = Patches()
        self._is_closed = False

        optimizer = self._make_optimizer(optimization)
        self._trained = _parameters_by_name(optimizer, model)
        self._start_deepspeed(optimizer)

        record = engine_record(saved.extras) if saved else {}
        self.schedule = Schedule(optimization.scheduler, self.optimizer, record.get("updates", 0))
        self.loss_scaler = LossScaler()
        self._weight_unit: float | None = 1.0  # batches' weights are divided by this before backward
        if precision.scales_loss:
            self._set_up_loss_scaling(record.get("scaling", {}))
        if saved:
            self._restore_optimizer(saved)

    # A step

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """To be entered around the forwards and backwards of one step."""
        if self.config.stage not in (1, 2):
            yield
            return
        # These stages pair gradients across ranks by their order of arrival, so ranks that used different
        # parameters would mix them up. Reduce at the end instead, all parameters, in one fixed order.
        with self._deepspeed.coalesce_grad_reduction():
            try:
                yield
            except BaseException:
                stepping.abandon_reduction(self._deepspeed)  # it would wait for ranks that are elsewhere
                raise
            for parameter in self._trained.values():
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def forward(self, inputs: Mapping[str, Any]) -> ModelOutput:
        on_device = map_tensors(inputs, lambda tensor: tensor.to(self.device, non_blocking=True))
        with emulate_if_needed(self.precision.dtype, self.device):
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
        if self.config.stage == 0:
            update = self._step_unsharded(divisor)
        else:
            update = self._step_sharded(divisor)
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

    # Weights and checkpoints

    def gather_weights(self, *, on_every_rank: bool = False) -> Weights:
        """Collective: the exact fp32 weights, on the host. Without `on_every_rank`, only rank 0 gets any."""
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

    def save(self, folder: Path, run_state: dict[str, Any]) -> WrittenShards:
        """Collective: a tagged DeepSpeed checkpoint, with our state under one key of `client_state`."""
        scaling = self.loss_scaler.state_dict()
        if self.precision.scales_loss:
            scaling["reference"] = self._weight_unit
        record = {
            "stage": self.config.stage,
            "updates": self.schedule.updates,
            "optimizer": type(self.optimizer).__name__,
            "trained": list(self._trained),
            "ties": self._ties,
            "scaling": scaling,
        }
        return write_shards(self._deepspeed, folder, {CLIENT_KEY: {"engine": record, "run": run_state}})

    def close(self) -> None:
        """Take the engine's hooks off the model. Its parameters stay as the engine left them, perhaps in shards."""
        if not self._is_closed:
            self._deepspeed.destroy()
            self._patches.close()
        self._is_closed = True

    def restore_plain_model(self, weights: Weights) -> None:
        """Close, and leave the model an ordinary fp32 module that holds these weights."""
        self.close()
        live_weights.rebuild_parameters(self.model, weights, self.device)

    # Setting up

    def _make_optimizer(self, optimization: Optimization) -> torch.optim.Optimizer:
        parameters = trained_parameters(self.model)
        for parameter in parameters:  # only these: a frozen LLM may stay in the half precision that it came in
            parameter.data = parameter.data.float()
        return optimization.make_optimizer(parameters, self.config.stage)

    def _start_deepspeed(self, optimizer: torch.optim.Optimizer) -> None:
        model = self.model
        exact_weights = {}
        if self.precision.half_weights:
            exact_weights = {name: parameter.data for name, parameter in self._trained.items()}

        self._patches.enter_context(set_up.stage_3_attributes_removed_afterwards(model))
        self._patches.enter_context(applied(model, precision_passes(self.precision, self.device), self.device))
        config = deepspeed_config(self.config, self.precision, model)
        with quietly():
            self._deepspeed, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.optimizer = set_up.torch_optimizer(self._deepspeed)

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
        # At stage 0 it also takes a step with zero gradients, to allocate the state. Adagrad cannot allocate it again.
        if self.config.stage == 0 and not isinstance(self.optimizer, torch.optim.Adagrad):
            self.optimizer.state.clear()

    def _set_up_loss_scaling(self, saved: dict[str, Any]) -> None:
        self._weight_unit = saved.get("reference")  # in a new run, the first backward chooses it
        if self.config.stage == 0:
            self.loss_scaler = UnshardedLossScaler(self._deepspeed, self.config.loss_scale_options, saved)
        else:
            self.loss_scaler = ZeroLossScaler(self._deepspeed, saved)

    def _restore_optimizer(self, saved: SavedState) -> None:
        reason = restoring.reason_to_restart(self.optimizer, set(self._trained), saved)
        if reason:
            log.warning(f"the optimizer restarts: {reason}")
            return
        assert saved.optimizer is not None
        restoring.restore_optimizer(self.optimizer, self._partitions(), saved.optimizer)
        saved_stage = engine_record(saved.extras).get("stage", self.config.stage)
        if saved_stage != self.config.stage:
            log.warning(f"saved at ZeRO stage {saved_stage}; the optimizer's state is resharded and carries on")

    def _partitions(self) -> list[Partition]:
        return find_partitions(self._deepspeed, self.optimizer, self._trained)


def _parameters_by_name(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, nn.Parameter]:
    """Those that the optimizer steps, in its order."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {names[parameter]: parameter for group in optimizer.param_groups for parameter in group["params"]}
