"""Runs FunASR's frontends on our filterbank, and checks that a resumed run computes the same features.

Our filterbank is faster than FunASR's, and its dither can be seeded.
"""

import inspect
import re
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from funasr.frontends.wav_frontend import WavFrontend
from torch.nn.utils.rnn import pad_sequence

from ds_train.backends.funasr import internals
from ds_train.checkpoint.folder import RunFolder
from ds_train.config.recipe import Recipe
from ds_train.speech.audio.fbank import Filterbank, normalize, stack_frames
from ds_train.utils import patching
from ds_train.utils.errors import UserError

_INT16_SCALE = 2**15
# The options of FunASR's `fbank` that ours has too, with their defaults there.
_FBANK_DEFAULTS: dict[str, Any] = {
    "sample_frequency": 16000,
    "num_mel_bins": 23,
    "window_type": "povey",
    "frame_length": 25,
    "frame_shift": 10,
    "dither": 0,
    "snip_edges": True,
    "energy_floor": 1,  # it acts only with `use_energy`
}

_cached_filterbank = lru_cache(Filterbank)

_CMVN_COPY = "am.mvn"
_NUMBER = re.compile(rb"-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")
# Stock scripts compute the CMVN again each time that they run, and dither moves it a little.
_CMVN_TOLERANCE = 0.02


def use_our_filterbank(frontend: Any) -> None:
    """Patch a frontend, permanently, to compute its features with our filterbank.

    WavFrontend's forward is replaced. Any other forward is kept, and gets our filterbank when it calls FunASR's
    `fbank`.
    """
    if not patching.can_replace(frontend, "forward"):
        return
    if getattr(type(frontend), "forward", None) is WavFrontend.forward:
        filterbank = Filterbank(
            rate=frontend.fs,
            mels=frontend.n_mels,
            window=frontend.window,
            frame_ms=frontend.frame_length,
            shift_ms=frontend.frame_shift,
            dither=frontend.dither,
            snip_edges=frontend.snip_edges,
        )
        patching.replace(frontend, "forward", partial(_compute_features, frontend, filterbank))
    else:
        patching.replace(frontend, "forward", partial(_with_our_fbank, frontend.forward))


def kaldi_fbank(waveform: torch.Tensor, **options: Any) -> torch.Tensor:
    """Compute filterbank features with our implementation, from the arguments of FunASR's `fbank`."""
    options = _FBANK_DEFAULTS | options
    filterbank = _cached_filterbank(
        rate=options["sample_frequency"],
        mels=options["num_mel_bins"],
        window=options["window_type"],
        frame_ms=float(options["frame_length"]),  # WavFrontend gives a tensor for a very short clip
        shift_ms=options["frame_shift"],
        dither=options["dither"],
        snip_edges=options["snip_edges"],
    )
    return filterbank(torch.atleast_2d(waveform)[0].float())


def _compute_features(
    frontend: Any, filterbank: Filterbank, waveforms: torch.Tensor, lengths: Any, **_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the padded features of a batch of waveforms, and their lengths, as `WavFrontend.forward` does."""
    scale = _INT16_SCALE if frontend.upsacle_samples else 1  # FunASR's spelling
    clips = []
    for waveform, length in zip(waveforms, lengths, strict=True):
        features = filterbank(waveform[:length].float() * scale)
        features = stack_frames(features, frontend.lfr_m, frontend.lfr_n)
        if frontend.cmvn is not None:
            features = normalize(features, frontend.cmvn)
        clips.append(features)

    feature_lengths = torch.tensor([len(features) for features in clips])
    if len(clips) == 1:  # the usual case, which needs no copy
        return clips[0][None], feature_lengths
    return pad_sequence(clips, batch_first=True), feature_lengths


def _with_our_fbank(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a frontend's forward while FunASR's `fbank` is redirected to our filterbank."""
    with patching.Patches() as patches:
        internals.wrap_fbank(patches, _our_fbank_if_possible)
        return forward(*args, **kwargs)


def _our_fbank_if_possible(fbank: Callable[..., Any], waveform: torch.Tensor, **options: Any) -> torch.Tensor:
    """Compute the features with our filterbank, or with FunASR's `fbank` for other options or a waveform on a GPU."""
    if options.keys() <= _FBANK_DEFAULTS.keys() and waveform.is_cpu:
        return kaldi_fbank(waveform, **options)

    # FunASR's own dither cannot be seeded, so the noise is added to the samples beforehand.
    dither = options.pop("dither", 0)
    if dither:
        waveform = waveform + dither * torch.randn_like(waveform, dtype=torch.float32)
    return fbank(waveform, dither=0.0, **options)


def frontend_options(frontend: Any, recipe: Recipe) -> dict[str, object]:
    """Return the frontend's scalar options by dotted name, each with the recipe's value or else its default."""
    if frontend is None:
        return {}
    given = recipe.get("frontend_conf") or {}
    return {
        f"frontend_conf.{name}": given.get(name, parameter.default)
        for name, parameter in inspect.signature(type(frontend)).parameters.items()
        if isinstance(parameter.default, int | float | str | None)
    }


def require_the_same_cmvn(recipe: Recipe, output_dir: Path) -> None:
    """Raise a UserError if a run would resume with CMVN values that differ from its stored copy.

    Files of different sizes are not compared here. They go with other frontend settings, which a resume refuses anyway.
    """
    path = (recipe.get("frontend_conf") or {}).get("cmvn_file")
    run = RunFolder(output_dir)
    if not (path and Path(path).is_file() and run.ledger.resume and _CMVN_COPY in run.ledger.assets):
        return
    if run.asset_damage(_CMVN_COPY):  # start-up repairs a damaged copy
        return
    then, now = (_numbers_in(file) for file in (run.locate(_CMVN_COPY), Path(path)))
    if then.shape == now.shape and not np.allclose(then, now, rtol=_CMVN_TOLERANCE, atol=_CMVN_TOLERANCE):
        raise UserError(
            f"{output_dir} holds another run: it was trained with other statistics than the CMVN file {path} holds.\n"
            "  Choose a new output_dir for this one. "
            f"To resume that run, set frontend_conf.cmvn_file={output_dir / _CMVN_COPY}."
        )


def _numbers_in(file: Path) -> np.ndarray:
    """Return all the numbers in a text file, as an array."""
    return np.array([float(number) for number in _NUMBER.findall(file.read_bytes())])
