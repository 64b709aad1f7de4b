"""Runs Paraformer or SenseVoice in sherpa-onnx."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ds_train.backends.runtimes import sense_voice
from ds_train.backends.runtimes.base import SHERPA, Runtime
from ds_train.checkpoint.exports import GRAPH
from ds_train.checkpoint.folder import RECIPE

TOKENS = "tokens.txt"
MODEL_TYPES = {"Paraformer": "paraformer", "SenseVoiceSmall": "sense_voice_ctc"}

_METADATA = {"model_type", "vocab_size", "lfr_window_size", "lfr_window_shift", "neg_mean", "inv_stddev"}
_SENSE_VOICE_METADATA = {"normalize_samples", "with_itn", "without_itn"} | {
    f"lang_{language}" for language in sense_voice.LANGUAGES
}


class Sherpa(Runtime):
    """An export of `--format sherpa`."""

    program = SHERPA

    def needed_files(self) -> Sequence[str]:
        """Return the name of the token list."""
        return [TOKENS]

    def build(self) -> Any:
        """Return a function that gives the `OfflineRecognizer` for some tags, since each has its own fixed ones."""
        from sherpa_onnx import OfflineRecognizer

        self._require_matching_files()
        is_paraformer = self.description.model == "Paraformer"
        make = OfflineRecognizer.from_paraformer if is_paraformer else OfflineRecognizer.from_sense_voice
        files = (str(self.folder / name) for name in (GRAPH, TOKENS))
        options = {"num_threads": self.threads, "sample_rate": self.rate, "feature_dim": self.description.mels}
        recognizer_for = cache(partial(make, *files, **options))
        recognizer_for(**self._tags())
        return recognizer_for

    def decode(self, samples: np.ndarray, language: str = "", use_itn: bool | None = None) -> str:
        """Return the text of one clip."""
        recognizer = self.model(**self._tags(language, use_itn))
        stream = recognizer.create_stream()
        stream.accept_waveform(self.rate, samples)
        recognizer.decode_stream(stream)
        return stream.result.text.strip()

    def _require_matching_files(self) -> None:
        """Raise a ValueError if the graph, the tokens and the description do not fit each other.

        sherpa-onnx would end the whole process for some such faults, and give empty texts for others.
        """
        import onnx

        entries = onnx.load(str(self.folder / GRAPH), load_external_data=False).metadata_props
        metadata = {entry.key: entry.value for entry in entries}
        model, mels = self.description.model, self.description.mels or 0
        needed = _METADATA if model == "Paraformer" else _METADATA | _SENSE_VOICE_METADATA
        if missing := needed - metadata.keys():
            raise ValueError(f"the metadata of {GRAPH} lacks {', '.join(sorted(missing))}. Export it again.")
        has_the_width = len(metadata["neg_mean"].split(",")) == mels * int(metadata["lfr_window_size"])
        if metadata["model_type"] != MODEL_TYPES[model] or not has_the_width:
            raise ValueError(f"{GRAPH} is not the {model} with {mels} mel bins that {RECIPE} describes")
        size, ids = int(metadata["vocab_size"]), _token_ids(self.folder / TOKENS)
        if missing_ids := set(range(size)) - ids:
            raise ValueError(f"{TOKENS} has no token with the id {min(missing_ids)}")
        if len(ids) > size:
            raise ValueError(f"{TOKENS} has {len(ids)} tokens, and {GRAPH} is for {size}")

    def _tags(self, language: str = "", use_itn: bool | None = None) -> dict[str, Any]:
        """Return SenseVoice's tags for a clip, or none for Paraformer."""
        if self.description.model == "Paraformer":
            return {}
        return sense_voice.tags_for(self.defaults, language, use_itn)


def _token_ids(path: Path) -> set[int]:
    """Return the ids in a token list. Raise a ValueError for a line that sherpa-onnx cannot read."""
    ids = set()
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if fields := line.split():
            if len(fields) > 2 or not fields[-1].isdigit():
                raise ValueError(f"line {number} of {path.name} is not a token and its id")
            ids.add(int(fields[-1]))
    return ids
