"""Reads audio without text, for noise and impulse responses: one file, or a folder of them."""

from collections.abc import Iterator
from pathlib import Path

from ds_train.speech.audio.clips import Clip, has_audio_suffix
from ds_train.speech.corpus.shards import visible_files
from ds_train.speech.corpus.source import Source, Utterance


def audio_files(path: Path) -> list[Path]:
    """Return the audio files under a folder, or the path itself if it is an audio file."""
    files = visible_files(path, "**/*") if path.is_dir() else [path]
    return [file for file in files if has_audio_suffix(file.name)]


class RecordingsSource(Source):
    """Reads each audio file as an utterance with an empty text. It applies only if `needs_text` is False."""

    def recognises(self, path: Path) -> bool:
        """Return whether no text is needed, and the path is an audio file or a folder with some."""
        return not (self.options.needs_text or self.options.keeps_unlabelled) and bool(self.files(path))

    def files(self, path: Path) -> list[Path]:
        """Return the audio files."""
        return audio_files(path)

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield an utterance with an empty text for each audio file, with line number 0."""
        for file in self.files(path):
            yield 0, Utterance(file.stem, Clip(str(file.resolve())), "", None, 0, {})
