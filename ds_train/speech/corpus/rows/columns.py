"""Finds which columns of a table hold the audio and the text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_train.speech.audio.clips import has_audio_suffix
from ds_train.speech.corpus.notes import Notes, plain_name
from ds_train.speech.corpus.rows.clip_columns import CLIP_ROLES, ClipColumns
from ds_train.speech.corpus.rows.utterances import KEYS_WITH_A_MEANING, LANGUAGE_FIELDS, error_at
from ds_train.speech.corpus.source import ReadOptions, Utterance

# For each key of a row, the usual names of its column. A later group is used only if no earlier one matches.
_USUAL_NAMES = {
    "source": (
        "audio audio_filepath audio_path audio_file audio_filename file_name filename filepath file_path "
        "wav wav_path wav_file wav_filename path",
        "source",
        "file recording clip 音频",
    ),
    "target": ("text txt sentence transcript transcription", "target", "normalized_text wrd words 文本"),
    "key": ("key", "utt_id utterance_id uttid utt", "id"),
    "language": ("language", "lang", "locale"),
}
_AUDIO_NAMES = frozenset(" ".join(_USUAL_NAMES["source"]).split())
_MEANINGS = {"source": "audio", "target": "text"}
_NEVER_TEXT = frozenset("duration source_len start end offset channel speaker".split())
_COLUMNS_LISTED = 30


class Columns:
    """Finds the role of each column of one header, and turns the rows under it into utterances.

    The constructor raises `ValueError` if the audio or the text column is missing or ambiguous.
    """

    def __init__(
        self, header: Sequence[str], options: ReadOptions, notes: Notes, *, needs_both_ends: bool = False
    ) -> None:
        self._header = list(header)
        self._options = options
        self._names = [plain_name(name) for name in header]
        self._positions: dict[str, int] = {}
        for key in options.columns:
            self._assign_named(key)
        self._assign_funasr_pair()
        for key in _USUAL_NAMES:
            if not options.ignores(key):
                self._assign_usual(key)
        self._require_column("source")
        # A column of an unknown name may hold the text, which must not be lost in silence.
        may_have_text = any(self._names[position] not in _NEVER_TEXT for position in self._free_positions())
        if options.needs_text and (may_have_text or not options.keeps_unlabelled):
            self._require_column("target")

        # A column that is named like a role, but was not chosen for it, gets the prefix `other_`.
        renamed = {*_USUAL_NAMES, *(LANGUAGE_FIELDS if options.ignores("language") else ())}
        self.keys = [f"other_{name}" if name in renamed else name for name in self._names]
        roles = {position: key for key, position in self._positions.items() if key not in CLIP_ROLES}
        for position, key in roles.items():
            self.keys[position] = key

        notes.add_columns(header)
        others = {}
        for position, (name, key) in enumerate(zip(header, self.keys, strict=True)):
            if key in KEYS_WITH_A_MEANING:
                notes.columns[name] = key
            if position not in roles:
                others[name] = key
        self._clip_columns = ClipColumns(others, options, notes, needs_both_ends=needs_both_ends)
        self.time_keys = self._clip_columns.time_keys

    def row(self, cells: Sequence[Any]) -> dict[str, Any]:
        """Return the cells as a dict under their columns' keys. Empty cells are left out, except for the text.

        If no text is needed, the text is always "".
        """
        row = {key: cell for key, cell in zip(self.keys, cells, strict=False) if cell != "" or key == "target"}
        if not self._options.needs_text or (self._options.keeps_unlabelled and row.get("target") is None):
            row["target"] = ""
        return row

    def utterance(self, row: dict[str, Any], path: Path, line: int, *, is_cut: bool = False) -> Utterance:
        """Turn a dict from `row` into an utterance.

        Raise a UserError if it lacks the audio or the text. With `is_cut` the row's times are ignored, because the
        audio is already cut.
        """
        for key, meaning in _MEANINGS.items():
            if key not in row:
                raise error_at(path, line, f"the {meaning} is missing from column {self._header[self._positions[key]]}")
        return self._clip_columns.utterance(row, path, line, is_cut=is_cut)

    def _assign_named(self, key: str) -> None:
        """Give a role, such as "target", to the column that `dataset_conf.columns` names, if the header has it."""
        name = self._options.columns[key]
        if name is not None and plain_name(name) in self._names:
            self._positions[key] = self._names.index(plain_name(name))

    def _assign_funasr_pair(self) -> None:
        """Assign the columns `source` and `target` to the audio and the text, if the header has both.

        They go together, so `target` takes precedence over `text` only if the audio is in `source`.
        """
        if "source" in self._names and "target" in self._names:
            pair = {key: self._names.index(key) for key in _MEANINGS}
            if self._positions.get("source", pair["source"]) == pair["source"]:
                self._positions = pair | self._positions

    def _assign_usual(self, key: str) -> None:
        """Assign a role that has no column yet to a free column with one of its usual names.

        Raise `AmbiguousColumns` if two columns could hold the audio or the text.
        """
        for group in _USUAL_NAMES[key]:
            found = [position for position in self._free_positions() if self._names[position] in group.split()]
            if key in self._positions or not found:
                continue
            if len(found) > 1 and key in _MEANINGS:
                names = " and ".join(self._header[position] for position in found)
                raise AmbiguousColumns(
                    f"the columns {names} could each hold the {_MEANINGS[key]}. Choose with dataset_conf.columns.{key}."
                )
            self._positions[key] = found[0]

    def _free_positions(self) -> list[int]:
        """Return the positions of the columns that have no role yet."""
        return [position for position in range(len(self._names)) if position not in self._positions.values()]

    def _require_column(self, key: str) -> None:
        """Raise `ValueError` if the table has no column for this role: the audio ("source") or the text ("target")."""
        if key in self._positions:
            return
        seen = ", ".join(name[:40] for name in self._header[:_COLUMNS_LISTED])
        wanted = f"for the {_MEANINGS[key]}"
        if key in self._options.columns:
            wanted = f"named {self._options.columns[key]}"
        raise ValueError(
            f"found no column {wanted} among: {seen}\n"
            "  It needs a column of audio files and one of transcripts. Call them `source` and `target` in a header, "
            "or give their names with ++dataset_conf.columns='{source: AUDIO, target: TEXT}'. If there is no header, "
            "give their numbers, as in {source: 1, target: 2}. For `evaluate` and `prepare`, write --column source=1."
        )


class AmbiguousColumns(ValueError):
    """The line is a header, but two of its columns could hold the same thing."""


def audio_column_names(options: ReadOptions) -> frozenset[str]:
    """Return every normalized name that the audio's column may have."""
    return _AUDIO_NAMES | {plain_name(options.columns.get("source") or "source")}


def with_audio_column(options: ReadOptions, first_row: Mapping[str, Any]) -> ReadOptions:
    """Return options that name the real audio column, if `source` only holds an origin such as "youtube".

    Otherwise return the options unchanged.
    """
    values = {plain_name(name): str(value) for name, value in first_row.items()}
    if "source" not in values or plain_name(options.columns.get("source") or "?") in values:
        return options
    audio = [name for name, value in values.items() if name in _AUDIO_NAMES and has_audio_suffix(value)]
    may_be_a_path = has_audio_suffix(values["source"]) or not {"/", "\\", ":"}.isdisjoint(values["source"])
    if may_be_a_path or len(audio) != 1:
        return options
    return replace(options, columns={**options.columns, "source": audio[0]})
