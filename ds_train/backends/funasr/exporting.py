"""Loads a model folder with stock FunASR, to prove that users will be able to."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from funasr import AutoModel

from ds_train.errors import UserError, one_line
from ds_train.log import quietly


def load_as_users_do(folder: Path, **options: Any) -> Any:
    """From another current folder, so that nothing is found by a relative path alone."""
    folder = folder.resolve()
    try:
        with _in_an_empty_folder(), quietly():
            return AutoModel(
                model=str(folder),
                device="cpu",
                disable_update=True,
                disable_pbar=True,
                ncpu=torch.get_num_threads(),
                **options,
            )
    except Exception as error:
        raise UserError(f"FunASR cannot load {folder}: {one_line(error)}") from error


@contextlib.contextmanager
def _in_an_empty_folder() -> Iterator[None]:
    here = Path.cwd()
    with tempfile.TemporaryDirectory() as empty:
        os.chdir(empty)
        try:
            yield
        finally:
            os.chdir(here)
