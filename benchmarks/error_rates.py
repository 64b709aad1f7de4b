"""Train a whole recipe in fp32 and on the tuned path, and report the validation CER of the averaged weights.

Stock AutoModel decodes one utterance at a time, and jiwer scores. Nothing is timed, so runs share the cores.
"""

import argparse
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import jiwer

import ds_train
from benchmarks.common import make_corpus, on_ranks, train_ours

CASES = {
    "fp32": [],
    "tuned": ["++train_conf.fast=true"],
    "tuned_bf16": ["++train_conf.fast=true", "++train_conf.use_bf16=true"],
}


def train_and_score(case, recipe, overrides, manifest):
    from funasr import AutoModel

    train_ours(recipe, [*overrides, *CASES[case]], ds_train.Hook())
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    model = AutoModel(model="out", init_param="out/model.pt.avg3", disable_update=True, disable_pbar=True, ncpu=1)
    heard = ["".join(result["text"] for result in model.generate(row["source"])) for row in rows]
    return 100 * jiwer.cer([row["target"] for row in rows], [text.replace(" ", "") for text in heard])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=["digits_paraformer", "digits_conformer"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["fp32", "tuned"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--jobs", type=int, default=min(2, os.cpu_count()), help="runs at a time, of one thread each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.jobs) as pool:
        data = make_corpus(Path(name), 2000, 203)

        def measure(run):
            recipe, seed, case = run
            cer = on_ranks(1, 1, train_and_score, case, recipe, [*data, f"++seed={seed}"], Path(name, "val.jsonl"))
            return f"{recipe}, {case}, seed {seed}: CER {cer:.2f}%"

        for line in pool.map(measure, product(options.recipes, options.seeds, options.cases)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
