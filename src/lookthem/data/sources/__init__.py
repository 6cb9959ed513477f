"""Opens a data set from a directory, a table, an archive or a name."""

import os
from pathlib import Path
from typing import Any

from lookthem.data.dataset import Dataset
from lookthem.data.sources.common import Exclusions, NoDataError
from lookthem.data.sources.downloads import DOWNLOADS, download_dataset
from lookthem.data.sources.layout import resolve_layout
from lookthem.utils.data_options import DataOptions
from lookthem.utils.errors import LookThemError

_BUNDLED_DIGITS = Path(__file__).parent.parent / "digits"


def open_dataset(data: str | os.PathLike[str] | None = None, **options: Any) -> Dataset:
    """List the labelled images of `data`, or of the bundled digits.

    `options` are the fields of `DataOptions`. A name such as `mnist` is downloaded, unless a
    directory of that name holds a data set.
    """
    data_options = DataOptions(**options)
    name = "bundled MNIST digits" if data is None else os.fspath(data)
    path = _BUNDLED_DIGITS if data is None else Path(os.path.expanduser(name))

    def read_dataset(path: Path) -> Dataset:
        exclusions = Exclusions()
        splits = resolve_layout(path, data_options, exclusions)
        return Dataset(
            name,
            **splits,
            unlabelled_count=exclusions.unlabelled_count,
            exclusions=tuple(exclusions.descriptions),
        )

    if name and os.path.exists(path):
        try:
            return read_dataset(path)
        except NoDataError:
            if name.lower() not in DOWNLOADS:
                raise
    if name.lower() not in DOWNLOADS:
        raise LookThemError(
            f"There is no file or directory '{name}'. The named data sets are "
            f"{', '.join(DOWNLOADS)}."
        )
    return read_dataset(download_dataset(name.lower()))
