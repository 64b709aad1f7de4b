"""Measure the time and memory of the manifest index, beside FunASR's IndexDSJsonl.

    python -m benchmarks.index [--lines 500000 5000000]

Each measurement is a fresh process. Memory is the growth of its resident size, after the imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.common import spread
from ds_train.config.settings import DataSettings
from ds_train.data.corpus import Corpus
from ds_train.data.filters import length_filters
from ds_train.data.loaders import TrainingLoader
from ds_train.data.plan import StockPlanner
from ds_train.metrics.memory import memory_use
from ds_train.speech.corpus.index import ManifestIndex

SETTINGS = DataSettings(batch_type="token", batch_size=60000, sort_size=1024, num_workers=4)
MB = 2**20
ROUNDS = 5


class RowsOnly:
    """A dataset that reads only its index and no audio. The index is the part that could grow with the corpus."""

    def __init__(self, manifest):
        self.index = index = ManifestIndex(manifest)
        self.name, self.fingerprint, self.boundaries = str(manifest), index.fingerprint, index.boundaries
        self.source_len, self.target_len = index.source_len, index.target_len
        self.filters = length_filters(SETTINGS, self.source_len, self.target_len)

    def load(self, row):
        return self.index[row].text

    def collate(self, items):
        return {"targets": items}

    def location(self, row):
        return self.index.location(row)


def write_manifest(path, lines):
    generator = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(lines):
            target = "".join(map(chr, generator.choices(range(0x4E00, 0x5E00), k=generator.randint(5, 25))))
            row = {"key": f"utt{number:09d}", "source": f"/data/corpus/wav/{number // 1000:05d}/utt{number:09d}.wav"}
            row |= {"source_len": generator.randint(100, 1000), "target": target, "target_len": len(target)}
            file.write(json.dumps(row, ensure_ascii=False) + "\n")


def measured(work):
    """Call `work`, and describe its time, the memory that its result holds, and the peak memory."""
    before, began = memory_use(), time.perf_counter()
    kept = work()
    seconds, after = time.perf_counter() - began, memory_use()
    del kept
    held, peak = (after.host - before.host) / MB, (after.host_peak - before.host) / MB
    return f"{seconds:.2f} s, {held:.0f} MB held, {peak:.0f} MB at the peak"


def loader_of(manifest):
    return TrainingLoader(Corpus([RowsOnly(manifest)]), StockPlanner(SETTINGS, 0), SETTINGS, 0, 1)


def ours(manifest):
    return measured(lambda: loader_of(manifest))


def funasrs(manifest):
    from funasr.datasets.audio_datasets.index_ds import IndexDSJsonlRankFull

    return measured(lambda: IndexDSJsonlRankFull(str(manifest)))


def seconds_of(case, manifest):
    manifest.touch()  # so that the cached index is out of date
    return float(in_a_fresh_process(case, manifest).split()[0])


def in_a_fresh_process(case, manifest):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(case, manifest).result()


def epoch(manifest):
    """Read one epoch, and describe the memory of the rank and its workers. It sums PSS, so shared pages count once."""
    loader, process, sizes = loader_of(manifest), psutil.Process(), []
    marks = {round(loader.steps_per_epoch * share) for share in (0.05, 0.35, 0.65, 0.95)}
    for number, _ in enumerate(loader.steps(max_epoch=1)):
        if number in marks:
            sizes.append(sum(each.memory_full_info().pss for each in (process, *process.children())) / MB)
    return ", ".join(f"{size:.0f}" for size in sizes) + " MB at 5, 35, 65 and 95% of the epoch"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lines", type=int, nargs="+", default=[500_000, 5_000_000])
    options = parser.parse_args()
    for lines in options.lines:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DS_TRAIN_CACHE"] = folder
            write_manifest(manifest := Path(folder) / "train.jsonl", lines)
            cases = {
                "FunASR's index": funasrs,
                "first start": ours,
                "second start": ours,
                "epoch with 4 workers": epoch,
            }
            for label, case in cases.items():
                print(f"{lines:>9,} lines, {label}: {in_a_fresh_process(case, manifest)}", flush=True)
            if lines == options.lines[0]:
                ratios = [seconds_of(ours, manifest) / seconds_of(funasrs, manifest) for _ in range(ROUNDS)]
                print(f"{lines:>9,} lines: a first start takes {spread(ratios, 2)} times as long as FunASR's")


if __name__ == "__main__":
    main()
