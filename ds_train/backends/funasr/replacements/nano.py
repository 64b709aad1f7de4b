"""Fun-ASR-Nano's forward, with logits only where there are labels, and no reads of the device for each utterance."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from funasr.models.fun_asr_nano import model as nano
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ds_train.backends.funasr.replacements.guard import stock_layers
from ds_train.model.host_copies import on_host, upload
from ds_train.utils.patching import Patches

_LLMS_WITH_A_PLAIN_HEAD = ("qwen2", "qwen3", "llama")  # others may scale or cap their logits
_NO_LABEL = (-1, -100)
_LABELS_IN_A_CHUNK = 512  # with Qwen's vocabulary, their logits and gradients take about 1 GB


def replace_all(model: nn.Module, patches: Patches) -> None:
    """Patch Fun-ASR-Nano's forward, and let its LLM's head compute the loss."""
    for layer in stock_layers(model, [nano.FunASRNano], "forward"):
        if getattr(layer.llm.config, "model_type", None) in _LLMS_WITH_A_PLAIN_HEAD:
            patches.wrap(layer, "forward", partial(_forward, layer))
            patches.wrap(layer.llm.lm_head, "forward", _logits_or_scores)


def _forward(model: Any, stock: Callable[..., Any], *args: Any, **batch: Any) -> Any:
    """Return the loss, the stats and the weight of a batch of chats. A batch without speech is left to FunASR."""
    if args or batch.get("speech") is None:
        return stock(*args, **batch)
    device = batch["input_ids"].device
    tokens, is_token, starts, counts = (
        on_host(batch[name]).clamp(min=0) for name in ("input_ids", "attention_mask", "fbank_beg", "fake_token_len")
    )
    labels = on_host(batch["labels_ids"])
    speech = batch["speech"]
    speech_lengths = batch["speech_lengths"].reshape(len(speech), -1)[:, 0]
    real_frames = int(on_host(speech_lengths).sum())

    if model.audio_encoder_activation_checkpoint:  # the encoder scales its input in place, so each run gets a copy
        encoded = checkpoint(lambda x: model.encode(x.clone(), speech_lengths), speech, use_reentrant=False)
    else:
        encoded = model.encode(speech, speech_lengths)
    frames, frame_counts = model.audio_adaptor(*encoded)
    embeddings = model.llm.model.get_input_embeddings()(upload(tokens, device))
    embeddings = _with_speech(embeddings, frames, frame_counts, starts, counts)
    loss, accuracy = _loss_and_accuracy(model, embeddings, upload(is_token, device), labels)

    padded_frames = speech.shape[0] * speech.shape[1]
    real_tokens = int(is_token.sum())
    turns = (starts > 0).sum(dim=1)
    stats = {
        "batch_size_speech": len(speech),
        "batch_size_x_frames": padded_frames,
        "batch_size_real_frames": real_frames,
        "padding_frames": padded_frames - real_frames,
        "acc": accuracy,
        "loss": loss.detach().clone(),
        "batch_size": len(tokens),
        "batch_size_x_tokens": tokens.numel(),
        "batch_size_real_tokens": real_tokens,
        "padding_tokens": tokens.numel() - real_tokens,
        "dialog_turns_max": int(turns.max()),
        "dialog_turns_avg": int(turns.sum()) / len(tokens),
    }
    weight = int((labels > 1).sum()) if model.length_normalized_loss else len(tokens)  # as FunASR counts them
    return nano.force_gatherable((loss, stats, weight), device)


def _with_speech(embeddings: Tensor, frames: Tensor, frame_counts: Tensor, starts: Tensor, counts: Tensor) -> Tensor:
    """Return the embeddings with each recording's frames in place of its placeholder tokens.

    `starts` and `counts` give the placeholders of each chat and turn, on the host. A start of 0 means no recording.
    """
    width, longest = embeddings.shape[1], frames.shape[1]
    places = []
    for recording, (chat, turn) in enumerate((starts > 0).nonzero().tolist()):
        start, count = int(starts[chat, turn]), int(counts[chat, turn])
        if min(count, longest) != min(count, width - start):  # FunASR then takes all that the adaptor gave
            count = int(on_host(frame_counts)[recording])
        count = min(count, longest)
        if start + count > width:
            raise RuntimeError(f"a recording gives {count} frames, and its chat has room for {width - start}")
        places += [(chat * width + start + offset, recording * longest + offset) for offset in range(count)]
    targets, sources = upload(torch.tensor(places, dtype=torch.long).reshape(-1, 2), frames.device).unbind(dim=1)
    speech = frames.flatten(0, 1).index_select(0, sources).to(embeddings.dtype)
    return embeddings.flatten(0, 1).index_copy(0, targets, speech).view_as(embeddings)


def _loss_and_accuracy(model: Any, embeddings: Tensor, is_token: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Run the LLM, and return its mean cross-entropy and its accuracy on the labels, which are on the host."""
    device = embeddings.device
    next_labels = functional.pad(labels[:, 1:], (0, 1), value=_NO_LABEL[0]).flatten().long()
    [positions] = torch.isin(next_labels, torch.tensor(_NO_LABEL), invert=True).nonzero(as_tuple=True)

    asked = nano.dtype_map[model.llm_dtype]
    # The engine may have cast an fp32 LLM's weights.
    dtype = next(model.llm.parameters()).dtype if asked == torch.float32 else asked
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        outputs = model.llm.model(inputs_embeds=embeddings.to(asked), attention_mask=is_token, use_cache=False)
        hidden = outputs.last_hidden_state.flatten(0, 1).index_select(0, upload(positions, device))
        total, right = model.llm.lm_head(hidden, upload(next_labels[positions], device))
    return total / len(positions), right / len(positions)


def _logits_or_scores(stock: Callable[[Tensor], Tensor], hidden: Tensor, labels: Tensor | None = None) -> Any:
    """Return the head's logits or, given labels, the summed cross-entropy and the number of right guesses.

    The chunks are cut inside the head, because at ZeRO stage 3 all ranks must call it equally often. All but the last
    are computed again in backward, so only one chunk's logits exist at a time.
    """
    if labels is None:
        return stock(hidden)

    def score(rows: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        logits = stock(rows)
        return functional.cross_entropy(logits.float(), wanted, reduction="sum"), (logits.argmax(1) == wanted).sum()

    *earlier, last = zip(hidden.split(_LABELS_IN_A_CHUNK), labels.split(_LABELS_IN_A_CHUNK), strict=True)
    scores = [*(checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier), score(*last)]
    return tuple(torch.stack(column).sum() for column in zip(*scores, strict=True))
