"""Tells a ViT's attention the height and width of its patches, since blocks receive only tokens."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from lookthem.ops.torch_internals import get_running_backward_node

GridSizes = dict[int, tuple[int, int]]  # by patch count


class PatchGrid:
    """The latest grid size of each patch count, which a hook on the patch embedding records.

    Activation checkpointing recomputes a block during the backward pass, when a later forward pass
    may have recorded another grid of equal patch count. So each forward pass also stores its sizes
    in the metadata of its autograd nodes, where the recomputation finds them.
    """

    def __init__(self, patch_embed: Any) -> None:
        self.sizes: GridSizes = {}
        self.has_overwritten_size = self.is_embedding_compiled = False
        if patch_embed.grid_size is not None:
            self._store_size(*patch_embed.grid_size)

    def _store_size(self, height: int, width: int) -> None:
        if self.sizes.get(height * width, (height, width)) != (height, width):
            self.has_overwritten_size = True
        self.sizes[height * width] = height, width

    def record_size(self, patch_embed: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """A forward hook of the patch embedding, which returns [B, H, W, dim] or [B, N, dim]."""
        if output.ndim == 4:
            self._store_size(*output.shape[1:3])
        else:  # A convolutional backbone rounds up, which `dynamic_feat_size` does not predict.
            height, width = patch_embed.dynamic_feat_size(inputs[0].shape[-2:])
            is_exact = height * width == output.shape[1]
            self._store_size(*((height, width) if is_exact else patch_embed.grid_size))
        self.is_embedding_compiled = torch.compiler.is_compiling()
        if not self.is_embedding_compiled:
            # A backward node is running if a checkpoint includes the patch embedding.
            for node in filter(None, (_get_node(output), get_running_backward_node())):
                _get_metadata(node)[self] = dict(self.sizes)

    def annotate_graph(self, block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        """A forward hook of each block, since a frozen patch embedding has no autograd node."""
        if torch.compiler.is_compiling():
            return
        if inputs and (input_node := _get_node(inputs[0])):
            nodes = [input_node]
        else:  # The first trainable block. Other passes share its parameters' leaf nodes.
            nodes = [node for node in _traverse_graph(_get_node(output)) if node.next_functions]
        for node in nodes:
            _get_metadata(node)[self] = dict(self._find_sizes())

    def get_size(self, patch_count: int) -> tuple[int, int]:
        """The grid of the forward pass that is running or being recomputed."""
        if not torch.compiler.is_compiling():
            sizes = self._find_sizes()
        elif self.has_overwritten_size and not self.is_embedding_compiled:
            # An eager checkpoint may be recomputing a block that was compiled on its own.
            sizes = torch.compiler.disable(self._find_sizes)()
        else:
            sizes = self.sizes
        if patch_count not in sizes:
            raise ValueError(
                f"attention received {patch_count} patches, but patch_embed produced grids of "
                f"{list(sizes.values())}. If the model drops patches, call "
                'replace_attention with position="none"'
            )
        return sizes[patch_count]

    def _find_sizes(self) -> GridSizes:
        if not self.has_overwritten_size or (running_node := get_running_backward_node()) is None:
            return self.sizes
        for node in _traverse_graph(running_node):
            if sizes := _get_metadata(node).get(self):
                return sizes
        raise RuntimeError(
            "activation checkpointing cannot determine the grid of the forward pass that it is "
            "recomputing, because the model has run on two grids of equal patch count. Checkpoint "
            "whole blocks without compiling them separately, or make patch_embed trainable"
        )


def _get_metadata(node: Any) -> dict[PatchGrid, GridSizes]:
    return node.metadata  # an attribute, which `Node` declares as a method


def _get_node(value: Any) -> Node | None:
    requires_grad = isinstance(value, Tensor) and value.requires_grad
    return get_gradient_edge(value).node if requires_grad else None


def _traverse_graph(root: Node | None) -> Iterator[Node]:
    """`root` and the nodes that computed its inputs, breadth first."""
    queue, visited = deque([root]), set()
    while queue:
        if (node := queue.popleft()) is not None and node not in visited:
            visited.add(node)
            yield node
            queue.extend(parent for parent, _ in node.next_functions)
