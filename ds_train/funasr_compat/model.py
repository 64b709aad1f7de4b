"""Builds a recipe's model, tokenizer and frontend with FunASR's own builder."""

import copy
import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from funasr import AutoModel
from funasr.models.lora.utils import mark_only_lora_as_trainable
from torch import nn

from ds_train.config.recipe import Recipe
from ds_train.config.settings import Settings
from ds_train.errors import RunError, UserError, one_line
from ds_train.funasr_compat import registry
from ds_train.funasr_compat.families import Family, family_of
from ds_train.funasr_compat.frontend import use_our_filterbank
from ds_train.log import quietly


@dataclass(frozen=True)
class Built:
    model: nn.Module
    options: dict[str, Any]  # the recipe as FunASR's classes see it, with the built tokenizer and frontend

    @property
    def family(self) -> Family:
        return family_of(type(self.model))

    @property
    def tokenizer(self) -> Any:
        return self.options["tokenizer"]

    @property
    def frontend(self) -> Any:
        return self.options["frontend"]

    @property
    def tokens(self) -> list[str] | None:
        return getattr(self.tokenizer, "token_list", None)

    @property
    def vocabulary(self) -> str:
        tokens = self.options.get("token_list")
        listed = sorted(tokens.items()) if isinstance(tokens, dict) else tokens
        return hashlib.sha256(ascii((listed, self.options["vocab_size"])).encode()).hexdigest()[:16]


def build_model(recipe: Recipe) -> Built:
    """With the recipe's seed for the initial weights, on the host. `init_param` is not loaded."""
    registry.check_names(recipe)
    threads = torch.get_num_threads()
    arguments = copy.deepcopy(recipe) | {"init_param": None, "device": "cpu", "ncpu": threads, "disable_log": True}
    arguments["model_conf"] = arguments.get("model_conf") or {}
    for key in ("output_dir", "fp16", "bf16"):
        arguments.pop(key, None)
    _require_token_list(recipe)
    try:
        with quietly():
            model, options = AutoModel.build_model(**arguments)
    except RunError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"the recipe names a file that is not found: {error.filename or error}") from error
    except (
        TypeError,
        ValueError,
        KeyError,
        AssertionError,
        AttributeError,
        ImportError,
        OSError,
        RuntimeError,
    ) as error:
        raise UserError(f"FunASR cannot build {recipe['model']} from this recipe: {one_line(error)}") from error
    finally:
        torch.set_num_threads(threads)  # an AutoModel nested in a model sets its own
    if options["frontend"] is not None:
        use_our_filterbank(options["frontend"])
    return Built(model, options)


def _require_token_list(recipe: Recipe) -> None:
    conf = recipe.get("tokenizer_conf") or {}
    if recipe.get("tokenizer") == "CharTokenizer" and isinstance(conf, dict) and not conf.get("token_list"):
        raise UserError("tokenizer_conf.token_list is not set. Add ++tokenizer_conf.token_list=<tokens.txt>.")


def freeze(model: nn.Module, settings: Settings) -> None:
    for prefix in settings.freeze_param:
        chosen = [
            p
            for name, p in model.named_parameters(remove_duplicate=False)
            if f"{name}.".startswith(f"{prefix.rstrip('.')}.")
        ]
        if not chosen:
            modules = dict.fromkeys(name.split(".")[0] for name, _ in model.named_parameters())
            raise UserError(
                f"freeze_param={prefix} matches no parameter. The top-level modules are: {', '.join(modules)}"
            )
        for parameter in chosen:
            parameter.requires_grad = False
    if settings.lora_only:
        if not any("lora_" in name for name, _ in model.named_parameters()):
            raise UserError("lora_only=true, but the model has no LoRA tensors. Set lora_list, or llm_conf.use_lora.")
        mark_only_lora_as_trainable(model, bias=settings.lora_bias)
