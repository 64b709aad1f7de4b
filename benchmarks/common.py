"""Helpers that the benchmarks share: they build the corpus, start fresh processes, and time the two trainers."""

import multiprocessing
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import ds_train
from ds_train.distributed import free_port

RECIPES = Path(__file__).parent / "recipes"
HAS_GPU = torch.cuda.device_count() > 0
TIMEOUT = 3600
PRELOADED = ["funasr.bin.train_ds", "ds_train.api", "deepspeed.runtime.zero.muon.muon_optimizer", "matplotlib.figure"]

context = multiprocessing.get_context("forkserver")
# Forking after CUDA has started does not work, and importing DeepSpeed may start it.
context.set_forkserver_preload([] if HAS_GPU else PRELOADED)


def make_corpus(folder, train, val, max_digits=12):
    recordings = os.environ.get("DS_TRAIN_FSDD") or sys.exit(
        "set DS_TRAIN_FSDD to the recordings folder of the Free Spoken Digit Dataset"
    )
    script = Path(__file__).with_name("make_digits.py")
    sizes = [f"--train={train}", f"--val={val}", f"--max-digits={max_digits}"]
    subprocess.run([sys.executable, script, recordings, folder, *sizes], check=True)
    names = {
        "train_data_set_list": "train.jsonl",
        "valid_data_set_list": "val.jsonl",
        "tokenizer_conf.token_list": "tokens.txt",
    }
    return [f"++{key}={folder / name}" for key, name in names.items()]


class Ranks:
    """Runs a function in fresh processes, one for each rank, in an empty folder."""

    def __init__(self, ranks, threads, function, *arguments):
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name)
        group = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "OMP_NUM_THREADS": str(threads),
        }
        variables = [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        self._processes = [
            context.Process(target=_child, args=(self._path, each, function, arguments)) for each in variables
        ]
        for process in self._processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def wait_until(self, condition):
        """Wait for the condition. If a rank fails or the time runs out first, exit with the ranks' output."""
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            if any(process.exitcode for process in self._processes) or time.monotonic() > deadline:
                sys.exit((self._path / "output.log").read_text()[-4000:])
            time.sleep(0.1)

    def result(self):
        """Wait for all ranks to finish, and return what rank 0 returned."""
        self.wait_until(lambda: all(process.exitcode == 0 for process in self._processes))
        return pickle.loads((self._path / "result0").read_bytes())


def on_ranks(ranks, threads, function, *arguments):
    with Ranks(ranks, threads, function, *arguments) as running:
        return running.result()


def _child(folder, variables, function, arguments):
    os.environ.update(variables)
    os.chdir(folder)
    with Path("output.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(int(variables["OMP_NUM_THREADS"]))
    Path(f"result{variables['RANK']}").write_bytes(pickle.dumps(function(*arguments)))


def now():
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def our_job(recipe, overrides, zero=None):
    from ds_train.config.recipe import load_recipe
    from ds_train.startup.from_recipe import job_from_recipe
    from ds_train.startup.process import start_process
    from ds_train.utils import log

    log.set_up(capture_libraries=True)
    start_process(keep_freed_memory=True)
    return job_from_recipe(load_recipe(str(RECIPES), recipe, [*overrides, "++output_dir=out"]), zero)[0]


def train_ours(recipe, overrides, hook, zero=None):
    from ds_train.startup.sequence import open_trainer

    job = our_job(recipe, overrides, zero)
    with open_trainer(job, [hook]) as trainer:
        trainer.fit()
    ds_train.distributed.all_arrive(TIMEOUT)


def train_funasr(recipe, overrides, around_save, torchaudio=False):
    """Train with FunASR's own trainer. `around_save(save)` is called in place of each save."""
    from funasr.bin import train_ds
    from funasr.train_utils.trainer_ds import Trainer
    from funasr.utils import fbank

    from benchmarks import funasr_baseline
    from ds_train.config.recipe import load_recipe

    if not HAS_GPU:
        funasr_baseline.redirect_to_cpu()
        overrides = [*overrides, "++device=cpu", "++backend=gloo"]
    if torchaudio:
        funasr_baseline.use_torchaudio_fbank(Path(os.environ["TORCHAUDIO_DIR"]))
    else:
        import kaldi_native_fbank

        fbank._HAS_TORCHAUDIO, fbank._knf = False, kaldi_native_fbank
    save = Trainer.save_checkpoint
    Trainer.save_checkpoint = lambda *args, **kwargs: around_save(lambda: save(*args, **kwargs))
    # Paraformer leaves a tensor unused, which DDP has to be told.
    unused = f"++train_conf.find_unused_parameters={'paraformer' in recipe}"
    settings = [unused, "++output_dir=out", "++disable_update=true", f"++ncpu={torch.get_num_threads()}"]
    train_ds.main(**load_recipe(str(RECIPES), recipe, [*overrides, *settings]))


def spread(values, digits=0):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
