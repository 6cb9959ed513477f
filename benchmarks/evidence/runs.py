"""Timing a training step, training for a time budget, and the records of both."""

import gc
import json
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from benchmarks.evidence.tasks import CONTROL, LOG_RATIO, TASKS, Task
from lookthem.training.cuda import GraphedFunction
from lookthem.training.precision import enable_autocast, select_precision
from lookthem.utils.allocator import retain_freed_memory

TRIAL_COUNT = 3
SEEDS = (0, 1, 2)
TIMINGS_FILE, RUNS_FILE = "timings.jsonl", "runs.jsonl"
_WARMUP_STEPS, _WINDOW_COUNT, _WINDOW_STEPS = 5, 12, 8

Record = dict[str, Any]


@dataclass(frozen=True)
class Experiment:
    """The options that every run shares. `text`, `cifar10` and `mnist` locate the data."""

    output_directory: Path
    device: torch.device
    size: str
    time_scale: float
    compile: bool
    text: str | None
    cifar10: str
    mnist: str


def read_records(path: Path, **fields: Any) -> list[Record]:
    """The JSON lines of `path` that have the given values."""
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return [record for record in records if fields.items() <= record.items()]


def _append_record(path: Path, record: Record) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")
    print(json.dumps(record), flush=True)


def configure_worker() -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    retain_freed_memory()


@cache
def load_task(experiment: Experiment, name: str) -> Task:
    definition = TASKS[name]
    data = [getattr(experiment, definition.data_option)] if definition.data_option else []
    sizes = getattr(definition, experiment.size)
    torch.manual_seed(max(SEEDS) + 1)  # for the held-out examples that are drawn at random
    return definition.task_class(sizes, experiment.device, *data, *definition.arguments)


class Run:
    """One model in training. On a GPU, each step is the replay of one CUDA graph."""

    def __init__(
        self,
        experiment: Experiment,
        task: Task,
        mixer: str,
        step_count: int,
        seed: int,
        scale: float,
    ) -> None:
        self.task, self.device, self.step_count = task, experiment.device, step_count
        self.precision = select_precision("auto", self.device)
        is_cuda = self.device.type == "cuda"
        if is_cuda:
            gc.collect()  # Freeing an earlier run's graph during a capture would be an error.
        torch.manual_seed(seed)
        self.batches = self._draw_batches()
        self.model = task.build_model(mixer)
        self.is_compiled = experiment.compile and mixer in task.compiled_mixers
        for name, module in self.model.named_modules():
            if self.is_compiled and name.endswith(".mixer"):
                module.compile(dynamic=False)
        dtype = torch.bfloat16 if self.precision == torch.bfloat16 else torch.float32
        rate_scale = scale * task.sizes.rate_scale
        self.optimizers = task.build_optimizers(self.model, rate_scale, step_count, dtype)
        self.step_function = GraphedFunction(self._train_batch) if is_cuda else self._train_batch

    def _draw_batches(self) -> Tensor:
        """[steps, batch size] values of `epoch * example_count + index`."""
        example_count, batch_size = len(self.task.splits["train"][0]), self.task.sizes.batch_size
        total = self.step_count * batch_size
        epochs = [torch.randperm(example_count) + i for i in range(0, total, example_count)]
        return torch.cat(epochs)[:total].view(-1, batch_size).to(self.device)

    def _train_batch(self, batch: Tensor) -> None:
        example_count = len(self.task.splits["train"][0])
        inputs, targets = self.task.build_batch(batch % example_count, batch // example_count)
        self.model.zero_grad()
        with enable_autocast(self.device, self.precision):
            loss = self.task.compute_loss(self.model, inputs, targets)
        loss.backward()
        self.optimizers.step()

    def train(self, steps: range) -> None:
        for step in steps:
            self.optimizers.set_progress(step / self.step_count)
            self.step_function(self.batches[step])

    def read_clock(self) -> float:
        """Seconds of wall time on a GPU, once it is idle, and of process time on a CPU."""
        if self.device.type == "cpu":
            return time.process_time()
        torch.accelerator.synchronize()
        return time.perf_counter()

    @torch.no_grad()
    def compute_scores(self) -> Record:
        self.model.eval()
        with ExitStack() as stack:
            stack.enter_context(enable_autocast(self.device, self.precision))
            if self.is_compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            splits = "tuning", "evaluation"
            return {split: self.task.compute_scores(self.model, split) for split in splits}


def measure_step_time(experiment: Experiment, task_name: str, mixer: str) -> None:
    """Record the time of a whole training step. The workers take turns to measure.

    The fastest window counts, since another worker's warm-up can overlap some of them.
    """
    path, key = experiment.output_directory / TIMINGS_FILE, {"task": task_name, "mixer": mixer}
    if read_records(path, **key):
        return
    step_count = _WARMUP_STEPS + _WINDOW_COUNT * _WINDOW_STEPS
    run = Run(experiment, load_task(experiment, task_name), mixer, step_count, 0, 0.5)
    run.train(range(_WARMUP_STEPS))
    if isinstance(run.step_function, GraphedFunction) and run.step_function.graph is None:
        raise RuntimeError(f"the step of {mixer} on {task_name} could not be captured")
    windows = []
    with FileLock(path.with_suffix(".lock")):
        for first_step in range(_WARMUP_STEPS, step_count, _WINDOW_STEPS):
            start = run.read_clock()
            run.train(range(first_step, first_step + _WINDOW_STEPS))
            windows.append(round(1000 * (run.read_clock() - start) / _WINDOW_STEPS, 4))
    details = {
        "parameter_count": sum(p.numel() for p in run.model.parameters()),
        "is_compiled": run.is_compiled,
    }
    _append_record(path, key | {"milliseconds": min(windows), "windows": windows} | details)


def train_mixer(experiment: Experiment, task_name: str, mixer: str) -> None:
    """Search for a learning rate on the first seed, then train the other runs at the best rate."""
    task, directory = load_task(experiment, task_name), experiment.output_directory
    # The control has no fused kernel, so it gets log-ratio attention's step count.
    timed_mixer = LOG_RATIO if mixer == CONTROL else mixer
    timing = read_records(directory / TIMINGS_FILE, task=task_name, mixer=timed_mixer)[0]
    budget = task.sizes.seconds * experiment.time_scale

    def complete_run(seconds: float, seed: int, rate_scale: float) -> Record:
        key = {"task": task_name, "mixer": mixer, "seconds": round(seconds, 6)}
        key |= {"seed": seed, "rate_scale": rate_scale}
        if records := read_records(directory / RUNS_FILE, **key):
            return records[0]
        step_count = max(1, round(1000 * seconds / timing["milliseconds"]))
        run = Run(experiment, task, mixer, step_count, seed, rate_scale)
        run.train(range(step_count))
        record = key | {"step_count": step_count} | run.compute_scores()
        _append_record(directory / RUNS_FILE, record)
        return record

    trials = [complete_run(budget, SEEDS[0], rate_scale) for rate_scale in (1.0, 2.0)]
    is_rising = select_rate_scale(trials, task.metric) > 1
    trials.append(complete_run(budget, SEEDS[0], 4.0 if is_rising else 0.5))
    rate_scale = select_rate_scale(trials, task.metric)
    for fraction in (1, *(() if mixer == CONTROL else TASKS[task_name].time_fractions)):
        for seed in SEEDS:
            complete_run(fraction * budget, seed, rate_scale)


def select_rate_scale(trials: list[Record], metric: str) -> float:
    """The scale of the trial with the best score on the tuning split. NaN is the worst score."""

    def compute_error(trial: Record) -> float:
        score = trial["tuning"][metric]
        return math.inf if math.isnan(score) else -score if metric == "accuracy" else score

    return min(trials, key=compute_error)["rate_scale"]
