"""Translates the masks of softmax attention into a padding mask and a causal flag, or raises."""

import torch
from torch import Tensor

from lookthem.ops.torch_internals import assert_on_device, is_eager_call

# Additive masks use -inf, the dtype's minimum, -1e9 or -1e4. Softmax gives each a weight of 0.
_MAX_MASKED_VALUE = -1e3


def check_all(condition: Tensor, message: str) -> None:
    """Raise unless every element is True. A compiled graph raises when it runs."""
    if not is_eager_call(condition):
        assert_on_device(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


def to_boolean_mask(name: str, mask: Tensor, *, true_is_masked: bool) -> Tensor:
    """True where a boolean or additive `mask` allows attention."""
    if mask.dtype == torch.bool:
        return ~mask if true_is_masked else mask
    if not mask.is_floating_point():
        raise ValueError(f"{name} must have a boolean or floating-point dtype, got {mask.dtype}")
    if mask.requires_grad:  # A learned bias can start at 0, and would then never change.
        raise ValueError(
            f"{name} must not require gradients: log-ratio attention has no logits to add a "
            "learned bias to"
        )
    is_allowed = mask == 0
    check_all(
        is_allowed | (mask <= _MAX_MASKED_VALUE),
        f"a floating-point {name} must contain only 0 and -inf: log-ratio attention has no logits "
        "to add a bias to",
    )
    return is_allowed


def detect_causal_mask(is_allowed: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """Whether boolean [..., N or 1, N] `is_allowed` is causal. Any other pattern must allow all.

    The rows and columns of padding, where [B, N] `mask` is False, are ignored. With a `mask`,
    `is_allowed` is [B, heads, ...]. `is_causal` is the caller's hint, which is verified.
    """
    index = torch.arange(is_allowed.shape[-1], device=is_allowed.device)
    matches_causal, matches_full = is_allowed == (index <= index[:, None]), is_allowed
    if mask is not None:
        is_padding = ~(mask[:, None, :, None] & mask[:, None, None, :])
        matches_causal, matches_full = matches_causal | is_padding, matches_full | is_padding
    if is_causal:
        check_all(matches_causal, "is_causal is True, but attn_mask is not the causal mask")
        return True
    if matches_causal.all():
        return True
    check_all(
        matches_full,
        "attn_mask must be the causal mask or allow every pair of tokens: log-ratio attention "
        "supports causality and padding, and no other pattern",
    )
    return False
