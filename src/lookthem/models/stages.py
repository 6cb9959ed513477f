"""The stages of an image classifier. Each maps NCHW to NCHW, fastest when channels-last."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lookthem.layers.activations import ACTIVATIONS
from lookthem.models.architecture import Architecture
from lookthem.models.mixers import GRID_MIXERS, build_mixer

_BatchNorm = partial(nn.BatchNorm2d, momentum=0.2)


class ConvStage(nn.Module):
    """A convolution and a max-pool, then more convolutions: a residual branch, if two or more."""

    def __init__(self, architecture: Architecture, index: int, **factory: Any) -> None:
        super().__init__()
        a = architecture
        inputs, outputs = (*a.channels, a.width)[index : index + 2]
        self.is_first, self.pool = index == 0, a.pools[index]
        self.activation = ACTIVATIONS[a.activation]()
        widths = [inputs] + [outputs] * (a.convolutions[index] - 1)
        options: dict[str, Any] = {"padding": 1, "bias": False} | factory
        self.convs = nn.ModuleList(nn.Conv2d(width, outputs, 3, **options) for width in widths)
        self.norms = nn.ModuleList(_BatchNorm(outputs, **factory) for _ in widths)

    def forward(self, x: Tensor) -> Tensor:
        x = self.convs[0](self.activation(x) if self.is_first else x)
        if self.pool > 1:
            x = nn.functional.max_pool2d(x, self.pool, ceil_mode=True)
        x = branch = self.activation(self.norms[0](x))
        for i in range(1, len(self.convs)):
            branch = self.activation(self.norms[i](self.convs[i](branch)))
        return x + branch if len(self.convs) > 2 else branch


class MixerBlock(nn.Module):
    """Two residual branches: a token mixer, then a per-token MLP.

    On images, batch norm trains better and faster than `LookThemBlock`'s layer norm.
    """

    def __init__(
        self, architecture: Architecture, token_count: int, index: int, **factory: Any
    ) -> None:
        super().__init__()
        width, hidden = architecture.width, architecture.width * architecture.mlp_ratio
        has_mixer = architecture.depth - index <= (architecture.mixed_blocks or architecture.depth)
        self.mixer = build_mixer(architecture, token_count, **factory) if has_mixer else None
        if self.mixer:
            self.mixer_norm = _BatchNorm(width, **factory)
        # Decided here, so that it holds once the mixer is wrapped or compiled.
        self.passes_grid_size = isinstance(self.mixer, GRID_MIXERS)
        self.mixer_gain = architecture.mixer_gain
        self.mlp = nn.Sequential()
        if hidden:
            activation = ACTIVATIONS[architecture.activation]()
            expand = nn.Conv2d(width, hidden, 1, **factory)
            contract = nn.Conv2d(hidden, width, 1, **factory)
            self.mlp.extend([_BatchNorm(width, **factory), expand, activation, contract])

    def forward(self, x: Tensor) -> Tensor:
        if self.mixer:
            grid = self.mixer_norm(x).permute(0, 2, 3, 1)
            options = {"grid_size": tuple(x.shape[2:])} if self.passes_grid_size else {}
            mixed = self.mixer(grid.flatten(1, 2), **options).reshape(grid.shape)
            x = x.add(mixed.permute(0, 3, 1, 2), alpha=self.mixer_gain)
        return x + self.mlp(x) if self.mlp else x


class MixerStage(nn.Module):
    """Learned positions, mixer blocks and a norm."""

    def __init__(self, architecture: Architecture, token_count: int, **factory: Any) -> None:
        super().__init__()
        side, width = architecture.positions, architecture.width
        positions = 0.2 * torch.randn(side, side, width, **factory)
        self.positions = nn.Parameter(positions) if side else None
        blocks = (
            MixerBlock(architecture, token_count, i, **factory) for i in range(architecture.depth)
        )
        self.blocks = nn.Sequential(*blocks)
        self.norm = _BatchNorm(width, **factory)

    def forward(self, x: Tensor) -> Tensor:
        if self.positions is not None:
            grid = _interpolate_axis(_interpolate_axis(self.positions, x.shape[2]), x.shape[3])
            x = x + grid.to(x.dtype).permute(2, 0, 1)
        return self.norm(self.blocks(x))


def _interpolate_axis(grid: Tensor, size: int) -> Tensor:
    """Interpolate [A, B, C] along A, giving [B, size, C].

    It is a matrix product because the gradient of `F.interpolate` is nondeterministic on a GPU.
    """
    side, grid = grid.shape[0], grid.transpose(0, 1)
    if side == size:
        return grid
    coordinates = torch.linspace(0, side - 1, size, device=grid.device)
    weights = 1 - (coordinates[:, None] - torch.arange(side, device=grid.device)).abs()
    return weights.clamp(min=0).to(grid.dtype) @ grid
