"""Finds the tables in a directory tree that label its images."""

import re
from collections.abc import Iterator
from pathlib import Path

from lookthem.data.sources.columns import Evidence
from lookthem.data.sources.common import Exclusions, NoDataError, UnusableTableError
from lookthem.data.sources.directories import DirectoryLayout
from lookthem.data.sources.table_splits import is_label_file_name
from lookthem.data.sources.tables import (
    SPREADSHEET_SUFFIXES,
    TABLE_SUFFIXES,
    LabelTable,
    TableReader,
    find_table_split,
)
from lookthem.data.walking import Directory
from lookthem.utils.data_options import DataOptions
from lookthem.utils.errors import LookThemError

USE_DIRECTORIES_HINT = "To take the labels from the directories' names, pass --class-level 1."

_MAX_TABLES_PER_DIRECTORY = 100  # More text files than this are annotations of single images.
_PREDICTIONS_NAME = re.compile(r"submission|(?<![a-z])(predict(ed|ions?)?|preds?)(?![a-z])", re.I)
_PREDICTIONS_HEADER = ["path", "label", "probability"]  # As `predict --csv` writes it.


def discover_tables(
    root: Directory, options: DataOptions, layout: DirectoryLayout, exclusions: Exclusions
) -> tuple[list[LabelTable], list[LookThemError]]:
    """Return the tables that label images, and why each other table does not."""
    errors: list[LookThemError] = []
    tables, blocking_errors = [], []
    files = sorted(find_table_files([root]), key=lambda file: not is_label_file_name(file[0]))
    reader = TableReader(options, layout.labels if files else {})
    hint = f" {USE_DIRECTORIES_HINT}" if layout.has_classes else ""
    for path, directories in files:
        name = find_table_split(path, directories)
        is_training = name is None or name.split == "train"
        # Beside class directories, a table with an arbitrary name may be about anything.
        is_incidental = layout.has_classes and not is_label_file_name(path)
        try:
            tables.append(_read_label_table(reader, path, directories, is_incidental=is_incidental))
        except (NoDataError, UnusableTableError) as error:
            errors.append(error)
            if path.suffix.lower() != ".json":  # Most are configuration files.
                exclusions.add("a table", [error])
            if isinstance(error, UnusableTableError) and is_training and not is_incidental:
                blocking_errors.append(error)
        except LookThemError as error:
            raise LookThemError(f"{error}{hint}") from error
    training_tables = [t for t in tables if not t.split_name or t.split_name.split == "train"]
    if blocking_errors and not training_tables:
        raise LookThemError(f"{blocking_errors[0]}{hint}")
    # In Kaggle's test.csv, the only categorical column may be something other than the label.
    columns = {table.labels.description for table in training_tables or tables}
    unrelated = [
        table
        for table in tables
        if (table.labels.evidence < Evidence.CONVENTION and table.labels.description not in columns)
        or (training_tables and table not in training_tables and _has_placeholder_labels(table))
    ]
    exclusions.add("tables with no labels", unrelated)
    return [table for table in tables if table not in unrelated], errors


def _has_placeholder_labels(table: LabelTable) -> bool:
    """Check for a column filled with 0 or -1, as competitions publish their test sets."""
    return table.table.image_column is None and set(table.labels.values) in ({"0"}, {"-1"})


def _read_label_table(
    reader: TableReader, path: Path, directories: list[Directory], *, is_incidental: bool
) -> LabelTable:
    table = None if _PREDICTIONS_NAME.search(path.stem) else reader.read_table(path, directories)
    if table is None or table.table.header[:3] == _PREDICTIONS_HEADER:
        raise NoDataError(f"{path} holds predictions or a submission, not labels.")
    if is_incidental and table.labels.evidence == Evidence.REPEATED_VALUES:
        raise NoDataError(f"{path} has no column named label or class.")
    return table


def find_table_files(directories: list[Directory]) -> Iterator[tuple[Path, list[Directory]]]:
    """Yield each table at any depth, with the directories from the root down to it."""
    suffixes = (*TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES)
    paths = [path for path in directories[-1].other_files if path.suffix.lower() in suffixes]
    image_stems = {Path(image).stem for image in directories[-1].direct_images} if paths else ()
    for path in paths:
        is_sidecar = path.stem.partition(".")[0] in image_stems or path.stem in image_stems
        is_sidecar |= len(paths) > _MAX_TABLES_PER_DIRECTORY and path.suffix.lower() != ".parquet"
        if path.is_file() and (not is_sidecar or is_label_file_name(path)):
            yield path, directories
    for child in directories[-1].children:
        yield from find_table_files([*directories, child])
