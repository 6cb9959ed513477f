"""A whole run: lock a directory, plan, train or resume, score, and save."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lookthem.checkpoint.storage import read_model
from lookthem.data import DataOptions, open_dataset
from lookthem.models.backbone import Backbone
from lookthem.training.backbone.fine_tuning import FineTuningTrainer
from lookthem.training.backbone.frozen import FrozenBackboneTrainer
from lookthem.training.backbone.recipe import BackboneRecipe
from lookthem.training.config import TrainConfig
from lookthem.training.cuda import configure_cuda
from lookthem.training.locking import lock_run_directory
from lookthem.training.loop import DivergenceError, Trainer
from lookthem.training.outputs import save_outputs
from lookthem.training.plan import Plan, build_plan
from lookthem.training.result import TrainResult
from lookthem.training.run_directory import RunDirectory
from lookthem.training.settings import DEFAULT_SETTINGS, validate_overrides
from lookthem.training.splits import format_fingerprint
from lookthem.training.state import RunState, describe_differences
from lookthem.utils.devices import select_device
from lookthem.utils.distributed import join_process_group
from lookthem.utils.errors import LookThemError, is_out_of_memory
from lookthem.utils.files import get_installed_version
from lookthem.utils.subprocesses import protect_child_processes

logger = logging.getLogger("lookthem")


@protect_child_processes()
def train(data: str | os.PathLike[str] | None = None, **options: Any) -> TrainResult:
    """Train an image classifier on `data`, or on the bundled digits, and save it.

    `options` are the command line's flags: the fields of `lookthem.training.config.TrainConfig`.
    """
    config = TrainConfig(**options)
    validate_overrides(config)
    command = json.loads(json.dumps({"data": data} | asdict(config), default=str))
    flags = {name: command.pop(name) for name in ("overwrite", "resume")}
    with ExitStack() as stack:

        def lock_directory() -> Path:
            locked = lock_run_directory(command, **flags)
            stack.callback(locked.unlock)
            return locked.path

        world = stack.enter_context(join_process_group(select_device(config.device)))
        data_options = {field.name: getattr(config, field.name) for field in fields(DataOptions)}
        dataset = open_dataset(data, **data_options)
        directory = RunDirectory(world.run_on_main(lock_directory))
        logger.info("%s", dataset.format_summary())
        saved = world.run_on_main(directory.read_state) if config.resume else None
        plan = build_plan(dataset, config, saved.record if saved else None)
        main_settings = world.run_on_main(plan.serialize_settings)
        if differences := describe_differences(main_settings, plan.serialize_settings()):
            raise LookThemError(f"The processes of this job disagree: {differences}.")
        if saved and not world.run_on_main(partial(_is_resumable, saved, directory, plan)):
            saved, plan = None, build_plan(dataset, config, None)
        if saved and not saved.tensors:
            logger.info("The run in %s has already finished.", directory.path)
            return TrainResult.from_record(directory.path, saved.record)
        if world.device.type == "cuda":
            stack.enter_context(configure_cuda(world.device, deterministic=config.deterministic))
        with torch.enable_grad(), _annotate_errors(directory):
            trainer = _select_trainer(plan)(plan, world)
            record = {"options": command, "settings": plan.serialize_settings()}
            record["machine"] = _describe_machine(trainer)
            _fit_model(trainer, directory, record, saved)
            save_outputs(trainer, directory, record)
        return TrainResult.from_record(directory.path, record)


def _select_trainer(plan: Plan) -> type[Trainer]:
    if not isinstance(plan.recipe, BackboneRecipe):
        return Trainer
    return FineTuningTrainer if plan.recipe.fine_tune else FrozenBackboneTrainer


def _is_resumable(saved: RunState, directory: RunDirectory, plan: Plan) -> bool:
    current = plan.serialize_settings()
    defaults = {name: value for name, value in DEFAULT_SETTINGS.items() if name in current}
    previous = {"data_format": 1, **defaults, **saved.record["settings"]}
    if plan.options.test and saved.record.get("test data"):  # Only a finished run has it.
        previous["test data"] = saved.record["test data"]
        current["test data"] = format_fingerprint(plan.splits.test)
    if differences := describe_differences(previous, current):
        if plan.options.overwrite and not saved.tensors:
            return False  # The run that replaces this finished one stopped before its first save.
        raise LookThemError(
            f"Cannot resume the run in {directory.path}: {differences}. Repeat the original "
            "command on the original data, or omit --resume."
        )
    if not saved.tensors:
        read_model(directory.path)  # A damaged model must not be reported as the result.
    return True


def _fit_model(
    trainer: Trainer, directory: RunDirectory, record: dict[str, Any], saved: RunState | None
) -> None:
    plan, world, machine = trainer.plan, trainer.world, record["machine"]
    height, width, channels = plan.config.preprocessing.shape
    architecture = plan.config.architecture
    kind = architecture.name if isinstance(architecture, Backbone) else architecture.family
    logger.info(
        f"Using {len(plan.splits.train):,} training and {len(plan.splits.validation or ()):,} "
        f"validation images of {width}x{height}, in {'colour' if channels == 3 else 'greyscale'}.\n"
        f"{plan.mirroring}\n"
        f"Training a {kind} model of "
        f"{sum(p.numel() for p in trainer.model.parameters()):,} parameters into {directory.path}: "
        f"{trainer.describe_schedule()}, on {machine['device']} in "
        f"{machine['precision']}" + (f", over {world.size} processes." if world.size > 1 else ".")
    )
    if saved:
        trainer.restore_state(saved)
        logger.info("Resuming after step %d of %d.", trainer.progress.step, trainer.step_count)
        if differences := describe_differences(saved.record["machine"], machine):
            logger.warning("Rounding will differ from an uninterrupted run's: %s.", differences)
    elif world.size > 1:  # Different processors may have rounded the initial weights differently.
        trainer.restore_state(world.run_on_main(trainer.copy_state))
    world.run_on_main(lambda: directory.clear_staging(keep_state=bool(saved)))
    trainer.fit(lambda state: directory.save_state(RunState(state.tensors, record | state.record)))


def _describe_machine(trainer: Trainer) -> dict[str, Any]:
    """The values that change only a run's rounding."""
    device = trainer.world.device
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": str(trainer.precision).removeprefix("torch."),
        "processes": trainer.world.size,
        "threads": torch.get_num_threads(),
        "lookthem": get_installed_version(),
        "torch": str(torch.__version__),
    }


@contextmanager
def _annotate_errors(directory: RunDirectory) -> Iterator[None]:
    """Add notes to an error on what has been saved, and how to continue."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise LookThemError(
            "Training ran out of memory. Try a smaller --batch-size or --image-size."
        ) from error
    except (KeyboardInterrupt, OSError, LookThemError) as error:
        if has_state := directory.state_path.exists():
            error.add_note(f"The last valid state is saved in {directory.path}.")
        if isinstance(error, OSError):
            error.add_note("Fix that error, then repeat the command with --resume.")
        elif has_state and not isinstance(error, DivergenceError):
            error.add_note("To continue, repeat the command with --resume.")
        raise
