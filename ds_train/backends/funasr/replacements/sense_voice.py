"""Looks up SenseVoice's language and style tags on the host, for a whole batch at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from funasr.models.sense_voice.model import SenseVoiceSmall
from torch import Tensor, nn

from ds_train.backends.funasr import internals
from ds_train.backends.funasr.replacements.guard import is_stock, stock_layers
from ds_train.backends.funasr.replacements.losses import is_stock_ctc
from ds_train.model.host_copies import on_host, upload
from ds_train.utils.patching import Patches

_LANGUAGE_COLUMN = 0
_STYLE_COLUMN = 3
_ANY_LANGUAGE = 0
_SHARE_WITHOUT_LANGUAGE = 0.2
_EVENT_AND_EMOTION = (1, 2)


def replace_all(model: nn.Module, patches: Patches) -> None:
    """Patch SenseVoiceSmall to read its tags and text lengths from the host."""
    for layer in stock_layers(model, [SenseVoiceSmall], "encode"):
        patches.replace(layer, "encode", partial(_encode, layer))
        if is_stock(layer, SenseVoiceSmall, "forward", internals.CTC_LOSS_METHOD) and is_stock_ctc(layer.ctc):
            patches.wrap(layer, "forward", _with_text_lengths_on_host)
    for layer in stock_layers(model, [SenseVoiceSmall], internals.TAG_LOSS_METHOD):
        patches.wrap(layer, internals.TAG_LOSS_METHOD, _with_tags_known_on_host)


def _with_tags_known_on_host(stock: Callable[..., Any], encoder_out: Tensor, ys_pad: Tensor) -> Any:
    """Call SenseVoice's tag loss with tags that have a host copy.

    FunASR would copy them on the device, and label smoothing would then synchronize to read that copy.
    """
    return stock(encoder_out, upload(on_host(ys_pad), ys_pad.device))


def _with_text_lengths_on_host(
    stock: Callable[..., Any], speech: Tensor, speech_lengths: Tensor, text: Tensor, text_lengths: Tensor, **kwargs: Any
) -> Any:
    """Call SenseVoice's forward with the text lengths on the host.

    Only the CTC and the batch's weight use them, and both need them there.
    """
    return stock(speech, speech_lengths, text, on_host(text_lengths), **kwargs)


def _encode(model: Any, speech: Tensor, speech_lengths: Tensor, text: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """Run SenseVoice's `encode`: augment and normalize the features, prepend the four tag embeddings, and encode."""
    if model.specaug is not None and model.training:
        speech, speech_lengths = model.specaug(speech, speech_lengths)
    if model.normalize is not None:
        speech, speech_lengths = model.normalize(speech, speech_lengths)

    def embedded(rows: list[Any]) -> Tensor:
        return model.embed(upload(torch.tensor(rows), speech.device))

    tags = on_host(text)
    language = embedded([[_language_or_any(model, tag)] for tag in tags[:, _LANGUAGE_COLUMN].tolist()])
    style = embedded([[model.textnorm_int_dict[tag]] for tag in tags[:, _STYLE_COLUMN].tolist()])
    event_and_emotion = embedded([_EVENT_AND_EMOTION]).repeat(len(speech), 1, 1)

    prompted = torch.cat([language, event_and_emotion, style, speech], dim=1)
    speech_lengths += prompted.shape[1] - speech.shape[1]  # in place, as in FunASR
    return model.encoder(prompted, speech_lengths)


def _language_or_any(model: Any, tag: int) -> int:
    """Return the index of the language embedding for a tag's token id.

    For an unknown tag, and at random in 20% of calls, return the index of `auto` (any language) instead.
    """
    if torch.rand(1) > _SHARE_WITHOUT_LANGUAGE:
        return model.lid_int_dict.get(tag, _ANY_LANGUAGE)
    return _ANY_LANGUAGE
