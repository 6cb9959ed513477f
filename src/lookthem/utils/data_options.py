"""The options that resolve what a data set's layout leaves ambiguous.

They are outside `lookthem.data` so that `--help` imports neither NumPy nor Pillow.
"""

from dataclasses import dataclass

from lookthem.utils.errors import LookThemError


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How to read a data set. Each option is inferred if it is left out.

    Attributes:
        path_column: A table's column of image paths.
        label_column: A table's column of labels.
        split_column: A table's column of splits, or "none" to use no such column.
        encoding: The encoding of a table that is not UTF-8, such as cp1252 or shift_jis.
        image_root: The directory that a table's image paths are relative to.
        class_level: Take labels from the names of the directories this many levels below the data
            directory, or below each split directory, and ignore any table.
    """

    path_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    encoding: str | None = None
    image_root: str | None = None
    class_level: int | None = None

    def __post_init__(self) -> None:
        level = self.class_level
        if level is not None and (type(level) is not int or level < 1):
            raise LookThemError(f"class_level must be an integer of at least 1, not {level!r}.")
        if level and self.has_table_options:
            raise LookThemError("class_level ignores tables, so it excludes a table's options.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise LookThemError(
                f"encoding must name a text encoding, such as cp1252, not {self.encoding!r}."
            ) from error

    @property
    def has_table_options(self) -> bool:
        return any((self.path_column, self.label_column, self.split_column, self.image_root))
