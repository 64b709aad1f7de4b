"""Checks that all ranks can use a folder, and makes the folder in which the self-test writes."""

import shutil
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ds_train import distributed
from ds_train.doctor.findings import Finding, name_ranks, ranks_by_value
from ds_train.startup.checks import ranks_that_do_not_see

ADVICE = "Give a folder that exists, on a disk that every node mounts at the same path and can write to."
SCRATCH_ADVICE = "Give a FOLDER, or set TMPDIR to one, that can be written to and has some megabytes free."


@dataclass(frozen=True)
class Scratch:
    """A new folder for the self-test, which is removed afterwards."""

    path: Path
    is_shared: bool  # if not, each rank has its own, and no checkpoint can be put together


def check(folder: Path) -> Finding:
    """Return a finding on whether every rank can write in the folder, and sees rank 0's files there.

    All ranks must call it.
    """
    problems = ranks_by_value(dict(enumerate(distributed.all_gather_object(_problem_with(folder)))))
    details = [f"{name_ranks(ranks)} {problem}" for problem, ranks in problems.items() if problem]
    if details:
        return Finding("folder", "failed", "; ".join(details), ADVICE)
    apart = ranks_that_do_not_see(folder)
    if apart:
        return Finding("folder", "failed", f"{name_ranks(apart)} cannot see what rank 0 writes in {folder}", ADVICE)
    return Finding("folder", "ok", f"every rank sees {folder}, and can write there")


def make_scratch(shared_folder: Path | None, cleanup: ExitStack) -> Scratch:
    """Make and return the self-test's folder, inside the shared folder or else the system's temporary one.

    `cleanup` deletes it. All ranks must call it.
    """
    parent = shared_folder or Path(tempfile.gettempdir())
    path = parent / distributed.from_master(f"ds-train-doctor-{uuid.uuid4().hex}")
    cleanup.callback(shutil.rmtree, path, ignore_errors=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return Scratch(path, is_shared=not ranks_that_do_not_see(path))


def _problem_with(folder: Path) -> str | None:
    """Try to write a file in the folder. Return what went wrong, or None."""
    try:
        if not folder.is_dir():
            return f"cannot find the folder {folder}"
        with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"ds-train doctor")
    except OSError as error:
        return f"cannot write in {folder}: {error.strerror}"
    return None
