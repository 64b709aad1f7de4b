"""Writes the folder for `export --format ct2`, which faster-whisper loads."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from transformers import WhisperConfig

from ds_train.backends.base import Exported
from ds_train.backends.huggingface.model_folder import as_json
from ds_train.backends.huggingface.whisper.generation import Generation
from ds_train.backends.huggingface.whisper.prompts import Prompts
from ds_train.backends.runtimes.base import FASTER_WHISPER, Description
from ds_train.backends.runtimes.faster_whisper import AS_IN_TORCH, FEATURES, TOKENIZER, WINDOW_SECONDS, FasterWhisper
from ds_train.checkpoint.folder import RECIPE, write_assets
from ds_train.utils.errors import RunError, UserError, one_line
from ds_train.utils.log import announce

_POSITIONS = 448  # faster-whisper assumes this many in the decoder
_FEATURE_KEYS = ("feature_size", "sampling_rate", "hop_length", "chunk_length", "n_fft")
_HOW_TO_LOAD = """\
import json

from faster_whisper import WhisperModel

model = WhisperModel(".", device="cpu", compute_type={precision!r})
with open("config.json") as file:  # faster-whisper's own list would forbid symbols that the model was taught
    suppressed = json.load(file)["suppress_ids"]
segments, _ = model.transcribe(
    "speech.wav",
{options}
    suppress_tokens=suppressed,
    without_timestamps=True,  # leave this out for a recording of over 30 s, or to add word_timestamps=True
)
print("".join(segment.text for segment in segments))"""


def require_exportable(config: WhisperConfig, prompts: Prompts) -> None:
    """Raise a UserError if faster-whisper is not installed, or cannot run a Whisper of this shape."""
    FASTER_WHISPER.require("--format ct2")
    seconds = prompts.feature_extractor.chunk_length
    if seconds != WINDOW_SECONDS or config.max_target_positions < _POSITIONS:
        raise UserError(
            f"faster-whisper needs a window of {WINDOW_SECONDS} s and {_POSITIONS} tokens, and this model has "
            f"{seconds} s and {config.max_target_positions}. Export it without --format."
        )


def write(
    write_plain: Callable[[Path], None], prompts: Prompts, decoding: Generation, description: Description, folder: Path
) -> Exported:
    """Convert the model that `write_plain` writes, add faster-whisper's files, and check that it aligns words."""
    from ctranslate2.converters import TransformersConverter

    announce("converting the model")
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as plain:
        write_plain(Path(plain))
        try:
            TransformersConverter(plain).convert(str(folder), quantization=description.precision, force=True)
        except Exception as error:
            raise RunError(f"CTranslate2's converter failed: {one_line(error)}") from error

    prompt = {"language": decoding.get("language"), "task": decoding.get("task", "transcribe")}
    files = {
        TOKENIZER: prompts.tokenizer.backend_tokenizer.to_str(),
        FEATURES: as_json({key: getattr(prompts.feature_extractor, key) for key in _FEATURE_KEYS}),
        RECIPE: yaml.safe_dump(description.with_defaults(**prompt)),
    }
    write_assets(files, folder)
    runtime = FasterWhisper(folder, description)
    runtime.start(prompt)
    _require_word_timestamps(runtime.model, prompts)

    options = "\n".join(f"    {name}={value!r}," for name, value in (prompt | AS_IN_TORCH).items())
    how_to_load = _HOW_TO_LOAD.format(precision=description.precision, options=options)
    return Exported(how_to_load, checks=["faster-whisper loads it and times its words"], library="ctranslate2")


def for_converter(decoding: Generation, config: WhisperConfig) -> Generation:
    """Return the decoding settings as the converter needs them.

    A distilled model may list the alignment heads of its teacher, on which word timestamps would crash. Without a list,
    the converter takes the upper half of the layers.
    """
    heads = decoding.get("alignment_heads") or []
    fit = all(layer < config.decoder_layers and head < config.decoder_attention_heads for layer, head in heads)
    lists = {key: decoding.get(key) or [] for key in ("suppress_tokens", "begin_suppress_tokens")}
    return decoding | lists | {"alignment_heads": heads if heads and fit else None}


def _require_word_timestamps(model: Any, prompts: Prompts) -> None:
    """Raise a RunError unless faster-whisper's model gives a time for each word of a text."""
    from faster_whisper.tokenizer import Tokenizer

    words = ["one", "two"]
    extractor = prompts.feature_extractor
    tokenizer = Tokenizer(model.hf_tokenizer, model.model.is_multilingual, task="transcribe", language="en")
    encoded = model.encode(np.zeros((extractor.feature_size, extractor.nb_max_frames), np.float32))
    (timed,) = model.find_alignment(tokenizer, [prompts.text_ids(" ".join(words))], encoded, extractor.nb_max_frames)
    if [each["word"].strip() for each in timed] != words:
        raise RunError("faster-whisper gives no word timestamps for this model, so nothing was exported")
