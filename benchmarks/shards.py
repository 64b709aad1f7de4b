"""Measure a loader worker's speed on archives and on loose files, and how indexing time grows with the shards."""

import argparse
import json
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import RECIPES, make_corpus, on_ranks, spread
from benchmarks.index import in_a_fresh_process, measured
from ds_train.speech.corpus.index import ManifestIndex
from tests.support import corpora

UTTERANCES = 600
BATCH = 20
SHARD = 200  # utterances


def write_formats(folder, rows):
    """Write the same WAV files in each archive format, and return the paths by format."""
    paths = {"loose files": folder / "train.jsonl"}
    for name, write in {"tar": corpora.wenet_shards, "parquet": corpora.parquet, "Kaldi": wav_archive}.items():
        (folder / name).mkdir()
        paths[name] = write(folder / name, rows)
    return paths


def wav_archive(folder, rows):
    return corpora.kaldi_archive(folder, rows, only_wav=True)


def time_loading(overrides, paths, rounds):
    """Time all that a worker does for a batch, in each format. The formats take turns at each batch."""
    from ds_train.backends.funasr.backend import FunasrModel
    from ds_train.config.parsing import parse_settings
    from ds_train.config.recipe import load_recipe
    from ds_train.data.corpus import Corpus
    from ds_train.data.step_reader import StepReader

    recipe = load_recipe(str(RECIPES), "digits_paraformer", overrides)
    model = FunasrModel(recipe)
    readers = {}
    for name, path in paths.items():
        dataset = model.open_dataset(path, parse_settings(recipe), training=True)
        readers[name] = StepReader(Corpus([dataset]), 0, training=True)

    seconds = {name: np.zeros(rounds) for name in readers}
    for number in range(rounds):
        for ids in np.random.default_rng(number).permutation(UTTERANCES).reshape(-1, BATCH):
            for name in random.sample(list(readers), len(readers)):
                began = time.perf_counter()
                batch = readers[name].read_batch(ids, 0, [])
                seconds[name][number] += time.perf_counter() - began
                assert len(batch.keys) == BATCH
    return seconds


def report_loading(folder, overrides, rows, rounds):
    seconds = on_ranks(1, 1, time_loading, overrides, write_formats(folder, rows), rounds)
    for name, each in seconds.items():
        ratios = spread(seconds["loose files"] / each, 2)
        print(f"{name}: {spread(UTTERANCES / each)} utterances a second, {ratios} of loose files", flush=True)


def index_of(path):
    return measured(lambda: ManifestIndex(path))


def report_indexing(folder, rows, counts):
    """Print the time to index each number of shards.

    The shards are hard links to one file, which spares the disk. Each is still read and measured.
    """
    members = []
    for row in rows[:SHARD]:
        members += [(f"{row['key']}.txt", row["target"].encode()), (f"{row['key']}.wav", corpora.audio_bytes(row))]
    shard = corpora.write_tar(folder / "shard", members)
    for count in counts:
        (folder / str(count)).mkdir()
        for number in range(count):
            (folder / f"{count}/{number}.tar").hardlink_to(shard)
    for count in counts * 3:
        shard.touch()  # so that the cached index is out of date
        print(f"{count:,} shards of {SHARD}: {in_a_fresh_process(index_of, folder / str(count))}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--shards", type=int, nargs="+", default=[50, 500])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["DS_TRAIN_CACHE"] = str(folder / "cache")
        overrides = make_corpus(folder, UTTERANCES, 2)
        rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
        report_indexing(folder, rows, options.shards)  # first, since a child inherits this process's peak memory
        report_loading(folder, overrides, rows, options.rounds)


if __name__ == "__main__":
    main()
