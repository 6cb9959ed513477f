"""`lookthem eval`."""

from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from lookthem.cli.printing import escape_for_terminal
from lookthem.utils.data_options import DataOptions
from lookthem.utils.files import check_output_path

if TYPE_CHECKING:
    from lookthem.inference.metrics import Evaluation


def main(
    model: str,
    data: str | None = None,
    /,
    json: bool = False,
    report: Path | None = None,
    overwrite: bool = False,
    include_training: bool = False,
    device: str = "auto",
    *,
    data_options: Annotated[DataOptions, tyro.conf.arg(name="")],
) -> None:
    """Score a model on labelled images.

    This scores DATA's test split, else its validation split, else all of it except the model's
    training images.

    Args:
        model: A model directory, a published model's name, or hf-hub:OWNER/NAME.
        data: Anything that `train` accepts. The bundled digits by default.
        json: Print one JSON object.
        report: Also write an HTML report to this file.
        overwrite: Replace the report if it exists.
        include_training: Score the model's training images too.
        device: auto, cpu, cuda, cuda:1, mps and so on.
    """
    from lookthem.inference.evaluation import evaluate
    from lookthem.report.writing import write_report
    from lookthem.utils.distributed import is_main_process

    if report:
        check_output_path(report, overwrite)
    result = evaluate(
        model, data, device=device, include_training=include_training, **asdict(data_options)
    )
    if not is_main_process():
        return
    print(dumps(result.to_json()) if json else _format_summary(result))
    if report:
        report.parent.mkdir(parents=True, exist_ok=True)
        names = (Path(name).resolve().name for name in (model, data or "the bundled digits"))
        write_report(report, result, title=" on ".join(names), split="scored")


def _format_summary(result: "Evaluation") -> str:
    """The totals come last, where they stay on the screen however many classes there are."""
    from lookthem.inference.metrics import format_accuracy

    lines = ["Accuracy by class:"]
    for name, score in result.by_class.items():
        lines.append(f"  {score.accuracy:7.2%} of {score.count:<6,} {escape_for_terminal(name)}")
    if confusions := result.confusions():
        lines.append("\nMost frequent confusions:")
    for label, predicted, count in confusions:
        label, predicted = escape_for_terminal(label), escape_for_terminal(predicted)
        lines.append(f"  {count:7,}  {label} predicted as {predicted}")
    lines.append("")
    if result.skipped:
        lines.append(f"Skipped {result.skipped:,} files that are unreadable or of unknown classes.")
    if result.excluded_training_count:
        lines.append(f"Excluded {result.excluded_training_count:,} training images.")
    if result.duplicate_count:
        lines.append(f"{result.duplicate_count:,} of {result.count:,} images are training images.")
    lines.append(f"Accuracy: {format_accuracy(result.accuracy, result.count)}")
    if unseen := result.without_training_images:
        lines.append(f"Without training images: {format_accuracy(unseen.accuracy, unseen.count)}")
    lines.append(f"Mean accuracy by class: {result.mean_class_accuracy:.2%}")
    return "\n".join(lines)
