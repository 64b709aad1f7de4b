"""Reads a parquet file one row at a time, within the limits on unpacked size. No other module uses pyarrow."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from ds_train.utils.errors import UserError, one_line
from ds_train.utils.unpacking import UnpackingLimit

_MIN_BYTES_PER_ROW = 100  # in the index; parquet can say in a few bytes that a billion rows are the same
_BUFFER_BYTES = 2**20
_RATE_NAMES = ("sampling_rate", "sample_rate", "sr")
_NAMES_OF_SAMPLES = ("audio", "array", "audio_array", "speech", "wav", "waveform", "samples")
_HIGHEST_RATE = 768_000


class ParquetTable:
    """An open parquet file. Opening or reading a damaged one raises a UserError."""

    def __init__(self, path: Path) -> None:
        try:
            import pyarrow.parquet
        except ImportError as error:
            raise UserError(
                f"{path} is a parquet file, which needs the extra `parquet`: pip install pyarrow"
            ) from error
        self.path = path
        self._arrow = pyarrow
        with self._as_user_errors():
            self._file = pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            self._schema = self._file.schema_arrow
            self.names: list[str] = self._schema.names
            # The size that the file states is checked before anything is unpacked.
            stated = sum(chunk.total_uncompressed_size for chunk in self._column_chunks())
            UnpackingLimit(path).add(stated + _MIN_BYTES_PER_ROW * self._file.metadata.num_rows)

    def __enter__(self) -> "ParquetTable":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def holds_audio(self, name: str) -> bool:
        """Return whether a column has embedded audio, as encoded bytes or as an array of samples."""
        return bool(self._bytes_column(name) or self._sample_columns(name))

    def unpacked_bytes(self, name: str) -> int:
        """Estimate how many bytes a column's audio takes when it is written out as files."""
        column = self._bytes_column(name)
        samples = [f"{each}." for each in self._sample_columns(name)[:1]]
        size = 0
        for chunk in self._column_chunks():
            if chunk.path_in_schema == column:
                size += chunk.total_uncompressed_size
            elif chunk.path_in_schema.startswith(tuple(samples)):
                size += chunk.num_values * np.dtype(np.float32).itemsize
        return size

    def audio_bytes(self, name: str) -> Iterator[bytes | None]:
        """Yield each row's audio as the bytes of a file, or None if it has none. An array of samples becomes a WAV."""
        files = self._bytes_column(name)
        samples = self._sample_columns(name)
        for number, batch in enumerate(self._batches([*filter(None, [files]), *samples]), start=1):
            content = _cell(batch, name, files).as_py() if files else None
            if not content and samples:
                array, rate = (_cell(batch, name, column) for column in samples)
                content = self._as_wav(array, rate.as_py(), number)
            yield content

    def struct_fields(self, depth: int) -> dict[tuple[str, ...], tuple[str, ...]]:
        """Return the names of the non-nested fields of each struct down to `depth`, by the struct's path of names."""
        types = self._arrow.types
        found = {}
        parents: list[tuple[tuple[str, ...], Any]] = [((), self._schema)]
        for _ in range(depth):
            parents = [
                ((*names, field.name), field.type)
                for names, parent in parents
                for field in parent
                if types.is_struct(field.type)
            ]
            for names, struct in parents:
                found[names] = tuple(field.name for field in struct if not types.is_nested(field.type))
        return found

    def rows_without_audio(self, nested: Sequence[tuple[str, ...]] = ()) -> Iterator[list[Any]]:
        """Yield each row as a list: a cell for each of `names`, and then one for each field path in `nested`.

        The cell of a struct is its `path` field. The cells of lists and bytes are None.
        """
        types = self._arrow.types
        wanted = [".".join(names) for names in nested]
        for field in self._schema:
            if types.is_struct(field.type) and field.type.get_field_index("path") >= 0:
                wanted.append(f"{field.name}.path")
            elif not types.is_nested(field.type) and not self.holds_audio(field.name):
                wanted.append(field.name)
        for batch in self._batches(wanted):
            with self._as_user_errors():
                rows = batch.to_pylist()
            for row in rows:
                cells = [cell.get("path") if isinstance(cell, dict) else cell for cell in map(row.get, self.names)]
                yield cells + [reduce(lambda struct, name: (struct or {}).get(name), names, row) for names in nested]

    def _sample_columns(self, name: str) -> list[str]:
        """Return the names of the columns of samples and of their rate, or [] if this column is not an audio array."""
        kind = self._schema.types[self.names.index(name)]
        if self._arrow.types.is_struct(kind):
            fields = [field.name for field in kind]
            rates = [f"{name}.{field}" for field in fields if field in _RATE_NAMES]
            is_audio = "array" in fields and self._is_list(kind.field("array").type)
            array = f"{name}.array"
        else:
            rates = []
            is_audio = name.lower() in _NAMES_OF_SAMPLES and self._is_list(kind)
            array = name
        rates += [other for other in self.names if other in _RATE_NAMES]
        return [array, rates[0]] if is_audio and rates else []

    def _is_list(self, kind: Any) -> bool:
        """Return whether an Arrow type is any kind of list."""
        types = self._arrow.types
        return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))

    def _as_wav(self, array: Any, rate: Any, number: int) -> bytes | None:
        """Encode one row's array of samples as a WAV file, or return None for a null.

        `number` is the row, for errors.
        """
        if not array.is_valid:
            return None
        where = f"{self.path}, row {number}"
        if not (isinstance(rate, int | float) and 1 <= rate <= _HIGHEST_RATE):
            raise UserError(f"{where}: the sampling rate must be a number of samples per second, not {rate!r}")
        try:
            samples = np.array(array.as_py()) if self._is_list(array.values.type) else np.asarray(array.values)
            if samples.ndim == 2 and len(samples) < samples.shape[1]:  # librosa puts the channels first
                samples = samples.T
            if samples.dtype.kind == "i":
                fits_16_bits = np.abs(samples, dtype=np.float64).max(initial=0) <= 2**15
                samples = samples / (2**15 if fits_16_bits else 2**31)
            file = io.BytesIO()
            soundfile.write(file, samples.astype(np.float32), int(rate), "FLOAT", format="WAV")
        except (ValueError, TypeError, soundfile.SoundFileError) as error:
            raise UserError(f"{where}: the audio's array does not hold samples ({one_line(error)})") from error
        return file.getvalue()

    def _bytes_column(self, name: str) -> str | None:
        """Return the name of the column, or of its `bytes` field, if that is binary. Otherwise return None."""
        types = self._arrow.types
        kind = self._schema.types[self.names.index(name)]
        if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
            name = f"{name}.bytes"
        if types.is_binary(kind) or types.is_large_binary(kind):
            return name
        return None

    def _column_chunks(self) -> Iterator[Any]:
        """Yield the metadata of every column in every row group."""
        metadata = self._file.metadata
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            yield from map(group.column, range(group.num_columns))

    def _batches(self, columns: list[str]) -> Iterator[Any]:
        """Yield these columns in batches of one row, and enforce the limit on unpacked size.

        Larger batches could fill memory, because a large value that is stored once may appear in every row.
        """
        limit = UnpackingLimit(self.path)
        with self._as_user_errors():
            for batch in self._file.iter_batches(batch_size=1, columns=columns, use_threads=False):
                limit.add(batch.nbytes)
                yield batch

    @contextmanager
    def _as_user_errors(self) -> Iterator[None]:
        """Turn pyarrow's errors inside the `with` block into a UserError that names the file."""
        try:
            yield
        except (self._arrow.ArrowException, OSError, ValueError) as error:
            raise UserError(f"{self.path} is not a whole parquet file: {one_line(error)}") from error


def _cell(batch: Any, name: str, column: str) -> Any:
    """Return the value of a column in a batch of one row. The column may be a field of the struct `name`."""
    if column.startswith(f"{name}."):
        return batch.column(name).flatten()[batch.schema.field(name).type.get_field_index(column[len(name) + 1 :])][0]
    return batch.column(column)[0]
