"""Reads a parquet file a row at a time, within the limits on unpacking. The only user of pyarrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ds_train.errors import UserError, one_line
from ds_train.unpacking import UnpackingLimit

_LEAST_BYTES_OF_A_ROW = 100  # in the index; parquet can say in a few bytes that a billion rows are the same
_BUFFER_BYTES = 2**20


class ParquetTable:
    """One open file. A damaged one raises `UserError`."""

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
            # What the file admits to is checked before anything is unpacked.
            stated = sum(chunk.total_uncompressed_size for chunk in self._column_chunks())
            UnpackingLimit(path).add(stated + _LEAST_BYTES_OF_A_ROW * self._file.metadata.num_rows)

    def __enter__(self) -> "ParquetTable":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def holds_bytes(self, name: str) -> bool:
        return self._bytes_column(name) is not None

    def unpacked_bytes(self, name: str) -> int:
        column = self._bytes_column(name)
        return sum(chunk.total_uncompressed_size for chunk in self._column_chunks() if chunk.path_in_schema == column)

    def audio_bytes(self, name: str) -> Iterator[bytes | None]:
        for row in self._rows([self._bytes_column(name)]):
            value = row[name]
            yield value["bytes"] if isinstance(value, dict) else value

    def rows_without_bytes(self) -> Iterator[list[Any]]:
        """A cell for each of `names`. A struct gives its path; lists and bytes give None."""
        types = self._arrow.types
        wanted = []
        for field in self._schema:
            if types.is_struct(field.type) and field.type.get_field_index("path") >= 0:
                wanted.append(f"{field.name}.path")
            elif not types.is_nested(field.type) and not self.holds_bytes(field.name):
                wanted.append(field.name)
        for row in self._rows(wanted):
            cells = map(row.get, self.names)
            yield [cell["path"] if isinstance(cell, dict) else cell for cell in cells]

    def _bytes_column(self, name: str) -> str | None:
        types = self._arrow.types
        kind = self._schema.types[self.names.index(name)]
        if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
            name = f"{name}.bytes"
        if types.is_binary(kind) or types.is_large_binary(kind):
            return name
        return None

    def _column_chunks(self) -> Iterator[Any]:
        metadata = self._file.metadata
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            yield from map(group.column, range(group.num_columns))

    def _rows(self, columns: list[Any]) -> Iterator[dict[str, Any]]:
        """Singly, since a large value that is stored once may stand in every row."""
        limit = UnpackingLimit(self.path)
        with self._as_user_errors():
            for batch in self._file.iter_batches(batch_size=1, columns=columns, use_threads=False):
                limit.add(batch.nbytes)
                yield from batch.to_pylist()

    @contextmanager
    def _as_user_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._arrow.ArrowException, OSError, ValueError) as error:
            raise UserError(f"{self.path} is not a whole parquet file: {one_line(error)}") from error
