"""Trains, saves and resumes at each ZeRO stage and precision, and compares the weights with a plain loop's."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ds_train import distributed
from ds_train.checkpoint.weights import Weights
from ds_train.doctor.findings import Finding, name_ranks
from ds_train.doctor.folders import Scratch
from ds_train.doctor.small_model import SmallModel, make_batches, plain_loop
from ds_train.doctor.small_run import ACCUM_GRAD, STEPS, make_job, take_steps
from ds_train.engine import runtime
from ds_train.startup import checks
from ds_train.utils.patching import Patches

ADVICE = (
    "Do not train at this stage and precision here. Install the tested versions of torch and DeepSpeed. "
    "If it still fails, run the doctor on each device alone, to find a faulty one."
)
_OVERLAP_ADVICE = "Leave overlap_comm out of your ZeRO JSON here."
_RESUME_ADVICE = "Do not rely on checkpoints here. Try a folder on another disk, and the tested version of DeepSpeed."


@dataclass(frozen=True)
class Format:
    """A precision that the self-test tries."""

    name: str
    json: dict[str, Any]  # how a ZeRO JSON asks for it
    tolerance: float  # as a share of how far the plain loop moves the weights


_BUCKET_SIZE = 1500  # the larger tensors fill one each, so that a bucket leaves while backward still runs
STAGES = (0, 1, 2, 3)
FORMATS = (
    Format("fp32", {}, 1e-3),  # with many ranks the weights move less, so rounding counts for more
    Format("bf16 autocast", {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, 4e-2),
    Format("bf16 weights", {"bf16": {"enabled": True}}, 4e-2),
    # The usual first scale overflows, and the plain loop skips no step.
    Format("fp16", {"fp16": {"enabled": True, "initial_scale_power": 10}}, 1e-2),
)


@dataclass(frozen=True)
class Case:
    """One stage in one precision."""

    stage: int
    format: Format
    overlap_comm: bool = False

    @property
    def name(self) -> str:
        """The case's label in the report, such as "stage 2, fp32"."""
        name = f"stage {self.stage}, {self.format.name}"
        if self.overlap_comm:
            return f"{name}, overlap_comm"
        return name


def cases() -> list[Case]:
    """Return the combinations of ZeRO stage, precision and `overlap_comm` to test."""
    plain = [Case(stage, each) for each in FORMATS for stage in STAGES]
    overlapping = [Case(stage, FORMATS[0], overlap_comm=True) for stage in STAGES if stage > 0]
    return plain + overlapping


class SelfTest:
    """Trains a small model in the scratch folder, and compares its weights with a plain PyTorch loop's."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        batches_per_step = ACCUM_GRAD * distributed.world_size()
        self._batches = make_batches((2 * STEPS + 1) * batches_per_step)
        self._expected = plain_loop(self._batches, batches_per_step)
        # Some containers turn on TF32, which rounds the products of fp32 as coarsely as fp16.
        torch.set_float32_matmul_precision("highest")

    def run(self, case: Case) -> Finding:
        """Train, save and resume at one stage and precision, and return a finding on whether the weights are right.

        It saves and resumes only if the ranks share a folder. All ranks must call it.
        """
        lacking = [rank for rank, has in enumerate(distributed.all_gather_object(_device_has(case))) if not has]
        if lacking:
            return Finding(case.name, "skipped", f"the device of {name_ranks(lacking)} does not have it")

        tolerance = case.format.tolerance
        errors = self._errors(self._train(case, SmallModel(), save=self._scratch.is_shared), STEPS)
        figures = {"tolerance": tolerance, "error": max(errors)}
        if max(errors) > tolerance:
            advice = _OVERLAP_ADVICE if case.overlap_comm else ADVICE
            return Finding(case.name, "failed", _mismatch(errors, tolerance), advice, figures)
        detail = f"off by {max(errors):.0e}"

        if self._scratch.is_shared:
            # From other first weights, only a real resume can arrive at the plain loop's.
            errors = self._errors(self._train(case, SmallModel(seed=1), save=False), 2 * STEPS)
            figures["error_after_resume"] = max(errors)
            if max(errors) > tolerance:
                detail = f"after a resume, {_mismatch(errors, tolerance)}"
                return Finding(case.name, "failed", detail, _RESUME_ADVICE, figures)
            detail += f", and by {max(errors):.0e} after a resume"
        return Finding(case.name, "ok", f"{detail} (limit {tolerance:.0e})", figures=figures)

    def _train(self, case: Case, model: SmallModel, *, save: bool) -> Weights:
        """Train the model for a few steps in the case's folder, resuming if it has a checkpoint. Return the weights."""
        job = make_job(model, self._batches, self._write_json(case), self._scratch.path / case.name)
        with Patches() as patches:
            if not self._scratch.is_shared:
                patches.replace(checks, "require_shared_disk", lambda folder: None)  # nothing is saved
            return take_steps(job, save=save)

    def _write_json(self, case: Case) -> Path:
        """Write the case's DeepSpeed JSON, and return its path."""
        zero = {"stage": case.stage, "overlap_comm": case.overlap_comm, "reduce_bucket_size": _BUCKET_SIZE}
        if case.stage == 3:
            zero["stage3_param_persistence_threshold"] = 0  # or so small a model would stay whole
        path = self._scratch.path / f"rank{distributed.rank()}.json"
        path.write_text(json.dumps({"zero_optimization": zero, **case.format.json}))
        return path

    def _errors(self, weights: Weights, step: int) -> list[float]:
        """Return each rank's worst error against the plain loop's weights at that step. All ranks must call it.

        A tensor's error is its distance from the plain loop's, divided by how far the plain loop has moved that tensor.
        """
        worst = 0.0
        for name, expected in self._expected[step].items():
            # Against the weights themselves, which a few steps hardly move, any error would look small.
            moved = (expected - self._expected[0][name]).norm()
            error = (weights[name] - expected).norm() / moved
            worst = max(worst, error.nan_to_num(nan=math.inf, posinf=math.inf).item())
        return distributed.all_gather_object(worst)


def _device_has(case: Case) -> bool:
    """Return whether this rank's device supports the test case's precision.

    A CPU emulates all but fp16 weights, which DeepSpeed refuses.
    """
    if case.format.name == "fp16":
        return runtime.supports_fp16() or (runtime.is_cpu() and case.stage == 0)
    if case.format.name.startswith("bf16"):
        return runtime.is_cpu() or runtime.has_fast_bf16()
    return True


def _mismatch(errors: list[float], tolerance: float) -> str:
    """Describe which ranks' weights are too far from the plain loop's."""
    ranks = name_ranks(rank for rank, error in enumerate(errors) if error > tolerance)
    return f"the weights of {ranks} are off a plain loop's by {max(errors):.0e} (limit {tolerance:.0e})"
