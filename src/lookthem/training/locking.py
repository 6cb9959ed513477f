"""Selects and locks the directory that a run writes to, without putting its contents at risk."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

from lookthem.checkpoint.config import WEIGHTS_FILE
from lookthem.training.run_directory import RUN_FILE, RunDirectory
from lookthem.training.state import describe_differences
from lookthem.utils.errors import LookThemError


def lock_run_directory(options: dict[str, Any], *, overwrite: bool, resume: bool) -> RunDirectory:
    """Lock `out`, else the run to resume, else the first free one of runs/NAME, runs/NAME-2..."""
    if options["out"] is not None:
        return _lock_path(Path(os.path.expanduser(options["out"])), overwrite, resume)
    stem = "digits" if options["data"] is None else Path(os.path.abspath(options["data"])).stem
    name = re.sub(r"\W+", "-", stem.removesuffix(".tar")).strip("-") or "data"
    if resume and (path := _find_run_to_resume(name, options)):
        return _lock_path(path, overwrite, resume)
    if overwrite:
        _check_same_data(RunDirectory(Path("runs", name)), options["data"])
        return _lock_path(Path("runs", name), overwrite, resume)
    for number in itertools.count(1):
        directory = RunDirectory(Path("runs", name if number == 1 else f"{name}-{number}"))
        if not directory.path.is_file() and directory.try_lock():
            if not directory.list_outputs() and not directory.state_path.exists():
                break
            directory.unlock()
    return directory


def _lock_path(path: Path, overwrite: bool, resume: bool) -> RunDirectory:
    if path.is_file():
        raise LookThemError(f"{path} is a file, and --out must be a directory.")
    directory = RunDirectory(path)
    if not directory.try_lock():
        raise LookThemError(f"Another run is training in {path}. Wait for it, or change --out.")
    try:
        if overwrite or (resume and directory.read_state()):
            return directory
        if directory.state_path.exists():
            raise LookThemError(
                f"{path} contains an unfinished run. Add --resume to continue it or --overwrite to "
                "start again, or change --out."
            )
        if outputs := directory.list_outputs():
            contents = "a model" if WEIGHTS_FILE in outputs else ", ".join(outputs)
            if resume and RUN_FILE in outputs:
                contents += f", and its {RUN_FILE} is damaged or another program's"
            raise LookThemError(
                f"{path} already contains {contents}. Add --overwrite to replace it, or change "
                "--out."
            )
    except BaseException:
        directory.unlock()
        raise
    return directory


def _check_same_data(directory: RunDirectory, data: str | None) -> None:
    """Data sets such as cats/train and dogs/train have the same default directory."""
    try:
        saved = directory.read_finished() or directory.read_state()
    except (LookThemError, OSError):  # Damage is one reason to overwrite a run.
        return
    saved_data = saved.record["options"].get("data") if saved else data
    if os.path.realpath(str(saved_data)) != os.path.realpath(str(data)):
        raise LookThemError(
            f"{directory.path} contains a run on other data, {saved_data or 'the bundled digits'}. "
            f"To replace it, add --out {directory.path}. To keep it, omit --overwrite."
        )


def _find_run_to_resume(name: str, options: dict[str, Any]) -> Path | None:
    """The latest run with these options, or else the latest unfinished one."""
    pattern = re.compile(rf"{re.escape(name)}(?:-(\d+))?")
    candidates, errors = [], []
    for path in Path("runs").glob("*/"):
        try:
            match = pattern.fullmatch(path.name)
            if match and (saved := RunDirectory(path).read_state()):
                is_match = not describe_differences(saved.record.get("options", {}), options)
                if is_match or saved.tensors:
                    candidates.append((is_match, bool(saved.tensors), int(match[1] or 1), path))
        except LookThemError as error:
            errors.append(error)
    if errors and not any(is_match for is_match, *_ in candidates):  # The damaged run may match.
        raise errors[0]
    return max(candidates)[-1] if candidates else None
