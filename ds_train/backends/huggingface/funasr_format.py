"""`export --format funasr`: a folder from which stock FunASR builds OpenAI's own Whisper class, with no download."""

import importlib.util
import json
from pathlib import Path

import yaml
from transformers import WhisperConfig

from ds_train import distributed
from ds_train.backends.base import Exported
from ds_train.backends.huggingface.generation import Generation, prompt_length
from ds_train.backends.huggingface.prompts import Prompts
from ds_train.checkpoint.folder import NEWEST, RECIPE, write_assets
from ds_train.checkpoint.weights import Weights, require_equal
from ds_train.utils.errors import UserError
from ds_train.utils.log import log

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
_HOW_TO_LOAD = """\
from funasr import AutoModel

model = AutoModel(model=".")
print(model.generate("speech.wav"))"""


def write(weights: Weights, config: WhisperConfig, prompts: Prompts, served: Generation, folder: Path) -> Exported:
    """Write the folder, and load it back if FunASR is there to do so."""
    _require_openais_shape(config)
    if prompts.added_ids:
        raise UserError(
            "FunASR cannot decode this model: its Whisper has a fixed vocabulary, and this one has added tokens. "
            "Export it without --format."
        )
    renamed = {_openais_name(name): tensor for name, tensor in weights.items() if name != "proj_out.weight"}
    distributed.save_tensors({"state_dict": renamed}, folder / NEWEST)
    configuration = {"model": {"type": "funasr"}, "file_path_metas": {"init_param": NEWEST, "config": RECIPE}}
    files = {
        RECIPE: yaml.safe_dump(_recipe(config, served), sort_keys=False),
        "configuration.json": json.dumps(configuration, indent=2) + "\n",
    }
    write_assets(files, folder)

    if not all(map(importlib.util.find_spec, ["funasr", "whisper"])):
        log.warning("to load this export, FunASR and openai-whisper must both be installed, and here they are not")
        return Exported(_HOW_TO_LOAD, checks=[])
    from ds_train.backends.funasr.export.funasr_folder import load_as_users_do

    require_equal(load_as_users_do(folder).model.state_dict(), renamed)
    return Exported(_HOW_TO_LOAD, checks=["it loads"])


def _recipe(config: WhisperConfig, served: Generation) -> dict[str, object]:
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
    return {
        "model": "WhisperWarp",
        "model_conf": {"dims": dims},
        "frontend": "WhisperFrontend",
        "frontend_conf": {"n_mels": config.num_mel_bins},
        "DecodingOptions": _decoding_options(config, served),
    }


def _decoding_options(config: WhisperConfig, served: Generation) -> dict[str, object]:
    """Return the same decoding settings under OpenAI's names. Its defaults suppress symbols, and halve the length."""
    at_the_start = served.get("begin_suppress_tokens", ())
    longest = served.get("max_new_tokens", served["max_length"])
    return {
        "language": served.get("language") if served["is_multilingual"] else "en",
        "task": served.get("task", "transcribe"),
        "without_timestamps": True,
        "fp16": False,
        "beam_size": served["num_beams"] if served["num_beams"] > 1 else None,
        "length_penalty": 1.0,  # without one, OpenAI's decoder divides by the length of an empty text
        "sample_len": min(longest, config.max_target_positions - prompt_length(served)),
        "suppress_tokens": ",".join(map(str, served.get("suppress_tokens", ()))),
        # This bars both a space and the end as the first token, so it is off if the model was taught either.
        "suppress_blank": config.eos_token_id in at_the_start and len(at_the_start) > 1,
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
