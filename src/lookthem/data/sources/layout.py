"""Decides where a data set's splits and labels come from.

In order of precedence: a published format's own files, label tables, then directory names.
Evidence that conflicts without a clear precedence is refused.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from lookthem.data.dataset import Split
from lookthem.data.names import normalize_class_name
from lookthem.data.sources.archives import extract_archive, is_archive
from lookthem.data.sources.cifar import read_cifar
from lookthem.data.sources.columns import Evidence
from lookthem.data.sources.common import Exclusions, NoDataError, Splits
from lookthem.data.sources.directories import DirectoryLayout, DirectorySplit, read_directories
from lookthem.data.sources.discovery import USE_DIRECTORIES_HINT, discover_tables, find_table_files
from lookthem.data.sources.idx import read_idx
from lookthem.data.sources.table_splits import (
    TableSplit,
    assign_splits,
    build_table_splits,
    is_label_file_name,
    select_tables,
)
from lookthem.data.sources.tables import (
    SPREADSHEET_SUFFIXES,
    TABLE_SUFFIXES,
    LabelTable,
    TableReader,
)
from lookthem.data.sources.tiny_imagenet import read_tiny_imagenet
from lookthem.data.stores import FileStore
from lookthem.data.walking import Directory
from lookthem.utils.data_options import DataOptions
from lookthem.utils.errors import LookThemError, format_truncated_list

# Each returns no splits for a directory that is not in its format.
FORMAT_READERS: tuple[Callable[[Directory], Splits], ...] = (
    read_idx,
    read_cifar,
    read_tiny_imagenet,
)

_MAX_FORMAT_DEPTH = 3  # As in data/MNIST/raw/.
_MIN_TABLE_COVERAGE = 0.9  # Of the images in class directories, for a table of any name to win.


def resolve_layout(path: Path, options: DataOptions, exclusions: Exclusions) -> Splits:
    """Return the splits of a directory, a table or an archive, and record what is not used."""
    if options.image_root is not None:
        options = replace(options, image_root=_resolve_image_root(path, options))
    if is_extracted := is_archive(path):
        path = extract_archive(path, options.encoding)
    if not path.is_dir():
        return _read_table_file(path, options, exclusions)
    root = Directory(path if path.parts else path.absolute())
    if splits := _read_published_format(root, _MAX_FORMAT_DEPTH):
        return splits
    try:
        return _read_tree(root, options, exclusions)
    except NoDataError as error:
        archives = [file for file in root.other_files if is_archive(file)]
        is_only_data = len(archives) == 1 and not root.images and not any(find_table_files([root]))
        if is_only_data and not is_extracted:  # Nesting would multiply the limit on expansion.
            return resolve_layout(archives[0], options, exclusions)
        if archives:
            hint = (
                f"Unpack the archives, or give one as the data: {format_truncated_list(archives)}"
            )
            raise NoDataError(f"{error} {hint}") from error
        raise


def _resolve_image_root(data: Path, options: DataOptions) -> str:
    """Find `image_root` relative to the working directory, or else to the data."""
    name = os.path.expanduser(str(options.image_root))
    base = extract_archive(data, options.encoding) if is_archive(data) else data
    for path in (Path(name), (base if base.is_dir() else base.parent) / name):
        if path.is_dir():
            return str(path)
        if is_archive(path):
            return str(extract_archive(path, options.encoding))
    raise LookThemError(f"image_root must be a directory or an archive, not '{name}'.")


def _read_published_format(directory: Directory, depth: int) -> Splits:
    for read_format in FORMAT_READERS:
        if splits := read_format(directory):
            return splits
    found = {
        child: splits
        for child in (directory.children if depth else ())
        if (splits := _read_published_format(child, depth - 1))
    }
    if found and sum(child not in found for child in directory.image_children) > 1:
        return {}  # The class directories beside it are the data.
    merged = {name: split for splits in found.values() for name, split in splits.items()}
    if len(merged) < sum(map(len, found.values())):
        raise LookThemError(
            f"{directory} holds several data sets: {format_truncated_list(found)}. Give one."
        )
    return merged


def _read_table_file(path: Path, options: DataOptions, exclusions: Exclusions) -> Splits:
    if path.suffix.lower() not in (*TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES, ".txt", ".tab"):
        raise _build_no_data_error(path)
    if options.class_level:
        raise LookThemError(f"--class-level applies to a directory, not to the table {path}.")
    if "sample" in path.name.lower() and "submission" in path.name.lower():
        raise LookThemError(
            f"{path} is a sample submission, whose labels are placeholders. Give the training "
            "table or its directory as the data."
        )
    table = TableReader(options, labels_by_image={}).read_table(path, [Directory(path.parent)])
    splits = build_table_splits(assign_splits({table: None}, str(path.parent)), {})
    exclusions.add_unlabelled(table.unlabelled)
    exclusions.add("rows of another split", table.other_split_rows)
    return splits


def _read_tree(root: Directory, options: DataOptions, exclusions: Exclusions) -> Splits:
    """Weigh the tables under `root` against its directory names."""
    layout, layout_error = DirectoryLayout({}, {}), None
    try:
        layout = read_directories(root, options.class_level)
    except LookThemError as error:  # A table can make it irrelevant.
        layout_error = error
    tables, errors = (
        ([], []) if options.class_level else discover_tables(root, options, layout, exclusions)
    )
    if not tables:
        if errors and (options.has_table_options or not layout.has_classes):
            raise NoDataError(f"{errors[0]} {layout_error or ''}".strip())
        if options.has_table_options:
            raise NoDataError(
                f"Found no table in {root}. For class directories, omit --path-column, "
                "--label-column, --split-column and --image-root."
            )
        if layout_error or not layout.splits:
            raise layout_error or _build_no_data_error(root)
    is_contested = bool(tables) and layout.has_classes and not options.has_table_options
    class_names: dict[str, str] = {}
    if is_contested:
        tables, class_names = _remove_redundant_tables(tables, layout)
    selected = select_tables(tables, exclusions)
    table_splits = assign_splits(selected, root.path)
    if is_contested:
        _check_precedence(table_splits, layout)
    splits = build_table_splits(table_splits, class_names)
    listed_images = {image for split in table_splits.values() for image in split.labels}
    table_classes = {name.casefold() for split in splits.values() for name in split.classes}
    for name in layout.splits.keys() - splits.keys():  # Such as train/, beside test.csv.
        split = _build_directory_split(layout.splits[name], listed_images, name)
        if split and (not table_classes or table_classes & set(map(str.casefold, split.classes))):
            splits[name] = split
    _record_exclusions(root, splits, layout, list(selected), exclusions)
    return splits


def _remove_redundant_tables(
    tables: list[LabelTable], layout: DirectoryLayout
) -> tuple[list[LabelTable], dict[str, str]]:
    """Remove the tables that only repeat the directories. Also name classes that tables number."""
    overlapping = [t for t in tables if any(sample.image in layout.labels for sample in t.samples)]
    samples = [(table, sample) for table in overlapping for sample in table.samples]
    pairs = {(s.label, layout.labels[s.image]) for _, s in samples if s.image in layout.labels}
    is_bijective = len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})
    is_numbered = is_bijective and all(label.isdecimal() for label, _ in pairs)
    if not is_numbered and not _are_names_equal(pairs):
        return tables, {}
    if is_numbered and dict(pairs).keys() & {name for label, name in pairs if label != name}:
        return tables, {}  # The table permutes directories that are numbered themselves.
    for table, sample in samples:
        split = sample.split or (table.split_name.split if table.split_name else None)
        if sample.image in layout.labels:
            is_repeated = split in (None, layout.image_splits[sample.image])
        else:
            is_repeated = not os.path.exists(str(sample.image))
        if not is_repeated:
            return tables, dict(pairs)
    return [table for table in tables if table not in overlapping], dict(pairs)


def _check_precedence(table_splits: Mapping[str, TableSplit], layout: DirectoryLayout) -> None:
    """Raise if a table contradicts the directory names, and may not be the data set's labels."""
    listed_images = {image for split in table_splits.values() for image in split.labels}
    is_complete = len(listed_images & layout.labels.keys()) >= _MIN_TABLE_COVERAGE * len(
        layout.labels
    )
    for name, split in table_splits.items():
        pairs = {
            (label, layout.labels[i]) for i, label in split.labels.items() if i in layout.labels
        }
        if _are_names_equal(pairs) if pairs else name not in layout.splits:
            continue
        for table in split.tables:
            is_authoritative = is_complete or is_label_file_name(table.table.path)
            if table.labels.evidence < Evidence.CONVENTION or not is_authoritative:
                directories = format_truncated_list(sorted(set(layout.labels.values())))
                raise LookThemError(
                    f"The classes could come from {table.labels.description} in {table}, or from "
                    f"the directories {directories}. To use the table, give it as the data or "
                    f"pass --label-column. {USE_DIRECTORIES_HINT}"
                )


def _are_names_equal(pairs: Iterable[tuple[str, str]]) -> bool:
    return all(label.casefold() == normalize_class_name(name).casefold() for label, name in pairs)


def _build_directory_split(
    split: DirectorySplit, listed_images: set[object], name: str
) -> Split | None:
    paths = [
        path
        for path in split.labels
        if not listed_images or os.path.normpath(path) not in listed_images
    ]
    labels = [split.labels[path] for path in paths]
    store = FileStore(split.origin, paths, name)
    return (
        Split(split.origin, store, paths, labels, label_source="the directory names")
        if paths
        else None
    )


def _record_exclusions(
    root: Directory,
    splits: Splits,
    layout: DirectoryLayout,
    tables: list[LabelTable],
    exclusions: Exclusions,
) -> None:
    """Account for every file under `root` that is in no split."""
    other_split_rows = [row for table in tables for row in table.other_split_rows]
    exclusions.add("rows of another split", other_split_rows)
    accounted = {name for split in splits.values() for name in split.names}.union(other_split_rows)
    for directory, reason in () if tables else layout.unused.items():
        exclusions.add(reason, [directory])
        accounted.update(directory.images)
    unlisted = [os.path.normpath(image) for image in root.images if image not in accounted]
    unlabelled = [*unlisted, *(name for table in tables for name in table.unlabelled)]
    exclusions.add_unlabelled([name for name in dict.fromkeys(unlabelled) if name not in accounted])
    table_suffixes = (*TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES)
    other_files = (path for directory in root.walk() for path in directory.other_files)
    exclusions.add(
        "files that are not images",
        (p for p in other_files if p.suffix.lower() not in table_suffixes),
    )


def _build_no_data_error(path: object) -> NoDataError:
    return NoDataError(
        f"Found no labelled images in {path}. Give a directory with one subdirectory of images for "
        "each class; a CSV, TSV, JSON Lines or Parquet table; a .zip or .tar archive of either; or "
        "the files of MNIST, CIFAR-10 or Tiny-ImageNet."
    )
