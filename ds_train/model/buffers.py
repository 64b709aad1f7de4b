"""Copies of a model's buffers, to undo what a forward did to them, such as moving BatchNorm's statistics."""

from torch import nn

BufferSlot = tuple[nn.Module, str]  # a module, and the name of one of its own buffers


def saved_buffers(model: nn.Module) -> list[BufferSlot]:
    """The buffers that go into a checkpoint."""
    saved_names = model.state_dict().keys()
    slots = []
    for full_name, _buffer in model.named_buffers():
        if full_name in saved_names:
            owner, _, name = full_name.rpartition(".")
            slots.append((model.get_submodule(owner), name))
    return slots


class BufferSnapshot:
    """The values that some buffers have now."""

    def __init__(self, slots: list[BufferSlot]) -> None:
        self._copies = [(module, name, getattr(module, name).clone()) for module, name in slots]

    def restore(self) -> None:
        for module, name, values in self._copies:
            getattr(module, name).data = values
