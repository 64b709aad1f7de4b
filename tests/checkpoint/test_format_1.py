"""Runs stored in format version 1. Every later release must open them, so never write these files again.

Each is the toy model on two ranks with Adam, two epochs of ten batches, stopped by SIGTERM at step 7.
"""

import tarfile
from pathlib import Path

import pytest
import torch

from tests.support import toy
from tests.support.processes import cli, run
from tests.support.runs import assert_close, metrics, weights

STORED = Path(__file__).with_name("format_1.tar.gz")


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_stored_run_averages_exports_and_resumes(tmp_path, stage):
    with tarfile.open(STORED) as archive:
        archive.extractall(tmp_path, filter="data")
    output, (data, valid, start) = tmp_path / f"stage{stage}", torch.load(tmp_path / "inputs.pt", weights_only=True)
    cli("average", output, "--n", 1).ok()
    cli("export", output, tmp_path / "export").ok()
    assert_close(tmp_path / "export/model.pt", weights(output / "model.pt.ep1"))
    finished = run(
        toy.train, output, data, valid, optimizer=None, max_epoch=2, accum_grad=2, deepspeed_config=f"zero{stage}"
    ).ok()
    assert "warning" not in finished.output
    model = toy.Toy()
    model.load_state_dict(start)
    assert_close(
        finished.value[0], toy.plain_loop(data, per_step=2, epochs=2, model=model, optimizer=torch.optim.Adam)[0], 1e-6
    )
    assert [row["step"] for row in metrics(output, "val")] == [5, 10]
