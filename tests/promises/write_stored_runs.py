"""Wrote stored_runs.tar.gz. It must be run at commit cbefc3d, and the archive must never be rewritten.

The archive stands for what users of that release have on their disks. Written by later code, it would prove nothing.

    OMP_NUM_THREADS=1 python -m tests.promises.write_stored_runs

Each run is stopped by SIGTERM in the middle of an epoch. It is then resumed for one step and killed, so that its
metrics files reach past its checkpoint.
"""

import shutil
import signal
import socket
import subprocess
import tarfile
from pathlib import Path

import torch

from tests.promises import stored_programs, tones
from tests.promises.stored_programs import LIBRARY_STOP, RECIPE_STOP, Stop, recipe_command
from tests.support.processes import command_line, run

ARCHIVE = Path(__file__).with_name("stored_runs.tar.gz")
# config.yaml holds the absolute path of its folder, so that path should say nothing about the machine.
ROOT = Path("/tmp/stored_runs")


def on_neutral_host(function, *args):
    socket.gethostname = lambda: "host"  # TensorBoard's files are named after it
    return function(*args)


def start(function, *args, ranks=1):
    return run(on_neutral_host, function, *args, ranks=ranks, cwd=ROOT)


def write_library_run(stage):
    stopped = start(stored_programs.train_regression, stage, Stop(LIBRARY_STOP, "SIGTERM"), ranks=2).ok()
    by_rank = [{"weights": rank["last_weights"], "states": rank["last_states"]} for rank in stopped.values]
    torch.save(by_rank, ROOT / f"stage{stage}_at_stop.pt")
    killed = start(stored_programs.train_regression, stage, Stop(LIBRARY_STOP + 2, "SIGKILL"), ranks=2)
    assert -signal.SIGKILL in killed.statuses, killed.output


def write_recipe_run():
    tones.write_corpus(ROOT)
    start(tones.write_initial_weights, "initial.pt").ok()
    start(command_line, *recipe_command("Batches", output="uninterrupted")).ok()
    shutil.rmtree(ROOT / "uninterrupted")

    stopped = start(command_line, *recipe_command(f"Stop,step:{RECIPE_STOP},name:SIGTERM"))
    assert stopped.statuses == [143], stopped.output
    (ROOT / "last.pt").rename(ROOT / "recipe_at_stop.pt")
    killed = start(command_line, *recipe_command(f"Stop,step:{RECIPE_STOP + 2},name:SIGKILL"))
    assert killed.statuses == [-signal.SIGKILL], killed.output
    (ROOT / "first.pt").unlink()


def without_owner_and_log(member):
    if member.name.endswith("train.log"):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def main():
    subprocess.run(["git", "diff", "--quiet", "cbefc3d", "--", "ds_train"], check=True)
    if ARCHIVE.exists():
        raise SystemExit(f"{ARCHIVE.name} exists, and must never be rewritten")
    ROOT.mkdir()
    try:
        for stage in (0, 2, 3):
            write_library_run(stage)
        write_recipe_run()
        with tarfile.open(ARCHIVE, "x:gz") as archive:
            for path in sorted(ROOT.iterdir()):
                archive.add(path, path.name, filter=without_owner_and_log)
    finally:
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
