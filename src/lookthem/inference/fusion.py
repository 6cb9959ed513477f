"""Rewriting a recorded graph for a CPU.

Each convolution, linear map and max-pool becomes one kernel call, which absorbs the batch norms on
both sides of it and the activation after it.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from lookthem.models.multilayer import VARIANCE_EPSILON, compute_channel_moments
from lookthem.ops.convolution.binding import (
    PackedWeights,
    Window,
    bind_convolution,
    bind_linear,
    bind_moments,
    pack_weights,
)

Affine = tuple[Tensor, Tensor]  # The scale and shift of each channel.
WeightCache = dict[Hashable, PackedWeights]  # Graphs of every batch size share the entries.

_ACTIVATION_NAMES = {F.relu: "relu", F.gelu: "gelu", F.silu: "silu"}


def fuse_graph(graph: fx.Graph, cache: WeightCache) -> None:
    fusers: dict[Any, Callable[..., Any]] = {
        F.conv2d: _fuse_convolution,
        F.linear: _fuse_linear,
        F.max_pool2d: _fuse_max_pool,
        compute_channel_moments: _fuse_moments,
    }
    for node in graph.nodes:
        # Only the first argument may depend on the image.
        fuse = fusers.get(node.target) if node.all_input_nodes == [*node.args[:1]] else None
        if fuse and (layer := fuse(node, cache, *node.args[1:], **node.kwargs)):
            node.target, node.args, node.kwargs = layer, node.args[:1], {}
    for node in graph.nodes:
        if affine := _get_batch_norm_affine(node):
            scale, shift = (values[:, None, None] for values in affine)
            node.target, node.args, node.kwargs = torch.addcmul, (shift, node.args[0], scale), {}


def _fuse_convolution(
    node: Any,
    cache: WeightCache,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    x, is_depthwise = node.args[0], groups > 1
    if isinstance(padding, str) or (is_depthwise and weight.shape[:2] != (groups, 1)):
        return None
    window = Window(*map(_to_pair, (weight.shape[2:], stride, padding, dilation)))
    # A shift cannot be folded past zero padding.
    can_fold_input = _get_only_user(x) is node and not is_depthwise and not any(window.padding)
    input_affine = _absorb_batch_norm(x) if can_fold_input else None
    output_affine = _absorb_batch_norm(_get_only_user(node))
    if (key := weight) not in cache:
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        if input_affine:
            scale, shift = input_affine
            weight, bias = weight * scale[:, None, None], bias + weight.sum((2, 3)) @ shift
        if output_affine:
            scale, shift = output_affine
            weight, bias = weight * scale[:, None, None, None], bias * scale + shift
        cache[key] = pack_weights(weight, bias, is_depthwise=is_depthwise)
    return bind_convolution(cache[key], window, *_get_shapes(node), _absorb_activation(node))


def _fuse_linear(node: Any, cache: WeightCache, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight not in cache:
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        cache[weight] = pack_weights(weight[:, :, None, None], bias, is_depthwise=False)
    return bind_linear(cache[weight], *_get_shapes(node), _absorb_activation(node))


def _fuse_max_pool(
    node: Any,
    cache: WeightCache,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **_: bool,  # The output's shape has the effect of `ceil_mode`.
) -> Any:
    window = Window(*map(_to_pair, (kernel_size, stride or kernel_size, padding, dilation)))
    ones = torch.ones(node.meta["shape"][1], dtype=torch.float32, device="cpu")
    scale, shift = _absorb_batch_norm(_get_only_user(node)) or (ones, 0 * ones)
    weights = pack_weights(scale[:, None, None, None], shift, is_depthwise=True)
    activation = _absorb_activation(node)
    return bind_convolution(weights, window, *_get_shapes(node), activation, is_max_pool=True)


def _fuse_moments(node: Any, cache: WeightCache) -> Any:
    return bind_moments(node.args[0].meta["shape"], VARIANCE_EPSILON)


def _to_pair(sizes: Any) -> tuple[int, int]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


def _get_shapes(node: Any) -> tuple[torch.Size, torch.Size]:
    return node.args[0].meta["shape"], node.meta["shape"]


def _get_only_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _get_batch_norm_affine(node: Any) -> Affine | None:
    """None unless `node` is a 2D batch norm with fixed statistics."""
    if node is None or node.target is not F.batch_norm:
        return None
    (_, mean, variance), options = node.args, node.kwargs
    if options["training"] or len(node.all_input_nodes) > 1 or len(node.meta["shape"]) != 4:
        return None
    weight, bias = options["weight"], options["bias"]
    scale = (variance + options["eps"]).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def _absorb_batch_norm(node: Any) -> Affine | None:
    if affine := _get_batch_norm_affine(node):
        _remove_node(node)
    return affine


def _absorb_activation(node: fx.Node) -> str:
    """Remove the activation that follows `node`, if a kernel has it, and return its name."""
    user = _get_only_user(node)
    if not user or user.target not in _ACTIVATION_NAMES or user.kwargs.get("approximate") == "tanh":
        return "none"
    _remove_node(user)
    return _ACTIVATION_NAMES[user.target]


def _remove_node(node: Any) -> None:
    node.replace_all_uses_with(node.args[0])
    node.graph.erase_node(node)
