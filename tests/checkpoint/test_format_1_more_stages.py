"""As test_format_1.py, at stage 1 and with offload. cbefc3d wrote these runs, so never write them again."""

import tarfile
from pathlib import Path

import pytest
import torch

from tests.support import toy
from tests.support.marks import matrix
from tests.support.processes import run
from tests.support.runs import assert_close

STORED = Path(__file__).with_name("format_1_more_stages.tar.gz")


@pytest.mark.parametrize("layout", ["1", matrix("2_offload"), matrix("3_offload")])
def test_a_stored_run_resumes_on_its_own_ranks(tmp_path, layout):
    with tarfile.open(STORED) as archive:
        archive.extractall(tmp_path, filter="data")
    data, valid, start = torch.load(tmp_path / "inputs.pt", weights_only=True)
    options = {"optimizer": None, "max_epoch": 2, "deepspeed_config": f"zero{layout}", "ranks": 2}
    finished = run(toy.train, tmp_path / f"stage{layout}", data, valid, **options)

    model = toy.Toy()
    model.load_state_dict(start)
    expected, _ = toy.plain_loop(data, per_step=2, epochs=2, model=model, optimizer=torch.optim.Adam)
    actual, steps = finished.value
    assert "warning" not in finished.output
    assert len(steps) == 3
    assert_close(actual, expected, 1e-6)
