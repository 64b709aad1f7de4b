"""Reads LibriSpeech and AISHELL, whose transcript files have an utterance's id and its text on each line."""

from collections.abc import Iterator
from pathlib import Path

from ds_train.speech.corpus import shards
from ds_train.speech.corpus.formats.recordings import audio_files
from ds_train.speech.corpus.rows.utterances import error_at, utterance_from
from ds_train.speech.corpus.source import Source, Utterance
from ds_train.utils.text import read_lines

_CHAPTER_SUFFIX = ".trans.txt"
_DEPTH_OF_A_SPEAKER = 3  # wav/SPLIT/SPEAKER


class LibriSpeechSource(Source):
    """Reads a split of LibriSpeech, or any folder or `*.trans.txt` file in it."""

    def recognises(self, path: Path) -> bool:
        """Return whether the path is a chapter's transcript, or a folder that has some and no manifest."""
        if path.is_dir():
            return not shards.has_manifest(path) and bool(self.files(path))
        return path.name.endswith(_CHAPTER_SUFFIX)

    def files(self, path: Path) -> list[Path]:
        """Return the chapters' transcript files."""
        return shards.visible_files(path, f"**/*{_CHAPTER_SUFFIX}") if path.is_dir() else [path]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield the utterances of each chapter. Raise a UserError if the folder holds several splits."""
        chapters = self.files(path)
        if path.is_dir():
            shards.require_one_split(path, chapters)
        for chapter in chapters:
            audio = {file.stem: file for file in audio_files(chapter.parent)}
            for key, (number, text) in _read_texts([chapter]).items():
                source = audio.get(key, chapter.with_name(f"{key}.flac")).absolute()
                row = {"key": key, "source": str(source), "target": text, "speaker": key.partition("-")[0]}
                yield (0 if path.is_dir() else number), utterance_from(row, chapter, number, self.options)


class AishellSource(Source):
    """Reads a split of AISHELL, such as `data_aishell/wav/train`. One transcript beside `wav` serves all splits."""

    def recognises(self, path: Path) -> bool:
        """Return whether the path is the corpus's folder, its transcript or a folder of its audio, with no manifest."""
        root = _root_of(path)
        if root is None or (path.is_dir() and shards.has_manifest(path)):
            return False
        texts = _read_texts(self._transcripts(path), is_strict=False)
        return any(file.stem in texts for file in self._audio(path))

    def files(self, path: Path) -> list[Path]:
        """Return the transcript, and the folders of the audio, which change when a file is added or removed."""
        return [*self._transcripts(path), *dict.fromkeys(file.parent for file in self._audio(path))]

    def read(self, path: Path) -> Iterator[tuple[int, Utterance]]:
        """Yield each audio file that has a line in the transcript. Raise a UserError if there are several splits."""
        audio = self._audio(path)
        shards.require_one_split(_audio_folder(path), audio)
        texts = _read_texts(self._transcripts(path))
        for file in audio:
            if file.stem not in texts:
                self.notes.drop(file.stem, file, 0, "the audio has no line in the transcript")
                continue
            row = {"source": str(file.absolute()), "target": texts[file.stem][1], "speaker": file.parent.name}
            yield 0, utterance_from(row, file, 0, self.options)

    def _transcripts(self, path: Path) -> list[Path]:
        """Return the corpus's transcript files."""
        root = _root_of(path)
        return [path] if path.is_file() or root is None else shards.visible_files(root / "transcript", "*.txt")

    def _audio(self, path: Path) -> list[Path]:
        """Return the audio files that the path stands for."""
        return audio_files(_audio_folder(path))


def _root_of(path: Path) -> Path | None:
    """Return the folder with `transcript` and `wav` that the path is or belongs to, or None."""
    path = path.absolute()
    if path.is_file():
        roots = [path.parent.parent] if (path.parent.name, path.suffix) == ("transcript", ".txt") else []
    else:
        roots = [
            path,
            *(folder.parent for folder in [path, *path.parents][:_DEPTH_OF_A_SPEAKER] if folder.name == "wav"),
        ]
    return next((root for root in roots if (root / "transcript").is_dir() and (root / "wav").is_dir()), None)


def _audio_folder(path: Path) -> Path:
    """Return the path if it is a folder of AISHELL's audio, and otherwise the corpus's `wav`."""
    root = _root_of(path)
    assert root is not None
    return path if path.absolute().is_relative_to(root / "wav") else root / "wav"


def _read_texts(files: list[Path], *, is_strict: bool = True) -> dict[str, tuple[int, str]]:
    """Return each id's line number and text. If `is_strict`, raise a UserError for an id with two texts."""
    texts: dict[str, tuple[int, str]] = {}
    for file in files:
        for number, line in read_lines(file):
            key, *rest = line.split(maxsplit=1)
            text = "".join(rest)
            if texts.setdefault(key, (number, text))[1] != text and is_strict:
                raise error_at(file, number, f"{key} has another text on line {texts[key][0]}")
    return texts
