"""Finds the image file that each of a table's cells names."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from operator import eq
from typing import NamedTuple
from urllib.parse import unquote

from lookthem.data.sources.split_names import find_split_name
from lookthem.data.walking import Directory, list_visible_entries
from lookthem.utils.errors import LookThemError

_FOREIGN_PATH = re.compile(r"[/\\~]|\.\.[/\\]|[a-zA-Z][a-zA-Z0-9]*:")  # Absolute, or a URL.
_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")  # Label Studio adds it to uploaded files.


class PathResolver:
    """Resolves a path as written or else, if exactly one file fits, as Windows or macOS would.

    Those ignore letter case and Unicode normalization, and hide suffixes.
    """

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, list[str]]] = {}

    def find_file(self, directory: str, cell: str) -> str | None:
        for spelling in (cell, cell.replace("\\", "/")):
            if os.path.isfile(path := os.path.normpath(os.path.join(directory, spelling))):
                return path
        match = self._match_approximately(path)
        return match if match and os.path.isfile(match) else None

    def _match_approximately(self, path: str) -> str | None:
        directory, name = os.path.split(path)
        if directory and directory != path and not os.path.isdir(directory):
            # The recursion is bounded, since a cell can have any number of separators.
            directory = (
                path.count(os.sep) < 64 and self._match_approximately(directory)
            ) or directory
        if directory not in self._listings:
            listing = self._listings[directory] = defaultdict(list)
            if os.path.isdir(directory or "."):
                for entry in list_visible_entries(directory or "."):
                    for key in _list_keys(entry.name):
                        listing[key].append(entry.name)
        matches = self._listings[directory].get(_fold_name(name), [])
        return os.path.join(directory, matches[0]) if len(matches) == 1 else None


class _Match(NamedTuple):
    path: str
    unmatched_count: int  # Leading components of the cell that the path lacks.
    depth: int  # Directories between the search root and the matched components.
    split: str | None


class ImageIndex:
    """Finds images anywhere under a directory, by the trailing components of their paths."""

    def __init__(self, root: Directory) -> None:
        self._images: dict[str, list[tuple[str, tuple[str, ...]]]] = defaultdict(list)
        for directory in root.walk():
            parts = tuple(_split_path(os.path.relpath(directory.path, root.path)))
            for path in directory.direct_images:
                for key in _list_keys(os.path.basename(path)):
                    self._images[key].append((path, parts))
        self._get_split = cache(lambda parts: (name := find_split_name(parts)) and name.split)

    def find_files(
        self,
        cells: Sequence[str],
        splits: Sequence[str | None],
        labels: Sequence[str],
        *,
        ignore_directories: bool,
    ) -> list[str | None]:
        """Return each cell's file. The row's split and label choose among files of one name.

        The file name alone suffices for a path from another machine, or with `ignore_directories`.
        """
        matches = [self._match_cell(cell, ignore_directories) for cell in cells]
        # A missing file must not resolve to its namesake in another directory or split.
        counts = Counter(row[0].unmatched_count for row in matches if row)
        limit = max(counts, key=counts.__getitem__, default=0)
        matches = [[match for match in row if match.unmatched_count <= limit] for row in matches]
        for split in set(splits):
            rows = [row for row, s in zip(matches, splits, strict=True) if s == split and row]
            if split or any(len(row) > 1 for row in rows):
                _keep_split(rows, split or "train")
        return [_select_match(*row) for row in zip(matches, cells, labels, strict=True)]

    def _match_cell(self, cell: str, ignore_directories: bool) -> list[_Match]:
        """Return the files that share the most trailing components with `cell`."""
        is_foreign = bool(_FOREIGN_PATH.match(cell))
        spellings = [cell]
        if is_foreign:
            spellings.append(unquote(cell.partition("?d=")[2] or cell.partition("?")[0]))
        for *directories, name in filter(None, map(_split_path, spellings)):
            images = self._images.get(name)
            if not images and is_foreign:
                images = self._images.get(_UPLOAD_PREFIX.sub("", name, count=1))
            cell_split, matches = self._get_split(tuple(directories)), []
            for path, parts in images or ():
                shared = len(list(takewhile(bool, map(eq, parts[::-1], directories[::-1]))))
                split = self._get_split(parts)
                is_conflicting = cell_split and split and cell_split != split
                if not is_conflicting and (
                    shared or not directories or is_foreign or ignore_directories
                ):
                    matches.append(
                        _Match(path, len(directories) - shared, len(parts) - shared, split)
                    )
            if matches:
                fewest = min(match.unmatched_count for match in matches)
                return [match for match in matches if match.unmatched_count == fewest]
        return []


def _keep_split(rows: list[list[_Match]], split: str) -> None:
    """Keep, in place, the matches in the split's own directories, if most rows have one."""
    for accepted in ([split], ["train"] if split == "val" else []):
        if 2 * sum(any(match.split in accepted for match in row) for row in rows) > len(rows):
            for row in rows:
                row[:] = [match for match in row if match.split in accepted] or [
                    match for match in row if match.split is None
                ]
            return


def _select_match(matches: list[_Match], cell: str, label: str) -> str | None:
    if len(matches) > 1:
        by_label = [m for m in matches if _split_path(m.path)[-2:-1] == [_fold_name(label)]]
        matches = by_label or [match for match in matches if match.depth <= 1] or matches
    if len(matches) > 1:
        raise LookThemError(
            f"'{cell}' could be {matches[0].path} or {matches[1].path}. Give the images' directory "
            "with --image-root, or write full file names in the table."
        )
    return matches[0].path if matches else None


def _split_path(path: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", _fold_name(path)) if part not in ("", ".")]


def _list_keys(name: str) -> set[str]:
    return {_fold_name(name), _fold_name(os.path.splitext(name)[0])}


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
