import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_train import MetricLogger, SmoothedValue, distributed
from tests.support.processes import run


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(1, 9)), min_size=1), st.integers(1, 6))
def test_a_smoothed_value_agrees_with_numpy(updates, window):
    meter = SmoothedValue(window)
    for value, count in updates:
        meter.update(value, count)
    values, counts = np.array(updates).T
    last = values[-window:]
    expected = (np.median(last), last.mean(), last.max(), last[-1], np.average(values, weights=counts))
    assert (meter.median, meter.avg, meter.max, meter.value, meter.global_avg) == pytest.approx(expected, abs=1e-9)


def test_empty_meters_and_iterables_without_a_length():
    assert math.isnan(SmoothedValue().global_avg)
    assert str(SmoothedValue()) == "nan (nan)"
    lines = []
    logger = MetricLogger(emit=lines.append)
    assert list(logger.log_every([], 1)) == []
    for number in logger.log_every(iter(range(4)), 2, "test"):
        logger.update(loss=torch.tensor(number), missing=None)
    assert [line.split("  ")[1:3] for line in lines[1:3]] == [
        ["[2/?]", "loss: 0.5000 (0.5000)"],
        ["[4/?]", "loss: 1.5000 (1.5000)"],
    ]
    assert list(logger.log_every("abc", 2)) == ["a", "b", "c"]
    assert all(part in lines[-2] for part in ("[3/3]", "eta: 0:00:00", "time:", "data:", "peak"))


def synchronize_twice():
    distributed.initialize()
    logger = MetricLogger()
    logger.update(**({"loss": 1, "only_here": 5} if distributed.rank() else {"loss": 2}))
    logger.synchronize_between_processes()
    logger.update(loss=6 * distributed.rank())
    logger.synchronize_between_processes()
    return {name: (meter.global_avg, meter.count) for name, meter in logger.meters.items()}


def test_meters_synchronise_over_ranks_without_counting_twice():
    assert run(synchronize_twice, ranks=2).ok().values == [{"loss": (2.25, 4), "only_here": (5, 1)}] * 2
