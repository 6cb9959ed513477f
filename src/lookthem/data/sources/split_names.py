"""Recognizes the names of splits, in directories, file names and table cells alike."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lookthem.utils.errors import LookThemError, format_truncated_list

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# These count only in a name that has none of the above, and yield to a sibling that has.
_SECONDARY_WORDS = {"dev": "val", "eval": "test", "evaluation": "test", "holdout": "test"}
_GENERIC_SUFFIX = re.compile(
    "(data|set|image|img|photo|file|folder|dir|split|dataset|label|annotation|part|shard)s?$"
)


class SplitName(NamedTuple):
    split: str  # train, val or test
    qualifier: tuple[str, ...]  # The other words, such as ("corrupted",) in `test_corrupted`.
    is_secondary: bool


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a snake_case, camelCase or spaced name, without digits."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> SplitName | None:
    """Parse a name such as `TrainingSet`, `seg_test` or `dev-00000-of-00002`."""
    words = split_words(re.sub(r"-\d+-of-\d+.*", "", name))
    stems = [_GENERIC_SUFFIX.sub("", word) for word in words]
    for vocabulary, keys in (
        (_SPLIT_WORDS, words),
        (_SPLIT_WORDS, stems),
        (_SECONDARY_WORDS, stems),
    ):
        if splits := {vocabulary[key] for key in keys if key in vocabulary}:
            qualifier = [
                stem
                for stem, key in zip(stems, keys, strict=True)
                if stem and key not in vocabulary
            ]
            if splits == {"train", "val"} or "trainval" in keys:
                return SplitName("train", (*qualifier, "val"), False)
            if len(splits) > 1:
                return None
            return SplitName(splits.pop(), tuple(qualifier), vocabulary is _SECONDARY_WORDS)
    return None


def find_split_name(path_parts: Iterable[str]) -> SplitName | None:
    """Parse the innermost of `path_parts` that names a split."""
    return next(filter(None, map(parse_split_name, reversed(list(path_parts)))), None)


def select_splits[Key](names: Mapping[Key, SplitName]) -> dict[Key, str]:
    """Return the split of each key to use. `test_corrupted` is omitted if `test` is present."""
    splits = {key: name.split for key, name in names.items()}
    tests = {key: name for key, name in names.items() if name.split == "test"}
    if "val" not in splits.values():
        # `eval` beside `test`, and `PublicTest` beside `PrivateTest`, are the validation split.
        keys = [
            key for key, name in tests.items() if name.is_secondary or name.qualifier == ("public",)
        ]
        if len(keys) < len(tests):
            splits |= dict.fromkeys(keys, "val")
    selected: dict[Key, str] = {}
    train_qualifier: tuple[str, ...] = ()
    for split in ("train", "val", "test"):
        ranks = {
            key: (
                name.qualifier not in ((), train_qualifier),
                len(name.qualifier),
                name.is_secondary,
            )
            for key, name in names.items()
            if splits[key] == split
        }
        best_rank = min(ranks.values(), default=None)
        keys = [key for key, rank in ranks.items() if rank == best_rank]
        if len({names[key].qualifier for key in keys}) > 1:
            raise LookThemError(
                f"Each of {format_truncated_list(keys)} could be the {split} split. "
                f"Rename the one to use to '{split}'."
            )
        if keys and split == "train":
            train_qualifier = names[keys[0]].qualifier
        selected |= dict.fromkeys(keys, split)
    return selected
