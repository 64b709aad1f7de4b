"""What the Makefile and the extras install."""

import os
import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from tests.support.processes import ROOT


def torch_installed_by_make(tmp_path, target, gpus):
    nvidia_smi = tmp_path / "nvidia-smi"
    nvidia_smi.write_text("#!/bin/sh\n" + "echo 'GPU 0: Some GPU (UUID: GPU-1)'\n" * gpus)
    nvidia_smi.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["make", "--dry-run", target, f"VENV={tmp_path}/venv"]
    plan = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True).stdout
    return Requirement(next(word for word in plan.split() if word.startswith("torch=="))), plan


@pytest.mark.parametrize("target", ["demo", "test", "bench"])
@pytest.mark.parametrize("gpus", [0, 2])
def test_make_takes_a_cpu_build_of_torch_only_without_a_gpu(tmp_path, target, gpus):
    torch, plan = torch_installed_by_make(tmp_path, target, gpus)
    assert "2.13.0" in torch.specifier
    assert ("2.13.0+cpu" in torch.specifier) == (gpus == 0)
    assert ("torch.cuda.is_available()" in plan) == (gpus > 0)


def test_the_wandb_extra_asks_for_a_version_that_has_the_settings_we_pass():
    wandb = re.search(r'^wandb = \["(.*)"\]', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert "0.18.7" not in Requirement(wandb).specifier
    assert "0.19.0" in Requirement(wandb).specifier


@pytest.mark.matrix
def test_a_package_that_funasr_lacks_is_named(tmp_path):
    (tmp_path / "jaconv.py").write_text("raise ModuleNotFoundError(\"No module named 'jaconv'\")")
    command = [sys.executable, "-c", "import ds_train.backends.funasr"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert "UserError: FunASR cannot be imported: it needs the missing package jaconv" in finished.stderr
