"""The Markdown tables and the plot of a directory of records."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.evidence.runs import (
    RUNS_FILE,
    SEEDS,
    TIMINGS_FILE,
    TRIAL_COUNT,
    Record,
    read_records,
    select_rate_scale,
)
from benchmarks.evidence.tasks import CONTROL, LOG_RATIO, TASKS

MIXER_LABELS = {
    LOG_RATIO: "Log-ratio",
    CONTROL: "Without tanh, at log-ratio's steps",
    "softmax": "Softmax",
    "softmax-rotary": "Softmax, rotary",
    "softmax-conv": "Softmax with a convolution",
    "softmax-bias": "Softmax, relative bias",
    "mamba-2": "Mamba-2 style",
    "conv": "Convolution",
    "mean": "Mean pooling",
    "none": "None",
    "lookthem": "LookThemAttention",
}
_METRIC_LABELS = {
    "accuracy": "Accuracy, %",
    "bits": "Bits a byte",
    "long_bits": "At 8 times the length",
}
_MIXER_COLORS = {
    LOG_RATIO: "#d55e00",
    "softmax": "#0072b2",
    "softmax-rotary": "#0072b2",
    "softmax-bias": "#56b4e9",
    "mamba-2": "#cc79a7",
    "conv": "#009e73",
    "mean": "#e69f00",
    "none": "#999999",
    "lookthem": "#000000",
}

RunsByBudget = dict[float, list[Record]]


def collect_results(directory: Path, task: str) -> dict[str, RunsByBudget]:
    """Each mixer's runs at its selected rate, for the budgets at which every seed has finished."""
    results, task_class = {}, TASKS[task].task_class
    for mixer in task_class.mixers:
        runs = read_records(directory / RUNS_FILE, task=task, mixer=mixer)
        if len(runs) < TRIAL_COUNT + len(SEEDS) - 1:
            continue
        rate_scale = select_rate_scale(runs[:TRIAL_COUNT], task_class.metric)
        groups = defaultdict(list)
        for run in runs:
            if run["rate_scale"] == rate_scale:
                groups[run["seconds"]].append(run)
        results[mixer] = {s: groups[s] for s in sorted(groups) if len(groups[s]) == len(SEEDS)}
    return results


def _compute_statistics(runs: list[Record], metric: str) -> tuple[float, float]:
    scores = [run["evaluation"][metric] for run in runs]
    return float(np.mean(scores)), float(np.std(scores, ddof=1))


def _format_score(runs: list[Record], metric: str) -> str:
    digits = 1 if metric == "accuracy" else 3
    return " ± ".join(f"{value:.{digits}f}" for value in _compute_statistics(runs, metric))


def format_table(directory: Path, task: str) -> str:
    """The mean and the standard deviation over seeds, or "" if no mixer has finished."""
    if not (results := collect_results(directory, task)):
        return ""
    *shorter_budgets, budget = sorted(set().union(*results.values()))
    main_metric, rows = TASKS[task].task_class.metric, []
    for mixer, groups in results.items():
        run = groups[budget][0]
        (timing,) = read_records(directory / TIMINGS_FILE, task=task, mixer=mixer)
        row = {"Mixer": MIXER_LABELS[mixer]}
        row |= {_METRIC_LABELS[m]: _format_score(groups[budget], m) for m in run["evaluation"]}
        for seconds in reversed(shorter_budgets):
            runs = groups.get(seconds)
            row[f"In {seconds:.3g} s"] = _format_score(runs, main_metric) if runs else ""
        row["Steps"], row["Step, ms"] = f"{run['step_count']:,}", f"{timing['milliseconds']:.2f}"
        row["Parameters"], row["Rate"] = f"{timing['parameter_count']:,}", f"{run['rate_scale']:g}"
        rows.append(row)
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"### {TASKS[task].title}, {budget:.3g} s a run\n\n{table}\n"


def plot_results(directory: Path, path: Path, hardware: str) -> None:
    """Draw a panel for each task that has several budgets. Each point is a complete run."""
    from matplotlib.figure import Figure

    results = {name: collect_results(directory, name) for name in TASKS}
    names = [name for name in TASKS if TASKS[name].time_fractions and results[name]]
    if not names:
        return
    figure = Figure((4.2 * len(names), 4.4), layout="constrained")
    for axis, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        metric = TASKS[name].task_class.metric
        for mixer, groups in results[name].items():
            if mixer != CONTROL:
                means, deviations = np.transpose(
                    [_compute_statistics(runs, metric) for runs in groups.values()]
                )
                style = {"color": _MIXER_COLORS[mixer], "lw": 2.5 if mixer == LOG_RATIO else 1.2}
                label = MIXER_LABELS[mixer]
                axis.errorbar(list(groups), means, deviations, fmt=".-", label=label, **style)
        axis.set(title=TASKS[name].title, xlabel="Training time, s", ylabel=_METRIC_LABELS[metric])
        axis.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2, frameon=False)
        axis.grid(alpha=0.3)
    figure.suptitle(hardware, fontsize="medium")
    figure.savefig(path, dpi=110)
