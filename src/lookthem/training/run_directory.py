"""A run's output directory. Files are staged in a subdirectory until the model is complete."""

import csv
import io
import itertools
import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from lookthem.checkpoint.config import CARD_FILE, CONFIG_FILE, STATISTICS_FILE, WEIGHTS_FILE
from lookthem.checkpoint.training_images import TRAINING_IMAGES_FILE
from lookthem.training.state import RunState
from lookthem.utils.files import write_atomically

logger = logging.getLogger("lookthem")

RUN_FILE, METRICS_FILE, REPORT_FILE = "run.json", "metrics.csv", "report.html"
METRIC_NAMES = ("accuracy", "mean_class_accuracy", "loss", "count")
_OUTPUT_FILES = (
    REPORT_FILE,
    METRICS_FILE,
    TRAINING_IMAGES_FILE,
    STATISTICS_FILE,
    WEIGHTS_FILE,
    CONFIG_FILE,
    RUN_FILE,
)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging_path = path / ".unfinished"
        self.state_path = self.staging_path / "state.safetensors"
        self._lock = filelock.FileLock(path / ".lock", blocking=False)
        self._is_new = not path.exists()

    def try_lock(self) -> bool:
        """Whether the lock was acquired. The operating system releases a killed run's lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        with suppress(filelock.Timeout):
            self._lock.acquire()
        return self._lock.is_locked

    def unlock(self) -> None:
        """Release the lock, and remove the directory if this run created it and saved nothing."""
        if not self.state_path.exists():
            shutil.rmtree(self.staging_path, ignore_errors=True)
        with suppress(OSError):
            Path(self._lock.lock_file).unlink()
        self._lock.release()
        if self._is_new:
            with suppress(OSError):
                self.path.rmdir()

    def list_outputs(self) -> list[str]:
        """The existing files that finishing a run would replace."""
        return [name for name in _OUTPUT_FILES if (self.path / name).exists()]

    def read_state(self) -> RunState | None:
        """The unfinished run's state, or else the finished run's."""
        return RunState.read(self.state_path) if self.state_path.exists() else self.read_finished()

    def read_finished(self) -> RunState | None:
        with suppress(FileNotFoundError, ValueError, RecursionError):
            record = json.loads((self.path / RUN_FILE).read_bytes())
            if {WEIGHTS_FILE, CONFIG_FILE} <= set(self.list_outputs()) and _is_valid_record(record):
                return RunState({}, record)
        return None

    def clear_staging(self, *, keep_state: bool) -> None:
        self.staging_path.mkdir(exist_ok=True)
        for path in self.staging_path.iterdir():
            if not (path.is_dir() or (keep_state and path == self.state_path)):
                path.unlink()

    def save_state(self, state: RunState) -> None:
        state.write(self.state_path)
        self._write_metrics(state.record["history"])

    def commit_outputs(self, record: dict[str, Any]) -> None:
        """Move the staged files up. Until that is complete, the state stays for `--resume`."""
        self._write_metrics(record["history"])
        write_atomically(self.staging_path / RUN_FILE, f"{json.dumps(record, indent=2)}\n".encode())
        if (card := self.path / CARD_FILE).exists() and WEIGHTS_FILE in self.list_outputs():
            logger.warning("%s is kept. If it describes the old model, update it.", card)
        # So that a crash here cannot pair new weights with old class names, or with old scores.
        for name in (RUN_FILE, REPORT_FILE, CONFIG_FILE):
            (self.path / name).unlink(missing_ok=True)
        for name in _OUTPUT_FILES:
            if (self.staging_path / name).exists():
                (self.staging_path / name).replace(self.path / name)
        shutil.rmtree(self.staging_path)

    def _write_metrics(self, history: list[dict[str, Any]]) -> None:
        if history:
            table = csv.DictWriter(text := io.StringIO(), list(history[0]), lineterminator="\n")
            table.writeheader()
            table.writerows(history)
            write_atomically(self.staging_path / METRICS_FILE, text.getvalue().encode())


def _is_valid_record(record: Any) -> bool:
    match record:
        case {"options": {}, "settings": {}, "scores": {**scores}, "history": [*_]} if scores:
            return all(
                isinstance(score, dict) and isinstance(score.get(metric), int | float)
                for score, metric in itertools.product(scores.values(), METRIC_NAMES)
            )
    return False
