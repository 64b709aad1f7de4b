"""Copies of a model's buffers, to undo what a forward did to them, such as BatchNorm's statistics."""

from torch import nn


class Buffers:
    def __init__(self, slots: list[tuple[nn.Module, str]]) -> None:
        self._copies = [(module, name, getattr(module, name).clone()) for module, name in slots]

    @staticmethod
    def find(model: nn.Module) -> list[tuple[nn.Module, str]]:
        saved = model.state_dict().keys()
        paths = (name.rpartition(".") for name, _ in model.named_buffers() if name in saved)
        return [(model.get_submodule(owner), name) for owner, _, name in paths]

    def restore(self) -> None:
        for module, name, values in self._copies:
            getattr(module, name).data = values
