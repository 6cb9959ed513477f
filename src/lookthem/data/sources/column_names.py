"""The conventional names of a table's columns."""

import re
from collections.abc import Sequence

from lookthem.utils.data_options import DataOptions

# Each later group counts only if a table has none of the earlier ones.
_PATH_NAMES = (
    ("path", "filepath", "imagepath", "filename", "file", "image", "img"),
    ("imagename", "imagefile", "imageid", "imgpath", "filepaths", "photo", "fname", "id", "idcode"),
)
_LABEL_NAMES = (
    ("label", "class"),
    ("labels", "classname", "labelname", "category", "target"),
    ("classid", "labelid", "categoryid", "choice"),
)


def find_path_columns(header: Sequence[str], options: DataOptions) -> list[int]:
    return find_columns(header, options.path_column, *_PATH_NAMES)


def find_label_columns(header: Sequence[str], options: DataOptions) -> list[int]:
    return find_columns(header, options.label_column, *_LABEL_NAMES)


def find_columns(header: Sequence[str], requested: str | None, *groups: Sequence[str]) -> list[int]:
    """Find the columns named `requested`, or else as in `groups`, in any case and spacing."""
    if requested is not None and requested in header:
        return [index for index, name in enumerate(header) if name == requested]
    keys = [normalize_column_name(name) for name in header]
    for names in groups if requested is None else [[normalize_column_name(requested)]]:
        if indices := [index for name in names for index, key in enumerate(keys) if key == name]:
            return indices
    return []


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()
