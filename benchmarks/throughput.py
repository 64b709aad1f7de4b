"""Seconds of audio per second over whole epochs, with validation and saving: FunASR, ours, and the floor.

All cases stay alive and take turns in shuffled order, an epoch each, so that a machine whose speed drifts treats them
alike. Ratios are taken within a round. The first round warms up and is not counted.
"""

import argparse
import json
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

import ds_train
from benchmarks.common import (
    HAS_GPU,
    Ranks,
    context,
    make_corpus,
    now,
    on_ranks,
    our_job,
    spread,
    train_funasr,
    train_ours,
)

BASELINE, FLOOR = "FunASR, torchaudio's filterbank, fp32", "floor, fp32"


class Turns(ds_train.Hook):
    """A rank's side of the turns. Our save follows `after_epoch`, so it is timed with the next epoch."""

    every_rank = True

    def __init__(self, pipes):
        self._pipes, self._began = pipes, None

    def hand_over(self):
        pipe = self._pipes[ds_train.distributed.rank()]
        pipe.send(now() - self._began if self._began else None)
        pipe.recv()
        self._began = now()

    def after_epoch(self, run, report):
        self.hand_over()


def ours(turns, recipe, overrides, zero="zero0", *extra):
    train_ours(recipe, [*overrides, *extra], turns, zero)


def funasr(turns, recipe, overrides, torchaudio, *extra):
    train_funasr(recipe, [*overrides, *extra], lambda save: (save(), turns.hand_over()), torchaudio)


def funasr_keeping_memory(*arguments):
    """Shows how much of our lead is the allocator's setting, which FunASR's users could make too."""
    from ds_train.startup.process import make_allocator_keep_freed_memory

    make_allocator_keep_freed_memory()
    funasr(*arguments)


def floor(turns, recipe, overrides):
    """Forward, backward and a fused step over batches that are already on the device."""
    from ds_train.engine import runtime

    job, device = our_job(recipe, overrides), runtime.device()
    model, epochs = job.model.to(device).train(), job.settings.train_conf.max_epoch
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    steps = [step.map_tensors(lambda tensor: tensor.to(device)) for step in job.loaders.training.steps(epochs)]
    for step in steps:
        model(**step.batches[0].inputs)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step.position.ends_epoch:
            turns.hand_over()


def has_fast_bf16():
    from ds_train.engine import runtime

    return runtime.has_fast_bf16()


def cases(ranks):
    found = {BASELINE: (funasr, True), "FunASR, its fall-back filterbank, fp32": (funasr, False)}
    if HAS_GPU:
        found["FunASR, torchaudio's filterbank, bf16"] = (funasr, True, "++train_conf.use_bf16=true")
    elif ranks == 1:
        found["FunASR, torchaudio's, with our allocator setting, fp32"] = (funasr_keeping_memory, True)
    found |= {f"ours, stage {stage}, fp32": (ours, f"zero{stage}") for stage in (range(3) if ranks == 1 else [0])}
    precision = "bf16" if on_ranks(1, 1, has_fast_bf16) else "fp32"
    found[f"ours, `fast`, {precision}"] = (ours, "zero0", "++train_conf.fast=true")
    return found | ({FLOOR: (floor,)} if ranks == 1 else {})


def take_turns(chosen, recipe, overrides, ranks, options):
    """The seconds of each case's epochs."""
    with ExitStack() as stack:
        running = {}
        for name, (function, *extra) in chosen.items():
            mine, theirs = zip(*(context.Pipe() for _ in range(ranks)), strict=True)
            group = Ranks(ranks, options.threads, function, Turns(theirs), recipe, overrides, *extra)
            running[name] = (stack.enter_context(group), mine)
            _end_of_turn(*running[name])
        seconds = {name: [] for name in chosen}
        for number in range(options.rounds):
            # A case can be slowed by what the one before it left to the kernel, such as writes and freed pages.
            for name, (group, pipes) in random.Random(number).sample(list(running.items()), len(running)):
                for pipe in pipes:
                    pipe.send("go")
                seconds[name].append(_end_of_turn(group, pipes))
        for group, pipes in running.values():
            for pipe in pipes:
                pipe.send("finish")
            group.result()
        return seconds


def _end_of_turn(group, pipes):
    group.wait_until(lambda: all(pipe.poll() for pipe in pipes))
    return max(pipe.recv() or 0.0 for pipe in pipes)


def print_rows(recipe, ranks, seconds, audio):
    def ratio(over, under):
        pairs = zip(seconds.get(over, ()), seconds.get(under, ()), strict=False)
        return spread(ratios, 2) if (ratios := [a / b for a, b in pairs]) and over != under else ""

    for name, epochs in seconds.items():
        speed = spread([audio / each for each in epochs])
        print(f"| {recipe} | {ranks} | {name} | {speed} | {ratio(BASELINE, name)} | {ratio(name, FLOOR)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=["digits_paraformer", "digits_conformer"])
    parser.add_argument("--ranks", type=int, nargs="+", default=[1] if torch.cuda.device_count() == 1 else [1, 2])
    parser.add_argument("--utterances", type=int, default=300, help="to train on; a tenth as many validate")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1, help="per rank")
    parser.add_argument("--workers", type=int, default=0, help="loader processes per rank")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="run the cases whose name has one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        overrides = make_corpus(Path(folder), options.utterances, options.utterances // 10)
        overrides += [f"++train_conf.max_epoch={options.rounds + 1}", f"++dataset_conf.num_workers={options.workers}"]
        lines = Path(folder, "train.jsonl").read_text().splitlines()
        audio = sum(json.loads(line)["source_len"] for line in lines) / 100
        print("| Recipe | Ranks | Case | Audio s per s | Speed, FunASR's = 1 | Time, the floor's = 1 |")
        print("|---" * 6 + "|", flush=True)
        for recipe in options.recipes:
            for ranks in options.ranks:
                chosen = {name: x for name, x in cases(ranks).items() if any(word in name for word in options.only)}
                print_rows(recipe, ranks, take_turns(chosen, recipe, overrides, ranks, options), audio)


if __name__ == "__main__":
    main()
