"""Resolving MODEL (a path, a published model's name or `hf-hub:ID`) to a local directory."""

import os
from pathlib import Path

from lookthem.checkpoint.config import CONFIG_FILE, HUB_PREFIX, WEIGHTS_FILE
from lookthem.utils.errors import LookThemError

ModelSource = str | os.PathLike[str]


def list_published_models() -> dict[str, Path]:
    """The models that install with the package, by name."""
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "pretrained", package.parents[1] / "pretrained"
    root = in_wheel if in_wheel.is_dir() else in_checkout
    return {file.parent.name: file.parent for file in sorted(root.glob(f"*/{CONFIG_FILE}"))}


def resolve_model_directory(model: ModelSource, *, allow_timm: bool = False) -> Path:
    """Return the directory of `model`. Only a string that starts with `hf-hub:` is downloaded."""
    if isinstance(model, str) and model.startswith(HUB_PREFIX):
        from lookthem.checkpoint.hub import download_model

        return download_model(model.removeprefix(HUB_PREFIX), allow_timm=allow_timm)
    path, published = Path(os.path.expanduser(model)), list_published_models()
    if any(os.path.lexists(path / name) for name in (CONFIG_FILE, WEIGHTS_FILE)):
        return path
    if path.name in (CONFIG_FILE, WEIGHTS_FILE) and os.path.isfile(path):
        return path.parent
    if isinstance(model, str) and model in published:
        return published[model]
    try:
        os.listdir(path)
        reason = f"it has no {CONFIG_FILE}"
    except OSError as error:
        reason = str(error.strerror).lower()
    raise LookThemError(
        f"{model} is not a model: {reason}. Pass a directory that training wrote, a published "
        f"model ({', '.join(published)}), or {HUB_PREFIX}OWNER/NAME for the Hugging Face Hub."
    )
