"""Compare token mixers at equal training time, over three seeds, with equal tuning for each.

    python -m benchmarks.evidence --text FILE [--cifar10 LOCAL_COPY] [--mnist LOCAL_COPY]

It times each mixer's training step, and trains for the steps that fit the task's time budget.
Each finished run is a line of OUT/runs.jsonl, and the same command resumes.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.evidence.runs import Experiment, configure_worker, measure_step_time, train_mixer
from benchmarks.evidence.summary import format_table, plot_results
from benchmarks.evidence.tasks import TASKS
from lookthem.utils.devices import select_device

SETTINGS_FILE = "settings.json"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/evidence"), help="the directory of the records")
    add("--text", help="a text file of several megabytes, for the text task")
    add("--cifar10", default="cifar10", help="a local copy")
    add("--mnist", default="mnist", help="a local copy")
    add("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    add("--device", default="auto", help="cpu or cuda")
    add("--size", choices=("large", "small"), help="by default large on a GPU, small on a CPU")
    add("--time-scale", type=float, default=1.0, help="a factor on every time budget")
    add("--workers", type=int, default=1, help="processes that train at a time")
    add("--no-compile", action="store_true", help="leave the peers uncompiled on a GPU")
    add("--summarize", action="store_true", help="only print and plot the records in --out")
    return parser


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return f"One core of {torch.cpu.get_capabilities()['cpu_name']}, torch {torch.__version__}"


def create_pool(worker_count: int) -> Executor:
    if worker_count == 1:
        return ThreadPoolExecutor(1, initializer=configure_worker)
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), configure_worker)


def run_experiment(args: argparse.Namespace) -> int:
    """Complete every run, and return the number of jobs that failed."""
    device = select_device(args.device)
    if device.type not in ("cpu", "cuda"):
        sys.exit(f"--device must be cpu or cuda, got {device}")
    is_cuda = device.type == "cuda"
    size = args.size or ("large" if is_cuda else "small")
    data = {"text": args.text, "cifar10": args.cifar10, "mnist": args.mnist}
    settings = {"hardware": describe_hardware(device), "size": size, "time_scale": args.time_scale}
    settings, path = settings | data, args.out / SETTINGS_FILE
    if path.exists() and (saved := json.loads(path.read_text())) != settings:
        sys.exit(f"{args.out} has runs with {saved}, not {settings}. Choose another --out.")
    args.out.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, indent=2) + "\n")
    should_compile = is_cuda and not args.no_compile
    experiment = Experiment(args.out, device, size, args.time_scale, should_compile, **data)
    pairs = [(task, mixer) for task in args.tasks for mixer in TASKS[task].task_class.mixers]
    failure_count, pool = 0, create_pool(args.workers)
    try:
        for function in (measure_step_time, train_mixer):  # Nothing trains during the timing.
            jobs = {pair: pool.submit(function, experiment, *pair) for pair in pairs}
            for pair, job in jobs.items():
                if error := job.exception():
                    print(f"{function.__name__}{pair} failed:", file=sys.stderr)
                    sys.excepthook(type(error), error, error.__traceback__)
                    pairs.remove(pair)
                    failure_count += 1
    finally:
        pool.shutdown(cancel_futures=True)
    return failure_count


def main(arguments: list[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(arguments)
    if args.summarize and not (args.out / SETTINGS_FILE).exists():
        parser.error(f"{args.out} has no {SETTINGS_FILE}")
    if not args.summarize and "text" in args.tasks and not Path(args.text or "").is_file():
        parser.error(f"the text task needs --text to be a file, got {args.text}")
    if not (args.time_scale > 0 and args.workers > 0):
        parser.error("--time-scale and --workers must be positive")
    failure_count = 0 if args.summarize else run_experiment(args)
    hardware = json.loads((args.out / SETTINGS_FILE).read_text())["hardware"]
    print(hardware, *filter(None, (format_table(args.out, task) for task in TASKS)), sep="\n\n")
    plot_results(args.out, args.out / "evidence.png", hardware)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
