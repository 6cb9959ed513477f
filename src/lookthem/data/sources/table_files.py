"""Parses CSV, TSV, JSON and JSON Lines files into columns of text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from lookthem.data.sources.column_names import find_label_columns, find_path_columns
from lookthem.data.sources.common import NoDataError, wrap_read_errors
from lookthem.data.walking import IMAGE_SUFFIXES
from lookthem.utils.data_options import DataOptions
from lookthem.utils.errors import LookThemError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_BYTES = 2**29

_SEPARATORS = ",\t;|"
_MAX_HEADER_ROW = 100  # Spreadsheets often have a title above the header.
_TOTAL_ROW = re.compile(r"(grand )?totals?:?", re.I)

_Row = tuple[int, list[str]]  # A line number and the cells.


@dataclass(eq=False)
class Table:
    """A parsed file. A missing value is the empty string."""

    path: Path
    header: list[str]
    row_numbers: Sequence[int]
    read_column: Callable[[int], list[str]]
    row_prefix: str = ", line "
    # A defect is raised only once the table is known to supply labels.
    defects: list[str] = field(default_factory=list)
    image_column: int | None = None  # The column that embeds the images, in Parquet.
    class_names: dict[int, list[str]] = field(default_factory=dict)  # Declared, by column.

    def format_location(self, index: int) -> str:
        return f"{self.path}{self.row_prefix}{self.row_numbers[index]}"


def format_cell(value: Any) -> str:
    """Convert a JSON or Parquet value to text. A list of one value is that value."""
    if isinstance(value, list) and len(value) < 2:
        return format_cell(value[0]) if value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).strip()


def read_text_table(path: Path, options: DataOptions) -> Table:
    with wrap_read_errors(path):
        if path.stat().st_size > MAX_BYTES:
            raise NoDataError(f"{path} exceeds the limit of {MAX_BYTES:,} bytes for a table.")
        data = path.read_bytes()
    encoding: str = json.detect_encoding(data)  # By the byte order mark, else UTF-8.
    if encoding == "utf-8" and options.encoding:
        encoding = options.encoding
    defects = []
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        text = data.decode(encoding, "replace")
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        defects.append(
            f"{path}, line {line}: the text is not {encoding}. Save the file as UTF-8, or pass its "
            "encoding: --encoding cp1252 for Western European Windows, or cp1251 for Cyrillic."
        )
    if not text.strip():
        raise NoDataError(f"{path} is empty.")
    try:
        if path.suffix.lower() in JSON_SUFFIXES:
            header, rows = _parse_json(path, text, defects)
        else:
            header, rows = _parse_csv(path, text, options, defects)
    except NoDataError as error:
        raise NoDataError(defects[0] if defects else str(error)) from error

    @cache
    def read_column(index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in rows]

    prefix = (
        ", record "
        if text.lstrip().startswith("[{") or path.suffix.lower() == ".json"
        else ", line "
    )
    return Table(path, header, [line for line, _ in rows], read_column, prefix, defects)


def _parse_csv(
    path: Path, text: str, options: DataOptions, defects: list[str]
) -> tuple[list[str], list[_Row]]:
    candidates = [
        (
            *_find_header(list(islice(_iterate_rows(text, separator), _MAX_HEADER_ROW)), options),
            separator,
        )
        for separator in _SEPARATORS
    ]
    _, (header_line, header), separator = max(candidates, key=lambda candidate: candidate[0])
    try:
        rows = list(_iterate_rows(text, separator, path))
    except LookThemError as error:
        defects.append(str(error))
        rows = list(_iterate_rows(text, separator))
    names = _trim_cells(header)
    rows = [row for row in rows if row[0] > header_line and _trim_cells(row[1]) != names]
    last_cells = rows[-1][1] if rows else [""]
    if _TOTAL_ROW.fullmatch(last_cells[0]) and not _has_image_name(last_cells):
        rows.pop()
    # A spreadsheet pads its header to the widest row, so notes in an unnamed column fit.
    for line, cells in rows:
        if len(cells) > len(header) and len(_trim_cells(cells)) > len(names):
            defects.append(
                f"{path}, line {line}: there are more cells than the header has names. "
                "A cell that contains the separator needs quotes."
            )
            break
    return header, rows


def _find_header(rows: list[_Row], options: DataOptions) -> tuple[tuple[int, int], _Row]:
    """Return a score, and the row that is most like a header. A table without one gets numbers."""
    best: tuple[tuple[int, int], _Row] = (0, 0), (0, [])
    previous: _Row = (0, [])
    for line, cells in rows:
        has_paths, has_labels = (
            find_path_columns(cells, options),
            find_label_columns(cells, options),
        )
        if has_paths and has_labels:
            return (3, 0), (line, cells)
        width = len(_trim_cells(cells))
        if _has_image_name(cells) and best[0][0] < 2:
            if len(_trim_cells(previous[1])) < max(width, 1):
                previous = (line - 1, [f"column {index + 1}" for index in range(len(cells))])
            return (2 if width > 1 else 1, width), previous
        score = (2 if width > 1 and (has_paths or has_labels) else 0, width)
        if score > best[0] and best[0][0] < 2:
            best = score, (line, cells)
        previous = line, cells
    return best


def _iterate_rows(text: str, separator: str, path: Path | None = None) -> Iterator[_Row]:
    """Yield the non-empty rows, with stripped cells. With `path`, raise on malformed quotes."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=bool(path))
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if path:
            raise LookThemError(f"{path}, line {line}: {error}. Check its quotes.") from error


def _has_image_name(cells: list[str]) -> bool:
    return any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells)


def _trim_cells(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _parse_json(path: Path, text: str, defects: list[str]) -> tuple[list[str], list[_Row]]:
    """Parse an array of objects, or one object a line."""
    records: list[tuple[int, dict[str, Any]]] = []
    is_array = text.lstrip().startswith("[")
    lines = [text] if is_array else io.StringIO(text, newline=None)
    for number, line in enumerate(lines, 1):
        try:
            values = (json.loads(line) if is_array else [json.loads(line)]) if line.strip() else []
            for index, value in enumerate(values):
                records.append((number + index, _flatten_record(value)))
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
            defects.append(
                f"{path}{'' if is_array else f', line {number}'}: expected JSON objects ({error})."
            )
            break
    if not records:
        raise NoDataError(f"{path} has no records.")
    header = list(dict.fromkeys(key for _, record in records for key in record))[:1000]
    rows = [(line, [format_cell(record.get(key)) for key in header]) for line, record in records]
    return header, rows


def _flatten_record(record: Any) -> dict[str, Any]:
    """Reduce a Label Studio task to its data and its choices. Other records are unchanged."""
    if not isinstance(record.get("data"), dict) or "annotations" not in record:
        return record
    choices = {
        choice
        for annotation in record["annotations"]
        if not annotation.get("was_cancelled")
        for result in annotation["result"]
        for choice in result["value"].get("choices", ())
    }
    return record["data"] | {"label": sorted(choices)}
