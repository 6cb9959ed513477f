"""Writing a model in a form that runs without Python."""

import os
from pathlib import Path
from typing import Literal

from lookthem.checkpoint.sources import ModelSource
from lookthem.exporting.onnx import build_onnx_model
from lookthem.exporting.web import build_web_page
from lookthem.inference.classifier import Classifier, load
from lookthem.utils.errors import LookThemError
from lookthem.utils.files import check_output_path, write_atomically
from lookthem.utils.subprocesses import protect_child_processes


@protect_child_processes()
def export(
    model: ModelSource | Classifier,
    out: str | os.PathLike[str],
    *,
    format: Literal["onnx", "web"] = "onnx",
    offline: bool = False,
    int8: bool = False,
    unfamiliarity: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write an ONNX file or a web page, and return its path.

    For a page, `out` is an `.html` file, or a directory that gets an `index.html`. With `int8`,
    large weights are quantized to 8 bits. With `unfamiliarity`, an ONNX file outputs that score
    too, as a page always does.
    """
    if format not in ("onnx", "web"):
        raise LookThemError(f"the format must be onnx or web, not {format!r}")
    if offline and format != "web":
        raise LookThemError("offline applies to the web format only")
    path = Path(out)
    suffix_format = {".onnx": "onnx", ".html": "web", ".htm": "web"}.get(path.suffix.lower())
    if suffix_format not in (None, format):
        raise LookThemError(f"{path} is named for --format {suffix_format}, not {format}")
    if format == "web" and not suffix_format:
        path /= "index.html"
    check_output_path(path, overwrite)
    classifier = model if isinstance(model, Classifier) else load(model, device="cpu")
    if format == "web":
        contents = build_web_page(classifier, offline=offline, int8=int8)
    else:
        contents = build_onnx_model(classifier, int8=int8, unfamiliarity=unfamiliarity)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, contents)
    return path
