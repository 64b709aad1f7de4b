"""Checks that all ranks have the same package versions, and that those are the tested ones."""

import platform
from importlib import metadata

import torch

from ds_train.doctor.findings import Finding, Machine, name_ranks, ranks_by_value
from ds_train.engine import runtime

# As in constraints.txt, which an installed package does not have. Each name is also pip's.
TESTED_PACKAGES = {"torch": ("2.13.0",), "DeepSpeed": runtime.TESTED_DEEPSPEED_VERSIONS, "FunASR": ("1.4.16",)}
TESTED_PYTHON = "3.11"


def installed() -> dict[str, str | None]:
    """Return the versions of Python, torch, CUDA and the other packages that matter, with None for a missing one."""
    return {
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda,
        "NCCL": _nccl_version(),
        "DeepSpeed": _version_of("deepspeed"),
        "FunASR": _version_of("funasr"),
        "ds-train": _version_of("ds-train"),
    }


def judge(machines: list[Machine]) -> list[Finding]:
    """Return two findings: whether the ranks agree on their versions, and whether those are the tested ones."""
    return [_agreement(machines), _tested(machines[0])]


def _version_of(package: str) -> str | None:
    """Return an installed package's version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _nccl_version() -> str | None:
    """Return the version of torch's NCCL, such as "2.27.3", or None if torch was built without CUDA or NCCL."""
    if torch.version.cuda is None or not torch.distributed.is_nccl_available():
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))


def _agreement(machines: list[Machine]) -> Finding:
    """Return a finding that lists the versions, or a failure if they differ between ranks."""
    differences = []
    for name in machines[0].versions:
        groups = ranks_by_value({machine.rank: machine.versions.get(name) for machine in machines})
        if len(groups) > 1:
            each = [f"{version or 'missing'} on {name_ranks(ranks)}" for version, ranks in groups.items()]
            differences.append(f"{name} is {' and '.join(each)}")
    if differences:
        return Finding("versions", "failed", "; ".join(differences), "Give every node the same environment.")

    words = []
    for name, version in machines[0].versions.items():
        if version:
            words.append(f"{name} {version}")
        else:
            words.append(f"no {name}")
    return Finding("versions", "ok", ", ".join(words))


def _tested(machine: Machine) -> Finding:
    """Return a warning if the machine has versions or a device that ds-train is not tested with, and else an ok."""
    untested = []
    advice = []
    python = machine.versions["Python"] or ""
    if not python.startswith(f"{TESTED_PYTHON}."):
        untested.append(f"Python {python}")
        advice.append(f"The tested Python is {TESTED_PYTHON}.")
    for name, tested in TESTED_PACKAGES.items():
        version = machine.versions[name]
        if version and version.partition("+")[0] not in tested:  # a build adds its kind, or its commit
            untested.append(f"{name} {version}")
            advice.append(f"If anything looks wrong: pip install {name.lower()}=={tested[-1]}.")
    if machine.device != "cpu":
        untested.append("a real GPU")
        advice.append("The self-test shows whether training is right on this GPU.")

    if untested:
        return Finding("tested", "warning", f"ds-train is not tested with {', '.join(untested)}", " ".join(advice))
    return Finding("tested", "ok", "ds-train is tested with these versions")
