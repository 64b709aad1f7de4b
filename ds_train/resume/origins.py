"""Tracks where each tensor's initial values came from, to catch tensors that are random by mistake."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from ds_train.utils.errors import UserError
from ds_train.utils.log import FILE_ONLY, log

_RANDOM = "random values"
_MODULES_LISTED = 5


@dataclass
class Origins:
    """A record of which file each tensor of a recipe's model was loaded from. All other tensors are random."""

    starts_trained: bool = False  # from `init_param`; such a run is validated before its first step
    sources: dict[str, str] = field(default_factory=dict)  # by tensor name
    # For each tensor name, the file that was saved without it. Some files say only that they lack frozen tensors.
    left_out_of: dict[str, str] = field(default_factory=dict)
    left_out_if_frozen: dict[str, str] = field(default_factory=dict)

    def note_loaded(self, names: Iterable[str], source: str) -> None:
        """Record that the tensors with these names were loaded from `source`."""
        self.sources |= dict.fromkeys(names, source)

    def note_checkpoint(self, model: nn.Module, names: Iterable[str], source: str) -> None:
        """Record that these tensors were loaded from a checkpoint, and that it left out the model's other tensors."""
        self.note_loaded(names, source)
        self.left_out_of |= dict.fromkeys(model.state_dict(), source)

    def check(self, model: nn.Module) -> None:
        """Log where the tensors came from, and raise a UserError if a weight file lacks some that would stay random.

        It also warns of other tensors that are frozen at random values. Call it once nothing more will be loaded or
        frozen.
        """
        source_of = self._source_of_each(model)
        counts = Counter(source_of.values())
        summary = ", ".join(f"{count} from {source}" for source, count in counts.items())
        log.info(f"the first values of the model's tensors: {summary}", extra=FILE_ONLY)

        random = {name: tensor for name, tensor in model.named_parameters() if source_of[name] == _RANDOM}
        frozen = [name for name, tensor in random.items() if not tensor.requires_grad]
        files = {name: self.left_out_of[name] for name in random if name in self.left_out_of}
        files |= {name: self.left_out_if_frozen[name] for name in frozen if name in self.left_out_if_frozen}
        if files:
            file = next(iter(files.values()))
            raise UserError(
                f"{file} was saved without {_describe_modules(model, files)}, which would be random here.\n"
                "  Start from a complete model: run `ds-train export` on the run's folder while it has its ds_state/. "
                "To start those tensors anew, list them in `excludes`."
            )
        if frozen:
            log.warning(
                f"{_describe_modules(model, frozen)}: {len(frozen)} tensors are frozen at random values, since no "
                "weights are loaded for them. Give an init_param that has them, or let them train."
            )

    def _source_of_each(self, model: nn.Module) -> dict[str, str]:
        """Return the file that each parameter was loaded from, or "random values", by the parameter's name.

        A tied tensor counts as loaded under any of its names.
        """
        by_tensor = {}
        for name, tensor in model.named_parameters(remove_duplicate=False):
            if name in self.sources:
                by_tensor[tensor] = self.sources[name]
        return {name: by_tensor.get(tensor, _RANDOM) for name, tensor in model.named_parameters()}


def _describe_modules(model: nn.Module, names: Iterable[str]) -> str:
    """Return, for a message, the names of the largest modules that hold only these tensors."""
    names = list(names)
    others = dict(model.named_parameters()).keys() - set(names)
    modules_of_others = {prefix for name in others for prefix in _prefixes(name)}
    largest = [next(prefix for prefix in _prefixes(name) if prefix not in modules_of_others) for name in names]
    modules = list(dict.fromkeys(largest))
    text = ", ".join(modules[:_MODULES_LISTED])
    if len(modules) > _MODULES_LISTED:
        text += f" and {len(modules) - _MODULES_LISTED} more"
    return text


def _prefixes(name: str) -> list[str]:
    """Return every prefix of a dotted name. For a.b.c they are a, a.b and a.b.c."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
