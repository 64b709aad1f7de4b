"""Random access to the utterances of any corpus format, without holding them in memory."""

import os
from array import array
from bisect import bisect_right
from pathlib import Path

import numpy as np

from ds_train.data.dataset import Location
from ds_train.errors import UserError
from ds_train.speech import index_file
from ds_train.speech.audio import Clip
from ds_train.speech.index_cache import open_index_file
from ds_train.speech.sources import find_manifests
from ds_train.speech.sources.base import Utterance


class ManifestIndex:
    """The utterances that one path in a recipe stands for, by row.

    They lie in a cached file, which ranks, loader workers and later runs share through the page cache.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        manifests = find_manifests(path)
        self._listings = [manifest.listing for manifest in manifests]
        # The file stays open, so that another run may replace it in the cache.
        self._file = open_index_file(path, manifests)

        footer = index_file.read_footer(self._file)
        self.boundaries = footer["boundaries"]
        self.fingerprint = footer["fingerprint"]
        self._column_offsets = footer["columns"]
        if len(self) == 0:
            raise UserError(f"{path} holds no utterance")
        self.source_len = self._map_column("source_len")
        self.target_len = self._map_column("target_len")

    def __len__(self) -> int:
        return self.boundaries[-1]

    def __getitem__(self, row: int) -> Utterance:
        start = 0
        if row > 0:
            start = self._read_cell("ends", row - 1)
        end = self._read_cell("ends", row)
        return index_file.decode_utterance(os.pread(self._file.fileno(), end - start, start))

    def location(self, row: int) -> Location:
        return Location(self[row].key, str(self._listing_of(row)), self._read_cell("lines", row))

    def clip(self, row: int) -> Clip:
        return self[row].clip.located(self._listing_of(row).parent)

    def _listing_of(self, row: int) -> Path:
        return self._listings[bisect_right(self.boundaries, row) - 1]

    def _map_column(self, column: str) -> np.ndarray:
        mapped = np.memmap(self._file, np.int32, "r", self._column_offsets[column], len(self))
        return mapped.view(np.ndarray)  # a memmap is slow to index

    def _read_cell(self, column: str, row: int) -> int:
        # Reading, unlike mapping, does not make each worker's resident memory grow through the epoch.
        cell = array(index_file.COLUMNS[column])
        offset = self._column_offsets[column] + int(row) * cell.itemsize
        cell.frombytes(os.pread(self._file.fileno(), cell.itemsize, offset))
        return cell[0]
