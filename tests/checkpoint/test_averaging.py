import threading
import time

import numpy as np
import psutil
import pytest
import torch

from ds_train.checkpoint.averaging import average
from ds_train.utils.errors import UserError
from tests.support import toy
from tests.support.processes import run
from tests.support.runs import SEED, SignalAt, assert_close, metrics, weights


def save_all(folder, states):
    paths = [folder / str(number) for number in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        torch.save({"state_dict": state}, path)
    return paths


def test_the_mean_is_exact_counters_are_sane_and_ties_hold(tmp_path):
    values = [torch.tensor([big, 1.0 + number]) for number, big in enumerate([2.0**24, 1.0, 1.0, -(2.0**24)])]
    result = average(
        save_all(
            tmp_path,
            [
                {"a": x, "tied": x, "count": torch.tensor(10 + n), "mask": torch.tensor([True])}
                for n, x in enumerate(values)
            ],
        )
    )
    assert result["a"].tolist() == [0.5, 2.5]
    assert result["tied"] is result["a"]
    assert_close(
        {key: result[key] for key in ("count", "mask")}, {"count": torch.tensor(10), "mask": torch.tensor([True])}
    )


def test_files_of_different_models_are_refused(tmp_path):
    with pytest.raises(UserError, match="different tensors"):
        average(save_all(tmp_path, [{"a": torch.ones(2)}, {"a": torch.ones(1)}]))


def peak_growth(paths):
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    worker = threading.Thread(target=average, args=(paths,))
    worker.start()
    while worker.is_alive():
        sizes.append(process.memory_info().rss)
        time.sleep(0.002)
    return max(sizes) - sizes[0]


def test_memory_holds_about_two_models_whatever_n_is(tmp_path):
    (path,) = save_all(tmp_path, [{str(number): torch.ones(2**20) for number in range(32)}])
    assert run(peak_growth, [path] * 12).value < 2.2 * path.stat().st_size


@pytest.mark.learns
def test_a_run_that_was_stopped_early_is_averaged_from_what_is_there(warm, tmp_path):
    warm.cli("average", tmp_path).refused("not an output folder")
    contrary = [batch | {"y": (batch["y"] + 1) % 3} for batch in toy.batches(2)]
    options = {"max_epoch": 9, "avg_keep_nbest_models_type": "loss", "hooks": [SignalAt(9)]}
    assert warm.run(toy.train, tmp_path, toy.batches(2), contrary, model=toy.Toy(seed=SEED), **options).statuses == [
        143
    ]
    best = [row["epoch"] for row in sorted(metrics(tmp_path, "val"), key=lambda row: row["loss"])]
    assert set(best[:2]) != {3, 4}, "the best must not be the last, or either choice would agree"
    for arguments, name, epochs in [
        ((), "avg10", best),
        (("--n", 2), "avg2", best[:2]),
        (("--n", 2, "--by", "last"), "avg2", [3, 4]),
    ]:
        warm.cli("average", tmp_path, *arguments).ok()
        chosen = [weights(tmp_path / f"model.pt.ep{epoch}") for epoch in epochs]
        mean = {key: torch.from_numpy(np.mean([state[key].numpy() for state in chosen], axis=0)) for key in chosen[0]}
        assert_close(averaged := weights(tmp_path / f"model.pt.{name}"), mean, 1e-7)
        assert averaged["tied.weight"].data_ptr() == averaged["first.weight"].data_ptr()
