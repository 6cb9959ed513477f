"""Mixed precision."""

import torch


def select_precision(name: str, device: torch.device) -> torch.dtype:
    """The dtype called `name` or, for "auto", the fastest that `device` supports."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda" and (major := torch.cuda.get_device_capability(device)[0]) >= 7:
        return torch.bfloat16 if major >= 8 else torch.float16
    if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16"):  # AMX has it too.
        return torch.bfloat16 if torch.backends.mkldnn.is_available() else torch.float32
    return torch.float32


def enable_autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    """Autocast without its cache of converted weights, which would outlive a CUDA graph capture."""
    dtype = None if precision == torch.float32 else precision
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
