"""Splitting a network into a frozen prefix and a trainable suffix, by the cost of its layers."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.flop_counter import FlopCounterMode

from lookthem.models.backbone import get_linear_head

logger = logging.getLogger("lookthem")


class _BlockTracer(fx.Tracer):
    """Traces through containers only, so a block's own control flow is never traced."""

    def __init__(self) -> None:
        from timm.layers import get_notrace_functions  # timm is optional.

        super().__init__(autowrap_functions=tuple(get_notrace_functions()))

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return module_qualified_name != "model" and type(m) is not nn.Sequential


class _PooledFeatures(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.forward_head(self.model.forward_features(x), pre_logits=True)


@torch.no_grad()
def count_flops(model: nn.Module, image: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        model(image)
    return counter.get_total_flops()


def split_model(model: nn.Module, image: Tensor, fraction: float) -> tuple[nn.Module, nn.Module]:
    """A prefix and a suffix that compose to `model`, in eval mode, and share its parameters.

    The suffix is the longest that has at most `fraction` of the FLOPs for `image` [1, C, H, W],
    and always has the head.
    """
    head, root = get_linear_head(model), nn.Sequential(OrderedDict(model=model)).eval()
    try:
        graph = _BlockTracer().trace(root)
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        logger.warning("Only the head is trained: the backbone cannot be traced (%s).", error)
        return _PooledFeatures(model), head
    nodes = [node for node in graph.nodes if node.op != "get_attr"]
    boundaries, total = _find_boundaries(fx.Interpreter(root, graph=graph), nodes, image)
    index = next((i for i, flops in boundaries if total - flops <= fraction * total), None)
    if index is None or not fraction:
        return _PooledFeatures(model), head
    return _extract_module(root, nodes[: index + 1]), _extract_module(root, nodes[index:-1])


@torch.no_grad()
def _find_boundaries(
    interpreter: fx.Interpreter, nodes: Sequence[fx.Node], image: Tensor
) -> tuple[list[tuple[int, int]], int]:
    """The nodes before the head at which one tensor is live, with the FLOPs so far; the total."""
    boundaries, live = [], set[fx.Node]()
    indices = {node: index for index, node in enumerate(nodes)}
    with FlopCounterMode(display=False) as counter:
        for node in interpreter.graph.nodes:
            value = image if node.op == "placeholder" else interpreter.run_node(node)
            interpreter.env[node] = value
            if (index := indices.get(node)) is not None:
                live = {n for n in (*live, node) if any(indices[user] > index for user in n.users)}
                if live == {node} and isinstance(value, Tensor):
                    boundaries.append((index, counter.get_total_flops()))
    total = counter.get_total_flops()
    return [(index, flops) for index, flops in boundaries if flops < total], total


def _extract_module(root: nn.Module, nodes: Sequence[fx.Node]) -> nn.Module:
    """The module that maps the value of the first of `nodes` to the value of the last."""
    graph = fx.Graph()
    copies = {nodes[0]: graph.placeholder("x")}
    for node in nodes[1:]:  # An argument that has no copy yet is an attribute.
        copies[node] = graph.node_copy(node, lambda n: copies.get(n) or graph.node_copy(n))
    graph.output(copies[nodes[-1]])
    return fx.GraphModule(root, graph)
