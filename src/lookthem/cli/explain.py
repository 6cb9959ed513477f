"""`lookthem explain`."""

from pathlib import Path
from typing import TYPE_CHECKING

from lookthem.cli.printing import escape_for_terminal

if TYPE_CHECKING:
    from lookthem.inference.explanation import Explanation


def main(
    model: str,
    path: Path,
    /,
    out: Path | None = None,
    overwrite: bool = False,
    device: str = "auto",
) -> None:
    """Draw the image regions that determine a prediction.

    Args:
        model: A model directory, a published model's name, or hf-hub:OWNER/NAME.
        path: An image file, or a directory to search recursively.
        out: The output file, by default NAME-explained.png. For a directory of images, the output
            directory, by default explanations.
        overwrite: Replace output files that exist.
        device: auto, cpu, cuda, cuda:1, mps and so on.
    """
    from lookthem.inference.classifier import load
    from lookthem.inference.explanation import FIGURE_SUFFIX, explain, explain_directory
    from lookthem.utils.resources import limit_threads

    classifier = load(model, device=device)
    with limit_threads():
        if path.is_dir():
            out = out or Path("explanations")
            for result in explain_directory(classifier, path, out, overwrite=overwrite):
                _print_result(*result)
        else:
            out = out or Path(path.stem + FIGURE_SUFFIX)
            explanation = explain(classifier, path)
            explanation.save(out, overwrite=overwrite)
            _print_result(explanation, out)


def _print_result(explanation: "Explanation", output: Path) -> None:
    label, path = escape_for_terminal(explanation.label), escape_for_terminal(str(output))
    print(f"{label} ({explanation.probability:.1%}). Wrote {path}")
