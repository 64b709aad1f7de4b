"""Writes DeepSpeed's shards so that a failure on one rank does not leave the others at a barrier."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from torch import nn
from torch.optim import Optimizer

from ds_train.checkpoint.storable import to_storable
from ds_train.distributed import save_tensors
from ds_train.engine.saved_state import WrittenShards
from ds_train.utils import patching

_MASTERS = "single_partition_of_fp32_groups"  # at stages 1 and 2


def write_shards(
    engine: Any, optimizer: Optimizer, not_stepped: list[nn.Parameter], folder: Path, client_state: dict[str, Any]
) -> WrittenShards:
    """Save a DeepSpeed checkpoint into the folder, whose name is its tag.

    Return this rank's file sizes and errors. All ranks must call it.
    """
    writer = _ErrorHoldingWriter()
    patching.replace(engine, "checkpoint_engine", writer)
    # DeepSpeed would copy zero_to_fp32.py into every checkpoint. It also installs that script as a command.
    patching.replace(engine, "_copy_recovery_script", lambda path: None)
    with patching.Patches() as patches:
        patches.wrap(optimizer, "state_dict", lambda state_dict: to_storable(state_dict()))
        # Stage 3 saves what the optimizer steps and what is frozen, and would leave out any other parameter.
        for parameter in not_stepped:
            patches.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        engine.save_checkpoint(str(folder.parent), folder.name, client_state, save_latest=False)
    return writer.written


def _copy_masters(optimizer_state: dict[str, Any]) -> None:
    """Replace the fp32 masters in an optimizer's state by copies.

    They may be views of all the weights, and torch saves the whole tensor behind a view.
    """
    if _MASTERS in optimizer_state:
        optimizer_state[_MASTERS] = [master.detach().to("cpu", copy=True) for master in optimizer_state[_MASTERS]]


class _ErrorHoldingWriter(TorchCheckpointEngine):
    """A checkpoint writer that records errors instead of raising them, so that the save passes all its barriers."""

    def __init__(self) -> None:
        super().__init__()
        self.written = WrittenShards()

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """Create the checkpoint's folder, and record any OSError instead of raising it."""
        with self._holding_errors():
            Path(path).mkdir(parents=True, exist_ok=True)

    def save(self, state_dict: Any, path: str) -> None:
        """Write one file of the checkpoint, and record its size or the error."""
        file = Path(path)
        with self._holding_errors():
            _copy_masters(state_dict.get("optimizer_state_dict", {}))
            save_tensors(state_dict, file)
            self.written.sizes[file.name] = file.stat().st_size

    @contextmanager
    def _holding_errors(self) -> Iterator[None]:
        """Catch an OSError inside the block, and add it to the recorded errors."""
        try:
            yield
        except OSError as error:
            self.written.errors.append(error)
