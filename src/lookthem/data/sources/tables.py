"""Reads one label table: each row's image, label and split."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from lookthem.data.sources.column_names import find_label_columns, find_path_columns
from lookthem.data.sources.columns import Labels, read_labels, read_splits
from lookthem.data.sources.common import NoDataError, UnusableTableError
from lookthem.data.sources.locator import ImageIndex, PathResolver
from lookthem.data.sources.parquet import EmbeddedImage, read_parquet_table
from lookthem.data.sources.split_names import SplitName, find_split_name
from lookthem.data.sources.table_files import JSON_SUFFIXES, Table, read_text_table
from lookthem.data.walking import IMAGE_SUFFIXES, Directory
from lookthem.utils.data_options import DataOptions
from lookthem.utils.errors import LookThemError

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES)
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")

_SAMPLE_SIZE = 50
_MIN_DIRECT_FRACTION = 0.9  # If fewer paths resolve as written, the directory tree is searched.


class Sample(NamedTuple):
    image: str | EmbeddedImage
    label: str
    split: str | None  # From the table's own columns; empty if the cell names no split.
    row: int


@dataclass(eq=False)
class LabelTable:
    """The rows of a table that have an image and a label."""

    table: Table
    split_name: SplitName | None  # From the file's name or its directories.
    labels: Labels
    samples: list[Sample]
    unlabelled: list[str]
    other_split_rows: list[str]

    def __str__(self) -> str:
        return str(self.table.path)


def find_table_split(path: Path, directories: Sequence[Directory]) -> SplitName | None:
    """Parse the table's name, or else the directories between it and the root."""
    return find_split_name([*(directory.name for directory in directories[1:]), path.stem])


class TableReader:
    """Reads tables. `labels_by_image` has the class that directory names give each image."""

    def __init__(self, options: DataOptions, labels_by_image: Mapping[object, str]) -> None:
        self._options, self._labels_by_image = options, labels_by_image
        self._resolver, self._build_index = PathResolver(), cache(ImageIndex)

    def read_table(self, path: Path, directories: Sequence[Directory]) -> LabelTable:
        """`directories` leads from the root to the table. Raises `NoDataError` for other tables."""
        if path.suffix.lower() in SPREADSHEET_SUFFIXES:
            raise UnusableTableError(
                f"{path} is a spreadsheet, and {path.suffix} files are not read. "
                "Save it as CSV UTF-8, and give that file."
            )
        is_parquet = path.suffix.lower() == ".parquet"
        table = (
            read_parquet_table(path, self._options)
            if is_parquet
            else read_text_table(path, self._options)
        )
        split_name = find_table_split(path, directories)
        try:
            return self._read_samples(table, split_name, directories)
        except LookThemError as error:
            if table.defects:  # The likelier cause.
                raise type(error)(table.defects[0]) from error
            raise

    def _read_samples(
        self, table: Table, split_name: SplitName | None, directories: Sequence[Directory]
    ) -> LabelTable:
        row_count = len(table.row_numbers)
        if not row_count:
            raise NoDataError(f"{table.path} has no rows below its header.")
        splits, split_columns = read_splits(table, self._options)
        if splits and split_name and split_name.split != "train" and len(set(splits)) == 1:
            splits = None  # A constant column does not move test.csv into the training split.
        images: Sequence[str | EmbeddedImage | None]
        if table.image_column is None:
            default_splits = [split_name.split if split_name else None] * row_count
            path_column, images = self._locate_images(table, splits or default_splits, directories)
        else:
            path_column, name = table.image_column, table.header[table.image_column]
            paths = enumerate(table.read_column(path_column))
            images = [EmbeddedImage(table.path, name, row, path) for row, path in paths]
        reserved = {path_column, *split_columns, *find_path_columns(table.header, self._options)}
        directory_labels = [self._labels_by_image.get(image) for image in images]
        labels = read_labels(table, self._options, reserved, directory_labels)
        result = LabelTable(table, split_name, labels, [], [], [])
        for row, (image, label) in enumerate(zip(images, labels.values, strict=True)):
            if not image or not label:
                result.unlabelled.append(
                    image if isinstance(image, str) else table.format_location(row)
                )
            elif splits and splits[row] is None:
                result.other_split_rows.append(str(image))
            else:
                result.samples.append(Sample(image, label, splits[row] if splits else None, row))
        if not result.samples:
            raise NoDataError(f"{table.path} has no row with both an image and a label.")
        return result

    def _locate_images(
        self, table: Table, splits: Sequence[str | None], directories: Sequence[Directory]
    ) -> tuple[int, list[str | None]]:
        """Return the column of paths, and each row's file. A missing file keeps its path."""
        columns = self._find_path_candidates(table)
        image_root = self._options.image_root
        base = directories[-1].path if image_root is None else image_root
        label_columns = find_label_columns(table.header, self._options)
        labels = table.read_column(label_columns[0]) if label_columns else [""] * len(splits)
        column = max(
            columns, key=lambda index: self._measure_hit_rate(base, table.read_column(index))
        )
        cells = table.read_column(column)
        files = [self._resolver.find_file(base, cell) if cell else None for cell in cells]
        if sum(map(bool, files)) < _MIN_DIRECT_FRACTION * sum(map(bool, cells)):
            roots = directories[::-1] if image_root is None else [Directory(image_root)]
            searches = [
                (root, index) for root in roots for index in ([column] if any(files) else columns)
            ]
            try:
                for root, index in searches:
                    pending = [
                        "" if file else cell
                        for file, cell in zip(files, table.read_column(index), strict=True)
                    ]
                    found = self._build_index(root).find_files(
                        pending, splits, labels, ignore_directories=image_root is not None
                    )
                    files = [file or other for file, other in zip(files, found, strict=True)]
                    if any(files):
                        column, cells = index, table.read_column(index)
                        break
            except LookThemError as error:
                raise LookThemError(f"{table.path}: {error}") from error
        if not any(files) and image_root is None:  # As in annotations/train.csv, beside images/.
            parent = os.path.join(base, os.pardir)
            files = [
                self._resolver.find_file(parent, cell) if "/" in cell else None for cell in cells
            ]
        if not any(files):
            example = next(filter(None, cells), "")
            raise NoDataError(
                f"The images that {table.path} lists, such as '{example}', are not under "
                f"{base}. Give their directory with --image-root."
            )
        return column, list(_keep_missing_paths(base, cells, files))

    def _find_path_candidates(self, table: Table) -> list[int]:
        columns = find_path_columns(table.header, self._options)
        if self._options.path_column is None:
            by_suffix = [
                index
                for index in range(len(table.header))
                if any(
                    cell.lower().endswith(IMAGE_SUFFIXES) for cell in table.read_column(index)[:3]
                )
            ]
            # Small integer ids can match file names by accident, so a column of names is first.
            columns = sorted(dict.fromkeys(columns + by_suffix), key=lambda i: i not in by_suffix)
            columns = [
                index
                for index in columns
                if index in by_suffix or not by_suffix or table.header[index].lower() != "id"
            ]
        if not columns:
            raise NoDataError(
                f"{table.path} has no column of images "
                f"({self._options.path_column or 'path, filename or image'}). Its header is: "
                f"{', '.join(table.header)[:300]}. Name the columns with --path-column and "
                "--label-column."
            )
        return columns

    def _measure_hit_rate(self, directory: str, cells: list[str]) -> float:
        sample = cells[:: max(1, len(cells) // _SAMPLE_SIZE)]
        return sum(
            bool(cell and self._resolver.find_file(directory, cell)) for cell in sample
        ) / len(sample)


def _keep_missing_paths(
    base: str, cells: list[str], files: list[str | None]
) -> Iterator[str | None]:
    """Give a missing file a path, so that decoding reports it. A footer such as `Total` is none."""
    has_suffixes = all(
        cell.lower().endswith(IMAGE_SUFFIXES)
        for cell, file in zip(cells, files, strict=True)
        if file
    )
    for cell, file in zip(cells, files, strict=True):
        if file:
            yield os.path.normpath(file)
        else:
            is_path = cell and (not has_suffixes or os.path.splitext(cell)[1][1:].isalnum())
            yield os.path.normpath(os.path.join(base, cell)) if is_path else None
