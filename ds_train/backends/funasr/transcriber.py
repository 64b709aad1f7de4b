"""Decodes with the model's own `inference`, as stock FunASR does."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ds_train.backends.funasr import audio, chats, internals, registry
from ds_train.backends.funasr.chat_index import LLM_ASR_RULES
from ds_train.backends.funasr.datasets import FunasrDataset
from ds_train.backends.funasr.indexes import audio_of
from ds_train.backends.funasr.model import ModelParts
from ds_train.data.corpus import Corpus
from ds_train.errors import UserError
from ds_train.log import quietly, warn_once
from ds_train.model import hollow
from ds_train.speech.clips import BadUtterance

_CHAT_ROLES = ("system", "user", "assistant")


class FunasrTranscriber:
    """A `Transcriber` for any FunASR model that has `inference`."""

    def __init__(self, parts: ModelParts, device: torch.device, batch_size: int) -> None:
        _require_transcription(parts)
        _warn_of_unknown_language(parts)
        self.device = device
        self.batch_size = batch_size if _decodes_batches(parts) else 1
        self._model: Any = parts.model
        self._family = parts.family
        if self._family.decodes_chats:  # the model then reads the audio itself
            internals.replace_audio_loader(type(self._model), audio.load)
        self._tokenizer = parts.tokenizer
        self._has_stock_inference = registry.is_stock(self._model.inference)
        self.rate: int = parts.frontend.fs
        self._options = {
            **{key: value for key, value in parts.options.items() if key != "model"},
            **self._family.decode_options,
            "device": str(device),
            self._family.rate_option: self.rate,
        }

    def load(self, weights: Iterable[tuple[str, Any]]) -> None:
        model = self._model
        names = hollow.fill(model, weights, self.device)
        if hasattr(model, "on_pretrained_model_loaded"):
            model.on_pretrained_model_loaded(frozenset(names))
        model.to(self.device)
        model.train(False)

    def unload(self) -> None:
        hollow.hollow_out(self._model)

    def decoding_choices(self, corpus: Corpus) -> str:
        return ""

    def transcribe(self, corpus: Corpus[FunasrDataset], ids: Sequence[int]) -> dict[int, str]:
        inputs = {}
        for item_id in ids:
            dataset, row = corpus.find(item_id)
            with suppress(BadUtterance):
                dataset.require_audio(row)
                inputs[item_id] = self._read_input(dataset.entry(row))
        return self._transcribe(inputs)

    def transcribe_samples(self, clips: Sequence[np.ndarray]) -> list[str]:
        if not self._family.decodes_chats:
            return list(self._transcribe(dict(enumerate(map(torch.from_numpy, clips)))).values())
        texts: list[str] = []
        for samples in clips:
            with audio.in_memory(samples) as path:
                texts += self._transcribe({0: LLM_ASR_RULES.one_turn(path, answer="null")}).values()
        return texts

    def _transcribe(self, inputs: Mapping[int, Any]) -> dict[int, str]:
        if not inputs:
            return {}
        if self._has_stock_inference or self.batch_size == 1:
            texts = self._infer(inputs, self.batch_size)
        else:
            texts = self._infer_together_or_alone(inputs)
        return {item_id: texts.get(str(item_id), "") for item_id in inputs}

    def _infer_together_or_alone(self, inputs: Mapping[int, Any]) -> dict[str, str]:
        """A user's `inference` that takes one utterance fails on a batch, or answers only for the first."""
        with suppress(Exception):  # any other fault comes up again below
            texts = self._infer(inputs, self.batch_size)
            if len(texts) == len(inputs):
                return texts
        texts = {}
        for item_id, one_input in inputs.items():
            texts |= self._infer({item_id: one_input}, batch_size=1)
        return texts

    def _infer(self, inputs: Mapping[int, Any], batch_size: int) -> dict[str, str]:
        """The text for each key that the model answers for."""
        keys = [str(item_id) for item_id in inputs]
        options = self._options | {"batch_size": batch_size}
        with torch.no_grad(), quietly():
            returned = self._model.inference(data_in=list(inputs.values()), key=keys, cache={}, **options)
        texts: dict[str, str] = {}
        if returned:  # Paraformer returns [] when no token fires
            for result in returned[0]:
                texts.setdefault(result["key"], self._text_of(result))  # of an n-best list, the first is the best
        return texts

    def _text_of(self, result: Mapping[str, Any]) -> str:
        if "text" not in result and "token_int" in result and self._tokenizer is not None:  # Paraformer v2
            return self._tokenizer.decode(result["token_int"])
        return result.get("text", "")

    def _read_input(self, entry: Mapping[str, Any]) -> Any:
        samples = audio.load(audio_of(entry), self.rate)  # for a chat too, to find out whether it can be read
        if not self._family.decodes_chats:
            return samples
        messages = []
        for turn in zip(*(entry[role] for role in _CHAT_ROLES), strict=False):
            messages += [{"role": role, "content": text} for role, text in zip(_CHAT_ROLES, turn, strict=True)]
        # The model answers the last turn, which has to be the one that is scored.
        return messages[: len(_CHAT_ROLES) * len(chats.turns_until_last_audio(entry))]


def _require_transcription(parts: ModelParts) -> None:
    reason = ""
    if not hasattr(parts.model, "inference"):
        reason = "it has no inference method"
    elif registry.is_stock(parts.model.inference):
        reason = parts.family.cannot_transcribe
    if not reason and parts.frontend is None:
        reason = "its recipe has no frontend"
    if reason:
        name = type(parts.model).__name__
        advice = "To train it, rank by loss, without train_conf.decode."
        raise UserError(f"{name} has no error rate or transcripts: {reason}. {advice}")


def _warn_of_unknown_language(parts: ModelParts) -> None:
    """SenseVoice takes any such for `auto`, without a word."""
    known = getattr(parts.model, "lid_dict", None)
    language = parts.options.get("language")
    if known and language and language not in known:
        warn_once(f"the model does not know the language {language}, and will guess. It knows {', '.join(known)}.")


def _decodes_batches(parts: ModelParts) -> bool:
    # Without CTC, the Conformer family has only its beam search, which takes one utterance.
    needs_ctc = getattr(parts.model, "inference_batch_ctc", None) is not None
    if needs_ctc and getattr(parts.model, "ctc", None) is None:
        return False
    return parts.family.decodes_batches
