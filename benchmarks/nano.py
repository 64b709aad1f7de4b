"""Compare Fun-ASR-Nano at its released size with FunASR's: the time of a step on a CPU, and the activations' memory.

Two of these models do not fit in a small machine's memory, so each run has a process to itself, and they alternate.
"""

import argparse
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

import ds_train
from benchmarks.common import HAS_GPU, on_ranks, spread, train_ours
from benchmarks.released import SENTENCE_FRAMES, Enough, corpus_for, time_funasr, time_ours
from tests.support import processes

RECIPE = "fun_asr_nano"
KINDS_OF_BF16 = {
    "weights": {"bf16": {"enabled": True}},
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
}


class Activations(ds_train.Hook):
    """Measures what a forward adds to the device's memory, at its peak or at that of its backward."""

    def __init__(self):
        self.peak = 0

    def before_train(self, run):
        run.model.register_forward_pre_hook(self._begin)
        for parameter in run.model.parameters():
            if parameter.requires_grad:  # a gradient is no activation
                parameter.register_post_accumulate_grad_hook(self._drop_gradient)

    def _begin(self, *_):
        self._at_rest = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()

    def _drop_gradient(self, parameter):
        self.peak = torch.cuda.max_memory_allocated() - self._at_rest
        parameter.grad = None

    def after_step(self, run, report):
        raise Enough


def multiply_through_fp32():
    """Make the CPU's bf16 products quick. The simulated device does not count the memory that its kernels work in."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "addmm", "bmm"):

        def product(*factors, name=name, **options):
            result = getattr(torch, name)(*(each.float() for each in factors), **options, out=torch.empty(0))
            return result.to(factors[0].dtype)

        library.impl(name, product, "CPU")
    return library


def peak_of_activations(overrides, zero):
    from ds_train.startup.probe import MemoryProbe

    MemoryProbe.try_all = lambda *_: None  # it would double the time
    _kept_alive = None if torch.version.cuda else multiply_through_fp32()
    hook = Activations()
    with suppress(Enough):
        train_ours(RECIPE, overrides, hook, zero)
    return hook.peak


def report_memory(overrides, kind, folder):
    zero = folder / "zero.json"
    zero.write_text(json.dumps(KINDS_OF_BF16[kind]))
    peaks = []
    for extra in (["++train_conf.fast=false"], []):
        arguments = ([*overrides, "++llm_conf.llm_dtype=bf16", *extra], str(zero))
        if HAS_GPU:
            peaks.append(on_ranks(1, 4, peak_of_activations, *arguments))
        else:
            peaks.append(processes.run(peak_of_activations, *arguments, device="simulated").value)
    theirs, ours = (peak / 1e9 for peak in peaks)
    print(f"bf16 {kind}: {theirs:.2f} GB with FunASR's forward, {ours:.2f} GB with ours ({ours / theirs:.2f})")


def report_speed(overrides, options):
    speeds = []
    for _ in range(options.rounds):
        theirs, ours = (on_ranks(1, options.threads, each, RECIPE, overrides, 2) for each in (time_funasr, time_ours))
        print(f"  a step in fp32: FunASR {theirs:.2f} s, ours {ours:.2f} s", flush=True)
        speeds.append(theirs / ours)
    print(f"{spread(speeds, 2)} times as fast")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = [*KINDS_OF_BF16, "speed"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sentences", type=int, default=14, help="in a batch")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    processes.TIMEOUT = 3600
    with tempfile.TemporaryDirectory() as folder:
        overrides = corpus_for(RECIPE, Path(folder), 6 * options.sentences, 2, SENTENCE_FRAMES)
        overrides.append(f"++dataset_conf={{batch_type:example,batch_size:{options.sentences},shuffle:false}}")
        for kind in KINDS_OF_BF16:
            if kind in options.only:
                report_memory(overrides, kind, Path(folder))
        if "speed" in options.only:
            report_speed(overrides, options)


if __name__ == "__main__":
    main()
