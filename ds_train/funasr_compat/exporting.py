"""A model folder as stock FunASR sees it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from funasr import AutoModel

from ds_train.checkpoint.folder import Assets
from ds_train.errors import RunError, one_line
from ds_train.funasr_compat import model_folder, registry
from ds_train.funasr_compat.families import family_of
from ds_train.log import quietly


def export_assets(folder: Path) -> Assets:
    recipe = model_folder.read_folder(folder)
    if "remote_code" in recipe:  # the user's own code, which this run was trusted to import
        registry.import_remote_code(recipe)
    family = family_of(registry.look_up("model", recipe["model"]))
    return model_folder.assets(recipe, None, reads_llm_weights=family.reads_llm_weights)


def load_as_users_do(folder: Path, **options: Any) -> Any:
    """From another current folder, so that nothing is found by a relative path alone."""
    folder = folder.resolve()
    try:
        with _elsewhere(), quietly():
            return AutoModel(
                model=str(folder),
                device="cpu",
                disable_update=True,
                disable_pbar=True,
                ncpu=torch.get_num_threads(),
                **options,
            )
    except Exception as error:
        raise RunError(f"FunASR cannot load {folder}: {one_line(error)}") from error


@contextlib.contextmanager
def _elsewhere() -> Iterator[None]:
    here = Path.cwd()
    with tempfile.TemporaryDirectory() as empty:
        os.chdir(empty)
        try:
            yield
        finally:
            os.chdir(here)
