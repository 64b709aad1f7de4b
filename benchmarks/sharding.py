"""Measure what each ZeRO stage costs and saves: memory on the device and on the host, collectives, and step time.

Device memory is counted on GPUs if the machine has enough of them, and otherwise on the tests' simulated device.
`--slow-link` also times the steps over a link of 1 Gbit/s. Only that part needs `unshare`, `tc` and user namespaces.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import ds_train
from benchmarks.common import RECIPES, TIMEOUT, on_ranks, spread
from benchmarks.released import corpus_for, time_funasr, time_ours
from ds_train.metrics.memory import GB
from tests.support import processes

STAGES = (0, 1, 2, 3)
PARAFORMER = "paraformer_large"
NARROW = ["++width=256", "++encoder_conf.num_blocks=36"]
BLOCKS = 36 + 16
OF_100M = ["++encoder_conf.num_blocks=22", "++decoder_conf={num_blocks:7,att_layer_num:7}"]
ONE_AT_A_TIME = ["++dataset_conf={batch_type:example,batch_size:1}"]
AVERAGES = ["++train_conf={max_epoch:2,keep_nbest_models:2,avg_nbest_model:2}"]
SENSEVOICE = ["++width=256", "++inner=1024", "++encoder_conf={num_blocks:24,tp_blocks:8}"]
SLOW_LINK = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 200ms"


def train(overrides, stage, output):
    from ds_train.cli import main

    recipe = ["--config-path", str(RECIPES), "--config-name", PARAFORMER, f"--deepspeed_config=zero{stage}"]
    assert main([*recipe, *overrides, f"++output_dir={output}"]) == 0


def on_devices(ranks, function, *arguments):
    """Run the function on GPUs, or on simulated devices if there are too few. Return each rank's result."""
    options = {"device": "gpu"}
    if torch.cuda.device_count() < ranks:
        options = {"device": "simulated", "env": {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(ranks)))}}
    running = processes.Running(function, *arguments, ranks=ranks, **options)
    processes.wait_until(lambda: not all(process.is_alive() for process in running.processes), TIMEOUT)
    return running.finish().ok().values


def weights_bytes(output):
    weights = torch.load(Path(output, "model.pt"), mmap=True)["state_dict"]
    return sum(tensor.nbytes for tensor in weights.values())


def device_peaks(overrides, stage, output):
    """Train, and return the peak device memory during the memory probe and the peak after it."""
    from ds_train.startup.probe import MemoryProbe

    peaks = []
    try_all = MemoryProbe.try_all

    def measured(*arguments):
        try_all(*arguments)
        peaks.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()

    MemoryProbe.try_all = measured
    train(overrides, stage, output)
    return peaks[0], torch.cuda.max_memory_allocated()


def peaks_on_any_rank(ranks, overrides, stage):
    """Return the two peaks of `device_peaks`, the highest of any rank, in multiples of the fp32 weights."""
    with tempfile.TemporaryDirectory() as output:
        by_rank = on_devices(ranks, device_peaks, overrides, stage, output)
        return [max(peaks) / weights_bytes(output) for peaks in zip(*by_rank, strict=True)]


def report_device(folder, stages):
    overrides = [*corpus_for(PARAFORMER, folder, 4, 4), *NARROW, *ONE_AT_A_TIME, *AVERAGES]
    for stage in stages:
        probe, run = peaks_on_any_rank(4, overrides, stage)
        print(f"stage {stage}, 4 ranks: {max(probe, run):.2f} times the weights, {run:.2f} after the probe", flush=True)


def report_probe(folder, stages):
    data = corpus_for(PARAFORMER, folder, 16, 2)
    harder = ["++dataset_conf.batch_size=1500", "++train_conf={accum_grad:2,decode:true,max_epoch:2}"]
    for stage in stages:
        probe, run = peaks_on_any_rank(2, [*data, *NARROW, *harder], stage)
        print(f"stage {stage}: probe {probe:.2f}, run {run:.2f} times the weights: {probe / run - 1:+.1%}", flush=True)


class Collectives(ds_train.Hook):
    """Counts the collectives of the third step, on any back end."""

    every_rank = True

    def before_step(self, run):
        self._before = self._count()

    def after_step(self, run, report):
        if run.progress.step == 3 and ds_train.distributed.is_master():
            (run.output_dir / "collectives").write_text(json.dumps(self._count() - self._before))

    def _count(self):
        groups = torch.distributed.distributed_c10d._world.pg_map
        return sum(group._get_sequence_number_for_group() for group in groups)


def report_collectives(folder, stages):
    hook = "++train_conf.hooks=[{_target_:benchmarks.sharding.Collectives}]"
    overrides = [*corpus_for(PARAFORMER, folder, 6, 2), *NARROW, *ONE_AT_A_TIME, hook]
    for stage in stages:
        with tempfile.TemporaryDirectory() as output:
            on_ranks(2, 1, train, overrides, stage, output)
            count = json.loads(Path(output, "collectives").read_text())
        print(f"stage {stage}: {count} collectives a step, {count / BLOCKS:.1f} a block", flush=True)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def host_growth(overrides, stage, output):
    """Train, and write to a file how far this rank's peak host memory rose above what the imports take."""
    from ds_train.backends.funasr import backend  # noqa: F401

    imports = resident_bytes("VmRSS")
    train(overrides, stage, output)
    Path(output, f"growth{ds_train.distributed.rank()}").write_text(str(resident_bytes("VmHWM") - imports))


def report_host(folder, stages):
    overrides = [*corpus_for(PARAFORMER, folder, 8, 4), *OF_100M, *ONE_AT_A_TIME]
    for stage in stages:
        with tempfile.TemporaryDirectory() as output:
            growths = []
            for epochs in (1, 2):
                on_ranks(4, 1, host_growth, [*overrides, f"++train_conf.max_epoch={epochs}"], stage, output)
                growths.append(max(int(Path(output, f"growth{rank}").read_text()) for rank in (1, 2, 3)) / GB)
            size = f"{weights_bytes(output) / 4e6:.0f}M parameters"
        print(f"stage {stage}, {size}: {growths[0]:.2f} GB from the start, {growths[1]:.2f} GB resumed", flush=True)


def report_steps(folder, stages):
    recipe = "sensevoice_small"
    overrides = [*corpus_for(recipe, folder, 200, 2), *SENSEVOICE, "++dataset_conf.batch_size=4000"]
    theirs = []
    ours = {stage: [] for stage in stages}
    for _ in range(3):
        theirs.append(on_ranks(2, 1, time_funasr, recipe, overrides, 4))
        for stage in stages:
            ours[stage].append(on_ranks(2, 1, time_ours, recipe, overrides, 4, f"zero{stage}"))
    print(f"FunASR: {spread(theirs, 2)} s a step")
    for stage, seconds in ours.items():
        speeds = [funasr / each for funasr, each in zip(theirs, seconds, strict=True)]
        print(f"stage {stage}: {spread(seconds, 2)} s a step, {spread(speeds, 2)} times as fast", flush=True)


def report_slow_link(stages):
    """Run `report_steps` in a network namespace of its own, whose loopback `tc` limits to 1 Gbit/s."""
    again = [sys.executable, "-m", "benchmarks.sharding", "--only=steps", "--stages", *map(str, stages)]
    in_own_network = ["unshare", "--net", "--map-root-user", "sh", "-c", f'{SLOW_LINK} && "$@"', "sh"]
    subprocess.run([*in_own_network, *again], check=True)


REPORTS = {
    "device": report_device,
    "probe": report_probe,
    "collectives": report_collectives,
    "host": report_host,
    "steps": report_steps,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=REPORTS, default=REPORTS, help="the parts to run")
    parser.add_argument("--stages", type=int, nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument(
        "--slow-link",
        action="store_true",
        help="also time the steps over 1 Gbit/s (needs unshare, iproute2 and user namespaces)",
    )
    options = parser.parse_args()
    for name in options.only:
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            REPORTS[name](Path(folder), options.stages)
    if options.slow_link:
        print("slow link:", flush=True)
        report_slow_link(options.stages)


if __name__ == "__main__":
    main()
