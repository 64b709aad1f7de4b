"""A model's parameters: counting them, freezing them, and the ties between them."""

from collections.abc import Iterable

from torch import nn

from ds_train.errors import UserError


def trained_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def count_trained_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in trained_parameters(model))


def tied_names(model: nn.Module) -> dict[str, str]:
    """Each further name of a parameter, with its first."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    all_names = model.named_parameters(remove_duplicate=False)
    return {name: first_names[parameter] for name, parameter in all_names if first_names[parameter] != name}


def freeze(model: nn.Module, prefixes: Iterable[str]) -> None:
    """Each prefix is the whole name of a module or a parameter: `encoder` does not match `encoder_out`."""
    named = list(model.named_parameters(remove_duplicate=False))
    for prefix in prefixes:
        with_one_dot = prefix.rstrip(".") + "."
        matches = [parameter for name, parameter in named if f"{name}.".startswith(with_one_dot)]
        if not matches:
            modules = dict.fromkeys(name.split(".")[0] for name, _ in model.named_parameters())
            raise UserError(
                f"freeze_param={prefix} matches no parameter. The top-level modules are: {', '.join(modules)}"
            )
        for parameter in matches:
            parameter.requires_grad = False
