"""Device selection."""

import logging
import re

import torch

from lookthem.utils.errors import LookThemError

logger = logging.getLogger("lookthem")


def select_device(name: str | torch.device = "auto") -> torch.device:
    """The named device, if it is usable. "auto" is the first usable accelerator, else the CPU."""
    requested = str(name).lower()
    if requested == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    present = [torch.device(accelerator.type, i) for i in range(count) if accelerator]
    if requested == "auto":
        for device in (accelerator, *present) if accelerator else ():
            if _has_kernels(device):
                return device
        if accelerator:
            logger.warning("Using the CPU. %s", _describe_missing_kernels(accelerator))
        return torch.device("cpu")
    names = ["cpu", *map(str, present)]
    if requested not in names and f"{requested}:0" not in names:
        raise LookThemError(f"there is no device {name!s} here; choose auto, {', '.join(names)}")
    if not _has_kernels(device := torch.device(requested)):
        raise LookThemError(_describe_missing_kernels(device))
    return device


def _has_kernels(device: torch.device) -> bool:
    """Whether the installed PyTorch was compiled for `device`."""
    if device.type != "cuda" or not (targets := torch.cuda.get_arch_list()):
        return True
    if torch.version.hip:
        # As in gfx90a:xnack-. A generic target, such as gfx10-3-generic, covers gfx103x.
        name = torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]
        return any(
            target.partition(":")[0] in (name, f"{name[:-2]}-generic")
            or target.startswith(f"{name[:-2]}-{name[-2]}-generic")
            for target in targets
        )
    capability = torch.cuda.get_device_capability(device)
    for kind, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", str(targets)):
        compiled = int(major), int(minor)
        # PTX runs on any later GPU. Binaries and family targets ("f") need the same major version,
        # and architecture-specific targets ("a") the same minor version too.
        matching = 2 if suffix == "a" else 1 if suffix or kind == "sm" else 0
        if capability >= compiled and capability[:matching] == compiled[:matching]:
            return True
    return False


def _describe_missing_kernels(device: torch.device) -> str:
    return (
        f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)}, only "
        f"for {', '.join(torch.cuda.get_arch_list())}. Install a build of torch that supports it."
    )
