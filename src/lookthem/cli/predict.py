"""`lookthem predict`."""

import io
import os
import sys
from collections.abc import Iterable
from csv import QUOTE_NONNUMERIC, writer
from json import dumps
from typing import TYPE_CHECKING, Any

from lookthem.cli.printing import escape_for_spreadsheet, escape_for_terminal
from lookthem.utils.errors import LookThemError

if TYPE_CHECKING:
    from lookthem.inference.classifier import Prediction


def main(
    model: str,
    paths: list[str],
    /,
    top_k: int | None = None,
    json: bool = False,
    csv: bool = False,
    device: str = "auto",
) -> None:
    """Classify images.

    An unreadable image is reported on stderr and skipped. An image that is unlike the training
    images is flagged as unfamiliar.

    Args:
        model: A model directory, a published model's name, or hf-hub:OWNER/NAME.
        paths: Image files, and directories to search recursively.
        top_k: Give this many of the most probable classes.
        json: Print one JSON object per image.
        csv: Print a table for a spreadsheet.
        device: auto, cpu, cuda, cuda:1, mps and so on.
    """
    if json and csv:
        raise LookThemError("choose one of --json and --csv")
    if not paths:
        raise LookThemError("give at least one image or directory after the model")
    for path in paths:
        if not os.path.lexists(path):
            raise LookThemError(f"there is no such file or directory: {escape_for_terminal(path)}")
    from lookthem.inference.classifier import load_for_paths
    from lookthem.utils.resources import limit_threads

    with limit_threads():
        classifier = load_for_paths(model, paths, device=device)
        predictions = classifier.stream(paths, top_k=1 if top_k is None else top_k)
        if csv:
            _print_csv(predictions)
            return
        for prediction in predictions:
            if json:
                print(_format_json(prediction, top_k is not None))
            else:
                _print_text(prediction)


def _print_text(prediction: "Prediction") -> None:
    """A program may read piped lines by their fields, so there the flag goes to stderr."""
    path, is_terminal = escape_for_terminal(str(prediction.path)), sys.stdout.isatty()
    classes = (f"{escape_for_terminal(label)}\t{p:.1%}" for label, p in prediction.top_k.items())
    print(path, *classes, *["unfamiliar"] * bool(prediction.unfamiliar and is_terminal), sep="\t")
    if prediction.unfamiliar and not is_terminal:
        sys.stdout.flush()
        print(f"{path} is unfamiliar: it is unlike the training images", file=sys.stderr)


def _format_json(prediction: "Prediction", with_top_k: bool) -> str:
    top = [{"label": label, "probability": p} for label, p in prediction.top_k.items()]
    line: dict[str, Any] = {"path": prediction.path, **top[0]}
    line |= {"unfamiliar": prediction.unfamiliar, "unfamiliarity": prediction.unfamiliarity}
    return dumps(line | {"top_k": top} if with_top_k else line)


def _print_csv(predictions: "Iterable[Prediction]") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    table = writer(sys.stdout, quoting=QUOTE_NONNUMERIC, lineterminator="\n")
    for row_index, prediction in enumerate(predictions):
        row: dict[str, str | float | None] = {"path": escape_for_spreadsheet(str(prediction.path))}
        for rank, (label, probability) in enumerate(prediction.top_k.items(), 1):
            suffix = f"_{rank}" if rank > 1 else ""
            row[f"label{suffix}"] = escape_for_spreadsheet(label)
            row[f"probability{suffix}"] = probability
        row["unfamiliar"] = None if prediction.unfamiliar is None else int(prediction.unfamiliar)
        row["unfamiliarity"] = prediction.unfamiliarity
        if row_index == 0:
            print(",".join(row))
        table.writerow(row.values())
