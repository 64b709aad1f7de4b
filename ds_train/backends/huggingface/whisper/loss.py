"""Patches Whisper's forward to return `(loss, stats, weight)`. Its class and tensor names stay the same."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ds_train.backends.huggingface.batches import PADDING_LABEL
from ds_train.backends.huggingface.whisper.prompts import Prompts
from ds_train.model.host_copies import upload
from ds_train.model.passes import Pass
from ds_train.utils.patching import Patches

_WEIGHT_OF_NO_SPEECH = 5  # a window of silence has this one label to learn from, and a window of speech dozens


def loss_pass(prompts: Prompts, detects_languages: Callable[[], bool]) -> Pass:
    """Return the `Pass` (a reversible model patch) that makes Whisper's forward return `(loss, stats, weight)`.

    If `detects_languages()` is true, the decoder runs once more to detect languages. It does so for all batches or for
    none, because ZeRO stage 3 needs every rank to run the same layers.
    """

    def apply(model: nn.Module, patches: Patches) -> None:
        patches.wrap(model, "forward", partial(with_loss, model, prompts, detects_languages()))

    return Pass("Whisper's loss", apply)


def with_loss(
    model: nn.Module,
    prompts: Prompts,
    detects_languages: bool,
    forward: Callable[..., Any],
    /,
    input_features: torch.Tensor,
    labels: torch.Tensor,
    decoder_input_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor]:
    """Run Whisper's forward, and return its loss, its token accuracy and the total weight of its labels.

    A packed batch has its own `decoder_input_ids`, because they also hold previous text that has no labels.
    """
    inputs = {"input_features": input_features, "labels": labels}
    if detects_languages:
        inputs = _with_detected_languages(model, prompts, forward, input_features, labels)
    targets = inputs["labels"]
    is_label = labels != PADDING_LABEL

    if decoder_input_ids is None:
        output = forward(**inputs, use_cache=False)
        loss, weight = output.loss, is_label.sum()
    else:
        # Each label is the next position's input, so a detected language has to replace the placeholder there too.
        second = torch.where(targets[:, :1] != labels[:, :1], targets[:, :1], decoder_input_ids[:, 1:2])
        inputs["decoder_input_ids"] = torch.cat([decoder_input_ids[:, :1], second, decoder_input_ids[:, 2:]], dim=1)
        del inputs["labels"]
        output = forward(**inputs, use_cache=False)
        loss, weight = _loss_with_weighted_silence(output.logits, targets, prompts.no_speech_id)

    accuracy = (output.logits.argmax(-1) == targets).sum() / is_label.sum()
    return loss, {"acc": accuracy}, weight


def _loss_with_weighted_silence(
    logits: torch.Tensor, labels: torch.Tensor, no_speech_id: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the mean cross-entropy, in which "no speech" counts as several labels, and the labels' total weight."""
    labels = labels.flatten()
    losses = nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="none")
    weights = (labels != PADDING_LABEL).long()
    if no_speech_id is not None:
        weights = weights.masked_fill(labels == no_speech_id, _WEIGHT_OF_NO_SPEECH)
    return (losses * weights).sum() / weights.sum(), weights.sum()


def _with_detected_languages(
    model: Any, prompts: Prompts, forward: Callable[..., Any], features: torch.Tensor, labels: torch.Tensor
) -> dict[str, Any]:
    """Run Whisper's encoder and detect each clip's language, and return the encoder's outputs and the labels.

    Only the labels of lines that state no language get the detected one. Such a line is then trained with the same
    language that it will be decoded with.
    """
    encoded = model.get_encoder()(features)
    start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
    with torch.no_grad():
        logits = forward(encoder_outputs=encoded, decoder_input_ids=start, use_cache=False).logits[:, 0]
    language_ids = upload(torch.tensor(list(prompts.language_ids.values())), labels.device)
    detected = language_ids[logits[:, language_ids].argmax(-1)]

    labels = labels.clone()
    labels[:, 0] = torch.where(labels[:, 0] == prompts.unknown_language_id, detected, labels[:, 0])
    return {"encoder_outputs": encoded, "labels": labels}
