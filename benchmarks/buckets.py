"""Measure the buckets that `train_conf.cuda_graphs` would choose for a corpus: their number, padding and coverage.

    python -m benchmarks.buckets MANIFEST

It needs no GPU. Each character is a token. The buckets are tried on the first epoch, and on a late one, whose batches
had no part in the choice.
"""

import argparse
import json
import string
import tempfile
from pathlib import Path

import torch

from benchmarks.common import on_ranks, our_job

NARROW = ["++width=16", "++inner=16", "++encoder_conf.num_blocks=2", "++decoder_conf={num_blocks:2,att_layer_num:2}"]


def fits(overrides):
    from ds_train.model.graphs.buckets import fit_of
    from ds_train.model.graphs.model_graphs import ModelGraphs
    from ds_train.model.precision import FP32
    from ds_train.startup.graphs import plan_graphs
    from ds_train.startup.job import plan_batches
    from ds_train.utils.patching import Patches

    job, graphs = plan_batches(our_job("paraformer_large", overrides)), ModelGraphs()
    graphs.wrap(job.find_stacks(job.model), Patches())
    plan_graphs(job, FP32, graphs)
    lines = []
    for epoch in (0, 9):
        for stack in graphs.stacks:
            stack.recorded = []
        with torch.no_grad():
            for step in job.loaders.training.steps(epoch + 1, epoch):
                job.model.train()(**step.batches[0].inputs)
        for stack in graphs.stacks:
            fit = fit_of([call.shape for call in stack.recorded], stack.buckets)
            figures = f"{len(stack.buckets)} buckets serve {fit.served:.1%}, with {fit.padding:.1%} of padding"
            lines.append(f"epoch {epoch + 1} ({step.position.slice_batches} batches), {stack.name}: {figures}")
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", type=Path)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    texts = [json.loads(line)["target"] for line in options.manifest.read_text(encoding="utf-8").splitlines()]
    characters = sorted(set("".join(texts)) - set(string.whitespace))
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.txt")
        tokens.write_text("\n".join(["<blank>", "<s>", "</s>", "<space>", *characters, "<unk>"]), encoding="utf-8")
        data = [f"++train_data_set_list={options.manifest.resolve()}", f"++tokenizer_conf.token_list={tokens}"]
        print(*on_ranks(1, 1, fits, [*data, *NARROW, *options.overrides]), sep="\n")


if __name__ == "__main__":
    main()
