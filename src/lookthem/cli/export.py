"""`lookthem export`."""

from pathlib import Path
from typing import Literal

from lookthem.cli.printing import escape_for_terminal


def main(
    model: str,
    /,
    format: Literal["onnx", "web"] = "onnx",
    out: Path | None = None,
    offline: bool = False,
    int8: bool = False,
    unfamiliarity: bool = False,
    overwrite: bool = False,
) -> None:
    """Write a model as an ONNX file or a web page.

    The file is written only if its probabilities in onnxruntime match those of `predict`.

    Args:
        model: A model directory, a published model's name, or hf-hub:OWNER/NAME.
        format: What to write.
        out: The file to write, or for a page also a directory. model.onnx or web/ if left out.
        offline: Put the runtime inside the page, in place of loading it from a CDN. Needs npm.
        int8: Store large weights in 8 bits, for a smaller file.
        unfamiliarity: Give the ONNX file a second output, which is above 1 for an image that is
            unlike the training images. A web page always flags such images.
        overwrite: Replace the file if it exists.
    """
    from lookthem.exporting.export import export

    out = out or Path("web" if format == "web" else "model.onnx")
    path = export(
        model,
        out,
        format=format,
        offline=offline,
        int8=int8,
        unfamiliarity=unfamiliarity,
        overwrite=overwrite,
    )
    print(f"Wrote {escape_for_terminal(str(path))} ({path.stat().st_size / 1e6:.1f} MB)")
