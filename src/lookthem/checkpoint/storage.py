"""Writing a model directory, and reading one back strictly."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lookthem.checkpoint.config import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    ModelConfig,
    read_config,
    wrap_read_errors,
)
from lookthem.checkpoint.sources import ModelSource, resolve_model_directory
from lookthem.checkpoint.tensors import read_tensors, write_tensors
from lookthem.models.backbone import Backbone
from lookthem.utils.errors import LookThemError, format_truncated_list
from lookthem.utils.files import write_atomically

# Smaller tensors (norms, biases, the output layer of a ratio's MLP) are cheap to keep exact.
_MIN_HALF_ELEMENTS = 2048


class _SkipInitialization(TorchFunctionMode):
    """Drawing or scaling values on the meta device imports SymPy, which takes half a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        if func is Tensor.mul and args[0].is_meta and isinstance(args[1], float):
            return args[0]
        return (torch.empty if func is torch.randn else func)(*args, **kwargs)


def save_model(
    directory: Path, model: nn.Module, config: ModelConfig, *, half: bool = False
) -> None:
    """Write `model` into `directory`. With `half`, its large tensors are stored as float16."""
    weights = {
        name: _convert_for_storage(tensor, half) for name, tensor in model.state_dict().items()
    }
    if error := _validate_state_dict(weights, config):
        raise LookThemError(f"the model was not saved to {directory}: {error}")
    directory.mkdir(parents=True, exist_ok=True)
    write_tensors(directory / WEIGHTS_FILE, weights)
    write_config(directory, config)


def write_config(directory: Path, config: ModelConfig) -> None:
    write_atomically(
        directory / CONFIG_FILE, json.dumps(config.to_json(), indent=2).encode() + b"\n"
    )


def read_model(source: ModelSource) -> tuple[nn.Module, ModelConfig]:
    """The network (float32, on the CPU, in eval mode) and the config that `source` holds."""
    directory = resolve_model_directory(source)
    config = read_config(directory / CONFIG_FILE)
    with wrap_read_errors(directory / WEIGHTS_FILE):
        weights, _ = read_tensors(directory / WEIGHTS_FILE)
    if error := _validate_state_dict(weights, config):
        raise LookThemError(f"the model in {directory} is damaged: {error}")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = config.build_model().float()
    model.load_state_dict(weights)
    return model.eval(), config


def _convert_for_storage(tensor: Tensor, half: bool) -> Tensor:
    tensor = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    if not tensor.is_floating_point():
        return tensor
    is_large = tensor.ndim > 1 and tensor.numel() >= _MIN_HALF_ELEMENTS
    use_half = half and is_large and tensor.abs().max() <= torch.finfo(torch.float16).max
    return tensor.half() if use_half else tensor.float()


def _validate_state_dict(weights: dict[str, Tensor], config: ModelConfig) -> str | None:
    """Describe the first mismatch between `weights` and `config`, without allocating a network."""
    if isinstance(config.architecture, Backbone):
        config.architecture.import_timm()  # Its absence is not damage to the model.
    try:
        with torch.device("meta"), _SkipInitialization():
            expected = config.build_model().state_dict()
    except (ValueError, RuntimeError, LookThemError) as error:
        return f"{CONFIG_FILE} describes no valid network ({error})"
    for kind, names in (
        ("missing", expected.keys() - weights.keys()),
        ("unexpected", weights.keys() - expected.keys()),
    ):
        if names:
            return f"{kind} weights {format_truncated_list(sorted(names))}"
    for name, tensor in weights.items():
        if tensor.shape != expected[name].shape:
            return f"{name} has shape {list(tensor.shape)}, expected {list(expected[name].shape)}"
        if tensor.is_floating_point() != expected[name].is_floating_point():
            return f"{name} has the wrong dtype, {tensor.dtype}"
        if not tensor.float().isfinite().all():
            return f"{name} contains NaN or infinity"
    return None
