"""Writes Whisper for `export --format funasr`: a folder that stock FunASR loads with openai-whisper, offline."""

import importlib.util
import json
from pathlib import Path

import yaml
from transformers import WhisperConfig

from ds_train import distributed
from ds_train.backends.base import Exported
from ds_train.backends.huggingface.whisper.generation import Generation, prompt_length
from ds_train.backends.huggingface.whisper.prompts import Prompts
from ds_train.checkpoint.folder import NEWEST, RECIPE, write_assets
from ds_train.checkpoint.weights import Weights, require_equal
from ds_train.utils.errors import UserError

# Replacements that turn transformers' tensor names into OpenAI's. They are applied in this order.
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
_WINDOW_SECONDS = 30
_HOW_TO_LOAD = """\
from funasr import AutoModel

model = AutoModel(model=".")
print(model.generate("speech.wav"))"""


def write(weights: Weights, config: WhisperConfig, prompts: Prompts, decoding: Generation, folder: Path) -> Exported:
    """Export Whisper in FunASR's format, and check that it loads if FunASR and openai-whisper are installed.

    Return the code that loads the export, and the checks that it passed.
    """
    _require_openai_architecture(config)
    if prompts.added_ids:
        raise UserError(
            "FunASR cannot decode this model: its Whisper has a fixed vocabulary, and this one has added tokens. "
            "Export it without --format."
        )
    renamed = {_openai_name(name): tensor for name, tensor in weights.items() if name != "proj_out.weight"}
    distributed.save_tensors({"state_dict": renamed}, folder / NEWEST)
    configuration = {"model": {"type": "funasr"}, "file_path_metas": {"init_param": NEWEST, "config": RECIPE}}
    files = {
        RECIPE: yaml.safe_dump(_recipe(config, decoding), sort_keys=False),
        "configuration.json": json.dumps(configuration, indent=2) + "\n",
    }
    write_assets(files, folder)

    if not all(map(importlib.util.find_spec, ["funasr", "whisper"])):
        missing = "to load it, FunASR and openai-whisper must both be installed"
        return Exported(_HOW_TO_LOAD, checks=[], library="funasr", why_not_run=missing)
    from ds_train.backends.funasr.export.funasr_folder import load_as_users_do

    require_equal(load_as_users_do(folder).model.state_dict(), renamed)
    has_usual_window = prompts.feature_extractor.chunk_length == _WINDOW_SECONDS
    why_not_run = "" if has_usual_window else f"FunASR computes features only for a window of {_WINDOW_SECONDS} s"
    return Exported(_HOW_TO_LOAD, checks=["it loads"], library="funasr", why_not_run=why_not_run)


def _recipe(config: WhisperConfig, decoding: Generation) -> dict[str, object]:
    """Return, as a dict, the config.yaml from which FunASR builds and decodes OpenAI's Whisper with these sizes."""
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
        "DecodingOptions": _decoding_options(config, decoding),
    }


def _decoding_options(config: WhisperConfig, decoding: Generation) -> dict[str, object]:
    """Return the decoding settings under OpenAI's names.

    They must be stated, because OpenAI's defaults suppress symbols and halve the maximum length.
    """
    at_the_start = decoding.get("begin_suppress_tokens", ())
    longest = decoding.get("max_new_tokens", decoding["max_length"])
    return {
        "language": decoding.get("language") if decoding["is_multilingual"] else "en",
        "task": decoding.get("task", "transcribe"),
        "without_timestamps": True,
        "fp16": False,
        "beam_size": decoding["num_beams"] if decoding["num_beams"] > 1 else None,
        "length_penalty": 1.0,  # without one, OpenAI's decoder divides by the length of an empty text
        "sample_len": min(longest, config.max_target_positions - prompt_length(decoding)),
        "suppress_tokens": ",".join(map(str, decoding.get("suppress_tokens", ()))),
        # This forbids both a space and the end token at the start, so it is off if the model was trained on either.
        "suppress_blank": config.eos_token_id in at_the_start and len(at_the_start) > 1,
    }


def _openai_name(name: str) -> str:
    """Convert a tensor's name from transformers' scheme to OpenAI's."""
    for ours, theirs in _RENAMED_PARTS.items():
        name = name.replace(ours, theirs)
    return name


def _require_openai_architecture(config: WhisperConfig) -> None:
    """Raise a UserError if OpenAI's Whisper class cannot represent this architecture."""
    is_as_wide = {config.encoder_ffn_dim, config.decoder_ffn_dim} == {_FEED_FORWARD_FACTOR * config.d_model}
    if not (is_as_wide and config.activation_function == "gelu" and config.tie_word_embeddings):
        raise UserError(
            "FunASR cannot build this model: its Whisper has GELU, a tied output layer, and feed-forward layers of "
            f"{_FEED_FORWARD_FACTOR} times the width"
        )
