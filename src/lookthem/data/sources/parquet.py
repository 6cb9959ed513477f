"""Parquet files, whose rows embed images as on the Hugging Face Hub, or name image files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from lookthem.data.decoding import EncodedImage
from lookthem.data.imageset import compute_digest
from lookthem.data.sources.column_names import find_path_columns
from lookthem.data.sources.common import wrap_read_errors
from lookthem.data.sources.table_files import Table, format_cell
from lookthem.data.stores import EncodedStore, compute_file_key
from lookthem.utils.data_options import DataOptions
from lookthem.utils.errors import LookThemError, import_optional

MAX_ROWS = 20_000_000  # In one file.

_BATCH_ROWS = 64


class EmbeddedImage(NamedTuple):
    file: Path
    column: str
    row: int
    path: str  # The image's own file. It is read only if the row has no bytes.

    def __str__(self) -> str:
        return f"{self.file} #{self.row} {self.path}".rstrip()

    def find_external_file(self) -> str:
        path = self.path and os.path.join(os.path.dirname(self.file), self.path)
        return path if os.path.isfile(path) else ""


def read_parquet_table(path: Path, options: DataOptions) -> Table:
    """Read the schema. Columns are read on demand, and embedded images only by `ParquetStore`."""
    with _open_parquet(path) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows
    if row_count > MAX_ROWS:
        raise LookThemError(f"{path} exceeds the limit of {MAX_ROWS:,} rows.")
    binary_columns = [index for index, field in enumerate(schema) if "binary" in str(field.type)]
    named_columns = find_path_columns(schema.names, options)
    image_columns = [index for index in named_columns if index in binary_columns]
    if not image_columns and len(binary_columns) == 1 and options.path_column is None:
        image_columns = binary_columns

    @cache
    def read_column(index: int) -> list[str]:
        name, column_type = schema.names[index], str(schema.field(index).type)
        if column_type.startswith("struct") and "path: " in column_type:
            name += ".path"
        elif index in binary_columns:
            return [""] * row_count
        with _open_parquet(path) as file:
            columns = file.read([name]).flatten()
            if columns.num_columns != 1 or columns.num_rows != row_count:
                return [""] * row_count
            return [format_cell(value) for value in columns.column(0).to_pylist()]

    class_names = {i: _read_class_names(schema, name) for i, name in enumerate(schema.names)}
    image_column = image_columns[0] if image_columns else None
    return Table(
        path, schema.names, range(row_count), read_column, " #", [], image_column, class_names
    )


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    parquet = import_optional("pyarrow.parquet", packages="pyarrow", purpose="Reading Parquet")
    from pyarrow import ArrowException

    with (
        wrap_read_errors(path, ArrowException),
        parquet.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file,
    ):
        yield file


def _read_class_names(schema: Any, column: str) -> list[str]:
    with suppress(LookupError, TypeError, ValueError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return [str(name) for name in features[column]["names"]]
    return []


class ParquetStore(EncodedStore):
    def __init__(self, images: list[EmbeddedImage], split: str) -> None:
        self.cache_name, self.images = f"{images[0].file.resolve()}\n{split}", images

    def get_cache_keys(self) -> list[bytes]:
        file_keys = {file: compute_file_key(str(file)) for file in {i.file for i in self.images}}
        return [
            compute_digest(
                file_keys[image.file],
                f"{image.column} {image.row}".encode(),
                compute_file_key(path) if (path := image.find_external_file()) else b"",
            )
            for image in self.images
        ]

    def read_images(self, indices: list[int]) -> Iterator[EncodedImage]:
        selected = (self.images[index] for index in indices)
        for (path, column), images in groupby(selected, lambda image: image[:2]):
            with _open_parquet(path) as file:
                batches = file.iter_batches(_BATCH_ROWS, columns=[column])
                batch: Any = None
                start = end = 0
                for image in images:
                    while image.row >= end:
                        if (batch := next(batches, None)) is None:
                            raise LookThemError(f"{path} is damaged: it has too few images.")
                        start, end = end, end + len(batch)
                    cell = batch.column(0)[image.row - start].as_py()
                    data = cell.get("bytes") if isinstance(cell, dict) else cell
                    yield data if isinstance(data, bytes) else image.find_external_file() or b""
