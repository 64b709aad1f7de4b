"""Writes the folder for `export --format sherpa`: the graph with sherpa-onnx's metadata, and the tokens."""

import math
from pathlib import Path
from typing import Any

import torch
import yaml

from ds_train.backends.base import Exported
from ds_train.backends.funasr.export import examples, onnx_graph, onnx_model, sherpa_tokens
from ds_train.backends.funasr.export.onnx_graph import Adapter, Preprocess
from ds_train.backends.funasr.model import ModelParts
from ds_train.backends.runtimes import graphs, sense_voice
from ds_train.backends.runtimes.base import SHERPA, Description
from ds_train.backends.runtimes.sherpa import MODEL_TYPES, TOKENS
from ds_train.checkpoint.folder import RECIPE, write_assets
from ds_train.data.seeds import seed_host
from ds_train.utils.errors import UserError

_FIXED_FEATURES = {"window": "hamming", "frame_length": 25, "frame_shift": 10}
_SECONDS_OF_DITHER = 60


def write(parts: ModelParts, description: Description, folder: Path) -> Exported:
    """Export the model for sherpa-onnx, and check that onnxruntime gives the same outputs as torch."""
    for name, fixed in _FIXED_FEATURES.items():
        if (value := getattr(parts.frontend, name)) != fixed:
            raise UserError(
                f"sherpa-onnx cannot compute this model's features, which depend on frontend_conf.{name}={value}. "
                f"It has only {fixed}. Use --format onnx."
            )
    tokens, postprocess = sherpa_tokens.token_table(parts)
    adapter = Adapter(in_place_of_dither(parts.frontend) if parts.frontend.dither else None, postprocess)
    onnx_graph.write(parts, folder, description.precision, adapter, _metadata(parts, len(tokens)))

    description = description.model_copy(update={"mels": parts.frontend.n_mels})
    tags = onnx_model.default_tags(parts)
    files = {
        TOKENS: "".join(f"{token} {number}\n" for number, token in enumerate(tokens)),
        RECIPE: yaml.safe_dump(description.with_defaults(**tags)),
    }
    write_assets(files, folder)
    return Exported(
        how_to_load=examples.for_sherpa(description, tags),
        checks=[graphs.what_was_checked(description.precision)],
        library=SHERPA.name,
    )


def in_place_of_dither(frontend: Any) -> Preprocess:
    """Return a step that adds the mean power of the frontend's dither to each mel bin of normalised features.

    sherpa-onnx adds no dither, so its features of exact silence are far below any that the model has seen.
    """
    _, scale = torch.tensor(onnx_model.cmvn_of(frontend))
    samples = _SECONDS_OF_DITHER * frontend.fs
    seed_host(0)
    (of_dither,), _ = frontend(torch.zeros(1, samples), [samples])
    # Without their scale, features are logarithms of power. CMVN's shift is a factor that is common to both terms.
    level = (of_dither / scale).logsumexp(dim=0) - math.log(len(of_dither))
    return lambda features: features + scale * torch.nn.functional.softplus(level - features / scale)


def _metadata(parts: ModelParts, token_count: int) -> dict[str, str]:
    """Return what sherpa-onnx reads from the graph: how to stack and normalise frames, and SenseVoice's tag ids."""
    frontend, model = parts.frontend, parts.model
    shift, scale = (",".join(map(str, values)) for values in onnx_model.cmvn_of(frontend))
    values = {
        "model_type": MODEL_TYPES[parts.options["model"]],
        "vocab_size": token_count,
        "lfr_window_size": frontend.lfr_m,
        "lfr_window_shift": frontend.lfr_n,
        "neg_mean": shift,
        "inv_stddev": scale,
    }
    if parts.family.has_tags:
        values |= _sense_voice_metadata(model)
    return {key: str(value) for key, value in values.items()}


def _sense_voice_metadata(model: Any) -> dict[str, int]:
    """Return the ids of SenseVoice's blank and tags. Its samples are in the range of 16-bit numbers."""
    return {
        "normalize_samples": 0,
        "blank_id": model.blank_id,
        "with_itn": model.textnorm_dict["withitn"],
        "without_itn": model.textnorm_dict["woitn"],
        **{f"lang_{language}": model.lid_dict[language] for language in sense_voice.LANGUAGES},
    }
