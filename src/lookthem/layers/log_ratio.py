"""The log-ratio attention module."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from lookthem.layers.mixer import AttentionLayer
from lookthem.layers.parameters import assign_parameter
from lookthem.ops.checks import check_heads, check_tokens
from lookthem.ops.log_ratio import reference
from lookthem.ops.log_ratio.attention import LOG_RATIO, check_cu_seqlens
from lookthem.ops.log_ratio.decoding import decode_fused_token, decode_tokens
from lookthem.ops.log_ratio.nodes import State
from lookthem.ops.log_ratio_scores import LOG_RATIO_SCORES
from lookthem.ops.log_ratio_scores.reference import POSITIONS, Position, activate_scores
from lookthem.ops.precision import call_in_full_precision, cast_like_autocast
from lookthem.ops.torch_internals import is_unhooked_module

_FASTEST_RATE, _SLOWEST_RATE, _SLOWEST_GRID_RATE = 3.0, 0.001, 0.1


class LogRatioAttention(AttentionLayer):
    """Multi-head log-ratio attention over [B, N, dim] tokens, in time linear in N.

    One linear map gives each token four scalars per head, with which it selects other tokens by
    content or by distance. Each head mixes its own slice of the channels, and a linear map joins
    the heads. It needs no position embedding.

    Args:
        dim: Channels per token, a multiple of `num_heads`.
        num_heads: The number of heads.
        causal: Whether a token attends to earlier tokens only, in every call.
        position: "sequence", "grid" (images: pass `grid_size`) or "none" (sets).
        backend: As for `log_ratio_attention`.
    """

    operator = LOG_RATIO

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        causal: bool = False,
        position: Position = "sequence",
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(("B", "N", dim), backend)
        check_heads(dim, num_heads)
        if position not in POSITIONS:
            raise ValueError(f"position must be one of {', '.join(POSITIONS)}, got {position!r}")
        self.dim, self.num_heads, self.causal = dim, num_heads, bool(causal)
        self.position = position
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.score_proj = nn.Linear(dim, 4 * num_heads, **factory)
        # Without a bias, padding and tokens that attend to nothing still come out as 0.
        self.out_proj = nn.Linear(dim, dim, bias=False, **factory)
        # These are not part of score_proj's bias, which other libraries' initialisers would zero.
        self.log_rate = nn.Parameter(torch.empty(num_heads, **factory))
        self.shift = nn.Parameter(torch.empty(num_heads, **factory))
        self.reset_positions()

    def reset_parameters(self) -> None:
        self.score_proj.reset_parameters()
        self.out_proj.reset_parameters()
        self.reset_positions()

    def reset_positions(self) -> None:
        """Give each direction a group of heads, at rates that fall geometrically.

        Each head starts out attending one token away in its direction.
        """
        group_count = 1 if self.causal else 4 if self.position == "grid" else 2
        slowest_rate = _SLOWEST_GRID_RATE if self.position == "grid" else _SLOWEST_RATE
        log_rates, shifts = [], []
        for group, heads in enumerate(_split_heads(self.num_heads, group_count)):
            direction = 0 if self.position == "none" else 1 if group % 2 else -1
            for index in range(heads):
                rate = _FASTEST_RATE * (slowest_rate / _FASTEST_RATE) ** (index / max(heads - 1, 1))
                log_rates.append(math.log(rate))
                shifts.append(direction * rate)
        for parameter, values in ((self.log_rate, log_rates), (self.shift, shifts)):
            assign_parameter(parameter, torch.tensor(values, dtype=parameter.dtype, device="cpu"))

    def compute_coefficients(self, x: Tensor) -> Tensor:
        if parameters := self._get_fusable_parameters():
            return LOG_RATIO_SCORES(self.get_platform(), x, *parameters, self.position)
        scores = call_in_full_precision(self.score_proj, x)
        return activate_scores(scores, self.log_rate, self.shift, self.position)

    def _get_fusable_parameters(self) -> tuple[Tensor, ...]:
        """The coefficients' parameters, or none if `score_proj` has to be called."""
        projection = self.score_proj
        if not is_unhooked_module(projection, nn.Linear) or (bias := projection.bias) is None:
            return ()
        return projection.weight, bias, self.log_rate, self.shift

    def cast_values(self, x: Tensor) -> Tensor:
        return cast_like_autocast(x)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        grid_size: tuple[int, int] | None = None,
    ) -> Tensor:
        """Mix [B, N, dim] tokens.

        `mask`, `causal` and `cu_seqlens` are as for `log_ratio_attention`. `grid_size` is the
        (height, width) of tokens in row-major order.
        """
        arguments = self._prepare_call(x, mask, causal, cu_seqlens, grid_size)
        return self.out_proj(LOG_RATIO(self.backend, *arguments).flatten(2)).to(x.dtype)

    def decode(
        self, x: Tensor, state: State | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """The causal outputs of [B, N, dim] tokens that follow `state`, and the state after them.

        The state is a tuple of tensors, batch first, whose shapes do not depend on the number of
        earlier tokens. The given one is not modified.
        """
        self.operator.check_backend(self.backend)
        request, result = self.get_platform(), None
        if (
            x.shape[1:2] == (1,)
            and state is not None
            and getattr(self.compute_coefficients, "__func__", None) is _COMPUTE_COEFFICIENTS
            and (parameters := self._get_fusable_parameters())
        ):
            check_tokens(x, mask, self.input_shape)
            result = decode_fused_token(request, x, mask, parameters, self.position, state)
        y, state = result or decode_tokens(
            self.backend, *self.prepare_operands(x, mask), mask, state
        )
        return self.out_proj(y.flatten(2)).to(x.dtype), state

    def compute_mixing_matrix(  # type: ignore[override]
        self,
        x: Tensor,
        mask: Tensor | None,
        rows: slice,
        *,
        causal: bool | None,
        cu_seqlens: Tensor | None = None,
        grid_size: tuple[int, int] | None = None,
    ) -> Tensor:
        arguments: Any = *self._prepare_call(x, mask, causal, cu_seqlens, grid_size)[1:], rows
        return reference.compute_mixing_matrix(*arguments)

    def _prepare_call(
        self,
        x: Tensor,
        mask: Tensor | None,
        causal: bool | None,
        cu_seqlens: Tensor | None,
        grid_size: tuple[int, int] | None,
    ) -> tuple[Any, ...]:
        """The operator's arguments."""
        if self.causal and causal is not None and not causal:
            raise ValueError("this module was built with causal=True, so it refuses causal=False")
        causal = self.causal or bool(causal)
        operands = self.prepare_operands(x, mask)
        cu_seqlens = check_cu_seqlens(cu_seqlens, x)
        grid_width = 0
        if self.position == "grid":
            if cu_seqlens is not None:
                raise ValueError('position="grid" takes no cu_seqlens; pad images and pass a mask')
            if grid_size is not None or not causal:
                grid_width = _get_grid_width(grid_size, x.shape[1])
        elif grid_size is not None:
            raise ValueError(f'grid_size needs position="grid", got {self.position!r}')
        # Column-major order would reach later tokens, so a causal call keeps to the rows.
        return *operands, mask, cu_seqlens, causal, 0 if causal else grid_width

    def extra_repr(self) -> str:
        return (
            f"dim={self.dim}, num_heads={self.num_heads}, causal={self.causal}, "
            f"position={self.position!r}, backend={self.backend!r}"
        )


_COMPUTE_COEFFICIENTS = LogRatioAttention.compute_coefficients  # which a subclass may override


def _split_heads(head_count: int, group_count: int) -> list[int]:
    """Group sizes by repeated halving, so that a grid's first two groups are the row-major half."""
    if group_count == 1:
        return [head_count]
    halves = (head_count + 1) // 2, head_count // 2
    return [size for half in halves for size in _split_heads(half, group_count // 2)]


def _get_grid_width(grid_size: tuple[int, int] | None, length: int) -> int:
    if grid_size is None:
        raise ValueError('position="grid" needs grid_size=(height, width)')
    if len(grid_size) != 2 or min(grid_size) < 0 or grid_size[0] * grid_size[1] != length:
        raise ValueError(f"grid_size must be (height, width) of {length} tokens, got {grid_size}")
    return grid_size[1]
