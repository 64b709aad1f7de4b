"""Writes DeepSpeed's shards so that a failure on one rank does not leave the others at a barrier."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from ds_train.distributed import save_tensors


class ShardWriter(TorchCheckpointEngine):
    """Holds an error back until DeepSpeed's save has passed all its barriers."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[str, int] = {}
        self.errors: list[OSError] = []

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        with self._holding_errors():
            Path(path).mkdir(parents=True, exist_ok=True)

    def save(self, state_dict: Any, path: str) -> None:
        with self._holding_errors():
            save_tensors(state_dict, Path(path))
            self.sizes[Path(path).name] = Path(path).stat().st_size

    @contextmanager
    def _holding_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.errors.append(error)


def write_shards(engine: Any, folder: Path, client_state: dict[str, Any]) -> ShardWriter:
    writer = engine.checkpoint_engine = ShardWriter()
    engine._copy_recovery_script = lambda path: None  # DeepSpeed installs the same script as zero_to_fp32
    engine.save_checkpoint(str(folder.parent), folder.name, client_state, save_latest=False)
    return writer
