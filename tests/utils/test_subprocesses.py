"""No process may import a module from the working directory, which is often a data set."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

import lookthem
from lookthem.utils.subprocesses import protect_child_processes, protect_worker_processes

SOURCE_ROOT = str(Path(lookthem.__file__).parents[1])
MODULES = ("multiprocessing", "joblib", "numpy", "random", "signal", "tyro")
START_RESOURCE_TRACKER = """
from contextlib import nullcontext
from multiprocessing import resource_tracker
from lookthem.utils.subprocesses import protect_child_processes
with {}():
    resource_tracker.ensure_running()
"""


@pytest.fixture
def list_imported_modules(tmp_path):
    """Run Python in a data set with modules in it, and list those that any process imported."""
    data = tmp_path / "data"
    for label in "01":
        (data / label).mkdir(parents=True)
        Image.new("L", (8, 8), 200 * int(label)).save(data / label / "image.png")
    for module in MODULES:
        (data / f"{module}.py").write_text(f"open('{module}.imported', 'w').close()")

    def run_python(*arguments, script=None):
        if script:
            (path := tmp_path / "script.py").write_text(
                f"import sys; sys.path.insert(1, {SOURCE_ROOT!r})\n{script}"
            )
            arguments = (*arguments, path)
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONSAFEPATH"}
        # Helper processes inherit the pipes, so this also waits for them.
        process = subprocess.run(
            [sys.executable, *arguments], cwd=data, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return [path.stem for path in data.glob("*.imported")]

    return run_python


@pytest.mark.skipif(os.name != "posix", reason="Windows has no resource tracker")
@pytest.mark.parametrize("flags", [[], ["-E"]], ids=str)
@pytest.mark.parametrize(
    ("context", "is_safe"), [("protect_child_processes", True), ("nullcontext", False)]
)
def test_the_resource_tracker_is_protected(list_imported_modules, flags, context, is_safe):
    imported = list_imported_modules(*flags, script=START_RESOURCE_TRACKER.format(context))
    assert (imported == []) == is_safe


def test_python_m_imports_nothing_from_the_data(list_imported_modules):
    assert list_imported_modules("-m", "lookthem", "eval", "mnist", ".") == []


def test_a_library_call_imports_nothing_from_the_data(list_imported_modules):
    script = "import lookthem; lookthem.train('.', steps=1, mixer='none', report=False)"
    assert list_imported_modules(script=script) == []


@pytest.mark.parametrize("value", [None, ""])
def test_overlapping_contexts_restore_the_environment(monkeypatch, value):
    monkeypatch.setenv("PYTHONSAFEPATH", "")
    if value is None:
        monkeypatch.delenv("PYTHONSAFEPATH")
    first, second = protect_child_processes(), protect_child_processes()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert os.environ["PYTHONSAFEPATH"] == "1"
    assert os.environ.get("PYTHONSAFEPATH") == value


def test_workers_get_a_path_without_the_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", path := ["", str(tmp_path), ".", SOURCE_ROOT])
    with protect_worker_processes():
        assert sys.path == [SOURCE_ROOT]
    assert sys.path is path


def test_overlapping_threads_restore_the_path():
    original, has_entered, may_exit = sys.path, threading.Event(), threading.Event()

    def hold_context():
        with protect_worker_processes():
            has_entered.set()
            may_exit.wait()

    with protect_worker_processes():
        (thread := threading.Thread(target=hold_context)).start()
        has_entered.wait(timeout=0.2)
    may_exit.set()
    thread.join()
    assert sys.path is original
