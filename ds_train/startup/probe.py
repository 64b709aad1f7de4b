"""The memory probe: checks before training that the optimizer's step, decoding and the largest batch fit."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from ds_train.config.engine_config import EngineConfig
from ds_train.data.plan import Plan
from ds_train.data.seeds import random_state_kept
from ds_train.data.step_reader import StepReader
from ds_train.engine import runtime
from ds_train.engine.footprint import Footprint, footprint_of, linear_layers_of_stage_3
from ds_train.engine.optim.optimizers import Optimization
from ds_train.metrics.memory import size
from ds_train.model.dry_run import Conditions, activations_limited, reserve, try_batch
from ds_train.model.memory import is_out_of_memory
from ds_train.model.precision import Precision
from ds_train.startup.job import Job
from ds_train.utils.errors import UserError

_LENGTH_THAT_DOUBLES_THE_COST = 10_000  # attention grows with the square of the length
_SAFETY_FACTOR = 0.9  # applied to the recommended batch size
IF_ONE_DOES_NOT_FIT = (
    "Lower dataset_conf.max_source_length, or try train_conf.activation_checkpointing=true, "
    "or a ZeRO stage with offload."
)


class MemoryProbe:
    """Allocates as much memory as the engine will, on one rank. The model and random state stay unchanged."""

    def __init__(self, job: Job, optimization: Optimization) -> None:
        assert job.data is not None
        self.gradient_order: list[str] = []  # parameter names, as their gradients arrived in the last batch that fit
        self.warnings: list[str] = []
        self.activation_limit = math.inf  # in bytes
        self._job = job
        self._moments = optimization.moments
        self._reader = StepReader(job.data.training, job.settings.seed, training=True)
        self._lengths = job.data.training.source_len

    def try_all(self, plans: Sequence[Plan], precision: Precision) -> None:
        """Check that the training state and the largest batch in `plans` fit in memory.

        If not, raise a UserError that says what would fit. If only a batch is too large and the run can split batches,
        add to `warnings` instead.
        """
        self.warnings = []
        self.require_room_for_state(precision)
        self._try_decoding_batch(self.footprint(precision))
        largest = self._largest_batch(plans)
        if self.fits(largest, precision):
            return
        count = self.count_that_fits(largest, precision, fitting=0)
        self._warn_or_refuse(self._out_of_memory_message(largest, count))

    def footprint(self, precision: Precision) -> Footprint:
        """Return the memory that the weights, gradients and optimizer state will take on this rank."""
        return footprint_of(self._job.model, self._job.engine_config, precision, self._moments)

    def require_room_for_state(self, precision: Precision) -> None:
        """Raise a UserError if the weights, gradients and optimizer state, or the decoder's copy, do not fit."""
        job = self._job
        footprint = self.footprint(precision)
        needed = max(footprint.in_step, footprint.in_backward)
        if not self._has_room(needed):
            raise UserError(
                f"out of memory before any batch: the weights, the gradients and the optimizer need {size(needed)} on "
                f"each device at ZeRO stage {job.engine_config.stage}. {_how_to_shrink_state(job.engine_config)}"
            )
        if job.decoder and not self._has_room_to_decode(1, footprint):
            raise UserError(
                f"out of memory for decoding: it needs a whole copy of the model ({size(self._bytes_to_decode(1))} "
                f"with its cache) on each device, beside {size(footprint.at_rest)} for training. Rank by loss or acc, "
                "without train_conf.decode."
            )

    def fits(self, ids: np.ndarray, precision: Precision) -> bool:
        """Run forward and backward on a batch of these items, and return False if it runs out of memory."""
        job = self._job
        footprint = self.footprint(precision)
        shards_weights = job.engine_config.stage == 3
        conditions = Conditions(
            precision, runtime.device(), footprint.in_backward, footprint.keeps_gradients, shards_weights
        )
        with ExitStack() as stack:
            stack.callback(runtime.empty_cache)
            stack.enter_context(random_state_kept(runtime.device()))  # both reading and running a batch change it
            if shards_weights:
                stack.enter_context(linear_layers_of_stage_3())
            if math.isfinite(self.activation_limit):
                stack.enter_context(activations_limited(job.model, self.activation_limit))
            batch = self._reader.read_batch(ids, seed=0, unreadable=[])
            try:
                if batch is not None:
                    self.gradient_order = try_batch(job.model, batch.inputs, conditions)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error, len(ids)):
                    raise
                return False
        return True

    def count_that_fits(self, ids: np.ndarray, precision: Precision, fitting: int) -> int:
        """Return how many of the first `ids` fit in one batch, to within an eighth, by bisection.

        The first `fitting` items are known to fit, and all of them together are known not to.
        """
        failing = len(ids)
        while failing - fitting > max(1, fitting // 8):
            middle = (fitting + failing) // 2
            if self.fits(ids[:middle], precision):
                fitting = middle
            else:
                failing = middle
        return fitting

    def batch_size_for(self, count: int, longest: int) -> int:
        """Return the `batch_size` setting for `count` items of length `longest`, less a safety margin."""
        if self._job.settings.dataset_conf.batch_type != "example":
            count *= longest
        return max(1, int(_SAFETY_FACTOR * count))

    def _try_decoding_batch(self, footprint: Footprint) -> None:
        """Check that the cache of a whole batch fits while it is decoded. One utterance is known to fit."""
        count = asked = self._job.settings.train_conf.decode_batch_size
        while self._job.decoder and count > 1 and not self._has_room_to_decode(count, footprint):
            count //= 2
        if count < asked:
            self._warn_or_refuse(
                f"out of memory for decoding {asked} utterances at once, which needs up to "
                f"{size(self._bytes_to_decode(asked))}. train_conf.decode_batch_size={count} would fit."
            )

    def _warn_or_refuse(self, problem: str) -> None:
        """Note a warning about a batch that is too large, or raise a UserError if the run cannot split batches."""
        if not self._job.splits_batches:
            raise UserError(problem)
        self.warnings.append(f"{problem} Until then, batches that run out of memory are run again in halves.")

    def _bytes_to_decode(self, utterances: int) -> int:
        """Return the size of the decoder's copy of the model, and of its cache for this many utterances."""
        assert self._job.decoder is not None
        copy = sum(parameter.numel() * parameter.element_size() for parameter in self._job.model.parameters())
        return copy + utterances * self._job.decoder.cache_bytes()

    def _has_room_to_decode(self, utterances: int, footprint: Footprint) -> bool:
        return self._has_room(footprint.at_rest + self._bytes_to_decode(utterances))

    def _has_room(self, total_bytes: float) -> bool:
        """Return whether the GPU can allocate this many bytes, the model's parameters included. Always True on CPU."""
        try:
            reserve(total_bytes, runtime.device(), held=self._job.model.parameters())
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        finally:
            runtime.empty_cache()
        return True

    def _largest_batch(self, plans: Sequence[Plan]) -> np.ndarray:
        """Return the item ids of the batch that should need the most memory.

        The longest item comes first, unless the plan has its own costs, which hold only for its own order.
        """
        candidates = [self._costliest(plan) for plan in plans]
        _, ids = max(candidates, key=lambda cost_and_ids: cost_and_ids[0])
        return ids if plans[0].costs is not None else ids[np.argsort(-self._lengths[ids], kind="stable")]

    def _costliest(self, plan: Plan) -> tuple[float, np.ndarray]:
        """Return the estimated memory cost and the item ids of a plan's most expensive batch."""
        plan = plan.select(np.argsort(plan.starts))  # so that a tie does not depend on the shuffle
        costs = plan.costs
        if costs is None:
            longest = plan.per_batch(np.maximum, self._lengths).astype(float)
            costs = longest * plan.batch_sizes * (1 + longest / _LENGTH_THAT_DOUBLES_THE_COST)
        return costs.max(), plan[int(costs.argmax())]

    def _out_of_memory_message(self, largest: np.ndarray, count_that_fits: int) -> str:
        """Return the message for a batch that does not fit, with a batch size that would."""
        longest = int(self._lengths[largest].max())
        problem = f"out of memory on the largest batch: {len(largest)} utterances of up to {longest} frames."
        if count_that_fits == 0:
            return f"{problem} Its longest does not fit alone. {IF_ONE_DOES_NOT_FIT}"
        batch_size = self.batch_size_for(count_that_fits, longest)
        return f"{problem} About dataset_conf.batch_size={batch_size} would fit; accum_grad can make up the rest."


def _how_to_shrink_state(config: EngineConfig) -> str:
    """Return advice on how to shrink the training state that each device holds."""
    if config.stage < 3:
        return "Use a higher stage, more ranks, or offload."
    if not (config.offloads and config.offloads_weights):
        return "Use more ranks, or offload both the optimizer and the parameters."
    return "Lower the JSON's bucket sizes, or use larger devices."
