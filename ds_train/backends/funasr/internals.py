"""Every patch to FunASR's modules and objects that relies on their names. tests/test_private_names.py checks each."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from funasr.auto import auto_model
from funasr.models.paraformer import cif_predictor
from funasr.utils import fbank, version_checker
from funasr.utils.load_utils import load_audio_text_image_video

from ds_train.utils import patching
from ds_train.utils.patching import Patches

# The methods of ContextualParaformer that are given lengths.
CONTEXTUAL_METHODS = ("encode", "_calc_ctc_loss", "_calc_att_clas_loss")

# The methods of SenseVoiceSmall that give the loss on its text, and on its tags.
CTC_LOSS_METHOD = "_calc_ctc_loss"
TAG_LOSS_METHOD = "_calc_rich_ce_loss"

_NO_LIMIT = 10**9  # datasets compare it with int32 tensors
_DATASET_OVERRIDES = {"retry": 1, "batch_size": _NO_LIMIT, "batch_size_token_max": _NO_LIMIT}


def disable_update_check() -> None:
    """Turn off FunASR's check for updates.

    Models that nest an AutoModel would ask PyPI for updates, whatever the recipe says.
    """
    patching.replace(version_checker, "check_for_update", lambda disable=False: None)


def replace_audio_loader(dataset_class: type, loader: Callable[..., Any]) -> None:
    """Make a dataset class and its base classes read audio with `loader`.

    Each dataset's module imports FunASR's loader by name, so it is replaced in each module.
    """
    for ancestor in dataset_class.__mro__:
        module = sys.modules.get(ancestor.__module__)
        if getattr(module, "load_audio_text_image_video", None) is load_audio_text_image_video:
            patching.replace(module, "load_audio_text_image_video", loader)


def wrap_fbank(patches: Patches, wrapper: Callable[..., Any]) -> None:
    """Route calls of FunASR's `fbank` function through `wrapper`, until the patches are undone."""
    patches.wrap(fbank, "fbank", wrapper)


def wrap_download(patches: Patches, wrapper: Callable[..., Any]) -> None:
    """Route the call with which `AutoModel` fetches and reads a model's folder through `wrapper`."""
    patches.wrap(auto_model, "download_model", wrapper)


def wrap_cif(wrapper: Callable[..., Any]) -> None:
    """Route calls of FunASR's CIF function through `wrapper`, for the rest of the process."""
    patching.replace(cif_predictor, "cif_v1", partial(wrapper, cif_predictor.cif_v1))


def original_cif() -> Any:
    """Return FunASR's CIF function as it was before `wrap_cif`."""
    cif = cif_predictor.cif_v1
    return cif.args[0] if isinstance(cif, partial) and cif.args else cif


def keep_batches_as_planned(dataset: Any) -> None:
    """Turn off a stock dataset's retries and batch size limits.

    Otherwise it would replace a failed item with a random one, and truncate batches that the plan has sized.
    """
    for name, value in _DATASET_OVERRIDES.items():
        if patching.can_replace(dataset, name):
            patching.replace(dataset, name, value)


def bypass_ctc_loss_module(ctc: Any, patches: Patches) -> None:
    """Make FunASR's CTC layer call its loss function directly, without module hooks.

    FunASR calls the loss's `grad_fn` to find bad samples, and the hooks of ZeRO stage 3 would replace that `grad_fn`.
    """
    patches.replace(ctc, "ctc_loss", ctc.ctc_loss.forward)
