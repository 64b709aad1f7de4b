"""Writes a FunASR model folder, and loads it with stock FunASR, to prove that users will be able to."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from funasr import AutoModel

from ds_train import distributed
from ds_train.backends.base import HOW_TO_LOAD_IN_FUNASR, Exported
from ds_train.backends.funasr import assets, piece_files, registry, windows
from ds_train.backends.funasr.families import family_of
from ds_train.checkpoint.folder import NEWEST, write_assets
from ds_train.checkpoint.weights import Weights, require_equal
from ds_train.config.recipe import Recipe
from ds_train.errors import UserError, one_line
from ds_train.log import announce, quietly


def write(recipe: Recipe, tensors: Weights, folder: Path, window_seconds: float) -> Exported:
    family = family_of(registry.look_up("model", recipe["model"]))
    files = assets.for_export(recipe, family, {windows.KEY: window_seconds})
    write_assets(files, folder)
    piece_files.forget_training_paths(recipe, files, folder)
    distributed.save_tensors({"state_dict": tensors}, folder / NEWEST)
    announce("loading the export in FunASR")
    require_equal(load_as_users_do(folder).model.state_dict(), tensors)

    trust = ", trust_remote_code=True" if "remote_code" in recipe else ""
    return Exported(HOW_TO_LOAD_IN_FUNASR.format(options=trust), checks=["it loads"])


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
