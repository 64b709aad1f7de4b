"""`export --format funasr`: a folder from which stock FunASR builds OpenAI's own Whisper class, with no download."""

import importlib.util
import json
from pathlib import Path

import yaml
from transformers import WhisperConfig

from ds_train import distributed
from ds_train.backends.base import HOW_TO_LOAD_IN_FUNASR, Exported
from ds_train.backends.huggingface.prompts import Prompts
from ds_train.checkpoint.folder import NEWEST, RECIPE, write_assets
from ds_train.checkpoint.weights import Weights, require_equal
from ds_train.errors import UserError
from ds_train.log import log

# From the parts of transformers' names to OpenAI's, in this order.
_RENAMED_PARTS = {
    ".layers.": ".blocks.",
    ".self_attn_layer_norm.": ".attn_ln.",
    ".encoder_attn_layer_norm.": ".cross_attn_ln.",
    ".final_layer_norm.": ".mlp_ln.",
    ".self_attn.": ".attn.",
    ".encoder_attn.": ".cross_attn.",
    ".q_proj.": ".query.",
    ".k_proj.": ".key.",
    ".v_proj.": ".value.",
    ".out_proj.": ".out.",
    ".fc1.": ".mlp.0.",
    ".fc2.": ".mlp.2.",
    ".encoder.layer_norm.": ".encoder.ln_post.",
    ".decoder.layer_norm.": ".decoder.ln.",
    ".embed_tokens.": ".token_embedding.",
    ".embed_positions.weight": ".positional_embedding",
}
_FEED_FORWARD_FACTOR = 4


def write(weights: Weights, config: WhisperConfig, prompts: Prompts, folder: Path) -> Exported:
    """It is loaded back if FunASR is there to do so."""
    _require_openais_shape(config)
    renamed = {_openais_name(name): tensor for name, tensor in weights.items() if name != "proj_out.weight"}
    distributed.save_tensors({"state_dict": renamed}, folder / NEWEST)
    configuration = {"model": {"type": "funasr"}, "file_path_metas": {"init_param": NEWEST, "config": RECIPE}}
    files = {
        RECIPE: yaml.safe_dump(_recipe(config, prompts), sort_keys=False),
        "configuration.json": json.dumps(configuration, indent=2) + "\n",
    }
    write_assets(files, folder)

    how_to_load = HOW_TO_LOAD_IN_FUNASR.format(options="")
    if not all(map(importlib.util.find_spec, ["funasr", "whisper"])):
        log.warning("to load this export, FunASR and openai-whisper must both be installed, and here they are not")
        return Exported(how_to_load, checks=[])
    from ds_train.backends.funasr.exporting import load_as_users_do

    require_equal(load_as_users_do(folder).model.state_dict(), renamed)
    return Exported(how_to_load, checks=["it loads"])


def _recipe(config: WhisperConfig, prompts: Prompts) -> dict[str, object]:
    dims = {
        "n_mels": config.num_mel_bins,
        "n_audio_ctx": config.max_source_positions,
        "n_audio_state": config.d_model,
        "n_audio_head": config.encoder_attention_heads,
        "n_audio_layer": config.encoder_layers,
        "n_vocab": config.vocab_size,
        "n_text_ctx": config.max_target_positions,
        "n_text_state": config.d_model,
        "n_text_head": config.decoder_attention_heads,
        "n_text_layer": config.decoder_layers,
    }
    tag = prompts.language_of({})
    decoding = {"language": tag and tag.strip("<|>"), "task": prompts.task, "without_timestamps": True, "fp16": False}
    return {
        "model": "WhisperWarp",
        "model_conf": {"dims": dims},
        "frontend": "WhisperFrontend",
        "frontend_conf": {"n_mels": config.num_mel_bins},
        "DecodingOptions": decoding,
    }


def _openais_name(name: str) -> str:
    for ours, theirs in _RENAMED_PARTS.items():
        name = name.replace(ours, theirs)
    return name


def _require_openais_shape(config: WhisperConfig) -> None:
    is_as_wide = {config.encoder_ffn_dim, config.decoder_ffn_dim} == {_FEED_FORWARD_FACTOR * config.d_model}
    if not (is_as_wide and config.activation_function == "gelu" and config.tie_word_embeddings):
        raise UserError(
            "FunASR cannot build this model: its Whisper has GELU, a tied output layer, and feed-forward layers of "
            f"{_FEED_FORWARD_FACTOR} times the width"
        )
