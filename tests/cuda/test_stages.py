"""Each ZeRO stage on a CUDA device, against a plain PyTorch loop on the CPU."""

import pytest
import torch

from tests.support import toy
from tests.support.processes import run
from tests.support.runs import assert_close


def train_toy(*args, **options):
    """As `toy.train`, but it fails if the run fell back to the CPU."""
    result = toy.train(*args, **options)
    assert torch.cuda.max_memory_allocated() > 0
    assert torch.distributed.get_backend() == "nccl"
    return result


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_each_stage_matches_a_plain_loop(tmp_path, device, stage):
    data = toy.batches(11)
    expected, norms = toy.plain_loop(data, per_step=2 * device.ranks, epochs=2)
    assert max(norms) > 0.5, "clipping has to be active"
    options = {"deepspeed_config": toy.zero_json(tmp_path, stage), "accum_grad": 2, "max_epoch": 2}
    finished = run(train_toy, tmp_path / "out", data, device=device.name, ranks=device.ranks, **options).ok()
    for actual, steps in finished.values:
        assert_close(actual, expected, device.tolerance)
        assert [step.grad_norm for step in steps] == pytest.approx(norms, rel=10 * device.tolerance)
    assert_close(tmp_path / "out/model.pt", expected, device.tolerance)
