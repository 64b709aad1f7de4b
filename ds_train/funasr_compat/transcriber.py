"""Decodes with the model's own `inference`, as stock FunASR does."""

from collections.abc import Sequence
from typing import Any

import torch

from ds_train.checkpoint.weights import Weights
from ds_train.data.audio import BadUtterance
from ds_train.data.corpus import Corpus
from ds_train.errors import UserError
from ds_train.funasr_compat import audio
from ds_train.funasr_compat.datasets import FunasrSet, find
from ds_train.funasr_compat.model import Built
from ds_train.log import quietly
from ds_train.metrics.error_rates import Transcript


def _require_transcription(built: Built) -> None:
    reason = built.family.cannot_transcribe or (
        "" if hasattr(built.model, "inference") else "it has no inference method"
    )
    if reason:
        raise UserError(
            f"{type(built.model).__name__} has no error rate: {reason}. Rank by loss, without train_conf.decode."
        )


class FunasrTranscriber:
    def __init__(self, built: Built, device: torch.device, batch_size: int) -> None:
        """Takes the model for its own."""
        _require_transcription(built)
        self.device = device
        self.takes_batches = built.family.decodes_batches
        self._built = built
        # Without CTC, the Conformer family has only its beam search, which takes one utterance.
        if getattr(built.model, "inference_batch_ctc", None) and getattr(built.model, "ctc", None) is None:
            self.takes_batches = False
        options = {key: value for key, value in built.options.items() if key != "model"}
        size = batch_size if self.takes_batches else 1
        self._options = (
            options
            | built.family.decode_options
            | {"device": str(device), "batch_size": size, built.family.rate_option: built.frontend.fs}
        )

    def load(self, weights: Weights) -> None:
        model = self._built.model
        model.load_state_dict(weights, strict=False)  # beam search adds names of its own to the model
        if on_loaded := getattr(model, "on_pretrained_model_loaded", None):
            on_loaded(frozenset(weights))
        model.to(self.device)
        model.train(False)

    def transcribe(self, corpus: Corpus, utterances: Sequence[int]) -> dict[int, Transcript]:
        inputs: dict[str, Any] = {}
        rows: dict[int, tuple[str, str]] = {}
        for utterance in utterances:
            part, row = find(corpus, utterance)
            try:
                inputs[str(utterance)] = self._input(part, row)
            except BadUtterance:
                continue
            rows[utterance] = (part.place(row).key, part.target(row))
        texts = self._decode(inputs) if inputs else {}
        return {utterance: Transcript(*row, texts.get(str(utterance), "")) for utterance, row in rows.items()}

    def _input(self, part: FunasrSet, row: int) -> Any:
        samples = audio.load(part.source(row), self._built.frontend.fs)
        if not self._built.family.decodes_chats:
            return samples
        roles = ("system", "user", "assistant")
        turns = zip(*(part.item(row)[role] for role in roles), strict=False)
        return [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]

    def _decode(self, inputs: dict[str, Any]) -> dict[str, str]:
        with torch.no_grad(), quietly():
            model: Any = self._built.model
            returned = model.inference(data_in=list(inputs.values()), key=list(inputs), cache={}, **self._options)
        # Paraformer returns [] when no token fires. Of an n-best list, the first is the best.
        return {result["key"]: result.get("text", "") for result in reversed(returned[0] if returned else [])}
