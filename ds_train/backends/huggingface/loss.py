"""Has Whisper return `(loss, stats, weight)`. Its class and its tensors' names stay those of transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ds_train.backends.huggingface.dataset import PADDING_LABEL
from ds_train.backends.huggingface.prompts import Prompts
from ds_train.model.host_copies import upload
from ds_train.model.passes import Pass
from ds_train.utils.patching import Patches


def training_contract(prompts: Prompts, guesses_languages: Callable[[], bool]) -> Pass:
    """Guessing runs the decoder once more. That is for all batches or none, since stage 3 needs the same layers run."""

    def apply(model: nn.Module, patches: Patches) -> None:
        guess = partial(_with_languages_guessed, model, prompts) if guesses_languages() else None
        patches.wrap(model, "forward", partial(_forward, guess))

    return Pass("Whisper's loss", apply)


def _forward(
    guess: Callable[..., dict[str, Any]] | None,
    forward: Callable[..., Any],
    /,
    input_features: torch.Tensor,
    labels: torch.Tensor,
) -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor]:
    inputs = {"input_features": input_features, "labels": labels}
    if guess:
        inputs = guess(forward, input_features, labels)
    output = forward(**inputs, use_cache=False)

    tokens = (labels != PADDING_LABEL).sum()
    right = (output.logits.argmax(-1) == inputs["labels"]).sum()
    return output.loss, {"acc": right / tokens}, tokens


def _with_languages_guessed(
    model: Any, prompts: Prompts, forward: Callable[..., Any], features: torch.Tensor, labels: torch.Tensor
) -> dict[str, Any]:
    """A line without a language is taught under the one that the model hears in it, as it will be decoded."""
    encoded = model.get_encoder()(features)
    start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
    with torch.no_grad():
        logits = forward(encoder_outputs=encoded, decoder_input_ids=start, use_cache=False).logits[:, 0]
    language_ids = upload(torch.tensor(list(prompts.language_ids.values())), labels.device)
    heard = language_ids[logits[:, language_ids].argmax(-1)]

    labels = labels.clone()
    labels[:, 0] = torch.where(labels[:, 0] == prompts.unknown_language_id, heard, labels[:, 0])
    return {"encoder_outputs": encoded, "labels": labels}
