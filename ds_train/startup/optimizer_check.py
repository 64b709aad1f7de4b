"""Checks the optimizer's and the scheduler's settings before anything is written, and forecasts the learning rate.

Both are built over tiny stand-in parameters. Only the engine builds an optimizer over the model's own.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ds_train.engine.optim.checks import check_optimizer
from ds_train.engine.optim.optimizers import Optimization, Schedule, parameters_of
from ds_train.startup.job import PlannedJob

_STAND_IN_SIZE = 8  # along each dimension
_LONGEST_REPLAY = 100_000  # steps of the scheduler
_NEARLY_WARM = 0.9  # of the recipe's learning rate


@dataclass(frozen=True)
class RateForecast:
    """A sentence about the highest learning rate that the run will reach."""

    text: str
    ends_in_warm_up: bool = False


def check_optimization(job: PlannedJob, optimization: Optimization) -> RateForecast | None:
    """Raise a UserError for bad optimizer or scheduler settings, and return a forecast of the learning rate.

    Return None, without checking, if the run's length is unknown or the caller's own code makes the optimizer or the
    scheduler. That code may be called only once, so the engine checks its result.
    """
    if job.total_steps is None or not optimization.can_build_a_spare:
        return None

    def over_stand_ins(parameters: list[Any]) -> Optimizer:
        return optimization.optimizer(_stand_ins(parameters))

    optimizer = replace(optimization, optimizer=over_stand_ins).make_optimizer(job.model)
    check_optimizer(optimizer, nn.ParameterList(parameters_of(optimizer)), job.engine_config)
    wanted = float(optimizer.param_groups[0]["lr"])
    schedule = optimization.make_schedule(optimizer)
    try:
        return _forecast_learning_rate(schedule, wanted, job.total_steps)
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:  # such as a schedule that ends too soon
        raise optimization.scheduler_error(error) from error


def _stand_ins(parameters: list[Any]) -> list[Any]:
    """Return tiny parameters to use in place of a list of parameters, or of parameter groups.

    Each group gets one for each number of dimensions in it, because some optimizers treat matrices and vectors
    differently.
    """
    if parameters and isinstance(parameters[0], dict):
        return [group | {"params": _stand_ins(group["params"])} for group in parameters]
    by_dimensions = {parameter.dim(): parameter for parameter in parameters}
    return [nn.Parameter(each.new_zeros([_STAND_IN_SIZE] * dimensions)) for dimensions, each in by_dimensions.items()]


def _forecast_learning_rate(schedule: Schedule, wanted: float, steps: int) -> RateForecast:
    """Step the scheduler through the run, and return a `RateForecast` that describes the highest learning rate.

    `ends_in_warm_up` is set if the rate is still rising at the last step, and is well below `wanted`, the optimizer's
    configured rate. At most `_LONGEST_REPLAY` steps are tried.
    """
    highest = schedule.lr
    is_still_rising = False
    for _ in range(min(steps, _LONGEST_REPLAY) - 1):
        schedule.advance()
        is_still_rising = schedule.lr > highest
        highest = max(highest, schedule.lr)

    if is_still_rising and steps > _LONGEST_REPLAY:
        return RateForecast(f"the learning rate reaches {highest:.2e} or more")
    if is_still_rising and highest < _NEARLY_WARM * wanted:
        text = (
            f"the run ends within its warm-up: in {steps:,} steps the learning rate reaches only {highest:.2e} of "
            f"{wanted:.2e}. Lower scheduler_conf.warmup_steps."
        )
        return RateForecast(text, ends_in_warm_up=True)
    return RateForecast(f"the learning rate reaches {highest:.2e}")
