import json
import math
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch

import lookthem
from lookthem.ops.log_ratio import reference

DIGITS = str(Path(lookthem.__file__).parent / "data/digits")

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2])
    command, peers, runs, tasks = (
        import_module(f"benchmarks.evidence.{name}")
        for name in ("__main__", "peers", "runs", "tasks")
    )

TINY_SIZES = tasks.Sizes(1e-6, 16, 1, 4, 8, 2)


@pytest.fixture(autouse=True)
def _use_tiny_tasks(monkeypatch):
    torch.manual_seed(0)
    for name, definition in tasks.TASKS.items():
        monkeypatch.setitem(tasks.TASKS, name, replace(definition, small=TINY_SIZES))
    monkeypatch.setattr(command, "configure_worker", None)  # It changes the whole process.
    monkeypatch.setattr(runs, "_WINDOW_COUNT", 1)
    monkeypatch.setattr(runs, "_WINDOW_STEPS", 1)
    monkeypatch.setattr(runs, "_WARMUP_STEPS", 1)
    monkeypatch.setattr("lookthem.models.whitening._PATCH_COUNT", 1000)


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(map(str, range(5000))))
    return str(path)


def test_every_task_runs_and_resumes(tmp_path, text_file, capsys):
    names = ["text", "cifar10", "recall-16", "points-64"]
    arguments = ["--out", str(tmp_path), "--device", "cpu", "--tasks", *names, "--text", text_file]
    arguments += ["--cifar10", DIGITS, "--mnist", DIGITS, "--time-scale", "3"]
    assert command.main(arguments) == 0
    output = capsys.readouterr().out
    assert output.count("\n### ") == output.count("| Without tanh") == len(names)
    assert output.count("\n| ") == sum(2 + len(tasks.TASKS[n].task_class.mixers) for n in names)
    assert "nan" not in output.lower()
    assert (tmp_path / "evidence.png").stat().st_size

    path = tmp_path / "runs.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-1]))
    assert command.main(arguments) == 0
    assert path.read_text() == "".join(lines)
    assert capsys.readouterr().out.count('{"task"') == 1
    assert json.loads(lines[-1])["seed"] == 2
    with pytest.raises(SystemExit, match="Choose another --out"):
        command.main([*arguments, "--size", "large"])


def test_the_rate_is_selected_on_the_tuning_split_alone():
    trials = [
        {"rate_scale": scale, "tuning": {"bits": tuning}, "evaluation": {"bits": evaluation}}
        for scale, tuning, evaluation in [(0.5, math.nan, 1), (1, 2, 3), (2, 3, 1)]
    ]
    assert runs.select_rate_scale(trials, "bits") == 1


def test_text_is_held_out_from_the_end_and_in_order(text_file):
    splits = tasks.TextTask(TINY_SIZES, torch.device("cpu"), text_file).splits
    parts = [splits[name] for name in ("train", "evaluation", "tuning")]
    inputs, targets = (bytes(torch.cat(p).flatten().tolist()) for p in zip(*parts, strict=True))
    text = Path(text_file).read_bytes()
    assert text.startswith(inputs) and text[1:].startswith(targets)


def test_a_recall_target_is_the_value_after_its_key():
    task = tasks.RecallTask(TINY_SIZES, torch.device("cpu"), 5)
    for tokens, targets in zip(*(t.tolist() for t in task.splits["evaluation"]), strict=True):
        table = dict(zip(tokens[0:10:2], tokens[1:10:2], strict=True))
        assert [table.pop(key) - task.key_count for key in tokens[10:]] == targets


@pytest.mark.parametrize("mixer", sorted({*tasks.TextTask.mixers, *tasks.RecallTask.mixers}))
def test_a_causal_mixer_reads_no_later_token(mixer):
    module = tasks.Task(TINY_SIZES, torch.device("cpu"))._build_mixer(mixer, causal=True)
    x = torch.randn(2, 150, 16)
    torch.testing.assert_close(module(x)[:, :70], module(x[:, :70]))


@pytest.mark.parametrize("length", [5, 64, 200])
def test_the_chunked_scan_matches_the_recurrence(length):
    (queries, keys), values = torch.randn(2, 2, length, 4), torch.randn(2, length, 3, 5)
    log_decay = -0.05 * torch.rand(2, length, 3)
    state, expected = torch.zeros(2, 3, 5, 4), []
    for i in range(length):
        update = values[:, i, :, :, None] * keys[:, i, None, None]
        state = log_decay[:, i, :, None, None].exp() * state + update
        expected.append((state * queries[:, i, None, None]).sum(3))
    actual = peers.scan_chunks(queries, keys, values, log_decay)
    torch.testing.assert_close(actual, torch.stack(expected, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "grid_size"),
    [({"causal": True}, None), ({"position": "none"}, None), ({"position": "grid"}, (7, 10))],
)
def test_the_control_is_the_reference_with_exp_as_similarity(options, grid_size, monkeypatch):
    monkeypatch.setattr(reference, "compute_similarity", torch.exp)
    control = peers.NoTanhAttention(16, 4, backend="reference", dtype=torch.float64, **options)
    x = 3 * torch.randn(2, 70, 16, dtype=torch.float64)
    expected = lookthem.LogRatioAttention.forward(control, x, grid_size=grid_size)
    torch.testing.assert_close(control(x, grid_size=grid_size), expected)
