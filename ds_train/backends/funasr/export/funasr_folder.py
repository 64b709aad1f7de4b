"""Writes a FunASR model folder, and checks it by loading it with stock FunASR."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from funasr import AutoModel
from sentencepiece import sentencepiece_model_pb2

from ds_train import distributed
from ds_train.backends.base import Exported
from ds_train.backends.funasr import decoding_options, registry
from ds_train.backends.funasr.decoding_options import AUTO, CHAT_PROMPT
from ds_train.backends.funasr.export import assets, examples
from ds_train.backends.funasr.families import family_of
from ds_train.backends.funasr.loading import model_folder, trust
from ds_train.backends.funasr.loading.model_folder import DECODING_KEY
from ds_train.backends.funasr.tokenizer.files import TokenizerFiles
from ds_train.checkpoint.folder import NEWEST, Assets, write_assets
from ds_train.checkpoint.weights import Weights, require_equal
from ds_train.config.inheriting import without_keys
from ds_train.config.recipe import Recipe
from ds_train.config.settings import TrainSettings
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import announce, quietly


def write(recipe: Recipe, tensors: Weights, folder: Path, window_seconds: float) -> Exported:
    """Export the model as a FunASR folder, and check that stock FunASR loads it with the same weights.

    Return the code that loads the export, and the checks that it passed.
    """
    family = family_of(registry.look_up("model", recipe["model"]))
    options = decoding_options.defaults(recipe, family)
    notes: dict[str, Any] = {model_folder.WINDOW_KEY: window_seconds}
    if CHAT_PROMPT in options:
        notes[DECODING_KEY] = {CHAT_PROMPT: options[CHAT_PROMPT]}
    in_config = without_keys(options, [CHAT_PROMPT, *family.decode_options])
    if in_config.get("language") == AUTO and not recipe.get("language"):
        del in_config["language"]
    files = assets.for_export(recipe, family, in_config, notes)
    write_assets(TokenizerFiles(recipe).repair_assets(files), folder)
    for name in _copies_of_sentencepiece_model(recipe, files):
        strip_sentencepiece_paths(folder / name)
    distributed.save_tensors({"state_dict": tensors}, folder / NEWEST)
    announce("loading the export in FunASR")
    loaded = load_as_users_do(folder)
    require_equal(loaded.model.state_dict(), tensors)

    train_conf = recipe.get("train_conf") or {}
    batch_size = int(train_conf.get("decode_batch_size", TrainSettings().decode_batch_size))
    if batch_size > 1 and _decodes_batches_greedily(loaded):
        options["batch_size"] = batch_size
    how_to_load = examples.for_funasr(options, family, has_own_code="remote_code" in recipe)
    return Exported(how_to_load, checks=["it loads"], library="funasr")


def load_as_users_do(folder: Path, **options: Any) -> Any:
    """Load a model folder with stock FunASR's `AutoModel`, on the CPU, and return it.

    It is loaded from an empty working directory, so that no file is found through a relative path by accident.
    """
    folder = folder.resolve()
    try:
        with _in_an_empty_folder(), quietly(), trust.guarding_nested_models():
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


def strip_sentencepiece_paths(path: Path) -> None:
    """Remove the paths of its training files from a SentencePiece model, because an export must not reveal them."""
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    for field in ("input", "model_prefix"):
        model.trainer_spec.ClearField(field)
    for rules in ("normalizer_spec", "denormalizer_spec"):
        if model.HasField(rules):
            getattr(model, rules).ClearField("normalization_rule_tsv")
    path.write_bytes(model.SerializeToString())


def _copies_of_sentencepiece_model(recipe: Recipe, files: Assets) -> list[str]:
    """Return the names under which the files have the recipe's SentencePiece model."""
    if recipe.get("tokenizer") != "SentencepiecesTokenizer":
        return []
    original = Path(recipe["tokenizer_conf"]["bpemodel"]).resolve()
    return [name for name, source in files.items() if isinstance(source, Path) and source.resolve() == original]


def _decodes_batches_greedily(loaded: Any) -> bool:
    """Return whether a `batch_size` above 1 makes the model decode by greedy CTC, and not by its beam search."""
    model = loaded.model
    if not hasattr(model, "inference_batch_ctc") or getattr(model, "ctc", None) is None:
        return False
    if registry.is_stock(model.inference):
        return True
    # Where a user's own inference takes no batch, validation gave it one utterance at a time.
    with contextlib.suppress(Exception), quietly():
        second = torch.zeros(loaded.kwargs["frontend"].fs)
        return len(loaded.generate([second, second], batch_size=2, fs=len(second))) == 2
    return False


@contextlib.contextmanager
def _in_an_empty_folder() -> Iterator[None]:
    """Change the working directory to an empty temporary folder for the length of the block."""
    here = Path.cwd()
    with tempfile.TemporaryDirectory() as empty:
        os.chdir(empty)
        try:
            yield
        finally:
            os.chdir(here)
