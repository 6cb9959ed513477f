"""Tiny-ImageNet as it is published. Its labelled test split is `val/`."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from lookthem.data.dataset import Split
from lookthem.data.sources.common import Splits, wrap_read_errors
from lookthem.data.stores import FileStore
from lookthem.data.walking import Directory
from lookthem.utils.errors import LookThemError, format_truncated_list

logger = logging.getLogger("lookthem")

MAX_TEXT_BYTES = 2**24  # The published words.txt has 2.6 million.


def read_tiny_imagenet(directory: Directory) -> Splits:
    path = Path(directory.path)
    root = path if os.path.isfile(path / "val_annotations.txt") else path / "val"
    annotations = root / "val_annotations.txt"
    if not os.path.isfile(annotations):
        return {}
    words = root.resolve().parent / "words.txt"
    synonyms = {wnid: text for _, wnid, text in _iterate_fields(words)} if words.is_file() else {}

    def build_split(origin: Path, wnids: dict[str, str]) -> Split:
        if not wnids:
            raise LookThemError(f"Found no labelled images in {origin}.")
        # The id keeps a name unique, and lets directories that are named by id match it.
        names = {
            wnid: f"{synonyms[wnid].split(',')[0]} ({wnid})" if wnid in synonyms else wnid
            for wnid in sorted(set(wnids.values()))
        }
        paths, labels = list(wnids), [names[wnid] for wnid in wnids.values()]
        return Split(origin, FileStore(origin, paths), paths, labels, list(names.values()))

    splits = {"test": build_split(root, _read_annotations(root, annotations))}
    if root != path and (path / "train").is_dir():
        classes = Directory(path / "train").children
        train_wnids = {image: wnid.name for wnid in classes for image in wnid.images}
        splits["train"] = build_split(path / "train", train_wnids)
    return splits


def _read_annotations(directory: Path, annotations: Path) -> dict[str, str]:
    """Return each image's class id by its path, at any depth under `directory`."""
    paths = {os.path.basename(path): path for path in Directory(directory).images}
    wnids: dict[str, str] = {}
    for line, name, rest in _iterate_fields(annotations):
        wnid = rest.split()[0]
        if wnids.setdefault(name, wnid) != wnid:
            raise LookThemError(f"{annotations}, line {line}: {name} is given a second class.")
    if missing := sorted(wnids.keys() - paths.keys()):
        logger.warning(
            "Skipped images that %s lists but are missing: %s",
            annotations,
            format_truncated_list(missing),
        )
    if unlisted := sorted(paths.keys() - wnids.keys()):
        logger.warning(
            "Skipped images that %s does not list: %s", annotations, format_truncated_list(unlisted)
        )
    return {paths[name]: wnid for name, wnid in wnids.items() if name in paths}


def _iterate_fields(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield each line's number, its first word and the rest of it."""
    with wrap_read_errors(path):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise LookThemError(f"{path} exceeds the limit of {MAX_TEXT_BYTES:,} bytes.")
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                match line.strip().split(maxsplit=1):
                    case [first, rest]:
                        yield number, first, rest
                    case [_]:
                        raise LookThemError(f"{path}, line {number}: expected two or more fields.")
