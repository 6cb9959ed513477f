"""Line charts, as SVG coordinates for the report's template."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lookthem.inference.metrics import Evaluation

Row = Mapping[str, Any]
Lines = Mapping[str, Sequence[tuple[float, float]]]

_X_RANGE, _Y_RANGE = (66, 495), (250, 30)  # The ends of the axes, in SVG coordinates.


def build_learning_curves(history: Sequence[Row]) -> list[Row]:
    """A chart of the loss and one of the accuracy, where `history` has finite values for them."""
    charts = []
    for metric, title, scale in (("loss", "Cross-entropy", 1), ("accuracy", "Accuracy, %", 100)):
        lines = {}
        for name, key in (("training", f"train_{metric}"), ("validation", f"val_{metric}")):
            rows = [row for row in history if row.get(key) is not None and math.isfinite(row[key])]
            if rows:
                lines[name] = [(row["epoch"], row[key] * scale) for row in rows]
        if lines:
            charts.append(_build_chart(title, "epoch", lines))
    return charts


def build_calibration_chart(evaluation: Evaluation) -> Row:
    points = [(100 * b.confidence, 100 * b.accuracy) for b in evaluation.compute_calibration()]
    lines: Lines = {"ideal": [(0, 0), (100, 100)], "model": points}
    return _build_chart("Accuracy, %", "confidence, %", lines)


def _build_chart(title: str, x_label: str, lines: Lines) -> Row:
    xs, ys = zip(*(point for line in lines.values() for point in line), strict=True)
    x_ticks, y_ticks = _compute_ticks(0, max(xs), 1), _compute_ticks(min(ys), max(ys), 0.01)

    def to_svg(x: float, y: float) -> tuple[float, float]:
        return (
            round(float(np.interp(x, (x_ticks[0], x_ticks[-1]), _X_RANGE)), 1),
            round(float(np.interp(y, (y_ticks[0], y_ticks[-1]), _Y_RANGE)), 1),
        )

    return {
        "title": title,
        "x_label": x_label,
        "x_ticks": [(to_svg(x, 0)[0], f"{x:g}") for x in x_ticks],
        "y_ticks": [(to_svg(0, y)[1], f"{y:g}") for y in y_ticks],
        "lines": {name: [to_svg(*point) for point in line] for name, line in lines.items()},
    }


def _compute_ticks(low: float, high: float, min_step: float) -> list[float]:
    """Two or more round numbers that span `low` to `high`."""
    min_step = max((high - low) / 6, min_step)
    power = 10 ** math.floor(math.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step)
    last = math.ceil(high / step)
    return [i * step for i in range(min(math.floor(low / step), last - 1), last + 1)]
