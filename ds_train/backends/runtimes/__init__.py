"""The programs that serve an export without torch. Each module runs one of them, through that program's own API.

The back ends write the exports, and record in config.yaml which runtime each is for.
"""

from pathlib import Path

from ds_train.backends.runtimes.base import FUNASR_ONNX, Description, Runtime
from ds_train.backends.runtimes.faster_whisper import FasterWhisper
from ds_train.backends.runtimes.funasr_onnx import PARAFORMER_TOKENS, FunasrOnnx
from ds_train.backends.runtimes.onnx_ctc import OnnxCtc
from ds_train.backends.runtimes.sherpa import Sherpa
from ds_train.checkpoint.exports import RUNTIME_KEY, is_for_a_runtime, recipe_in
from ds_train.checkpoint.folder import RECIPE
from ds_train.utils.errors import UserError

_RUNTIMES = {each.program.name: each for each in (FasterWhisper, Sherpa, FunasrOnnx, OnnxCtc)}


def for_folder(folder: Path) -> Runtime | None:
    """Return the runtime of an export, not yet started, or None for a folder that torch runs."""
    if not is_for_a_runtime(folder):
        return None
    recipe = recipe_in(folder)
    if RUNTIME_KEY not in recipe:
        return _for_undescribed_folder(folder)
    try:
        description = Description.model_validate(recipe[RUNTIME_KEY])
        return _RUNTIMES[description.name](folder, description)
    except (ValueError, KeyError) as error:
        raise UserError(f"{folder / RECIPE} is damaged: `{RUNTIME_KEY}` is not as ds-train writes it") from error


def _for_undescribed_folder(folder: Path) -> Runtime:
    """Return the runtime of a folder for funasr_onnx that has no description, as earlier releases wrote it."""
    model = "Paraformer" if (folder / PARAFORMER_TOKENS).is_file() else "SenseVoiceSmall"
    rate = recipe_in(folder)["frontend_conf"].get("fs", 16000)
    return FunasrOnnx(folder, Description(name=FUNASR_ONNX.name, model=model, rate=rate))
