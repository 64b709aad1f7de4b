"""Builds a recipe's model, tokenizer and frontend with FunASR's own builder."""

import copy
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from funasr import AutoModel
from funasr.models.lora.utils import mark_only_lora_as_trainable
from torch import nn

from ds_train.backends.funasr import cif, registry
from ds_train.backends.funasr.data.frontend import use_our_filterbank
from ds_train.backends.funasr.families import Family, family_of
from ds_train.backends.funasr.loading import own_code, trust
from ds_train.backends.funasr.tokenizer import word_breaks
from ds_train.backends.funasr.tokenizer.files import NO_TOKEN_LIST, TokenizerFiles
from ds_train.config.recipe import Recipe
from ds_train.utils.errors import UserError, one_line
from ds_train.utils.log import quietly

# FunASR's classes do not check their options, so a mistake in a recipe can come out as any of these.
_BAD_RECIPE_ERRORS = (
    TypeError,
    ValueError,
    LookupError,
    AssertionError,
    AttributeError,
    ImportError,
    OSError,
    RuntimeError,
)


@dataclass(frozen=True)
class ModelParts:
    """What FunASR's builder returns: the model, and the recipe with the built tokenizer and frontend in it."""

    model: nn.Module
    options: dict[str, Any]
    tokenizer_files: TokenizerFiles

    @property
    def family(self) -> Family:
        """The record of what is special about this model's class, such as its dataset class and how it decodes."""
        return family_of(type(self.model))

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that FunASR built from the recipe."""
        return self.options["tokenizer"]

    @property
    def frontend(self) -> Any:
        """The object that FunASR built to turn audio into features."""
        return self.options["frontend"]

    @property
    def tokens(self) -> list[str]:
        """The tokenizer's token list.

        It is empty for a tokenizer without one, such as SentencePiece, unless words were added to it.
        """
        listed = getattr(self.tokenizer, "token_list", None)
        if listed or not self.dataset_conf.get("new_tokens"):
            return listed or []
        return self.tokenizer.sp.id_to_piece(list(range(self.tokenizer.get_vocab_size())))

    @property
    def dataset_conf(self) -> dict[str, Any]:
        """The recipe's `dataset_conf` section, or an empty dict."""
        return self.options.get("dataset_conf") or {}


def build_parts(recipe: Recipe) -> ModelParts:
    """Build and return the recipe's model, tokenizer and frontend on the CPU.

    The weights are initialized from the recipe's seed, and `init_param` is not loaded. The tokenizer, the frontend and
    FunASR's CIF get our patches.
    """
    registry.check_names(recipe)
    _require_token_list(recipe)
    cif.allow_utterances_that_never_fire()
    tokenizer_files = TokenizerFiles(recipe)
    threads = torch.get_num_threads()
    arguments = _builder_arguments(recipe, threads)
    try:
        with quietly(), tempfile.TemporaryDirectory() as scratch:
            tokenizer_files.repair_arguments(arguments, Path(scratch))
            with own_code.recording_opened_files(), trust.guarding_nested_models():
                model, options = AutoModel.build_model(**arguments)
    except FileNotFoundError as error:
        raise UserError(f"the recipe names a file that is not found: {error.filename or error}") from error
    except _BAD_RECIPE_ERRORS as error:
        raise UserError(f"FunASR cannot build {recipe['model']} from this recipe: {one_line(error)}") from error
    finally:
        torch.set_num_threads(threads)  # an AutoModel nested in a model changes the thread count

    parts = ModelParts(model, options, tokenizer_files)
    if parts.dataset_conf.get("new_tokens"):
        _require_a_row_for_each_token(parts)
    word_breaks.keep_known_text(parts.tokenizer)
    word_breaks.match_added_words(parts.tokenizer, recipe.get("tokenizer_conf"))
    if parts.frontend is not None:
        use_our_filterbank(parts.frontend)
    return parts


def train_only_lora(model: nn.Module, bias: str) -> None:
    """Freeze all but the LoRA tensors and the biases that `bias` selects. Raise a UserError if there is no LoRA."""
    if not any("lora_" in name for name, _ in model.named_parameters()):
        raise UserError("lora_only=true, but the model has no LoRA tensors. Set lora_list, or llm_conf.use_lora.")
    mark_only_lora_as_trainable(model, bias=bias)


def _builder_arguments(recipe: Recipe, threads: int) -> Recipe:
    """Return a copy of the recipe as arguments for `AutoModel.build_model`, to build in fp32 on the CPU."""
    arguments = copy.deepcopy(recipe)
    arguments |= {"init_param": None, "device": "cpu", "ncpu": threads, "disable_log": True}
    arguments["model_conf"] = arguments.get("model_conf") or {}
    # With these, FunASR would write to the output folder, or cast the weights.
    for key in ("output_dir", "fp16", "bf16"):
        arguments.pop(key, None)
    return arguments


def _require_a_row_for_each_token(parts: ModelParts) -> None:
    """Raise a UserError if no parameter has one row per token, which means that the model ignored the new tokens."""
    count = len(parts.tokens)
    if not any(parameter.shape[:1] == (count,) for parameter in parts.model.parameters()):
        raise UserError(
            f"with dataset_conf.new_tokens there are {count:,} tokens, and the model has not grown to fit. "
            f"Set the size of its output, such as encoder_conf.output_dim, to {count}."
        )


def _require_token_list(recipe: Recipe) -> None:
    """Raise a UserError if the recipe has a CharTokenizer without a token list."""
    conf = recipe.get("tokenizer_conf") or {}
    if recipe.get("tokenizer") == "CharTokenizer" and isinstance(conf, dict) and not conf.get("token_list"):
        raise UserError(NO_TOKEN_LIST)
