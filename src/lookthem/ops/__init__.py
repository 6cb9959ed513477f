"""The operators: for each, a definition in plain PyTorch and its fast backends."""

from lookthem.ops.log_ratio.attention import log_ratio_attention
from lookthem.ops.ratio.attention import ratio_attention

__all__ = ["log_ratio_attention", "ratio_attention"]
