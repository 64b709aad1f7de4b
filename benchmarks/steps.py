"""Compare our training step with FunASR's on the released models' shapes: host syncs, kernel launches and speed.

The cases take turns, a few steps each, and ratios are taken within a round. Each corpus fits one sorting buffer, so
both trainers cut the same batches, and the rounds go from its shortest utterances to its longest.
"""

import argparse
import json
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import ds_train
from benchmarks.common import HAS_GPU, spread, train_ours
from benchmarks.released import SENTENCE_FRAMES, Enough, corpus_for, train_funasr_by_steps
from benchmarks.turns import take_turns
from tests.support import processes
from tests.support.simulated_cuda.hooks import Count

RECIPES = ("paraformer_large", "sensevoice_small")
NANO = "fun_asr_nano"
HOST_ONLY = ["++width=16", "++inner=16"]  # every operator is still launched, and has next to nothing to compute
BF16 = "++train_conf.use_bf16=true"
GRAPHS = "++train_conf.cuda_graphs=true"
OWN_LAYERS = "++train_conf.fast=false"
BASELINE = "FunASR"
ON_A_CPU = {"ours": [], "ours, `fast=true`": ["++train_conf={fast:true,use_bf16:false}"]}
ON_A_GPU = {"ours": [], "ours, `cuda_graphs`": [GRAPHS]}


@dataclass(frozen=True)
class Row:
    kind: str
    recipe: str
    frames: int  # in a batch
    steps: int  # in a turn
    rounds: int
    overrides: list
    cases: dict  # the overrides of each case of ours
    mean_frames: int = 170  # of an utterance


def rows():
    if HAS_GPU:
        in_bf16 = {recipe: [BF16] for recipe in RECIPES} | {NANO: [BF16, "++llm_conf.llm_dtype=bf16"]}
        return [Row("gpu", name, 6000, 10, 6, each, ON_A_GPU, SENTENCE_FRAMES) for name, each in in_bf16.items()]
    found = [Row("host", recipe, 700, 2, 30, HOST_ONLY, ON_A_CPU) for recipe in RECIPES]
    return [*found, Row("full", RECIPES[0], 3000, 1, 7, [], ON_A_CPU)]


class StepTurns(ds_train.Hook):
    def __init__(self, turns, steps):
        self._turns = turns
        self._steps = steps
        self._done = 0

    def after_step(self, run=None, report=None):
        self._done += 1
        if self._done % self._steps == 0 and not self._turns.hand_over():
            raise Enough


def ours(turns, recipe, overrides, steps, *extra):
    with suppress(Enough):
        train_ours(recipe, [*overrides, *extra], StepTurns(turns, steps), "zero0")


def funasr(turns, recipe, overrides, steps):
    with suppress(Enough):
        train_funasr_by_steps(recipe, overrides, StepTurns(turns, steps))


def report_speed(row, folder, options):
    utterances = (row.rounds + 2) * row.steps * row.frames // row.mean_frames
    overrides = [*corpus_for(row.recipe, folder, utterances, 2, row.mean_frames), *row.overrides]
    overrides.append(f"++dataset_conf={{batch_size:{row.frames},sort_size:{utterances}}}")
    overrides.append(f"++dataset_conf.num_workers={options.workers}")
    overrides.append("++train_conf={log_interval:50,max_epoch:2}")
    cases = {BASELINE: (funasr, row.steps)} | {name: (ours, row.steps, *extra) for name, extra in row.cases.items()}

    seconds = take_turns(
        cases, row.recipe, overrides, 1, argparse.Namespace(rounds=row.rounds, threads=options.threads)
    )
    print(f"{row.recipe} {' '.join(row.overrides)}, {row.frames} frames:")
    for name, turns in seconds.items():
        speeds = [theirs / each for theirs, each in zip(seconds[BASELINE], turns, strict=True)]
        step = spread([each / row.steps for each in turns], 3)
        print(f"  {name}: {step} s a step, {spread(speeds, 2)} times as fast", flush=True)


def counted(recipe, overrides):
    train_ours(recipe, overrides, Count(), "zero0")
    return json.loads(Path("out/device0.json").read_text())


def report_counts(recipe, folder):
    overrides = [*corpus_for(recipe, folder, 20, 2), *HOST_ONLY, BF16, "++dataset_conf.batch_size=700"]
    for name, extra in (("`fast=false`", [OWN_LAYERS]), ("default", []), ("`cuda_graphs`", [GRAPHS])):
        with tempfile.TemporaryDirectory() as scratch:
            running = processes.run(counted, recipe, [*overrides, *extra], device="simulated", cwd=scratch)
        figures = running.ok().value
        print(f"{recipe}, {name}: {figures['sync']} syncs and {figures['launch']} launches a step", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    kinds = ["counts", "host", "full", "gpu"]
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--workers", type=int, default=4 if HAS_GPU else 0, help="loader processes")
    options = parser.parse_args()
    if "counts" in options.only and not HAS_GPU:  # the simulated device needs a torch without CUDA
        for recipe in RECIPES:
            with tempfile.TemporaryDirectory() as folder:
                report_counts(recipe, Path(folder))
    for row in rows():
        if row.kind in options.only:
            with tempfile.TemporaryDirectory() as folder:
                report_speed(row, Path(folder), options)


if __name__ == "__main__":
    main()
