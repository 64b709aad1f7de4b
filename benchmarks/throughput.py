"""Measure seconds of audio per second over whole epochs, with validation and saving: FunASR, ours, and the floor.

The cases take turns, an epoch each, and ratios are taken within a round.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from benchmarks.common import (
    HAS_GPU,
    make_corpus,
    our_job,
    spread,
    train_funasr,
    train_ours,
)
from benchmarks.turns import take_turns

BASELINE, FLOOR = "FunASR, torchaudio's filterbank, fp32", "floor, fp32"


def ours(turns, recipe, overrides, zero="zero0", *extra):
    train_ours(recipe, [*overrides, *extra], turns, zero)


def funasr(turns, recipe, overrides, torchaudio, *extra):
    train_funasr(recipe, [*overrides, *extra], lambda save: (save(), turns.hand_over()), torchaudio)


def funasr_keeping_memory(*arguments):
    """Train with FunASR under our allocator setting, to show how much of our lead its users could get too."""
    from ds_train.startup.process import make_allocator_keep_freed_memory

    make_allocator_keep_freed_memory()
    funasr(*arguments)


def floor(turns, recipe, overrides):
    """Run only forward, backward and a fused optimizer step, on batches that are already on the device."""
    from ds_train.engine import runtime
    from ds_train.startup.job import plan_batches

    job, device = plan_batches(our_job(recipe, overrides)), runtime.device()
    model, epochs = job.model.to(device).train(), job.settings.train_conf.max_epoch
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    steps = [step.map_tensors(lambda tensor: tensor.to(device)) for step in job.loaders.training.steps(epochs)]
    for step in steps:
        model(**step.batches[0].inputs)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step.position.ends_epoch:
            turns.hand_over()


def cases(ranks):
    found = {BASELINE: (funasr, True), "FunASR, its fall-back filterbank, fp32": (funasr, False)}
    if HAS_GPU:
        found["FunASR, torchaudio's filterbank, bf16"] = (funasr, True, "++train_conf.use_bf16=true")
    elif ranks == 1:
        found["FunASR, torchaudio's, with our allocator setting, fp32"] = (funasr_keeping_memory, True)
    found |= {f"ours, stage {stage}, fp32": (ours, f"zero{stage}") for stage in (range(3) if ranks == 1 else [0])}
    found |= {f"ours, `fast={fast}`": (ours, "zero0", f"++train_conf.fast={fast}") for fast in ("false", "true")}
    return found | ({FLOOR: (floor,)} if ranks == 1 else {})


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
