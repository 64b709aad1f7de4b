"""Replaces attributes of other libraries' objects, and undoes that. All monkey-patching goes through here."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ds_train.utils.errors import RunError


def can_replace(owner: object, name: str) -> bool:
    """Return whether the object has that attribute, and it is not a property."""
    is_property = inspect.isdatadescriptor(getattr(type(owner), name, None))
    return not is_property and hasattr(owner, name)


def replace(owner: object, name: str, value: object) -> Callable[[], None]:
    """Set an attribute of an instance or a module, and return the function that undoes it.

    The attribute must exist already. If a library had renamed it, a plain assignment would silently do nothing.
    """
    if not can_replace(owner, name):
        description = getattr(owner, "__name__", type(owner).__name__)
        raise RunError(
            f"{description} has no attribute `{name}` to replace. "
            "Install the versions of DeepSpeed, torch and FunASR that ds-train's constraints.txt lists."
        )

    # Not setattr: a torch module would refuse anything but a module in place of a submodule.
    attributes = vars(owner)
    if name in attributes:
        undo: Callable[[], None] = partial(attributes.__setitem__, name, attributes[name])
    else:
        undo = partial(attributes.__delitem__, name)
    attributes[name] = value
    return undo


class Patches(ExitStack):
    """Replacements that last for a `with` block, and are then undone in reverse order."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until this stack is closed."""
        self.callback(replace(owner, name, value))
        self.count += 1

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Route a method's calls through `wrapper(method, *args, **kwargs)` until this stack is closed."""
        method = getattr(owner, name, None)
        self.replace(owner, name, partial(wrapper, method))
