"""Reads splits and classes from directory names."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lookthem.data.names import normalize_class_name
from lookthem.data.sources.split_names import parse_split_name, select_splits, split_words
from lookthem.data.walking import Directory
from lookthem.utils.errors import LookThemError, format_truncated_list

_CONTAINER_NAME = re.compile("(all|raw|jpe?g|png)?.?(images|imgs|data|dataset)", re.I)
_ANNOTATION_NAME = re.compile("masks?|annotations?|labels|segmentations?|thumb(nail)?s", re.I)
_BATCH_NAME = re.compile(r"(.*[\W_])?(part|batch|shard|chunk|fold|images|imgs)[\W_]*\d+", re.I)
_RECORDING_NAME = re.compile(
    r"(19|20)\d\d([\W_]?\d\d){0,2}|(trip|session|day|video|clip|take|scene|camera)[\W_]*\d+", re.I
)
_UNLABELLED_NAME = re.compile(
    "(.* )?(unlabell?ed|pred|predict|predictions)( ?(images|imgs|photos|data|set|test))?"
)
# `public_test` holds unlabelled images, but `pregnancy_test` is a class.
_DOUBTFUL_NAME = re.compile(
    "unsorted|(all )?(images|imgs)"
    "|(.* )?(test|val|validation|eval|holdout)( (.|public|private|images|data|set))*"
)
_COPY_SUFFIX = re.compile(r"[\W_]+(copy|backup|bak)[\W\d_]*$| \(\d\)$")


class DirectorySplit(NamedTuple):
    origin: str
    labels: dict[str, str]  # By image path, in depth-first name order.


@dataclass
class DirectoryLayout:
    splits: dict[str, DirectorySplit]
    unused: dict[Directory, str]  # Labelled directories that are excluded, each with its reason.

    @cached_property
    def has_classes(self) -> bool:
        return len({label for split in self.splits.values() for label in split.labels.values()}) > 1

    @cached_property
    def labels(self) -> dict[object, str]:
        """Each image's class, by its normalized path, as tables resolve it."""
        splits = self.splits.values()
        return {os.path.normpath(path): label for s in splits for path, label in s.labels.items()}

    @cached_property
    def image_splits(self) -> dict[object, str]:
        splits = self.splits.items()
        return {os.path.normpath(path): name for name, split in splits for path in split.labels}


def read_directories(root: Directory, class_level: int | None) -> DirectoryLayout:
    """Assign a split and a class to the images under `root`. Raise if that is ambiguous."""
    return _DirectoryReader(class_level).read_layout(root)


def is_batch_name(name: str) -> bool:
    """Check for a name such as `part0` or `images_001`, which numbers a batch of files."""
    return bool(_BATCH_NAME.fullmatch(name))


class _DirectoryReader:
    def __init__(self, class_level: int | None) -> None:
        self.class_level = class_level
        self.unused: dict[Directory, str] = {}

    def read_layout(self, root: Directory) -> DirectoryLayout:
        while len(root.image_children) == 1 and _is_wrapper(child := root.image_children[0]):
            if parse_split_name(child.name) and _count_splits(_find_split_children(child)) < 2:
                break
            root = child
        directories = self._find_split_directories(root, root.image_children)
        others = [
            child
            for child in root.image_children
            if not _is_unlabelled_name(child.name)
            and not any(f"{d.path}{os.sep}".startswith(child.path + os.sep) for d in directories)
        ]
        if _count_splits(directories) == 1 and others and self.class_level:
            directories = []
        if (
            directories
            and others
            and (layout := self._read_classes_beside_splits(root, others, directories))
        ):
            return layout
        if not directories:
            return DirectoryLayout(self._read_unsplit(root), self.unused)
        self.unused |= dict.fromkeys(others, "outside the split directories")
        return DirectoryLayout(self._read_splits(directories, set()), self.unused)

    def _find_split_directories(
        self, root: Directory, children: list[Directory]
    ) -> list[Directory]:
        """Find the outermost directories, at any depth, that are named for a split."""
        directories = _find_split_children(root)
        if _count_splits(directories) < 2 and not self.class_level:
            for child in children:
                if child not in directories and _is_container(child):
                    directories += self._find_split_directories(child, child.image_children)
        return directories

    def _read_splits(
        self, directories: list[Directory], known_names: set[str]
    ) -> dict[str, DirectorySplit]:
        selected = select_splits(
            {d: name for d in directories if (name := parse_split_name(d.name))}
        )
        self.unused |= {d: "another split" for d in directories if d not in selected}
        splits: dict[str, DirectorySplit] = {}
        for directory, split in selected.items():  # The training split is first.
            if split == "train":
                siblings = [_get_child_names(_unwrap(d)) for d, s in selected.items() if s != split]
                shared_names = {name for names in siblings if len(names) > 1 for name in names}
                classes = self._find_classes(_unwrap(directory).image_children, shared_names)
                known_names |= {_fold_name(child.name) for child in classes}
            else:
                classes = self._find_evaluation_classes(directory, known_names)
            if not classes:
                continue
            origin = splits.setdefault(split, DirectorySplit(directory.path, {})).origin
            if _strip_number(origin) != _strip_number(directory.path):
                raise LookThemError(
                    f"Both {origin} and {directory} are the {split} split. Give one data set's "
                    "directory as the data, or move the other elsewhere."
                )
            splits[split].labels.update(_label_images(classes))
        return splits

    def _read_classes_beside_splits(
        self, root: Directory, others: list[Directory], directories: list[Directory]
    ) -> DirectoryLayout | None:
        """Read `cat/`, `dog/` and `test/{cat,dog}/`, where the top level is the training split."""
        names = {_fold_name(child.name) for child in others}
        if "train" not in _get_splits(directories) and any(
            names & _get_child_names(_unwrap(directory, names)) for directory in directories
        ):
            train = DirectorySplit(root.path, _label_images(self._find_classes(others)))
            splits = {"train": train} | self._read_splits(directories, names)
            return DirectoryLayout(splits, self.unused)
        if _count_splits(directories) > 1:
            return None
        raise LookThemError(
            f"{directories[0]} could be a split or a class, beside "
            f"{format_truncated_list(others)}. If it is a split, give that directory as the data. "
            "If it is a class, pass --class-level 1."
        )

    def _read_unsplit(self, root: Directory) -> dict[str, DirectorySplit]:
        """Read class directories, which may each contain split directories: `cat/train/`."""
        children = root.image_children
        inner = [d for child in children for d in child.image_children]
        names = {d: name for d in inner if (name := parse_split_name(d.name))}
        is_split_by_class = len(names) == len(inner) and all(map(_is_container, children))
        if is_split_by_class and _count_splits(names) > 1 and not self.class_level:
            splits: dict[str, DirectorySplit] = {}
            for child in children:
                selected = select_splits({d: names[d] for d in child.image_children})
                for directory, split in selected.items():
                    labels = splits.setdefault(split, DirectorySplit(root.path, {})).labels
                    labels.update(dict.fromkeys(directory.images, child.name))
            return splits
        classes = self._find_classes(children)
        if not classes:
            return {}
        origin = os.path.commonpath([os.path.dirname(child.path) for child in classes])
        return {"train": DirectorySplit(origin or root.path, _label_images(classes))}

    def _find_evaluation_classes(
        self, directory: Directory, known_names: set[str]
    ) -> list[Directory]:
        """Find the level that has the training split's classes, or else infer the classes."""
        level = directory.image_children
        while level and known_names.isdisjoint(_fold_name(child.name) for child in level):
            level = [grandchild for child in level for grandchild in child.image_children]
        if level:
            return self._remove_non_classes(level, known_names)
        level = _unwrap(directory).image_children
        if known_names and (len(level) == 1 or all(is_batch_name(d.name) for d in level)):
            return []  # Such as test/unknown/, which some loaders need for unlabelled images.
        return self._find_classes(level)

    def _find_classes(
        self, candidates: list[Directory], known_names: Collection[str] = ()
    ) -> list[Directory]:
        """Return the class directories among, or below, the sibling `candidates`."""
        if self.class_level:
            for _ in range(self.class_level - 1):
                candidates = [child for d in candidates for child in d.image_children]
            return candidates
        classes = self._remove_non_classes(candidates, known_names)
        if len(classes) == 1 and _is_wrapper(classes[0]):
            return self._find_classes(classes[0].image_children, known_names)
        if all(_is_structural_name(d.name) for d in classes) and not any(
            d.image_children for d in classes
        ):
            return []
        if len(classes) == 1 < len(candidates):
            raise _build_ambiguity_error(candidates, "could include unlabelled images")
        _check_class_level(classes)
        names = {_fold_name(directory.name) for directory in classes}
        for name in sorted(names.difference(known_names)) if len(names) > 1 else ():
            if _DOUBTFUL_NAME.fullmatch(" ".join(split_words(name))):
                raise _build_ambiguity_error(classes, f"could include unlabelled images, in {name}")
            if _COPY_SUFFIX.sub("", name) in names - {name}:
                raise _build_ambiguity_error(classes, f"could include a copy of a class, {name}")
        return classes

    def _remove_non_classes(
        self, candidates: list[Directory], known_names: Collection[str]
    ) -> list[Directory]:
        """Remove unlabelled images and nested copies of the other candidates."""
        names = Counter(_fold_name(directory.name) for directory in candidates)
        if self.class_level:
            return candidates
        classes = []
        for directory in candidates:
            name = _fold_name(directory.name)
            inner = _unwrap(directory)
            if name in known_names or (name == "valid" and "invalid" in names):
                classes.append(directory)
            elif sum(n in names for n in _get_child_names(inner) - {name}) > 1:
                _check_nested_copy(inner, directory, candidates)
                self.unused[directory] = "a copy of the data"
            elif not _is_unlabelled_name(directory.name):
                classes.append(directory)
        if "train" in names and len(classes) < len(candidates) and "train" not in known_names:
            unlabelled = [d for d in candidates if d not in classes and d not in self.unused]
            if len(classes) > 1 and any(parse_split_name(d.name) for d in unlabelled):
                raise _build_ambiguity_error(
                    candidates, "could include splits of unlabelled images"
                )
        return classes


def _check_nested_copy(inner: Directory, directory: Directory, siblings: list[Directory]) -> None:
    """Raise unless `inner`, which repeats the names of `siblings`, repeats their files too."""
    start = len(os.path.dirname(directory.path))
    outer_names = {image[start:] for d in siblings if d is not directory for image in d.images}
    inner_names = [image[len(inner.path) :] for image in inner.images]
    if sum(name in outer_names for name in inner_names) < 0.9 * len(inner_names):
        raise LookThemError(
            f"{inner} repeats the classes beside {directory}, with other files. Give it as the "
            "data or move it elsewhere. If it is a class, pass --class-level 1."
        )


def _check_class_level(classes: list[Directory]) -> None:
    """Raise if the directories' names may not be the labels."""
    if len(classes) < 2:
        return
    containers = [directory for directory in classes if _is_container(directory)]
    counts = Counter(name for directory in containers for name in _get_child_names(directory))
    inner_names = sorted(name for name in counts if not _is_grouping_name(name))
    is_repeated = sum(counts[name] > 1 for name in inner_names) > 1
    is_numbered = all(_is_grouping_name(directory.name) for directory in classes)
    if 2 * len(containers) >= len(classes) and (
        is_repeated or (is_numbered and len(inner_names) > 1)
    ):
        raise LookThemError(
            f"The classes in {os.path.dirname(classes[0].path)} could be "
            f"{format_truncated_list(d.name for d in classes)} (--class-level 1) or "
            f"{format_truncated_list(inner_names)} (--class-level 2). Pass one of these options."
        )
    if all(is_batch_name(directory.name) for directory in classes):
        raise _build_ambiguity_error(classes, "are named like batches of unlabelled images")
    has_annotations = any(_ANNOTATION_NAME.fullmatch(directory.name) for directory in classes)
    for directory in classes:
        has_classes = directory in containers and len(_unwrap(directory).image_children) > 1
        if _CONTAINER_NAME.fullmatch(directory.name) and (has_classes or has_annotations):
            raise _build_ambiguity_error(classes, f"may not be classes, if {directory} is the data")


def _build_ambiguity_error(directories: list[Directory], problem: str) -> LookThemError:
    return LookThemError(
        f"The directories {format_truncated_list(d.name for d in directories)} in "
        f"{os.path.dirname(directories[0].path)} {problem}. If they are the classes, pass "
        "--class-level 1. If not, give the directory of the classes or a table of labels."
    )


def _find_split_children(root: Directory) -> list[Directory]:
    """A class can be named `train` or `test tube`, but it has no classes inside it."""
    named = [child for child in root.image_children if parse_split_name(child.name)]
    other_names = _get_child_names(root) - {_fold_name(child.name) for child in named}
    min_count = 2 if any(not _is_unlabelled_name(name) for name in other_names) else 1
    for child in named:
        inner_names = _get_child_names(_unwrap(child, other_names))
        if len(inner_names) >= min_count or inner_names & other_names:
            return [directory for directory in named if directory.image_children]
    return []


def _unwrap(directory: Directory, known_names: Collection[str] = ()) -> Directory:
    """Descend through levels that hold a single directory, such as `train/train/`."""
    while len(directory.image_children) == 1 and _is_wrapper(child := directory.image_children[0]):
        if _fold_name(child.name) in known_names:
            break
        directory = child
    return directory


def _is_wrapper(directory: Directory) -> bool:
    return (
        len(directory.image_children) > 1
        or not directory.direct_images
        or (_is_structural_name(directory.name) and _is_container(directory))
    )


def _is_container(directory: Directory) -> bool:
    """Check that nearly all of a directory's images are in its subdirectories."""
    return len(directory.direct_images) <= 0.2 * len(directory.images)


def _is_structural_name(name: str) -> bool:
    split_name = parse_split_name(name)
    return bool(_CONTAINER_NAME.fullmatch(name) or (split_name and not split_name.is_secondary))


def _is_unlabelled_name(name: str) -> bool:
    """Check for `test`, `val_images` or `seg_pred`, but not `train` or `test tube`."""
    if _UNLABELLED_NAME.fullmatch(" ".join(split_words(name))):
        return True
    parsed = parse_split_name(name)
    return bool(
        parsed and parsed.split != "train" and not parsed.qualifier and not parsed.is_secondary
    )


def _is_grouping_name(name: str) -> bool:
    """Check for a batch, a date or a numbered recording, such as `part0`, `2024` or `video_2`."""
    return is_batch_name(name) or bool(_RECORDING_NAME.fullmatch(name))


def _get_splits(directories: Collection[Directory]) -> set[str]:
    return {name.split for d in directories if (name := parse_split_name(d.name))}


def _count_splits(directories: Collection[Directory]) -> int:
    return len(_get_splits(directories))


def _get_child_names(directory: Directory) -> set[str]:
    return {_fold_name(child.name) for child in directory.image_children}


def _fold_name(name: str) -> str:
    return normalize_class_name(name).casefold()


def _strip_number(path: str) -> str:
    return re.sub(r"[\W_]*\d+$", "", path)


def _label_images(classes: list[Directory]) -> dict[str, str]:
    return {image: directory.name for directory in classes for image in directory.images}
