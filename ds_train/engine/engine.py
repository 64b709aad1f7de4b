"""One optimizer step on a DeepSpeed engine, the same at every stage and world size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ds_train import distributed
from ds_train.checkpoint.weights import Weights
from ds_train.config.engine_config import EngineConfig
from ds_train.engine import live_weights, runtime
from ds_train.engine.deepspeed_config import bucket_size, deepspeed_config
from ds_train.engine.gradients.gate import Gate, LoneGate
from ds_train.engine.gradients.layer_order import LayerOrder
from ds_train.engine.internals import reducing, set_up, sharding, stepping
from ds_train.engine.internals.partitions import Partition, find_partitions
from ds_train.engine.internals.scaling import LossScaler, UnshardedLossScaler, ZeroLossScaler
from ds_train.engine.internals.shard_writer import write_shards
from ds_train.engine.optim.managed import ManagedOptimizer
from ds_train.engine.optim.optimizers import Optimization
from ds_train.engine.saved_state import CLIENT_KEY, SavedState, WrittenShards, engine_record
from ds_train.model.host_copies import input_to
from ds_train.model.meta_device import in_fp32
from ds_train.model.parameters import tied_names, trained_parameters
from ds_train.model.passes import applied
from ds_train.model.precision import Precision, emulate_if_needed, precision_passes
from ds_train.task import ModelOutput, map_tensors
from ds_train.utils import torch_internals
from ds_train.utils.log import quietly
from ds_train.utils.patching import Patches


@dataclass(frozen=True)
class Update:
    """The outcome of an optimizer step."""

    applied: bool  # false if it was skipped, because the gradient was not finite
    grad_norm: float  # before clipping


class Engine:
    """A model and its optimizer under DeepSpeed. The loop drives it like this:

        for each batch: engine.backward(engine.forward(inputs).loss, weight, is_last=...)
        engine.step(the sum of the weights, over all ranks)

    The update follows the weighted mean of the batches' gradients, however they were split among ranks.
    After an error in a forward or a backward, `abandon_step` lets the engine go on.
    """

    def __init__(
        self,
        model: nn.Module,
        config: EngineConfig,
        precision: Precision,
        optimization: Optimization,
        saved: SavedState | None = None,
        gradient_order: Sequence[str] = (),
    ) -> None:
        """Start DeepSpeed on the model, and restore the optimizer from `saved` if the run resumes.

        Rank 0's model must already hold its weights, because DeepSpeed would undo a later load at the first step.
        `gradient_order` names the parameters in the order that their gradients usually arrive, and must be the same on
        all ranks.
        """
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
        self._has_new_weight_unit = False
        self._gate: Gate | LoneGate | None = None  # stage 3 has none
        self._gradient_order = _order_of_gradients(model, gradient_order, saved)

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

    def forward(self, inputs: Mapping[str, Any]) -> ModelOutput:
        """Move a batch to the device, run the model on it, and return its checked loss, stats and weight."""
        self._recover()
        on_device = map_tensors(inputs, partial(input_to, self.device))
        with emulate_if_needed(self.precision.dtype, self.device):
            return ModelOutput.parse(self._deepspeed(**on_device))

    def backward(self, loss: torch.Tensor, weight: torch.Tensor, *, is_last: bool) -> None:
        """Add weight * ∇loss to the gradient. `is_last` marks the last backward before `step`.

        A loss that is not finite, or a weight of NaN, makes the gradient NaN, so that `step` skips the update.
        """
        factor = (weight / self._unit_for(weight)).float()
        # An infinite loss can have a finite gradient. NaN reaches every rank through the reduction.
        factor = factor.where(loss.isfinite(), math.nan)
        self._deepspeed.set_gradient_accumulation_boundary(is_last)
        gate = self._opened_gate(is_last)
        with emulate_if_needed(self.precision.dtype, self.device):
            self._deepspeed.backward(loss * factor, scale_wrt_gas=False)
        if gate:
            gate.close()

    def skip_backward(self, *, is_last: bool) -> None:
        """Take part in a backward's communication without adding a gradient, so that other ranks do not wait.

        It also finishes the communication of a backward that has failed. It works at stages 0 to 2.
        """
        self._recover()
        self._unit_for(torch.ones(()))
        gate = self._opened_gate(is_last)
        if gate:
            gate.close()

    @property
    def is_in_step_with_other_ranks(self) -> bool:
        """Whether `skip_backward` can still finish the communication after an error in a forward or backward."""
        return self._gate is not None and not self._gate.is_reducing

    @property
    def has_late_gradients(self) -> bool:
        """Whether a gradient grew after it was sent. If so on any rank, all must call `reduce_late_gradients`."""
        return self._gate is not None and self._gate.has_late_gradients

    def reduce_late_gradients(self) -> None:
        """Average the gradients that grew after they were sent, before `step`. All ranks must call it."""
        assert isinstance(self._gate, Gate)
        self._gate.reduce_late_gradients()

    def abandon_step(self) -> None:
        """Mark the current step as failed, so that its gradients are discarded at the engine's next use.

        Discarding them now could wait for other ranks, and most errors end the run anyway.
        """
        self._was_interrupted = True

    def measure_gradient(self) -> torch.Tensor:
        """Return the norm of the current gradient, as a tensor on the device. It is for stage 0."""
        gradients = self._in_fp32(self._gradients())
        return torch.nn.utils.get_total_norm(gradients, self.config.grad_clip_type).to(self.device)

    def step(self, total_weight: float, measured: float | None = None) -> Update:
        """Divide the gradient by the total weight of all ranks' batches, clip it, and step the optimizer and scheduler.

        Return the gradient's norm and whether the step was applied, which it is not if the gradient is not finite. A
        caller that has already read `measure_gradient` passes it as `measured`, which saves a wait for the device.
        """
        if not total_weight > 0:
            total_weight = 1.0
        # `backward` has already divided by the unit, and DeepSpeed by the number of ranks.
        divisor = total_weight / (self._weight_unit or 1.0) / distributed.world_size()
        self._deepspeed.set_gradient_accumulation_boundary(True)
        with self._optimizer.stepping():
            if self.config.stage == 0:
                update = self._step_unsharded(divisor, measured)
            else:
                update = self._step_sharded(divisor)
        for parameter in self._not_stepped:
            parameter.grad = None  # DeepSpeed clears only the optimizer's
        self._has_new_weight_unit = False
        if update.applied:
            self.schedule.advance()
        return update

    def _step_sharded(self, divisor: float) -> Update:
        """Take the optimizer step at ZeRO stages 1 to 3, where DeepSpeed clips and checks. Return the `Update`."""
        stepping.step_with_gradients_divided(self._deepspeed, divisor)
        if not self._deepspeed.was_step_applied():
            return Update(applied=False, grad_norm=math.inf)
        return Update(applied=True, grad_norm=float(self._deepspeed.get_global_grad_norm()))

    def _step_unsharded(self, divisor: float, measured: float | None) -> Update:
        """Clip and apply the gradient at stage 0, or skip the step if it is not finite. Return the `Update`.

        DeepSpeed itself would apply such a gradient.
        """
        if measured is None:
            measured = self.measure_gradient().item()
        gradients = self._gradients()
        norm_in_fp32 = torch.tensor(measured, dtype=torch.float32) / (divisor * self.loss_scaler.scale)
        norm = norm_in_fp32.item()

        if math.isfinite(norm):
            max_norm = self.config.grad_clip or math.inf
            clip_factor = (max_norm / (norm_in_fp32 + 1e-6)).clamp(max=1.0)
            torch_internals.multiply_all(gradients, (clip_factor / divisor).item())
            self._deepspeed.step()
        elif self.precision.scales_loss:
            gradients[0].fill_(math.inf)  # the scaler has to see the overflow, to skip and to lower the scale
            self._deepspeed.step()
        else:
            self._deepspeed.zero_grad()
        return Update(applied=math.isfinite(norm), grad_norm=norm)

    def _gradients(self) -> list[torch.Tensor]:
        """Return the gradients of the trained parameters that have one."""
        return [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]

    def _in_fp32(self, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the gradients in fp32, converting them if the weights are in half precision."""
        if self.precision.half_weights:
            return [gradient.float() for gradient in gradients]
        return gradients

    def _opened_gate(self, is_last: bool) -> Gate | LoneGate | None:
        """Begin a round of gradient averaging and return its `Gate`, or return None if this backward needs none.

        Stage 2 averages in every backward. Stages 0 and 1 add up whole gradients, and average in the step's last
        backward. Stage 3 has no gate.
        """
        if self._gate is None or not (is_last or self.config.stage == 2):
            return None
        self._gate.open(is_last=is_last)
        return self._gate

    def _unit_for(self, weight: torch.Tensor) -> float:
        """Return the power of two by which the batches' loss weights are divided, so that fp16 does not overflow.

        It is about the weight of one step, and 1 in other precisions. All ranks must make the first call.
        """
        if self._weight_unit is None:
            step_weight = distributed.from_master(weight.nan_to_num(1.0).item()) * self.config.accum_grad
            self._weight_unit = 2.0 ** math.ceil(math.log2(max(step_weight, 1.0)))  # a power of two is exact
            self._has_new_weight_unit = True
        return self._weight_unit

    def _recover(self) -> None:
        """Discard the gradients and half-done work of an abandoned step, if there is one."""
        if not self._was_interrupted:
            return
        self._was_interrupted = False
        stepping.discard_unfinished_step(self._deepspeed)
        self.layer_order.take_checksum()
        if self._gate:
            self._gate.discard()
        if self._has_new_weight_unit:
            self._weight_unit = None

    # Weights and checkpoints

    def gather_weights(self, *, on_every_rank: bool = False) -> Weights:
        """Return the model's exact fp32 weights on the CPU. All ranks must call it.

        Ranks other than 0 get an empty dict, unless `on_every_rank` is set.
        """
        return live_weights.copy_to_host(self.each_weight(), keep=on_every_rank or distributed.is_master())

    def each_weight(self) -> Iterator[live_weights.LiveWeight]:
        """Yield the exact weights one tensor at a time, gathering each from its shards.

        Copy a tensor to keep it. All ranks must call it.
        """
        self._recover()
        local_masters: live_weights.Masters = {}
        sharded_masters = set()
        if self.config.stage == 0:
            local_masters = {self._trained[part.name]: part.master for part in self._partitions()}
        elif self.config.stage == 3 or self.precision.half_weights:
            sharded_masters = set(self._trained.values())
        return live_weights.each_weight(self.model, local_masters, sharded_masters)

    def load_for_validation(self, weights: Weights) -> None:
        """Overwrite the model's weights with these, to score them. All ranks must call it.

        The caller must put the training weights back before the next step.
        """
        live_weights.overwrite_weights(self.model, weights)
        runtime.synchronize()  # stage 3 gathers on a stream of its own, which would not wait for these copies

    def save(self, folder: Path, run_state: dict[str, Any]) -> WrittenShards:
        """Write a DeepSpeed checkpoint with our state in its `client_state`. Return this rank's file sizes and errors.

        All ranks must call it.
        """
        self._recover()
        scaling = self.loss_scaler.state_dict()
        if self.precision.scales_loss:
            scaling["reference"] = self._weight_unit
        record = {"stage": self.config.stage, **self._optimizer.record(), "ties": self._ties, "scaling": scaling}
        record["gradient_order"] = self._gradient_order
        client_state = {CLIENT_KEY: {"engine": record, "run": run_state}}
        return write_shards(self._deepspeed, self.optimizer, self._not_stepped, folder, client_state)

    def close(self) -> None:
        """Take the engine's hooks off the model. Its parameters stay as the engine left them, perhaps in shards."""
        if not self._is_closed:
            self._deepspeed.destroy()
            self._patches.close()
        self._is_closed = True

    def restore_plain_model(self, weights: Weights) -> None:
        """Close the engine, and leave the model an ordinary fp32 module that holds these weights."""
        self.close()
        live_weights.make_parameters_plain(self.model, weights, self.device, self._own_attributes)

    # Setting up

    def _set_up_optimizer(self, optimization: Optimization, saved: SavedState | None) -> None:
        """Cast the trained parameters to fp32, build the optimizer and its schedule, and note what it steps."""
        for parameter in trained_parameters(self.model):  # a frozen LLM may stay in the half precision that it came in
            parameter.data = in_fp32(parameter.data)
        has_masters = self.config.stage > 0 or self.precision.half_weights
        with distributed.together():
            self._optimizer = ManagedOptimizer(
                self.model, self.config, optimization, saved, self._patches, has_masters=has_masters
            )
        self.optimizer = self._optimizer.optimizer
        self.schedule = self._optimizer.schedule
        self.changed_optimizer_options = self._optimizer.changed_options()
        self._trained = self._optimizer.parameters
        self._not_stepped = [each for name, each in self.model.named_parameters() if name not in self._trained]

    def _start_deepspeed(self) -> None:
        """Clear the model's gradients, patch the model for the run's precision, and initialize DeepSpeed."""
        model = self.model
        model.zero_grad()  # what the caller's model came with is no part of the first step
        self._patches.enter_context(set_up.stage_3_attributes_removed_afterwards(model))
        self._patches.enter_context(applied(model, precision_passes(self.precision, self.device), self.device))
        config = deepspeed_config(self.config, self.precision, model)
        if self.config.stage == 3:
            self._start_with_sharded_weights(config)
        else:
            self._start_with_whole_weights(config)
        set_up.share_masters_with_weights(self._deepspeed)
        stepping.clear_gradients_from_a_list(self._deepspeed)

    def _start_with_whole_weights(self, config: dict[str, Any]) -> None:
        """Initialize DeepSpeed at stages 0 to 2, where each rank holds all the weights, and install the gate."""
        for parameter in self.model.parameters():
            parameter.data = parameter.data.contiguous()  # DeepSpeed cannot broadcast others, such as channels-last
        exact_weights = {}
        if self.precision.half_weights:
            exact_weights = {name: parameter.data.flatten() for name, parameter in self._trained.items()}
        with quietly():
            self._deepspeed = set_up.initialize(self.model, self.optimizer, config)

        if exact_weights:  # DeepSpeed makes its masters from the half weights, which have lost precision
            for part in self._partitions():
                part.write(part.master, exact_weights[part.name][part.start : part.start + part.count])
        reducer = reducing.take_over(self._deepspeed, bucket_size(self.config, self.model))
        order = [self._trained[name] for name in self._gradient_order if name in self._trained]
        self._gate = Gate(order, reducer, self._patches) if reducer else LoneGate(order)

    def _start_with_sharded_weights(self, config: dict[str, Any]) -> None:
        """Initialize DeepSpeed at stage 3, after cutting rank 0's weights into shards."""
        # DeepSpeed is about to replace this function for the whole process, and would never put it back.
        self._patches.replace(nn.functional, "linear", nn.functional.linear)
        half = self.precision.dtype if self.precision.half_weights else None
        with quietly(), sharding.hooks_only_where_weights_are():
            exact_parts = sharding.shard_rank_0s_weights(self.model, config, self.device, half)
            self._deepspeed = set_up.initialize(self.model, self.optimizer, config)

        if exact_parts:
            for part in self._partitions():
                part.write(part.master, exact_parts[self._trained[part.name]])
        sharding.gather_in_buckets(self._deepspeed, self._patches)
        self.layer_order.watch(self.model, self._patches)

    def _set_up_loss_scaling(self, checkpoint: SavedState | None) -> None:
        """Set up fp16's loss scaler, with the checkpoint's scale if the run resumes."""
        saved = {}
        if checkpoint:
            saved = engine_record(checkpoint.extras).get("scaling", {})
        self._weight_unit = saved.get("reference")  # in a new run, the first backward chooses it
        if self.config.stage == 0:
            self.loss_scaler = UnshardedLossScaler(self._deepspeed, self.config.loss_scale_options, saved)
        else:
            self.loss_scaler = ZeroLossScaler(self._deepspeed, saved)

    def _partitions(self) -> list[Partition]:
        """Return the parts of the parameters that this rank's optimizer steps."""
        return find_partitions(self._deepspeed, self.optimizer, self._trained)


def _order_of_gradients(model: nn.Module, expected: Sequence[str], saved: SavedState | None) -> list[str]:
    """Return all parameters' names in the order that their gradients are averaged.

    A checkpoint's order is kept, because on three or more ranks the order decides the rounding.
    """
    if saved:
        expected = engine_record(saved.extras).get("gradient_order", expected)
    backwards = [name for name, _ in model.named_parameters()][::-1]
    return list(dict.fromkeys([*expected, *backwards]))
