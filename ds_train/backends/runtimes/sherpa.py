"""Runs Paraformer or SenseVoice in sherpa-onnx."""

import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ds_train.backends.runtimes import sense_voice
from ds_train.backends.runtimes.base import SHERPA, Runtime
from ds_train.checkpoint.exports import GRAPH

TOKENS = "tokens.txt"

_NEEDED_METADATA = {"vocab_size", "lfr_window_size", "lfr_window_shift", "neg_mean", "inv_stddev"}
_TOKEN_AND_ID = re.compile(rb"\s*(\S+\s+)?\d+\s*")  # without a token, the id is that of a space


class Sherpa(Runtime):
    """An export of `--format sherpa`."""

    program = SHERPA

    def needed_files(self) -> Sequence[str]:
        """Return the name of the token list."""
        return [TOKENS]

    def build(self) -> Any:
        """Return a function that gives the `OfflineRecognizer` for some tags, since each has its own fixed ones."""
        from sherpa_onnx import OfflineRecognizer

        self._require_readable_files()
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

    def _require_readable_files(self) -> None:
        """Raise a ValueError for the faults at which sherpa-onnx would end the whole process."""
        import onnx

        metadata = onnx.load(str(self.folder / GRAPH), load_external_data=False).metadata_props
        if missing := _NEEDED_METADATA - {entry.key for entry in metadata}:
            raise ValueError(f"the metadata of {GRAPH} lacks {', '.join(sorted(missing))}. Export it again.")
        for number, line in enumerate((self.folder / TOKENS).read_bytes().splitlines(), 1):
            if not _TOKEN_AND_ID.fullmatch(line):
                raise ValueError(f"line {number} of {TOKENS} is not a token and its id")

    def _tags(self, language: str = "", use_itn: bool | None = None) -> dict[str, Any]:
        """Return SenseVoice's tags for a clip, or none for Paraformer."""
        if self.description.model == "Paraformer":
            return {}
        return sense_voice.tags_for(self.defaults, language, use_itn)
