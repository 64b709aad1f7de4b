"""`SmoothedValue` and `MetricLogger`."""

import math

import pytest

from ds_train import MetricLogger, SmoothedValue, distributed
from tests.support.processes import run


def test_a_smoothed_value_has_statistics_of_its_window_and_of_everything():
    meter = SmoothedValue(window_size=3, fmt="{value} {median} {avg} {max} {global_avg}")
    meter.update(100)
    meter.update(9, 2)
    meter.update(value=1, n=4)
    meter.update(2)
    assert meter.value == 2
    assert meter.median == 2
    assert meter.avg == 4
    assert meter.max == 9
    assert meter.total == 124
    assert meter.count == 8
    assert meter.global_avg == 15.5
    assert str(meter) == "2.0 2.0 4.0 9.0 15.5"


def test_the_default_window_holds_20_values():
    meter = SmoothedValue()
    for value in range(30, 0, -1):
        meter.update(value)
    assert meter.max == 20


@pytest.mark.parametrize("statistic", ["value", "median", "avg", "max", "global_avg"])
def test_an_empty_meter_gives_nan(statistic):
    assert math.isnan(getattr(SmoothedValue(), statistic))


def test_a_logger_prints_its_meters_at_the_interval(capsys):
    logger = MetricLogger()
    for batch in logger.log_every(range(4), 2, "epoch 1"):
        logger.update(loss=batch, skipped=None)
    lines = [line for line in capsys.readouterr().out.splitlines() if "loss" in line]
    assert len(lines) == 2
    assert "epoch 1" in lines[0]
    assert "eta" in lines[0].lower()
    assert logger.meters["loss"].global_avg == 1.5


def test_an_iterable_without_a_length_gets_no_eta():
    lines = []
    logger = MetricLogger(delimiter=" | ", emit=lines.append)
    assert list(logger.log_every(iterable=iter("ab"), interval=1, header="letters")) == ["a", "b"]
    assert "letters" in lines[0]
    assert "eta" not in lines[0].lower()


def test_a_logger_takes_your_own_meters():
    logger = MetricLogger(" | ", print)
    logger.add_meter("lr", SmoothedValue(1, "{avg:.1f}"))
    logger.add_meter(name="size", meter=SmoothedValue(fmt="{max:.0f}"))
    logger.update(lr=0.5, size=7)
    logger.update(lr=0.1, size=3)
    assert str(logger) == "lr: 0.1 | size: 7"


def synchronize_meters():
    distributed.initialize()
    rank = distributed.rank()
    meter = SmoothedValue()
    meter.update(4 * rank, n=1 + 2 * rank)
    meter.synchronize_between_processes()
    logger = MetricLogger()
    logger.update(loss=rank)
    logger.synchronize_between_processes()
    return {"meter": meter.global_avg, "logger": logger.meters["loss"].global_avg}


def test_synchronizing_gives_every_rank_the_mean_of_all():
    assert run(synchronize_meters, ranks=2).ok().values == [{"meter": 3, "logger": 0.5}] * 2
