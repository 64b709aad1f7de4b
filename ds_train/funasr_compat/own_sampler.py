"""Plans with a user's own sampler class."""

from itertools import zip_longest
from typing import Any

import numpy as np

from ds_train import distributed
from ds_train.data.corpus import Corpus
from ds_train.data.plan import Plan
from ds_train.data.seeds import derive, seed_host
from ds_train.errors import UserError
from ds_train.funasr_compat import registry
from ds_train.funasr_compat.datasets import find
from ds_train.log import log


class OwnSampler:
    """Each rank asks the sampler for its batches, and the plan takes them in turn."""

    def __init__(self, name: str, options: dict[str, Any], seed: int) -> None:
        self._make = registry.look_up("dataset_conf.batch_sampler", name)
        self._options = options
        self._seed = seed
        self.fingerprint = str((name, seed, distributed.world_size(), options.get("batch_size")))
        log.warning(
            f"{name} is your own sampler, and is used as it is. These promises lapse unless it keeps them: the same "
            "result on any number of ranks, each utterance once an epoch and in validation, and exact resume."
        )

    def training(self, corpus: Corpus, epoch: int, data_slice: int) -> Plan:
        return self._plan(corpus, corpus.members(self._seed, epoch, data_slice), epoch, {})

    def validation(self, corpus: Corpus) -> Plan:
        return self._plan(corpus, corpus.usable(), 0, {"is_training": False})

    def _plan(self, corpus: Corpus, ids: np.ndarray, epoch: int, extra: dict[str, Any]) -> Plan:
        seed_host(derive(self._seed, "sampler", epoch))
        made = self._make(_Subset(corpus, ids), **self._options, **extra)
        sampler = made["batch_sampler"] if isinstance(made, dict) else made
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        by_rank = distributed.gather([ids[list(batch)] for batch in sampler if len(batch)])
        batches = [batch for turn in zip_longest(*by_rank) for batch in turn if batch is not None]
        if not batches:
            raise UserError(f"the sampler makes no batch of {corpus.name}")
        return Plan.of(batches)


class _Subset:
    """A slice's utterances, as the dataset that a sampler expects."""

    def __init__(self, corpus: Corpus, ids: np.ndarray) -> None:
        self._corpus, self._ids = corpus, ids
        self.index_ds = _Items(corpus, ids)

    def __len__(self) -> int:
        return len(self._ids)

    def get_source_len(self, index: int) -> int:
        return int(self._corpus.source_len[self._ids[index]])

    def get_target_len(self, index: int) -> int:
        return int(self._corpus.target_len[self._ids[index]])


class _Items:
    def __init__(self, corpus: Corpus, ids: np.ndarray) -> None:
        self._corpus, self._ids = corpus, ids

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> Any:
        part, row = find(self._corpus, self._ids[index])
        return part.item(row)
