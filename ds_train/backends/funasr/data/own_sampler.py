"""Plans batches with a user's own sampler class."""

from itertools import zip_longest
from typing import Any

import numpy as np

from ds_train import distributed
from ds_train.backends.funasr import registry
from ds_train.backends.funasr.data.datasets import FunasrDataset
from ds_train.data.corpus import Corpus
from ds_train.data.plan import Plan
from ds_train.data.seeds import derive_seed, seed_host
from ds_train.utils.errors import UserError
from ds_train.utils.log import log


class UserSamplerPlanner:
    """A `Planner` that asks a user's sampler for each rank's batches, and merges them.

    All ranks must call its methods.
    """

    def __init__(self, name: str, options: dict[str, Any], seed: int) -> None:
        self.fingerprint = str((name, seed, distributed.world_size(), options.get("batch_size")))
        self._make_sampler = registry.look_up("dataset_conf.batch_sampler", name)
        self._options = options
        self._seed = seed
        log.warning(
            f"{name} is your own sampler, and is used as it is. So ds_train cannot guarantee the same "
            "result on any number of ranks, each utterance once an epoch and in validation, and exact resume."
        )

    def plan_training(self, corpus: Corpus, epoch: int, data_slice: int) -> Plan:
        """Run the user's sampler on a data slice, and return all ranks' batches as one plan. All ranks must call it."""
        return self._plan(corpus, corpus.slice_ids(self._seed, epoch, data_slice), epoch)

    def plan_validation(self, corpus: Corpus) -> Plan:
        """Run the user's sampler on a validation set, and return all ranks' batches as one plan.

        All ranks must call it.
        """
        return self._plan(corpus, corpus.usable_ids(), epoch=0, is_training=False)

    def _plan(self, corpus: Corpus, ids: np.ndarray, epoch: int, **more_options: Any) -> Plan:
        """Run the user's sampler on each rank, and return a plan that interleaves all the ranks' batches.

        The host's random generators are seeded for the epoch first. All ranks must call it.
        """
        seed_host(derive_seed(self._seed, "sampler", epoch))
        sampler = self._make_sampler(_DatasetForSampler(corpus, ids), **self._options, **more_options)
        if isinstance(sampler, dict):  # FunASR's own factories return a DataLoader's arguments
            sampler = sampler["batch_sampler"]
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        own_batches = [ids[list(batch)] for batch in sampler if len(batch) > 0]

        # Taking one from each rank in turn gives every rank its own batches back, if all have equally many.
        batches = []
        for one_of_each_rank in zip_longest(*distributed.all_gather_object(own_batches)):
            batches += [batch for batch in one_of_each_rank if batch is not None]
        if not batches:
            raise UserError(f"the sampler makes no batch of {corpus.name}")
        return Plan.from_batches(batches)


class _DatasetForSampler:
    """A slice's utterances, as the dataset that a sampler expects."""

    def __init__(self, corpus: Corpus[FunasrDataset], ids: np.ndarray) -> None:
        self.index_ds = _IndexForSampler(corpus, ids)
        self._corpus = corpus
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    def get_source_len(self, index: int) -> int:
        """Return the planned source length of the utterance at this position in the slice."""
        return int(self._corpus.source_len[self._ids[index]])

    def get_target_len(self, index: int) -> int:
        """Return the planned target length of the utterance at this position in the slice."""
        return int(self._corpus.target_len[self._ids[index]])


class _IndexForSampler:
    """A slice's utterances, as the `index_ds` that a sampler may read."""

    def __init__(self, corpus: Corpus[FunasrDataset], ids: np.ndarray) -> None:
        self._corpus = corpus
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Any:
        dataset, row = self._corpus.find(self._ids[index])
        return dataset.entry(row)
