"""The batch plan under `dataset_conf.pack`: it orders the utterances so that each batch fills whole windows."""

import math
from dataclasses import dataclass

import numpy as np

from ds_train.data.corpus import Corpus
from ds_train.data.plan import Plan, StockPlanner
from ds_train.data.seeds import derive_seed

_SHARE_OF_SHORT_WINDOWS = 0.125  # these end before half a window, so that short inputs stay familiar


@dataclass(frozen=True)
class PackingPlanner(StockPlanner):
    """Plans training batches of whole windows, with `batch_size` utterances each on average.

    The plan only says which utterances share a batch. The dataset packs them again when it has read their audio.
    """

    window_frames: int = 3000

    @property
    def fingerprint(self) -> str:
        """The seed and the non-default settings that affect the plan, as text."""
        return f"packed {super().fingerprint}"

    def plan_training(self, corpus: Corpus, epoch: int, data_slice: int) -> Plan:
        """Shuffle one data slice, fill windows with it, and deal those out to as many batches as without packing."""
        languages, pauses = (np.concatenate(each) for each in zip(*(d.layout for d in corpus.datasets), strict=True))
        generator = np.random.default_rng(derive_seed(self.seed, "plan", epoch, data_slice))
        ids = corpus.slice_ids(self.seed, epoch, data_slice)
        if self.settings.shuffle:
            ids = self._shuffled(ids, corpus.source_len, languages, pauses, generator)

        ends = self._window_ends(ids, corpus.source_len, languages, pauses, generator)
        batch_count = math.ceil(len(ids) / int(self.settings.batch_size))
        if len(ends) < batch_count:  # part-filled windows keep the number of steps
            places = np.setdiff1d(np.arange(1, len(ids)), ends)
            ends = np.union1d(ends, generator.choice(places, batch_count - len(ends), replace=False))
        windows = np.split(ids, ends[:-1])
        order = generator.permutation(len(windows)) if self.settings.shuffle else np.arange(len(windows))
        edges = np.arange(1, batch_count) * len(windows) // batch_count
        return Plan.from_batches([np.concatenate([windows[each] for each in part]) for part in np.split(order, edges)])

    def _shuffled(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        languages: np.ndarray,
        pauses: np.ndarray,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Return the ids in a random order that keeps each language together, and a recording's spans in sequence."""
        continues = np.concatenate([[False], np.diff(ids) == 1]) & (pauses[ids] >= 0)
        # A long recording is cut at other places in each epoch, into stretches of a few windows.
        continues &= generator.random(len(ids)) > lengths[ids] / (4 * self.window_frames)
        stretches = np.cumsum(~continues) - 1
        places = generator.permutation(stretches[-1] + 1)[stretches]
        return ids[np.lexsort((places, languages[ids]))]

    def _window_ends(
        self,
        ids: np.ndarray,
        lengths: np.ndarray,
        languages: np.ndarray,
        pauses: np.ndarray,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """Fill windows with the utterances in this order, and return the position in `ids` at which each one ends."""
        continues = np.concatenate([[False], np.diff(ids) == 1])
        lead_ins = np.where(continues, pauses[ids].clip(min=0), 0).tolist()
        ends = []
        room, language = 0, -1
        # Lengths are rounded down to whole frames, so each counts one more.
        for position, (frames, own) in enumerate(
            zip((lengths[ids] + 1).tolist(), languages[ids].tolist(), strict=True)
        ):
            if own == language and own >= 0 and lead_ins[position] + frames <= room:
                room -= lead_ins[position] + frames
                continue
            ends.append(position)
            is_short = generator.random() < _SHARE_OF_SHORT_WINDOWS
            room = int(self.window_frames * (generator.random() / 2 if is_short else 1)) - frames
            language = own
        return np.array([*ends[1:], len(ids)])
