"""Decodes with the model's own `inference`, as stock FunASR does."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ds_train.backends.funasr import decoding_options, internals, registry
from ds_train.backends.funasr.data import audio, chats
from ds_train.backends.funasr.data.datasets import FunasrDataset
from ds_train.backends.funasr.data.indexes import audio_of
from ds_train.backends.funasr.decoding_options import AUTO, CHAT_PROMPT, ChatPrompt, Options
from ds_train.backends.funasr.model import ModelParts
from ds_train.config.inheriting import without_keys
from ds_train.data.corpus import Corpus
from ds_train.data.dataset import evenly_spaced
from ds_train.model import meta_device
from ds_train.speech.audio.clips import BadUtterance
from ds_train.speech.corpus import languages
from ds_train.speech.scoring.decoding import NO_HINTS, Hints
from ds_train.utils.errors import UserError
from ds_train.utils.log import quietly, warn_once
from ds_train.utils.patching import Patches

_CHAT_ROLES = ("system", "user", "assistant")
_LINES_DESCRIBED = 2000


class FunasrTranscriber:
    """A `TorchTranscriber` for any FunASR model that has `inference`."""

    def __init__(self, parts: ModelParts, device: torch.device, batch_size: int, from_training: Options) -> None:
        """Wrap a model for decoding.

        `from_training` holds the options that follow from the training data and that the recipe does not have yet.
        """
        _require_transcription(parts)
        self._default_options = decoding_options.defaults(parts.options | from_training, parts.family)
        _warn_of_unknown_language(parts, self._default_options)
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
            "device": str(device),
            self._family.rate_option: self.rate,
        }
        self._options |= from_training
        self._recipe_options = parts.options
        if self._family.has_tags:
            self._options.pop("text_norm", None)  # it would override each line's `use_itn`

    def load(self, weights: Iterable[tuple[str, Any]], *, are_initial: bool = False) -> None:
        """Copy the weights into the model on the device, and put the model in evaluation mode."""
        model = self._model
        names = meta_device.fill(model, weights, self.device)
        if hasattr(model, "on_pretrained_model_loaded"):
            model.on_pretrained_model_loaded(frozenset(names))
        model.to(self.device)
        model.train(False)

    def unload(self) -> None:
        """Free the memory of the model's weights."""
        meta_device.drop_weights(self._model)

    def decoding_choices(self, corpus: Corpus[FunasrDataset]) -> str:
        """Return the options with which the corpus is decoded differently from stock FunASR, as "name=value, ...".

        The result is "" if there are none. Only an evenly spaced sample of the lines is examined.
        """
        ids = corpus.usable_ids()
        choices = set()
        for item_id in ids[evenly_spaced(len(ids), _LINES_DESCRIBED)]:
            with suppress(BadUtterance):
                choices.update(self._differences_from_recipe(*corpus.find(item_id)))
        return ", ".join(sorted(choices))

    def transcribe(self, corpus: Corpus[FunasrDataset], ids: Sequence[int]) -> dict[int, str]:
        """Return the hypothesis for each utterance id. Utterances that cannot be read are left out."""
        # One call of `inference` takes one set of options, so lines with other tags go into calls of their own.
        calls: dict[str, tuple[Options, dict[int, Any]]] = {}
        for item_id in ids:
            dataset, row = corpus.find(item_id)
            with suppress(BadUtterance):
                dataset.require_audio(row)
                options = decoding_options.for_line(dataset, row, self._family, self._default_options)
                one_input = self._read_input(dataset.entry(row), options)
                _, inputs = calls.setdefault(repr(options), (options, {}))
                inputs[item_id] = one_input
        texts: dict[int, str] = {}
        for options, inputs in calls.values():
            texts |= self._transcribe(inputs, options)
        return {item_id: texts[item_id] for item_id in ids if item_id in texts}

    def transcribe_samples(self, clips: Sequence[np.ndarray], hints: Hints = NO_HINTS) -> list[str]:
        """Return one hypothesis for each array of samples. Only a model with language tags is told the language."""
        if not self._family.decodes_chats:
            tags = {"language": languages.code_of(hints.language)} if hints.language and self._family.has_tags else {}
            inputs = dict(enumerate(map(torch.from_numpy, clips)))
            return list(self._transcribe(inputs, self._default_options | tags).values())
        prompt = _chat_prompt(self._default_options) or decoding_options.stock_prompt(self._family)
        texts: list[str] = []
        for samples in clips:
            with audio.in_memory(samples) as path:
                texts += self._transcribe({0: prompt.messages(path)}, self._default_options).values()
        return texts

    def _differences_from_recipe(self, dataset: FunasrDataset, row: int) -> list[str]:
        """Return a `name=value` string for each decoding option of a line that differs from what FunASR would use."""
        options = decoding_options.for_line(dataset, row, self._family, self._default_options)
        recipe = self._recipe_options
        choices = []
        if self._family.has_tags:
            known = getattr(self._model, "lid_dict", {})
            ours, theirs = (name if name in known else AUTO for name in (options["language"], recipe.get("language")))
            if ours != theirs:
                choices.append(f"language={ours}")
            text_norm = "withitn" if options["use_itn"] else "woitn"
            if text_norm != (recipe.get("text_norm") or ("withitn" if recipe.get("use_itn") else "woitn")):
                choices.append(f"text_norm={text_norm}")
        if "itn" in options and options["itn"] != recipe.get("itn", True):
            choices.append(f"itn={options['itn']}")
        if self._family.takes_prompt and options.get("prompt") != recipe.get("prompt"):
            choices.append("prompt=dataset_conf.prompt")
        if CHAT_PROMPT in options:
            if decoding_options.prompt_of(dataset, row) is None:
                choices.append(f"prompt={hashlib.sha256(ascii(options[CHAT_PROMPT]).encode()).hexdigest()[:8]}")
            elif not self._family.decodes_chats:
                choices.append("prompt=the line's")
        return choices

    def _transcribe(self, inputs: Mapping[int, Any], options: Options) -> dict[int, str]:
        """Decode inputs that share their options, and return a text for each id ("" if the model gives none)."""
        if not inputs:
            return {}
        if self._has_stock_inference or self.batch_size == 1:
            texts = self._infer(inputs, options, self.batch_size)
        else:
            texts = self._infer_with_fallback(inputs, options)
        return {item_id: texts.get(str(item_id), "") for item_id in inputs}

    def _infer_with_fallback(self, inputs: Mapping[int, Any], options: Options) -> dict[str, str]:
        """Return the texts by `str(id)`, decoding the inputs as one batch or, if that fails, one at a time.

        A user's `inference` may fail on a batch, or return a result only for the first utterance.
        """
        with suppress(Exception):  # an error with another cause is raised again below
            texts = self._infer(inputs, options, self.batch_size)
            if len(texts) == len(inputs):
                return texts
        texts = {}
        for item_id, one_input in inputs.items():
            texts |= self._infer({item_id: one_input}, options, batch_size=1)
        return texts

    def _infer(self, inputs: Mapping[int, Any], options: Options, batch_size: int) -> dict[str, str]:
        """Call the model's `inference` once, and return the text for each key that it has a result for."""
        keys = [str(item_id) for item_id in inputs]
        prompt = _chat_prompt(options)
        arguments = without_keys(self._options | options, [CHAT_PROMPT]) | {"batch_size": batch_size}
        with torch.no_grad(), quietly(), Patches() as patches:
            if prompt and hasattr(self._model, "generate_chatml"):
                patches.replace(self._model, "generate_chatml", lambda _, samples: prompt.messages(samples))
            returned = self._model.inference(data_in=list(inputs.values()), key=keys, cache={}, **arguments)
        texts: dict[str, str] = {}
        if returned:  # Paraformer returns [] when no token fires
            for result in returned[0]:
                texts.setdefault(result["key"], self._text_of(result))  # keep the first of an n-best list
        return texts

    def _text_of(self, result: Mapping[str, Any]) -> str:
        """Return the text of one result of `inference`. If the result has only token ids, decode them."""
        if "text" not in result and "token_int" in result and self._tokenizer is not None:  # Paraformer v2
            return self._tokenizer.decode(result["token_int"])
        return result.get("text", "")

    def _read_input(self, entry: Mapping[str, Any], options: Options) -> Any:
        """Return the input of `inference` for one entry: its samples, or a list of messages for a chat model."""
        samples = audio.load(audio_of(entry), self.rate)  # a chat's audio is read too, to check that it can be
        if not self._family.decodes_chats:
            return samples
        turns = len(chats.turns_until_last_audio(entry))
        prompt = _chat_prompt(options)
        if prompt and turns == 1:  # the chat's own prompt, or for a plain utterance that of the training data
            return prompt.messages(audio_of(entry))
        messages = []
        for turn in zip(*(entry[role] for role in _CHAT_ROLES), strict=False):
            messages += [{"role": role, "content": text} for role, text in zip(_CHAT_ROLES, turn, strict=True)]
        # The model answers the last turn, which has to be the one that is scored.
        return messages[: len(_CHAT_ROLES) * turns]


def _chat_prompt(options: Options) -> ChatPrompt | None:
    """Return the chat prompt that the decoding options hold, or None."""
    return ChatPrompt(**options[CHAT_PROMPT]) if CHAT_PROMPT in options else None


def _require_transcription(parts: ModelParts) -> None:
    """Raise a UserError if the model cannot transcribe speech."""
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


def _warn_of_unknown_language(parts: ModelParts, options: Options) -> None:
    """Warn if the options name a language that SenseVoice does not know. It would silently use `auto`."""
    known = getattr(parts.model, "lid_dict", None)
    language = options.get("language")
    if known and language and language not in known:
        warn_once(f"the model does not know the language {language}, and will guess. It knows {', '.join(known)}.")


def _decodes_batches(parts: ModelParts) -> bool:
    """Return whether the model's `inference` accepts more than one utterance at a time."""
    # Without CTC, the Conformer family has only its beam search, which takes one utterance.
    needs_ctc = getattr(parts.model, "inference_batch_ctc", None) is not None
    if needs_ctc and getattr(parts.model, "ctc", None) is None:
        return False
    return parts.family.decodes_batches
