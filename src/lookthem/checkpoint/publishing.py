"""Publishing a model on the Hugging Face Hub."""

import html
import logging
import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    metadata_load,
)

from lookthem.checkpoint.config import (
    CARD_FILE,
    CONFIG_FILE,
    HUB_PREFIX,
    STATISTICS_FILE,
    WEIGHTS_FILE,
    ModelConfig,
)
from lookthem.checkpoint.hub import wrap_hub_errors
from lookthem.checkpoint.sources import ModelSource, resolve_model_directory
from lookthem.checkpoint.statistics import read_statistics
from lookthem.checkpoint.storage import read_model
from lookthem.models.backbone import Backbone
from lookthem.utils.errors import LookThemError, format_truncated_list
from lookthem.utils.subprocesses import protect_child_processes

logger = logging.getLogger("lookthem")


@protect_child_processes()
def publish(
    model: ModelSource,
    repo_id: str,
    *,
    card: str | os.PathLike[str] | None = None,
    private: bool = True,
    overwrite: bool = False,
    token: str | None = None,
) -> str:
    """Upload a model's config, weights, statistics and card in one commit, and return its URL.

    `card` defaults to the directory's README.md if that is a lookthem model card, and otherwise
    one is generated. No other file is sent: a run's files contain images and file names.
    """
    directory = resolve_model_directory(model)
    network, config = read_model(directory)
    has_statistics = read_statistics(directory, network) is not None
    card = card or _find_model_card(directory)
    card_contents = Path(card).read_bytes() if card else None
    api = HfApi(token=token)
    with wrap_hub_errors(f"could not publish to {repo_id}"):
        url = api.create_repo(repo_id.removeprefix(HUB_PREFIX), private=private, exist_ok=True)
        existing = api.model_info(url.repo_id)  # An existing repository keeps its visibility.
        if private != bool(existing.private):
            visibility, option = ("public", "with") if private else ("private", "without")
            raise LookThemError(
                f"{url.repo_id} already exists and is {visibility}, so nothing was sent. Change "
                f"the name or its visibility, or publish {option} --public (private=False)."
            )
        files: dict[str, Path | bytes] = {
            CONFIG_FILE: directory / CONFIG_FILE,
            WEIGHTS_FILE: directory / WEIGHTS_FILE,
            CARD_FILE: card_contents or _render_model_card(config, url.repo_id).encode(),
        }
        if has_statistics:
            files[STATISTICS_FILE] = directory / STATISTICS_FILE
        existing_names = {file.rfilename for file in existing.siblings or ()}
        conflicts = sorted({*files, STATISTICS_FILE} & existing_names)
        if conflicts and not overwrite:
            raise LookThemError(
                f"{url.repo_id} already has {', '.join(conflicts)}. "
                "Choose another name, or ask to replace them (--overwrite, or overwrite=True)."
            )
        logger.info("The model card is %s.", card or "generated")
        additions = [CommitOperationAdd(name, source) for name, source in files.items()]
        deletions = [CommitOperationDelete(name) for name in conflicts if name not in files]
        operations: list[CommitOperation] = [*additions, *deletions]
        api.create_commit(url.repo_id, operations, commit_message="Upload a lookthem model")
    return str(url)


def _find_model_card(directory: Path) -> Path | None:
    """Return the README.md only if its YAML metadata marks it as a lookthem model card."""
    if not (path := directory / CARD_FILE).is_file():
        return None
    with suppress(Exception):  # Not UTF-8, or invalid YAML: not a model card.
        if (metadata_load(path) or {}).get("library_name") == "lookthem":
            return path
    logger.warning(
        "%s is not uploaded: its metadata lacks `library_name: lookthem`. "
        "If it is the model card, pass it as --card (card=).",
        path,
    )
    return None


def _render_model_card(config: ModelConfig, repo_id: str) -> str:
    height, width, channels = config.preprocessing.shape
    # Markdown reads nothing inside a one-line HTML block.
    classes = html.escape(" ".join(format_truncated_list(config.classes).split()))
    architecture = config.architecture
    if isinstance(architecture, Backbone):
        origin = f"fine-tuned from timm's `{architecture.name}`, whose licence\napplies"
    else:
        origin = f"of the {architecture.family} family, with the\n`{architecture.mixer}` mixer"
    return f"""---
library_name: lookthem
pipeline_tag: image-classification
tags: [lookthem, image-classification]
---

# {repo_id}

A lookthem image classifier {origin}. It scales an image to {width}x{height} pixels in
{"color" if channels == 3 else "grayscale"}, and chooses one of {len(config.classes)} classes:

<p>{classes}</p>

    lookthem predict {HUB_PREFIX}{repo_id} photo.jpg
"""
