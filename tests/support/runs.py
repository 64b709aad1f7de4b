"""Recipes to run, and ways to look at what a run left."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import ds_train

RECIPES = Path(__file__).parents[1] / "recipes"
SMALL = ("++dataset_conf.batch_size=900", "++scheduler_conf.warmup_steps=2")
PLAIN_SGD = ("++optim=sgd", "++optim_conf={lr:0.01,momentum:0.9}")
OWN_LAYERS = "++train_conf.fast=false"  # for equal bits
# A test marked `learns` must pass under any seed: `DS_TRAIN_TEST_SEED=3 pytest -m learns`.
SEED = int(os.environ.get("DS_TRAIN_TEST_SEED", "0"))
# With these, the shrunken Transformer transcribes the synthetic vowels without error after about 150 steps.
# A Paraformer of this size goes on miscounting tokens, by an amount that depends on the seed and on rounding.
LEARNS = (
    "++normalize=UtteranceMVN",  # without this, CTC may give only blanks for hundreds of steps
    "++normalize_conf={norm_vars:false}",
    "++frontend_conf.n_mels=24",
    "++frontend_conf.dither=0",
    "++specaug=null",
    "++encoder_conf.num_blocks=1",
    "++decoder_conf.num_blocks=1",
    "++model_conf.ctc_weight=0.7",
    "++optim_conf.lr=0.01",
    "++scheduler_conf.warmup_steps=10",
    "++dataset_conf.batch_size=1000",
)
# A tiny model's loss falls within a few steps and then levels off. With a rate that is still rising at the end,
# the first epoch is scored before that fall and the last one after it.
SLOW_START = ("++optim_conf.lr=0.003", "++scheduler_conf.warmup_steps=40")


def recipe(corpus, output, *overrides, name="paraformer_aishell", train="train.jsonl", val="val.jsonl"):
    sets = (f"++train_data_set_list='{corpus / train}'", f"++valid_data_set_list='{corpus / val}'")
    settings = (*sets, f"++output_dir={output}", f"++seed={SEED}", *SMALL, *overrides)
    return ("--config-path", RECIPES, "--config-name", name, *settings)


def make_digits(folder, train, val):
    """Strings of up to three real digits. The two sets share no recording."""
    script, sizes = RECIPES.parents[1] / "benchmarks/make_digits.py", [f"--train={train}", f"--val={val}"]
    subprocess.run(
        [sys.executable, script, os.environ["DS_TRAIN_FSDD"], folder, *sizes, "--max-digits=3"], check=True, timeout=120
    )
    return folder


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_close(actual, expected, tolerance=0.0):
    actual, expected = (weights(side) if isinstance(side, Path) else dict(side) for side in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def metrics(output, kind):
    return [row for row in json_lines(output / "metrics.jsonl") if row["kind"] == kind]


def ledger(output):
    return json.loads((output / "ledger.json").read_text())


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path): (hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_mtime_ns) for path in files}


def scalars(folder):
    """Every (tag, step) in the event files, read with TensorBoard's own loader."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = (event for path in sorted(folder.glob("events*")) for event in LegacyEventFileLoader(str(path)).Load())
    return [(value.tag, event.step) for event in events for value in event.summary.value]


def stock_decode(sources, batch_size=1, **options):
    """Runs in a process that has imported nothing of our FunASR layer."""
    from funasr import AutoModel

    model = AutoModel(device="cpu", disable_update=True, disable_pbar=True, ncpu=1, **options)
    results = model.generate(sources, batch_size=batch_size)
    return [result["text"] for result in results], model.model.state_dict()


def follow_readme(folder, source):
    """Runs an export's lines of Python, as a user would who has put their own file's name in."""
    code = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    os.chdir(folder)
    exec(code.replace("speech.wav", source), {})


class SignalAt(ds_train.Hook):
    """Sends this rank a signal as a step begins."""

    every_rank = True

    def __init__(self, step, name="SIGTERM", rank=0):
        self.step, self.number, self.rank = step, getattr(signal, name), rank

    def before_step(self, run):
        if run.progress.step + 1 == self.step and ds_train.distributed.rank() == self.rank:
            while any(run.output_dir.glob(".staging-*")):  # so that the test knows which save stands
                time.sleep(0.01)
            os.kill(os.getpid(), self.number)


class PauseAt(ds_train.Hook):
    """Holds the run, once it has taken so many steps, until the test ends it."""

    def __init__(self, step):
        self.step = step

    def before_step(self, run):
        if run.progress.step == self.step:
            print("paused", flush=True)
            time.sleep(240)


class FailAt(SignalAt):
    def before_step(self, run):
        if run.progress.step + 1 == self.step and ds_train.distributed.rank() == self.rank:
            raise RuntimeError("the disk is on fire")


def hook(kind, **arguments):
    listed = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"++train_conf.hooks=[{{_target_:tests.support.runs.{kind}{listed}}}]"
