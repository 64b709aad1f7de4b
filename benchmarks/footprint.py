"""Measure the pause for a save at 100M parameters, the gain from recomputing, and the cost of a larger corpus."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import ds_train
from benchmarks.common import make_corpus, now, on_ranks, spread, train_funasr, train_ours
from benchmarks.released import Enough
from ds_train.metrics.memory import GB, memory_use

RECIPE = "digits_paraformer"
LARGE = [
    "++encoder_conf={output_size:512,linear_units:2048,num_blocks:30}",
    "++decoder_conf.linear_units=2048",
    "++predictor_conf.idim=512",
]


def bytes_kept():
    return sum(path.stat().st_size for path in Path("out").rglob("*") if path.is_file())


class Pauses(ds_train.Hook):
    """Times the pause for each save. Real saves are minutes apart, so it first waits, untimed, for an idle disk."""

    def __init__(self):
        self.seconds = []

    def before_validation(self, run):
        while any(run.output_dir.glob(".staging-*")):
            time.sleep(0.05)
        os.sync()

    def after_save(self, run, report):
        self.seconds.append(report.pause_seconds)
        self.parameters = sum(parameter.numel() for parameter in run.model.parameters())


def our_saves(overrides):
    train_ours(RECIPE, overrides, pauses := Pauses())
    return pauses.seconds, bytes_kept(), pauses.parameters


def funasrs_saves(overrides):
    seconds = []

    def timed(save):
        os.sync()
        began = now()
        save()
        seconds.append(now() - began)

    train_funasr(RECIPE, overrides, timed)
    return seconds, bytes_kept()


class Steps(ds_train.Hook):
    """Ends the run after some steps, and reports their times and the peak memory."""

    every_rank = True

    def __init__(self, count):
        self.count, self.seconds = count, []

    def after_step(self, run, report):
        self.seconds.append(report.seconds["total_time"])
        if len(self.seconds) == self.count:
            ds_train.distributed.all_arrive(600)
            raise Enough


def some_steps(overrides, count):
    try:
        train_ours(RECIPE, overrides, steps := Steps(count))
    except Enough:
        return steps.seconds
    raise AssertionError("the run ended early")


def peak_of_a_step(overrides):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # or the peak would count freed memory that is kept for reuse
    some_steps(overrides, 1)
    use = memory_use()
    return (use.device_peak or use.host_peak) / GB


def report_saves(data):
    overrides = [*data, *LARGE, "++train_conf={max_epoch:10,keep_nbest_models:10,avg_nbest_model:2}"]
    (their_pauses, theirs), (pauses, kept, size) = (
        on_ranks(1, 1, funasrs_saves, overrides),
        on_ranks(1, 1, our_saves, overrides),
    )
    print(f"{size / 1e6:.0f}M parameters, pause: FunASR {spread(their_pauses, 2)} s, ours {spread(pauses, 2)} s")
    print(
        f"kept for 10 checkpoints: FunASR {theirs / GB:.2f} GB, ours {kept / GB:.2f} GB, ratio {kept / theirs:.2f}",
        flush=True,
    )


def report_memory(data):
    deep = ["++encoder_conf.num_blocks=30", "++dataset_conf.batch_size=24000"]
    for recomputes in (False, True):
        peak = on_ranks(1, 1, peak_of_a_step, [*data, *deep, f"++train_conf.activation_checkpointing={recomputes}"])
        print(
            f"30 small blocks, batch_size 24000, activation_checkpointing={recomputes}: peak {peak:.2f} GB", flush=True
        )


def report_corpus_size(data, folder):
    """Print the time of a step on the corpus, and on ten copies of it.

    Unshuffled buffers of the corpus's size give both runs the same batches.
    """
    lines = (folder / "train.jsonl").read_text()
    (folder / "tenfold.jsonl").write_text(lines * 10)
    seconds = {"train.jsonl": [], "tenfold.jsonl": []}
    for name in [*seconds] * 3:
        same = ["++dataset_conf.shuffle=false", f"++dataset_conf.sort_size={len(lines.splitlines())}"]
        seconds[name].append(
            statistics.median(on_ranks(1, 1, some_steps, [*data, *same, f"++train_data_set_list={folder / name}"], 12))
        )
    print("seconds per step: the corpus {}, ten times it {}".format(*(spread(each, 3) for each in seconds.values())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["saves", "memory", "corpus"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if only in (None, "saves"):
            report_saves(make_corpus(folder / "one", 1, 1))
        data = make_corpus(folder, 200, 2)
        if only in (None, "memory"):
            report_memory(data)
        if only in (None, "corpus"):
            report_corpus_size(data, folder)


if __name__ == "__main__":
    main()
