"""Describes a recipe's features, which must stay the same for all of a run's checkpoints."""

import inspect
import re
from pathlib import Path
from typing import Any

import numpy as np

from ds_train.checkpoint.folder import RunFolder
from ds_train.config.recipe import Recipe
from ds_train.errors import UserError

_CMVN_COPY = "am.mvn"
_NUMBER = re.compile(rb"-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")
# Stock scripts compute the CMVN again each time that they run, and dither moves it a little.
_TOLERANCE = 0.02


def frontend_options(frontend: Any, recipe: Recipe) -> dict[str, object]:
    """Return, by dotted name, each plain option of the frontend's class with the value that the recipe gives it."""
    if frontend is None:
        return {}
    given = recipe.get("frontend_conf") or {}
    return {
        f"frontend_conf.{name}": given.get(name, parameter.default)
        for name, parameter in inspect.signature(type(frontend)).parameters.items()
        if isinstance(parameter.default, int | float | str | None)
    }


def require_the_same_cmvn(recipe: Recipe, output_dir: Path) -> None:
    """Refuse to resume with other statistics than those that the output folder has a copy of."""
    path = (recipe.get("frontend_conf") or {}).get("cmvn_file")
    run = RunFolder(output_dir)
    if not (path and Path(path).is_file() and run.ledger.resume and _CMVN_COPY in run.ledger.assets):
        return
    if run.asset_damage(_CMVN_COPY):  # the start repairs it
        return
    then, now = (_numbers_in(file) for file in (run.locate(_CMVN_COPY), Path(path)))
    if then.shape == now.shape and not np.allclose(then, now, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise UserError(
            f"{output_dir} holds another run: it was trained with other statistics than {path} has now.\n"
            "  Choose a new output_dir for this one. "
            f"To carry on with that run, set frontend_conf.cmvn_file={output_dir / _CMVN_COPY}."
        )


def _numbers_in(file: Path) -> np.ndarray:
    return np.array([float(number) for number in _NUMBER.findall(file.read_bytes())])
