"""One optimizer step on a DeepSpeed engine, the same at every stage and world size."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch
from torch import nn

from ds_train import distributed
from ds_train.checkpoint.weights import Weights
from ds_train.config.zero import EngineConfig, Precision
from ds_train.engine import partitions, runtime
from ds_train.engine.deepspeed_config import deepspeed_config
from ds_train.engine.emulation import fast_products
from ds_train.engine.optimizers import Optimization, Schedule, moment_names
from ds_train.engine.precision import compute_dtype, mixed_precision
from ds_train.engine.saved import CLIENT_KEY, SavedState
from ds_train.engine.scaling import LossScaling
from ds_train.engine.shard_writer import ShardWriter, write_shards
from ds_train.log import log, quietly
from ds_train.task import ModelOutput, map_tensors


@dataclass(frozen=True)
class Update:
    applied: bool
    grad_norm: float  # before clipping


class Engine:
    def __init__(
        self, model: nn.Module, config: EngineConfig, optimization: Optimization, saved: SavedState | None = None
    ) -> None:
        """The model must already hold its weights: DeepSpeed would undo a later load at the first step."""
        self.model, self.config, self.device = model, config, runtime.device()
        self._route = 0
        self._patches = ExitStack()
        self._is_released = False
        self._ties = partitions.tied_names(model)
        for parameter in model.parameters():
            if parameter.requires_grad:  # a frozen LLM may stay in the half precision that it came in
                parameter.data = parameter.data.float()
        exact = {name: parameter.data for name, parameter in model.named_parameters() if config.has_half_weights}
        optimizer = optimization.make_optimizer([p for p in model.parameters() if p.requires_grad], config.stage)
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._trained = {
            names[parameter]: parameter for group in optimizer.param_groups for parameter in group["params"]
        }
        self._patches.callback(partitions.forget_sharding, [(module, set(vars(module))) for module in model.modules()])
        self._patches.enter_context(mixed_precision(model, config, self.device))
        with quietly():
            self._engine, *_ = deepspeed.initialize(
                model=model, optimizer=optimizer, config=deepspeed_config(config, model)
            )
        self.optimizer = partitions.inner_optimizer(self._engine)
        if config.has_half_weights:
            self._undo_half_precision_set_up(exact)
        if config.stage == 3:
            partitions.share_masters(self._engine)
            self._trace_route()
        earlier = saved.extras.get(CLIENT_KEY, {}).get("engine", {}) if saved else {}
        self.schedule = Schedule(optimization.scheduler, self.optimizer, earlier.get("updates", 0))
        self.scaling = LossScaling(self._engine, config, earlier.get("scaling", {}))
        if saved:
            self._restore_optimizer(saved, earlier)

    def forward(self, inputs: Mapping[str, Any]) -> ModelOutput:
        on_device = map_tensors(inputs, lambda tensor: tensor.to(self.device, non_blocking=True))
        with fast_products(compute_dtype(self.config)):
            return ModelOutput.parse(self._engine(**on_device))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around the forwards and backwards of one step."""
        if self.config.stage not in (1, 2):
            yield
            return
        # These stages pair gradients across ranks by their order of arrival, so ranks that used different
        # parameters would mix them up. Reduce at the end instead, all parameters, in one fixed order.
        with self._engine.coalesce_grad_reduction():
            try:
                yield
            except BaseException:
                # The reduction on the way out would wait for ranks that are elsewhere.
                self._engine._flush_coalesced_reduction_zero12 = lambda optimizer: None
                raise
            for parameter in self._trained.values():
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def backward(self, loss: torch.Tensor, weight: torch.Tensor, *, is_last: bool) -> None:
        """A loss that is not finite, or a weight of NaN, makes the step skip on all ranks."""
        factor = (weight / self.scaling.reference(weight)).float().where(loss.isfinite(), math.nan)
        self._engine.set_gradient_accumulation_boundary(is_last)
        with fast_products(compute_dtype(self.config)):
            self._engine.backward(loss * factor, scale_wrt_gas=False)

    def step(self, total_weight: float) -> Update:
        """`total_weight` is the sum over all batches on all ranks. DeepSpeed has already divided by the ranks."""
        divisor = (total_weight if total_weight > 0 else 1.0) / self.scaling.reference() / distributed.world_size()
        self._engine.set_gradient_accumulation_boundary(True)
        update = self._step_sharded(divisor) if self.config.stage else self._step_unsharded(divisor)
        if update.applied:
            self.schedule.advance()
        return update

    def _step_sharded(self, divisor: float) -> Update:
        # With offload, the norm is cached during backward. So the gradients stay as they are, and the divisor
        # poses as part of the loss scale.
        zero = self._engine.optimizer
        zero.override_loss_scale(divisor * zero.loss_scale)
        self._engine.step()
        zero.custom_loss_scaler = False
        applied = self._engine.was_step_applied()
        return Update(applied, float(self._engine.get_global_grad_norm()) if applied else math.inf)

    def _step_unsharded(self, divisor: float) -> Update:
        gradients = [parameter.grad for parameter in self._trained.values() if parameter.grad is not None]
        config = self.config
        in_fp32 = [gradient.float() for gradient in gradients] if config.has_half_weights else gradients
        on_device = torch.nn.utils.get_total_norm(in_fp32, config.grad_clip_type) / (divisor * self.scaling.scale)
        if math.isfinite(norm := on_device.item()):
            clip = ((config.grad_clip or math.inf) / (on_device + 1e-6)).clamp(max=1.0)
            torch._foreach_mul_(gradients, clip / divisor)
            self._engine.step()
        elif config.precision is Precision.FP16:
            gradients[0].fill_(math.inf)  # the scaler has to see the overflow, to skip and to lower the scale
            self._engine.step()
        else:
            self._engine.zero_grad()  # DeepSpeed would apply this step
        return Update(math.isfinite(norm), norm)

    def take_route(self) -> int:
        """At stage 3, a checksum of the layers run since the last call. It must be the same on all ranks."""
        route, self._route = self._route, 0
        return route % 2**16

    def full_weights(self, *, on_every_rank: bool = False) -> Weights:
        return partitions.gather_weights(self._engine, self._trained, keep=on_every_rank or distributed.is_master())

    def show_weights(self, weights: Weights) -> None:
        """Put other weights in the model, to validate them. Training cannot go on after this."""
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name in weights and isinstance(tensor, torch.Tensor):
                with deepspeed.zero.GatheredParameters([tensor], modifier_rank=0, enabled=hasattr(tensor, "ds_id")):
                    tensor.data.copy_(weights[name])

    def save(self, folder: Path, run_state: dict[str, Any]) -> ShardWriter:
        """Collective: a tagged DeepSpeed checkpoint, with our state under one key of `client_state`."""
        ours = {
            "stage": self.config.stage,
            "updates": self.schedule.updates,
            "optimizer": type(self.optimizer).__name__,
            "trained": list(self._trained),
            "ties": self._ties,
            "scaling": self.scaling.state_dict(),
        }
        return write_shards(self._engine, folder, {CLIENT_KEY: {"engine": ours, "run": run_state}})

    def release(self, weights: Weights | None = None) -> None:
        """Take the engine's hooks off the model. With `weights`, leave it a plain fp32 model that holds them."""
        if not self._is_released:
            self._engine.destroy()
            self._patches.close()
        self._is_released = True
        if weights is None:
            return
        fresh: dict[int, nn.Parameter] = {}
        for name, old in list(self.model.named_parameters(remove_duplicate=False)):
            owner, _, attribute = name.rpartition(".")
            new = fresh.setdefault(id(old), nn.Parameter(weights[name].to(self.device, copy=True), old.requires_grad))
            setattr(self.model.get_submodule(owner), attribute, new)
        self.model.load_state_dict(weights)

    def _undo_half_precision_set_up(self, exact: Weights) -> None:
        partitions.restore_masters(list(partitions.partitions(self._engine, self._trained)), exact)
        if self.config.stage == 0 and not isinstance(self.optimizer, torch.optim.Adagrad):
            self.optimizer.state.clear()  # DeepSpeed took a step with zero gradients, to allocate it

    def _restore_optimizer(self, saved: SavedState, earlier: dict[str, Any]) -> None:
        name = type(self.optimizer).__name__
        if saved.optimizer is None:
            log.warning("the optimizer restarts: the checkpoint holds no state for it")
        elif earlier.get("optimizer", name) != name:
            log.warning(f"the optimizer restarts: it was {earlier['optimizer']}, and is now {name}")
        elif "optimizer" not in earlier and set(saved.optimizer.moments) != moment_names(self.optimizer):
            log.warning(f"the optimizer restarts: the checkpoint's state is not that of {name}")
        elif thawed := set(self._trained) - set(earlier.get("trained", self._trained)):
            log.warning(f"the optimizer restarts: {len(thawed)} tensors are no longer frozen, such as {min(thawed)}")
        else:
            parts = list(partitions.partitions(self._engine, self._trained))
            partitions.restore_optimizer(self.optimizer, parts, saved.optimizer)
            if earlier.get("stage", self.config.stage) != self.config.stage:
                log.warning(
                    f"saved at ZeRO stage {earlier['stage']}; the optimizer's state is resharded and carries on"
                )

    def _trace_route(self) -> None:
        def note(name: bytes, *_: object) -> None:
            self._route = zlib.crc32(name, self._route)

        for name, module in self.model.named_modules():
            if next(module.parameters(recurse=False), None) is not None:
                self._patches.enter_context(module.register_forward_pre_hook(partial(note, name.encode())))
