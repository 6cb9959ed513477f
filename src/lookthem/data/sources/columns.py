"""Reads each row's label and split from a table's columns."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import NamedTuple

from lookthem.data.names import normalize_class_name, normalize_number
from lookthem.data.sources.column_names import (
    find_columns,
    find_label_columns,
    normalize_column_name,
)
from lookthem.data.sources.common import NoDataError, UnusableTableError
from lookthem.data.sources.split_names import parse_split_name, select_splits, split_words
from lookthem.data.sources.table_files import Table
from lookthem.utils.data_options import DataOptions
from lookthem.utils.errors import LookThemError, format_truncated_list

_MISSING_VALUES = {"nan", "NaN", "#N/A", "<NA>"}
_MISSING_NUMBERS = {"NA", "N/A", "n/a", "NULL", "null", "None"}  # Among text, these are labels.
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes", "t", "y"), True),
    **dict.fromkeys(("0", "false", "no", "f", "n", ""), False),
}
_BOOKKEEPING_COLUMN = re.compile(
    r"|unnamed.*|index|id|k?fold|width|height|size|channels|format|url|licen[cs]e|date|notes?"
    r"|comments?|caption|text|annotator|annotationid|createdat|updatedat|leadtime"
)
_DOMAIN_LABEL_NAMES = ("breed", "species", "diagnosis", "dx", "emotion")
_UNAMBIGUOUS_SPLIT_COLUMN_NAMES = (
    "split",
    "splitname",
    "datasplit",
    "traintest",
    "traintestsplit",
    "partition",
)
_SPLIT_COLUMN_NAMES = (*_UNAMBIGUOUS_SPLIT_COLUMN_NAMES, "set", "subset", "usage")
_ROBOFLOW_FILE_NAME = "_classes.csv"  # A column of file names, then one for each class.


class Evidence(IntEnum):
    """Why a column is taken to hold the labels, from the weakest reason to the strongest."""

    REPEATED_VALUES = 1
    DOMAIN_NAME = 2  # Such as `breed`.
    CONVENTION = 3  # A name such as `label`, one-hot columns, or agreement with the directories.


class Labels(NamedTuple):
    values: list[str]  # One for each row; empty if the row is unlabelled.
    description: str
    evidence: Evidence
    class_order: Sequence[str] = ()


def read_labels(
    table: Table,
    options: DataOptions,
    reserved_columns: Collection[int],
    directory_labels: Sequence[str | None],
) -> Labels:
    """Read the labels from a column other than `reserved_columns`.

    `directory_labels` has each row's class according to its directory, if any.
    """
    if (
        table.path.name == _ROBOFLOW_FILE_NAME
        and len(table.header) > 2
        and not options.label_column
    ):
        return _read_one_hot_columns(table, list(range(1, len(table.header))))
    if indices := find_label_columns(table.header, options):
        first, *others = (
            _read_label_column(table, index, Evidence.CONVENTION) for index in indices
        )
        if any(other.values != first.values for other in others):
            names = " and ".join(table.header[index] for index in indices)
            raise LookThemError(f"{table.path} has both {names}. Choose one with --label-column.")
        return first
    candidates = [] if options.label_column else _find_label_candidates(table, reserved_columns)
    indicators = [index for index in candidates if _is_mostly_binary(table.read_column(index))]
    others_vary = any(len(set(table.read_column(i))) > 1 for i in candidates if i not in indicators)
    if len(indicators) > 1 and not others_vary:
        return _read_one_hot_columns(table, indicators)
    for index in candidates:
        pairs = set(zip(table.read_column(index), directory_labels, strict=True))
        if all(name and label.casefold() == name.casefold() for label, name in pairs):
            return _read_label_column(table, index, Evidence.CONVENTION)
    candidates = [index for index in candidates if len(set(table.read_column(index))) > 1]
    domain_columns = find_columns(table.header, None, _DOMAIN_LABEL_NAMES)
    candidates = [index for index in candidates if index in domain_columns] or candidates
    if len(candidates) > 1:
        raise UnusableTableError(
            f"The labels in {table.path} could be in any of the columns "
            f"{format_truncated_list(table.header[index] for index in candidates)}. "
            "Choose one with --label-column."
        )
    if not candidates:
        raise NoDataError(
            f"{table.path} has no column of labels ({options.label_column or 'label or class'}). "
            f"Its header is: {', '.join(table.header)[:300]}. Name the column with --label-column."
        )
    evidence = Evidence.DOMAIN_NAME if candidates[0] in domain_columns else Evidence.REPEATED_VALUES
    return _read_label_column(table, candidates[0], evidence)


def _find_label_candidates(table: Table, reserved_columns: Collection[int]) -> list[int]:
    """Find the columns whose values repeat, as classes do, and are not measurements."""
    candidates = []
    for index, name in enumerate(table.header):
        if index in reserved_columns:
            continue
        cells = table.read_column(index)
        values = {normalize_number(cell) for cell in set(cells)} - {""}
        is_indicator = name and _is_mostly_binary(cells)
        key = normalize_column_name(name)
        if not values or _BOOKKEEPING_COLUMN.fullmatch(key):
            continue
        is_repeated = 2 * len(values) <= len(cells) or key in _DOMAIN_LABEL_NAMES
        if is_indicator or (
            is_repeated and not any(re.fullmatch(r"-?\d*\.\d+", v) for v in values)
        ):
            candidates.append(index)
    return candidates


def _read_label_column(table: Table, index: int, evidence: Evidence) -> Labels:
    cells, declared_names = table.read_column(index), table.class_names.get(index, [])
    labels = {cell: normalize_number(normalize_class_name(cell)) for cell in dict.fromkeys(cells)}
    missing_values = _MISSING_VALUES | {""}
    numbers = set(labels.values()) - missing_values - _MISSING_NUMBERS
    if len(numbers) > 1 and all(re.fullmatch(r"-?(0|[1-9]\d*)", label) for label in numbers):
        missing_values |= _MISSING_NUMBERS
    if table.path.suffix.lower() == ".parquet":
        missing_values.add("-1")  # The Hub's value for a withheld label.
    for cell, label in labels.items():
        if label in missing_values:
            labels[cell] = ""
        elif re.fullmatch(r"""\[(["'{].*|\d+,.*)\]|\{".*\}""", label):
            raise LookThemError(
                f"{table.format_location(cells.index(cell))}: the label {label[:80]} is a list or "
                "an object. Each image needs one class; choose another column with --label-column."
            )
        elif declared_names and label.isdecimal():
            if int(label) >= len(declared_names):
                location = table.format_location(cells.index(cell))
                raise LookThemError(f"{location}: the label {label} has no class name.")
            labels[cell] = declared_names[int(label)]
    description = f"the column '{table.header[index]}'"
    return Labels([labels[cell] for cell in cells], description, evidence, declared_names)


def _read_one_hot_columns(table: Table, indices: list[int]) -> Labels:
    labels = []
    for row, cells in enumerate(zip(*map(table.read_column, indices), strict=True)):
        if not _is_binary(cells):
            raise UnusableTableError(
                f"{table.format_location(row)}: one-hot columns take 0 or 1, not {cells}. "
                "If the labels are in one column, pass --label-column."
            )
        names = [
            table.header[i] for i, cell in zip(indices, cells, strict=True) if _parse_boolean(cell)
        ]
        if len(names) > 1:
            raise UnusableTableError(
                f"{table.format_location(row)}: the image is in the classes {' and '.join(names)}, "
                "but each image needs one. To learn a single column, pass --label-column."
            )
        # Roboflow exports images without a class under this name.
        labels.append("".join(name for name in names if name != "Unlabeled"))
    return Labels(labels, "the one-hot columns", Evidence.CONVENTION)


def read_splits(table: Table, options: DataOptions) -> tuple[list[str | None] | None, list[int]]:
    """Return each row's split, if the table has any, and the columns that supply them.

    A row of another split, such as `test_corrupted`, has None.
    """
    if options.split_column == "none" or (
        table.path.name == _ROBOFLOW_FILE_NAME and not options.split_column
    ):
        return None, []
    if options.split_column:
        if not (indices := find_columns(table.header, options.split_column)):
            raise NoDataError(
                f"{table.path} has no column '{options.split_column}' (--split-column)."
            )
    else:
        label_columns = find_label_columns(table.header, options)
        indices = [i for i in range(len(table.header)) if i not in label_columns]
    named_columns = find_columns(table.header, options.split_column, _SPLIT_COLUMN_NAMES)
    flags = {index: split for index in indices if (split := _parse_flag_column(table, index))}
    for index in sorted(set(indices) - flags.keys(), key=lambda i: (i not in named_columns, i)):
        if splits := _read_split_column(table, index, options, is_named=index in named_columns):
            return splits, [index, *flags]
    if not flags:
        return None, []
    # With only `is_train`, the other rows are the test split.
    default = "test" if "train" in flags.values() else "train"
    splits = [default] * len(table.row_numbers)
    for index, split in sorted(flags.items(), key=lambda item: item[1] != "train"):
        for row, cell in enumerate(table.read_column(index)):
            if _parse_boolean(cell):
                splits[row] = split
    return splits, list(flags)


def _read_split_column(
    table: Table, index: int, options: DataOptions, *, is_named: bool
) -> list[str | None] | None:
    """Read a column of split names. Under an unconventional name, every value must be one."""
    cells = table.read_column(index)
    if not is_named and len(set(cells)) > 10:
        return None
    parsed = {cell: parse_split_name(cell) for cell in set(cells)}
    names = {cell: name for cell, name in parsed.items() if name}
    if not is_named:
        is_plain = all(
            len(split_words(cell)) <= 2 and not re.search(r"[./\\]", cell) for cell in parsed
        )
        splits = {name.split for name in names.values()}
        if not is_plain or parsed.keys() - names.keys() - {""} or len(splits) < 2:
            return None
    column_name = normalize_column_name(table.header[index])
    is_required = options.split_column or column_name in _UNAMBIGUOUS_SPLIT_COLUMN_NAMES
    if not names and not (is_required and any(cells)):
        return None
    selected = select_splits(names)
    # The empty string marks a value that names no split, which is an error in a labelled row.
    return [selected.get(cell) if cell in names else "" for cell in cells]


def _parse_flag_column(table: Table, index: int) -> str | None:
    """Return the split that a Boolean column such as `is_valid` or `is_train` marks."""
    words = split_words(table.header[index])
    name = parse_split_name(" ".join(word for word in words if word not in ("is", "in", "for")))
    if not name or name.qualifier:
        return None
    cells = table.read_column(index)
    if not _is_binary(cells):
        return None
    if words == ["valid"] and 2 * sum(map(bool, map(_parse_boolean, cells))) > len(cells):
        return None  # It marks usable rows.
    if words == ["train"] and not find_label_columns(table.header, DataOptions()):
        return None  # It may be a one-hot class.
    return name.split


def _parse_boolean(cell: str) -> bool | None:
    return _BOOLEANS.get(normalize_number(cell).lower())


def _is_mostly_binary(cells: Sequence[str]) -> bool:
    """A few malformed cells are an error in a one-hot column, not a reason to read it otherwise."""
    counts = Counter(filter(None, cells))
    return sum(n for cell, n in counts.items() if _is_binary([cell])) > 0.8 * counts.total()


def _is_binary(cells: Collection[str]) -> bool:
    return all(_parse_boolean(cell) is not None for cell in set(cells))
