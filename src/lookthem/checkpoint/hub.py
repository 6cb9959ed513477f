"""Downloading models from the Hugging Face Hub, and reporting its errors."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from lookthem.checkpoint.config import (
    CONFIG_FILE,
    HUB_PREFIX,
    STATISTICS_FILE,
    WEIGHTS_FILE,
    is_timm_config,
    read_config,
    read_json,
)
from lookthem.utils.errors import LookThemError
from lookthem.utils.subprocesses import protect_child_processes

_ERROR_REASONS = {  # The first match applies, so subclasses come first.
    errors.OfflineModeIsEnabled: "offline mode is on (HF_HUB_OFFLINE)",
    errors.GatedRepoError: (
        "the repository is gated. Request access on its Hub page, and log in (`hf auth login`)"
    ),
    errors.RepositoryNotFoundError: (
        "there is no such repository, or it needs you to log in (`hf auth login`)"
    ),
    errors.RevisionNotFoundError: "the repository has no such revision",
    errors.RemoteEntryNotFoundError: f"the repository lacks {CONFIG_FILE} or {WEIGHTS_FILE}",
}


@protect_child_processes()
def download_model(model_id: str, *, allow_timm: bool = False) -> Path:
    """Download the config and weights of `owner/name[@revision]`; return the cache directory."""
    repo_id, _, revision = model_id.partition("@")
    with wrap_hub_errors(f"{HUB_PREFIX}{model_id} is not cached and could not be downloaded"):
        config = Path(hf_hub_download(repo_id, CONFIG_FILE, revision=revision or None))
        if not (allow_timm and is_timm_config(read_json(config))):
            read_config(config)  # Another library's model may have gigabytes of weights.
            with suppress(errors.EntryNotFoundError):  # It is optional.
                hf_hub_download(repo_id, STATISTICS_FILE, revision=config.parent.name)
        # The cache names the directory after the commit, so all files come from the same one.
        return Path(hf_hub_download(repo_id, WEIGHTS_FILE, revision=config.parent.name)).parent


@contextmanager
def wrap_hub_errors(message_prefix: str) -> Iterator[None]:
    """Convert any exception from the Hub client into a `LookThemError`."""
    try:
        yield
    except LookThemError:
        raise
    except Exception as error:  # The client also raises its HTTP library's errors.
        # A cache miss is only the consequence of a failed request.
        is_cache_miss = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ if is_cache_miss else None) or error
        reasons = (reason for kind, reason in _ERROR_REASONS.items() if isinstance(cause, kind))
        raise LookThemError(f"{message_prefix}: {next(reasons, cause)}") from error
