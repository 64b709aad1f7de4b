"""Runs the hardest batch before training, because running out of memory cannot be retried inside ZeRO's collectives."""

import numpy as np
from torch import nn

from ds_train import distributed
from ds_train.config.engine_config import EngineConfig
from ds_train.config.settings import DataSettings
from ds_train.data.loaders import TrainingLoader
from ds_train.data.plan import Plan
from ds_train.data.seeds import random_state_kept
from ds_train.engine import runtime
from ds_train.errors import UserError
from ds_train.log import log
from ds_train.model.memory import estimate_state, is_out_of_memory
from ds_train.model.precision import Precision
from ds_train.model.trial import try_batch

_LENGTH_THAT_DOUBLES_THE_COST = 10_000  # attention grows with the square of the length
_SAFETY_FACTOR = 0.9  # on the batch size that is advised


class MemoryProbe:
    """Tries batches on this rank's whole, unsharded model. It leaves no trace in the model or the random state."""

    def __init__(self, model: nn.Module, config: EngineConfig, loader: TrainingLoader, settings: DataSettings) -> None:
        self._model = model
        self._config = config
        self._loader = loader
        self._lengths = loader.corpus.source_len
        self._counts_items = settings.batch_type == "example"

    def try_hardest_batch(self, precision: Precision) -> None:
        """If it does not fit, the error says what would."""
        if self._fits_only_in_shards(precision):
            log.info("the hardest batch is not tried first: the model fits this device only when it is sharded")
            return
        hardest = self._hardest_batch()
        with random_state_kept(runtime.device()):  # reading a batch seeds, and running it draws
            if not self._fits(hardest, precision):
                raise self._advice(hardest, self._count_that_fits(hardest, precision))

    def _fits_only_in_shards(self, precision: Precision) -> bool:
        whole = estimate_state(self._model, precision, stage=0, ranks=1, offloads=False)
        return self._config.stage == 3 and whole.weights + whole.gradients > runtime.total_memory() / 4

    def _hardest_batch(self) -> np.ndarray:
        """The ids of the first epoch's costliest batch, with the longest item first."""
        candidates = [self._costliest(plan) for plan in self._loader.first_epoch_plans]
        _, ids = max(candidates, key=lambda cost_and_ids: cost_and_ids[0])
        return ids[np.argsort(-self._lengths[ids], kind="stable")]

    def _costliest(self, plan: Plan) -> tuple[float, np.ndarray]:
        plan = plan.select(np.argsort(plan.starts))  # `reduceat` needs the batches in the order that they are stored
        longest = np.maximum.reduceat(self._lengths[plan.ids], plan.starts).astype(float)
        padded_lengths = longest * plan.batch_sizes
        costs = padded_lengths * (1 + longest / _LENGTH_THAT_DOUBLES_THE_COST)
        return costs.max(), plan[int(costs.argmax())]

    def _fits(self, ids: np.ndarray, precision: Precision) -> bool:
        batch = self._loader.reader.read_batch(ids, seed=0, unreadable=[])
        if batch is None:
            return True
        try:
            try_batch(self._model, batch.inputs, precision, runtime.device(), self._optimizer_bytes(precision))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        finally:
            runtime.empty_cache()
        return True

    def _optimizer_bytes(self, precision: Precision) -> int:
        if runtime.is_cpu():
            return 0  # the host grants memory that is never touched, so reserving it would show nothing
        config = self._config
        state = estimate_state(
            self._model, precision, stage=config.stage, ranks=distributed.world_size(), offloads=config.offloads
        )
        return int(state.optimizer)

    def _count_that_fits(self, ids: np.ndarray, precision: Precision) -> int:
        """How many of the longest items fit in one batch, by bisection, to within an eighth."""
        fitting = 0
        failing = len(ids)
        while failing - fitting > max(1, fitting // 8):
            middle = (fitting + failing) // 2
            if self._fits(ids[:middle], precision):
                fitting = middle
            else:
                failing = middle
        return fitting

    def _advice(self, hardest: np.ndarray, count_that_fits: int) -> UserError:
        longest = int(self._lengths[hardest[0]])
        problem = f"out of memory on the hardest batch: {len(hardest)} utterances of up to {longest} frames."
        if count_that_fits == 0:
            return UserError(
                f"{problem} Its longest does not fit alone. Lower dataset_conf.max_source_length, or try "
                "train_conf.activation_checkpointing=true, or a ZeRO stage with offload."
            )
        if self._counts_items:
            batch_size = count_that_fits
        else:
            batch_size = int(_SAFETY_FACTOR * count_that_fits * longest)
        return UserError(
            f"{problem} About dataset_conf.batch_size={batch_size} would fit; accum_grad can make up the rest."
        )
