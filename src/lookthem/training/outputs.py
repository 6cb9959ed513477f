"""The end of a run: save the model, score it, and write its record and report."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from lookthem.checkpoint.config import ModelConfig
from lookthem.checkpoint.statistics import Statistics, write_statistics
from lookthem.checkpoint.storage import read_model, save_model
from lookthem.checkpoint.training_images import write_training_signatures
from lookthem.inference.classifier import Classifier
from lookthem.inference.metrics import Evaluation
from lookthem.models.backbone import Backbone
from lookthem.report.writing import write_report
from lookthem.training.calibration import calibrate_classifier
from lookthem.training.loop import Trainer
from lookthem.training.run_directory import METRIC_NAMES, REPORT_FILE, RunDirectory
from lookthem.training.splits import format_fingerprint

_MISLABEL_CANDIDATE_COUNT = 64


def save_outputs(trainer: Trainer, directory: RunDirectory, record: dict[str, Any]) -> None:
    """Add the results to `record`, and commit the run's files. Every process must call this."""
    plan, progress, splits = trainer.plan, trainer.progress, trainer.plan.splits
    with trainer.wrap_divergence_errors():
        trainer.config, statistics = _calibrate_model(trainer)
    half = plan.options.half or isinstance(plan.config.architecture, Backbone)

    def save_and_reload() -> dict[str, Tensor]:
        save_model(directory.staging_path, trainer.model, trainer.config, half=half)
        write_training_signatures(directory.staging_path, splits.signatures)
        model, _ = read_model(directory.staging_path)
        write_statistics(directory.staging_path, statistics, model)
        return model.state_dict()

    # The scores are those of the weights as saved.
    trainer.model.load_state_dict(trainer.world.run_on_main(save_and_reload))
    evaluations = {
        name: replace(
            trainer.score_images(images), is_training_image=splits.duplicate_masks.get(name)
        )
        for name, images in (("validation", splits.validation), ("test", splits.test))
        if images
    } or {"training": trainer.score_images(splits.train)}
    record |= {
        "scores": {name: _serialize_scores(result) for name, result in evaluations.items()},
        "skipped": splits.skipped_count,
        "unlabelled": splits.unlabelled_count,
        "test data": format_fingerprint(splits.test),
        "seconds": round(progress.seconds, 2),
        "history": progress.history,
    }
    candidates = _score_mislabel_candidates(trainer) if plan.options.report else None

    def commit_outputs() -> None:
        if plan.options.report:
            split = list(evaluations)[-1]
            details = {
                "skipped files, all splits": splits.skipped_count,
                "unlabelled images": splits.unlabelled_count,
                **record["settings"],
                **record["machine"],
                "classes": len(plan.config.classes),
            }
            write_report(
                directory.staging_path / REPORT_FILE,
                evaluations[split],
                title=directory.path.resolve().name,
                split=split,
                details={key: value for key, value in details.items() if value is not None},
                history=progress.history,
                training=candidates,
            )
        directory.commit_outputs(record)

    trainer.world.run_on_main(commit_outputs)


def _calibrate_model(trainer: Trainer) -> tuple[ModelConfig, Statistics]:
    """Fit to the validation images that do not duplicate training images."""
    config, splits, held_out = trainer.config, trainer.plan.splits, trainer.plan.splits.validation
    mask = splits.duplicate_masks.get("validation", np.zeros(len(held_out or ()), bool))
    temperature, statistics = calibrate_classifier(
        Classifier(trainer.model.eval(), config),
        splits.train,
        held_out or splits.train,
        np.flatnonzero(~mask),
        trainer.world,
        trainer.compute_head_inputs,
    )
    return config if trainer.is_calibrated else replace(config, temperature=temperature), statistics


def _serialize_scores(evaluation: Evaluation) -> dict[str, float]:
    scores = {name: getattr(evaluation, name) for name in METRIC_NAMES}
    if evaluation.duplicate_count:
        scores["duplicate_count"] = evaluation.duplicate_count
    if unseen := evaluation.without_training_images:
        scores["accuracy_without_duplicates"] = unseen.accuracy
    return scores


def _score_mislabel_candidates(trainer: Trainer) -> Evaluation | None:
    """The training images with the highest mean loss, which stays high for a memorised label."""
    sums, counts = np.sum(trainer.world.gather([trainer.image_losses]), axis=0)
    losses = sums / counts.clip(min=1)
    if not losses.any():  # The run resumed after its last step.
        return None
    indices = np.argsort(-losses, kind="stable")[:_MISLABEL_CANDIDATE_COUNT]
    evaluation = trainer.score_training_images(indices)
    return replace(evaluation, losses=losses[indices])
