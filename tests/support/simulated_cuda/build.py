"""Compiles the C++ in native/ against the installed torch, once for each version of either."""

import hashlib
import importlib.util
import os
import subprocess
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).with_name("native")


class Unavailable(Exception):
    """Says why the simulation cannot run on this machine."""


def library():
    """The path of the compiled library. This does not import torch."""
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    if any(torch_folder.glob("lib/libtorch_cuda.*")) or any(torch_folder.glob("lib/libtorch_hip.*")):
        raise Unavailable("the simulated device needs a CPU-only torch, and this one is built for GPUs")

    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds_train_tests"
    path = cache / f"simulated_cuda_{_fingerprint(torch_folder)}.so"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # pytest's workers all ask at once
            if not path.exists():
                _compile(torch_folder, path)
    except OSError as error:
        raise Unavailable(f"the simulated device cannot be compiled: {error}") from error
    return path


def _fingerprint(torch_folder):
    digest = hashlib.sha256(f"{torch_folder} {version('torch')}".encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(torch_folder, path):
    partial = path.with_suffix(".partial")  # so that an interrupted build is never loaded
    command = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{torch_folder}/include"]
    command += [SOURCES / "library.cpp", "-o", partial]
    command += [f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    if result.returncode != 0:
        raise Unavailable(f"the simulated device cannot be compiled:\n{result.stderr[:2000]}")
    partial.replace(path)
