"""Ratio-based attention for PyTorch.

Names load on first use, so that the layers bring in no training code and `--help` no PyTorch.
"""

from importlib import import_module

# `python -m lookthem` runs this file while the working directory is still on `sys.path`, so it
# imports nothing that Python has not loaded already.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from lookthem.checkpoint.publishing import publish as publish
    from lookthem.exporting.export import export as export
    from lookthem.inference.classifier import load as load
    from lookthem.inference.evaluation import evaluate as evaluate
    from lookthem.inference.explanation import explain as explain
    from lookthem.layers import LogRatioAttention as LogRatioAttention
    from lookthem.layers import LookThemAttention as LookThemAttention
    from lookthem.layers import LookThemBlock as LookThemBlock
    from lookthem.layers import LookThemLayer as LookThemLayer
    from lookthem.layers import mixing_map as mixing_map
    from lookthem.layers.replacement import replace_attention as replace_attention
    from lookthem.models.base import LookThem as LookThem
    from lookthem.ops import log_ratio_attention as log_ratio_attention
    from lookthem.ops import ratio_attention as ratio_attention
    from lookthem.training.run import train as train
    from lookthem.utils.errors import LookThemError as LookThemError

_MODULE_NAMES = {
    "LogRatioAttention": "layers",
    "LookThem": "models.base",
    "LookThemAttention": "layers",
    "LookThemBlock": "layers",
    "LookThemError": "utils.errors",
    "LookThemLayer": "layers",
    "evaluate": "inference.evaluation",
    "explain": "inference.explanation",
    "export": "exporting.export",
    "load": "inference.classifier",
    "log_ratio_attention": "ops",
    "mixing_map": "layers",
    "publish": "checkpoint.publishing",
    "ratio_attention": "ops",
    "replace_attention": "layers.replacement",
    "train": "training.run",
}
__all__ = list(_MODULE_NAMES)


def __getattr__(name: str) -> "Any":
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_NAMES})
