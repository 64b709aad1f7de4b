"""A model's parameters: counting them, freezing them, and the ties between them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from ds_train.utils.errors import UserError

_WRAPPED_MODEL = "model."  # Hugging Face's names start so, and a pattern may leave that out


def trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that require gradients."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def count_parameters(model: nn.Module) -> int:
    """Return the number of elements in all parameters, including frozen ones."""
    return sum(parameter.numel() for parameter in model.parameters())


def count_trained_parameters(model: nn.Module) -> int:
    """Return the number of elements in the parameters that require gradients."""
    return sum(parameter.numel() for parameter in trained_parameters(model))


def tied_names(model: nn.Module) -> dict[str, str]:
    """Map each additional name of a tied parameter to its first name."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    all_names = model.named_parameters(remove_duplicate=False)
    return {name: first_names[parameter] for name, parameter in all_names if first_names[parameter] != name}


def freeze(model: nn.Module, patterns: Iterable[str]) -> None:
    """Turn off `requires_grad` for the parameters that match any pattern of `freeze_param`."""
    for pattern in patterns:
        for parameter in matching_parameters(model, pattern, "freeze_param"):
            parameter.requires_grad = False


def matching_parameters(model: nn.Module, pattern: str, setting: str) -> set[nn.Parameter]:
    """Return the parameters that a pattern matches, or raise a UserError if there are none.

    A pattern is the whole name of a module or a parameter, or a glob: `encoder` does not match `encoder_out`.
    """
    named = list(model.named_parameters(remove_duplicate=False))
    for outer_module in ("", _WRAPPED_MODEL):
        glob = outer_module + pattern.rstrip(".") + ".*"
        matches = {parameter for name, parameter in named if fnmatchcase(f"{name}.", glob)}
        if matches:
            return matches
    modules = dict.fromkeys(name.removeprefix(_WRAPPED_MODEL).split(".")[0] for name, _ in model.named_parameters())
    raise UserError(f"{setting}={pattern} matches no parameter. The top-level modules are: {', '.join(modules)}")
