"""Refuses an optimizer that the engine could not run as a plain loop does."""

import inspect

import torch
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from torch import nn
from torch.optim import Optimizer

from ds_train import distributed, torch_internals
from ds_train.config.engine_config import EngineConfig
from ds_train.engine import runtime
from ds_train.engine.deepspeed_config import sub_group_size
from ds_train.engine.groups import only_trainable_parameters
from ds_train.engine.optimizer_trial import FlatteningChanges, ZeroLayout, compare_whole_with_flat
from ds_train.engine.optimizers import optimizers_within, parameters_of
from ds_train.engine.uncorrected_adam import UncorrectedAdam
from ds_train.errors import UserError, one_line
from ds_train.log import log

_ELEMENTWISE_IN_TORCH = "Adam AdamW SGD Adagrad Adadelta Adamax ASGD NAdam RAdam RMSprop Rprop".split()
_ELEMENTWISE = (UncorrectedAdam, *(getattr(torch.optim, name) for name in _ELEMENTWISE_IN_TORCH))


def is_known(optimizer: Optimizer) -> bool:
    """Whether it surely treats each element on its own, draws no random numbers, and keeps no state in its groups."""
    return type(optimizer) in _ELEMENTWISE  # a subclass may do anything


def check_optimizer(optimizer: Optimizer, model: nn.Module, config: EngineConfig) -> None:
    _check_parameters(optimizer, model)
    _check_step(optimizer)
    if config.stage > 0 and not (is_known(optimizer) or _is_compiled_for_zero(optimizer)):
        _try_flattened(optimizer, model, config)
    if config.stage > 0 and torch_internals.has_step_hooks(optimizer):
        log.warning(
            f"at ZeRO stage {config.stage} the optimizer's step hooks see flat pieces of the parameters. "
            "If they look at norms or shapes, use stage 0."
        )


def _check_parameters(optimizer: Optimizer, model: nn.Module) -> None:
    trained = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    if not trained:
        raise UserError("the optimizer holds no parameter that requires a gradient, so there is nothing to train")
    if len(set(trained)) < len(trained):
        raise UserError("the optimizer holds a parameter twice. Give it a tied weight only once.")
    foreign = set(trained) - set(model.parameters())
    if foreign:
        raise UserError(
            f"{len(foreign)} of the optimizer's tensors are not parameters of the model, so they could be neither "
            "shared among ranks nor saved. Register them in the model, and make the optimizer from its parameters."
        )


def _check_step(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    _, *arguments = inspect.signature(type(optimizer).step).parameters.values()
    needs_argument = any(each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD for each in arguments)
    within = optimizers_within(optimizer)
    if needs_argument or any(isinstance(each, torch.optim.LBFGS) for each in within):
        raise UserError(f"the optimizer {name} needs a closure, and is stepped without one; use Adam, AdamW or SGD")
    if any(isinstance(each, torch.optim.SparseAdam) for each in within):
        raise UserError(f"the optimizer {name} needs sparse gradients, and the engine's are dense; use Adam")


def _is_compiled_for_zero(optimizer: Optimizer) -> bool:
    """DeepSpeed's and apex's own. They keep state outside Python, which a copy would share."""
    return type(optimizer) in ZERO_SUPPORTED_OPTIMIZERS


def _try_flattened(optimizer: Optimizer, model: nn.Module, config: EngineConfig) -> None:
    name = type(optimizer).__name__
    layout = ZeroLayout(config.stage, distributed.world_size(), config.offloads, sub_group_size(config, model))
    device = runtime.device()
    if config.offloads:
        device = torch.device("cpu")
    try:
        with only_trainable_parameters(optimizer):
            compare_whole_with_flat(optimizer, layout, device)
    except FlatteningChanges as error:
        raise UserError(
            f"the optimizer {name} cannot run at ZeRO stage {config.stage}: it does not take the same steps on flat "
            "pieces of the parameters, which is all that ZeRO shows it. Use stage 0, or Adam, AdamW or SGD."
        ) from error
    except Exception as error:  # the caller's code, on tensors that it did not expect
        log.warning(
            f"the optimizer {name} could not be tried on scratch tensors ({one_line(error)}). ZeRO stage "
            f"{config.stage} is right only if it treats each element on its own; if it does not, use stage 0."
        )
