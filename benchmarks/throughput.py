"""Seconds of audio per second over whole epochs, with validation and saving: FunASR, ours, and the floor.

Cases run in turn, round after round. The first epoch of each run warms up and is not counted.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import torch

import ds_train
from benchmarks.common import HAS_GPU, make_corpus, now, on_ranks, our_job, spread, train_funasr, train_ours

BASELINE, FLOOR = "FunASR, torchaudio's filterbank, fp32", "floor, fp32"


class EpochClock(ds_train.Hook):
    def __init__(self):
        self.marks = []

    def after_epoch(self, run, report):
        self.marks.append(now())


def ours(recipe, overrides, zero="zero0", *extra):
    train_ours(recipe, [*overrides, *extra], clock := EpochClock(), zero)
    return clock.marks


def funasr(recipe, overrides, torchaudio, *extra):
    marks = []
    train_funasr(recipe, [*overrides, *extra], lambda save: (save(), marks.append(now())), torchaudio)
    return marks


def floor(recipe, overrides):
    """Forward, backward and a fused step over batches that are already on the device."""
    from ds_train.engine import runtime

    job, device = our_job(recipe, overrides), runtime.device()
    model, epochs = job.model.to(device).train(), job.settings.train_conf.max_epoch
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    windows, marks = list(job.feeds.training.windows(0, 0, 0, epochs)), []
    batches = [window.batches[0].with_tensors(lambda tensor: tensor.to(device)) for window in windows]
    for window, batch in zip(windows, batches, strict=True):
        model(**batch.inputs)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        if window.span.ends_epoch:
            marks.append(now())
    return marks


def cases(ranks):
    found = {BASELINE: (funasr, True), "FunASR, its fall-back filterbank, fp32": (funasr, False)}
    if HAS_GPU:
        found["FunASR, torchaudio's filterbank, bf16"] = (funasr, True, "++train_conf.use_bf16=true")
    found |= {f"ours, stage {stage}, fp32": (ours, f"zero{stage}") for stage in (range(3) if ranks == 1 else [0])}
    from ds_train.engine.runtime import has_fast_bf16

    precision = "bf16" if on_ranks(1, 1, has_fast_bf16) else "fp32"
    found[f"ours, tuned, {precision}"] = (ours, "zero0", "++train_conf.fast=true")
    return found | ({FLOOR: (floor,)} if ranks == 1 else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=["digits_paraformer", "digits_conformer"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1] if torch.cuda.device_count() == 1 else [1, 2])
    parser.add_argument("--utterances", type=int, default=2000, help="to train on; a tenth as many validate")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2, help="counted, in each round")
    parser.add_argument("--threads", type=int, default=1, help="per rank")
    parser.add_argument("--workers", type=int, default=0, help="loader processes per rank")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="run the cases whose name has one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        overrides = make_corpus(Path(folder), options.utterances, options.utterances // 10)
        overrides += [f"++train_conf.max_epoch={options.epochs + 1}", f"++dataset_conf.num_workers={options.workers}"]
        audio = (
            sum(json.loads(line)["source_len"] for line in Path(folder, "train.jsonl").read_text().splitlines()) / 100
        )
        print(
            "| Recipe | Ranks | Case | Audio s per s | Speed, FunASR's = 1 | Time, the floor's = 1 |\n"
            + "|---" * 6
            + "|"
        )
        for recipe in options.recipes:
            for ranks in options.ranks:
                chosen = {
                    name: case for name, case in cases(ranks).items() if any(word in name for word in options.only)
                }
                speeds = defaultdict(list)
                for _ in range(options.rounds):
                    for name, (function, *extra) in chosen.items():
                        marks = on_ranks(ranks, options.threads, function, recipe, overrides, *extra)
                        speeds[name] += [audio / (end - start) for start, end in pairwise(marks)]
                _print_rows(recipe, ranks, speeds)


def _print_rows(recipe, ranks, speeds):
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    for name, median in medians.items():
        faster = f"{median / medians[BASELINE]:.2f}" if BASELINE in medians else ""
        slower = f"{medians[FLOOR] / median:.2f}" if FLOOR in medians else ""
        print(f"| {recipe} | {ranks} | {name} | {spread(speeds[name])} | {faster} | {slower} |", flush=True)


if __name__ == "__main__":
    main()
