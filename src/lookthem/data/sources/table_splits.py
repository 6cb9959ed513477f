"""Combines label tables into splits."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from lookthem.data.dataset import Split
from lookthem.data.sources.common import Exclusions, Splits
from lookthem.data.sources.directories import is_batch_name
from lookthem.data.sources.parquet import ParquetStore
from lookthem.data.sources.split_names import find_split_name, select_splits, split_words
from lookthem.data.sources.tables import LabelTable, Sample
from lookthem.data.stores import FileStore
from lookthem.utils.errors import LookThemError, format_truncated_list

# Label Studio names its exports `project-1-at-DATE`.
_LABEL_FILE_NAME = re.compile(
    r"\b(metadata|labels?|classes|annotations|(ground)?truth|export|project at)\b"
)


@dataclass
class TableSplit:
    tables: list[LabelTable] = field(default_factory=list)
    labels: dict[Any, str] = field(default_factory=dict)  # By path or `EmbeddedImage`.


def is_label_file_name(path: Path) -> bool:
    """Check for a conventional name, such as `metadata.jsonl`, `_classes.csv` or `train.csv`."""
    name = find_split_name([path.stem])
    words = " ".join(split_words(path.stem))
    return bool((name and not name.qualifier) or _LABEL_FILE_NAME.search(words))


def select_tables(tables: list[LabelTable], exclusions: Exclusions) -> dict[LabelTable, str | None]:
    """Return the tables to use, each with the split that its path names, if any."""
    selected: dict[LabelTable, str | None] = {}
    selected |= select_splits({table: table.split_name for table in tables if table.split_name})
    if "train" not in selected.values():
        selected |= dict.fromkeys(table for table in tables if not table.split_name)
    for split in set(selected.values()):
        group = [table for table in selected if selected[table] == split]
        evidence = max(table.labels.evidence for table in group)
        preferred = [table for table in group if table.labels.evidence == evidence]
        if len({_get_series_key(table) for table in preferred}) > 1:
            preferred = [t for t in preferred if is_label_file_name(t.table.path)] or preferred
        if len({_get_series_key(table) for table in preferred}) > 1:
            raise LookThemError(
                f"There are several tables or data sets: {format_truncated_list(preferred)}. "
                "Give one as the data."
            )
        selected = {t: s for t, s in selected.items() if s != split or t in preferred}
    exclusions.add("other tables", (table for table in tables if table not in selected))
    return selected


def _get_series_key(label_table: LabelTable) -> tuple[object, ...]:
    """Return a key that the shards of one table share."""
    path = label_table.table.path
    if label_table.table.image_column is not None:
        return (path.parent,)
    if path.stem.lower() == "metadata":  # ImageFolder has one in each directory of images.
        return (path.name,)
    parent = path.parent.parent if is_batch_name(path.parent.name) else path.parent
    return parent, re.sub(r"-\d+-of-\d+.*|(?<![v(\d])\d+", "", path.name)


def assign_splits(tables: Mapping[LabelTable, str | None], root: str) -> dict[str, TableSplit]:
    """Group the samples by their split column, else their table's name, else their directory."""
    splits: dict[str, TableSplit] = defaultdict(TableSplit)
    first_listings: dict[Any, tuple[LabelTable, str, str]] = {}
    for table, table_split in tables.items():
        default_splits = (
            [table_split] * len(table.samples)
            if table_split
            else _infer_splits(table.samples, root)
        )
        for sample, default_split in zip(table.samples, default_splits, strict=True):
            if sample.split == "":
                raise LookThemError(
                    f"{table.table.format_location(sample.row)}: the split must be train, val or "
                    "test. Choose another column with --split-column, or pass --split-column none."
                )
            split = sample.split or default_split
            first = first_listings.setdefault(sample.image, (table, split, sample.label))
            if first[0] is not table and first[1] != split:
                raise LookThemError(
                    f"Both {first[0]} and {table} list {sample.image}. An image in two splits "
                    "inflates the score."
                )
            if (first[1], first[2].casefold()) != (split, sample.label.casefold()):
                raise LookThemError(
                    f"{table.table.format_location(sample.row)}: {sample.image} is already listed "
                    "with another label or split."
                )
            if table not in splits[split].tables[-1:]:
                splits[split].tables.append(table)
            splits[split].labels[sample.image] = sample.label  # A repeated row counts once.
    return dict(splits)


def _infer_splits(samples: list[Sample], root: str) -> list[str]:
    """Take the splits from the images' directories, if those are train and at least one other."""

    @cache
    def find_split(directory: str, label: str) -> str | None:
        parts = os.path.abspath(directory).removeprefix(os.path.abspath(root)).split(os.sep)
        name = find_split_name(part for part in parts if part.casefold() != label.casefold())
        return name.split if name else None

    splits = [
        find_split(os.path.dirname(s.image), s.label) if isinstance(s.image, str) else None
        for s in samples
    ]
    is_split = "train" in splits and None not in splits
    return [split if split and is_split else "train" for split in splits]


def build_table_splits(splits: Mapping[str, TableSplit], class_names: Mapping[str, str]) -> Splits:
    """Build each `Split`, with its labels renamed by `class_names`."""
    result = {}
    for name, split in splits.items():
        for defect in (defect for table in split.tables for defect in table.table.defects):
            raise LookThemError(defect)
        first, images = split.tables[0], list(split.labels)
        is_embedded = first.table.image_column is not None
        result[name] = Split(
            format_truncated_list(split.tables),
            ParquetStore(images, name)
            if is_embedded
            else FileStore(first.table.path, images, name),
            [str(image) for image in images],
            [class_names.get(label, label) for label in split.labels.values()],
            first.labels.class_order,
            first.labels.description,
        )
    return result
