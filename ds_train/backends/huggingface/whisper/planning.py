"""Whisper's batch plans. Under `dataset_conf.pack`, utterances are ordered so that batches fill whole windows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ds_train.backends.huggingface.whisper.packed_dataset import Layout
from ds_train.data.corpus import Corpus
from ds_train.data.plan import Plan, StockPlanner
from ds_train.data.seeds import derive_seed

_SHARE_OF_SHORT_WINDOWS = 0.125  # these end before half a window, so that short inputs stay familiar
_WINDOWS_IN_A_STRETCH = 4  # on average; a recording is shuffled in stretches


@dataclass(frozen=True)
class WhisperPlanner(StockPlanner):
    """Plans batches with one utterance in each window."""

    window_frames: int
    decode_batch_size: int | None  # None if validation does not decode

    def plan_validation(self, corpus: Corpus) -> Plan:
        """Return a validation set's batches, shortest first. If they are decoded, each long recording is a batch."""
        size = self.decode_batch_size
        if size is None:
            return super().plan_validation(corpus)
        ids = corpus.usable_ids()
        ids = ids[np.argsort(corpus.source_len[ids], kind="stable")]
        short = int((corpus.source_len[ids] <= self.window_frames).sum())
        edges = np.concatenate([np.arange(0, short, size), np.arange(short, len(ids) + 1)])
        return Plan(ids, starts=edges[:-1], ends=edges[1:])


@dataclass(frozen=True)
class PackingPlanner(WhisperPlanner):
    """Plans training batches of whole windows, with `batch_size` utterances each on average.

    The plan only says which utterances share a batch. The dataset packs them again when it has read their audio.
    """

    @property
    def fingerprint(self) -> str:
        """The seed and the non-default settings that affect the plan, as text."""
        return f"packed {super().fingerprint}"

    def plan_training(self, corpus: Corpus, epoch: int, data_slice: int) -> Plan:
        """Shuffle one data slice, fill windows with it, and deal those out to as many batches as without packing."""
        layout = Layout.joined([dataset.layout for dataset in corpus.datasets])
        generator = np.random.default_rng(derive_seed(self.seed, "plan", epoch, data_slice))
        ids = corpus.slice_ids(self.seed, epoch, data_slice)
        copies = np.arange(len(ids)) - np.searchsorted(ids, ids)  # a repeat factor gives 0, 0, 1, 1, and so on
        ids = ids[np.argsort(copies, kind="stable")]
        if self.settings.shuffle:
            ids = self._shuffled(ids, layout, generator)

        ends = self._window_ends(ids, layout, generator)
        batch_count = self._batch_count(len(ids))
        windows = np.split(ids, ends[:-1])
        order = generator.permutation(len(windows)) if self.settings.shuffle else np.arange(len(windows))
        edges = np.arange(batch_count + 1) * len(windows) // batch_count
        batches = [np.concatenate([windows[each] for each in part]) for part in np.split(order, edges[1:-1])]
        plan = Plan.from_batches(batches)
        return replace(plan, costs=np.diff(edges) + plan.per_batch(np.add, layout.silences))

    def _batch_count(self, utterances: int) -> int:
        """Return the number of batches that this many utterances make without packing."""
        batches = utterances / int(self.settings.batch_size)
        return max(1, math.floor(batches) if self.settings.drop_last else math.ceil(batches))

    def _shuffled(self, ids: np.ndarray, layout: Layout, generator: np.random.Generator) -> np.ndarray:
        """Return the ids in a random order that keeps each language together, and a recording's spans in sequence."""
        continues = layout.pauses_in(ids) >= 0
        # A long recording is cut at other places in each epoch.
        continues &= generator.random(len(ids)) > layout.frames[ids] / (_WINDOWS_IN_A_STRETCH * self.window_frames)
        stretches = np.cumsum(~continues) - 1
        places = generator.permutation(stretches[-1] + 1)[stretches]
        return ids[np.lexsort((places, layout.languages[ids]))]

    def _window_ends(self, ids: np.ndarray, layout: Layout, generator: np.random.Generator) -> np.ndarray:
        """Fill windows with the utterances in this order, and return the position in `ids` at which each one ends.

        A window holds at most `batch_size` utterances, so that there is one for every batch. Windows are ended early at
        random only if a batch has several, because a step on very little speech is noisy, and harms the model.
        """
        batch_size = int(self.settings.batch_size)
        has_short_windows = batch_size * layout.frames[ids].mean() >= 2 * self.window_frames
        lengths = (layout.frames[ids] + 1).tolist()  # they were rounded down to whole frames
        pauses = layout.pauses_in(ids).clip(min=0).tolist()
        starts: list[int] = []
        room, window_language = 0, -1
        for position, language in enumerate(layout.languages[ids].tolist()):
            needed = pauses[position] + lengths[position]
            if language == window_language and language >= 0 and needed <= room and position - starts[-1] < batch_size:
                room -= needed
                continue
            starts.append(position)
            is_short = has_short_windows and generator.random() < _SHARE_OF_SHORT_WINDOWS
            room = int(self.window_frames * (generator.random() / 2 if is_short else 1)) - lengths[position]
            window_language = language
        return np.array([*starts[1:], len(ids)])
