"""Builds models without their weights, so that they take no memory, and fills them later.

The large parameters are created on the meta device, and then get placeholders that have a shape but no values.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from ds_train import distributed
from ds_train.task import map_tensors, tensors_in
from ds_train.utils.errors import RunError, one_line
from ds_train.utils.log import FILE_ONLY, log

T = TypeVar("T")

_SMALLEST_LARGE_PARAMETER = 1024
_OF_EVERY_MODULE = set(vars(nn.Module()))


def is_large(parameter: torch.Tensor) -> bool:
    """Return whether a parameter is a float matrix large enough to leave out of a model built without weights."""
    return parameter.is_floating_point() and parameter.dim() > 1 and parameter.numel() >= _SMALLEST_LARGE_PARAMETER


def placeholder_tensor(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Return a placeholder tensor that takes no memory.

    Unlike a meta tensor, it can be replaced by real values within the same parameter.
    """
    return torch.zeros((), dtype=dtype).expand(shape)


def is_on_meta_device(model: nn.Module) -> bool:
    """Return whether the model's large parameters are placeholders, without values."""
    return any(map(_is_placeholder, model.parameters()))


def _is_placeholder(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is a large parameter's placeholder, which has a shape but no values."""
    return is_large(tensor) and not any(tensor.stride())


def in_fp32(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a tensor to fp32. A placeholder stays a placeholder."""
    if _is_placeholder(tensor):
        return placeholder_tensor(tensor.shape, torch.float32)
    return tensor.float()


def drop_weights(model: nn.Module) -> None:
    """Replace the large parameters by placeholders, and move the model's other tensors to the CPU."""
    for parameter in filter(is_large, model.parameters()):
        parameter.data = placeholder_tensor(parameter.shape, parameter.dtype)
    model.cpu()
    for module_name, name, value in _loose_tensors(model):  # such as a table of positions, which follows its inputs
        if not all(tensor.is_cpu or tensor.is_meta for tensor in tensors_in(value)):
            setattr(model.get_submodule(module_name), name, map_tensors(value, torch.Tensor.cpu))


def build_on_meta_device(build: Callable[[], T], module_of: Callable[[T], nn.Module]) -> T:
    """Call `build`, and return its result with placeholders for the model's large parameters.

    `module_of` finds the model in that result. If `build` fails with those parameters on the meta device, it is called
    again with real ones, which are then replaced by placeholders.
    """
    try:
        with _large_parameters_on_meta():
            built = build()
        for parameter in module_of(built).parameters():
            if parameter.is_meta:
                zeros = placeholder_tensor(parameter.shape, parameter.dtype)
                # A small one that was made from a large one, as LoRA's are, must not be a placeholder.
                _put_in_place(parameter, zeros if is_large(parameter) else zeros.clone())
    except Exception as error:  # a mistake in the recipe comes up again below
        log.info(f"the model cannot be built without its weights ({one_line(error)})", extra=FILE_ONLY)
        built = build()
    drop_weights(module_of(built))
    return built


def load_weights_into(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Load the weights whose names the model has.

    A model without weights loads only its buffers, because its parameters will come from rank 0.
    """
    if is_on_meta_device(model):
        parameters = dict(model.named_parameters(remove_duplicate=False))
        weights = {name: value for name, value in weights.items() if name not in parameters}
    model.load_state_dict(weights, strict=False)


def fill(model: nn.Module, weights: Iterable[tuple[str, Any]], device: torch.device) -> set[str]:
    """Copy (name, tensor) pairs into the model, and return all their names, including those that the model lacks.

    Parameters go straight to the device, one at a time.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    others = {}
    names = set()
    for name, value in weights:
        names.add(name)
        if name in parameters and parameters[name].shape == value.shape:
            parameters[name].data = value.detach().to(device, parameters[name].dtype, copy=True)
        else:
            others[name] = value
    model.load_state_dict(others, strict=False)
    return names


def copy_loose_tensors(source: nn.Module, target: nn.Module) -> None:
    """Copy the buffers and tensor attributes from one model to another.

    In a model built without weights they may be wrong: drawn at another point of the random sequence, or made from meta
    tensors.
    """
    modules = dict(target.named_modules())
    for module_name, name, value in _loose_tensors(source):
        setattr(modules[module_name], name, map_tensors(value, torch.Tensor.clone))


def take_loose_tensors_from_rank_0(model: nn.Module) -> None:
    """Copy rank 0's buffers and tensor attributes to the other ranks' models, one at a time.

    Raise a RunError if the ranks' parameters differ in name, shape or type. All ranks must call it.
    """
    layout = [(name, parameter.shape, parameter.dtype) for name, parameter in model.named_parameters()]
    if not all(distributed.all_gather_object(layout == distributed.from_master(layout))):
        raise RunError("the ranks have built different models. Give every node the same files, or use ZeRO stage 2.")

    loose = list(_loose_tensors(model))
    for number in range(distributed.from_master(len(loose))):
        module_name, name, tensor = distributed.from_master(
            loose[number] if distributed.is_master() else ("", "", None)
        )
        if not distributed.is_master():
            setattr(model.get_submodule(module_name), name, tensor)


def _loose_tensors(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yield the module name, the attribute name and the value of each buffer, tensor attribute or table of numbers."""
    for module_name, module in model.named_modules():
        buffers = module.named_buffers(recurse=False, remove_duplicate=False)
        for name, value in (*buffers, *vars(module).items()):
            is_table = name not in _OF_EVERY_MODULE and _is_table(value) and (type(value) is list or tensors_in(value))
            if type(value) is torch.Tensor or is_table:
                yield module_name, name, map_tensors(value, torch.Tensor.detach)


def _is_table(value: Any) -> bool:
    """Return whether a value is a non-empty list, tuple or dict of only tensors, numbers or further tables."""
    if type(value) not in (list, tuple, dict) or not value:
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(type(item) in (torch.Tensor, int, float, bool) or _is_table(item) for item in items)


@contextmanager
def _large_parameters_on_meta() -> Iterator[None]:
    """Move each large parameter that is created inside the block to the meta device."""
    with register_module_parameter_registration_hook(_move_to_meta), _MetaStaysMeta(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*to a meta parameter")  # where a component loads weights as it is built
        yield


def _move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Move a newly registered parameter to the meta device, if it is large."""
    # A recurrent layer holds weak references to its parameters, which forbid an exchange.
    if type(parameter) is nn.Parameter and is_large(parameter) and not isinstance(module, nn.RNNBase):
        _put_in_place(parameter, parameter.detach().to("meta"))


def _put_in_place(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Replace a parameter's tensor while it stays the same object, so that tied weights stay tied."""
    replacement = nn.Parameter(values, parameter.requires_grad)
    vars(replacement).update(vars(parameter))
    torch.utils.swap_tensors(parameter, replacement)


class _MetaStaysMeta(TorchFunctionMode):
    """A mode in which `.to(device)` leaves a meta tensor where it is. Model builders end with that call."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.to and args[0].is_meta:
            moved = function(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
            return args[0].to(moved.dtype)
        return function(*args, **kwargs)
