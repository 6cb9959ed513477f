"""Recording the torch calls of a forward pass as a graph, and replaying them.

Replay skips the modules' Python code, and all that does not depend on the input. `torch.fx`'s own
tracer cannot follow a branch on a shape, and patches `nn.Module` for every thread.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

TensorFunction = Callable[[Tensor], tuple[Tensor, ...]]

# The calls that read no value of a tensor. `__get__` reads a property such as `shape`.
_METADATA_FUNCTIONS = {
    *("__get__", "__len__", "dim", "size", "numel", "stride", "is_contiguous"),
    *("is_floating_point", "is_neg", "_is_zerotensor"),
}
_FACTORY_FUNCTIONS = {Tensor.new_full}
# If one of these returns its input, it has done nothing.
_CONVERSION_FUNCTIONS = {Tensor.float, Tensor.to, Tensor.contiguous, F.dropout}


class RecordingError(Exception):
    """The function's calls depend on its input's values, or modify a constant."""


class _Recorder(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        self.graph = fx.Graph()
        self.nodes = WeakIdKeyDictionary({x: self.graph.placeholder("x")})

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        is_identity = function in _CONVERSION_FUNCTIONS and result is arguments[0]
        if not (is_identity or function in _FACTORY_FUNCTIONS):
            self._add_call(function, self.to_nodes(arguments), self.to_nodes(options or {}), result)
        return result

    def to_nodes(self, values: Any) -> Any:
        return map_aggregate(values, lambda v: self.nodes.get(v, v) if isinstance(v, Tensor) else v)

    def _add_call(self, function: Any, arguments: Any, options: Any, result: Any) -> None:
        inputs: list[fx.Node] = []
        map_arg((arguments, options), inputs.append)
        if not inputs:
            return
        outputs = result if isinstance(result, tuple | list) and result else [result]
        if not all(isinstance(output, Tensor) for output in outputs):
            if function.__name__ not in _METADATA_FUNCTIONS:
                raise RecordingError(f"{function.__name__} returns no tensor")
            return
        if any(result is constant for constant in (*arguments, *options.values())):
            raise RecordingError(f"{function.__name__} modifies a constant")
        node = self.graph.create_node("call_function", function, arguments, options, "call")
        for index, output in enumerate(outputs):
            item = node
            if output is not result:
                item = self.graph.call_function(operator.getitem, (node, index))
            self.nodes[output], item.meta["shape"] = item, output.shape


def record_graph(function: TensorFunction, x: Tensor) -> tuple[fx.Graph, tuple[Tensor, ...]]:
    """The graph of `function` for inputs of the shape of `x`, and its outputs for `x`.

    Tensors that do not depend on `x` are constants in the nodes' arguments.
    """
    with _Recorder(x) as recorder:
        outputs = function(x)
    recorder.graph.output(recorder.to_nodes(outputs))
    return recorder.graph, outputs


def build_replay(graph: fx.Graph) -> TensorFunction:
    """A function that runs `graph`, and frees each value after its last use."""
    placeholder, *calls, output = graph.nodes
    last_users = {value: node for node in graph.nodes for value in node.all_input_nodes}
    steps = []
    for node in calls:
        dead_nodes = [n for n in (*node.all_input_nodes, node) if last_users.get(n, n) is node]
        steps.append((node, node.target, node.args, node.kwargs, dead_nodes))

    def replay(x: Tensor) -> tuple[Tensor, ...]:
        values = {placeholder: x}
        get_value = values.__getitem__
        for node, function, arguments, options, dead_nodes in steps:
            values[node] = function(
                *map_arg(arguments, get_value), **(map_arg(options, get_value) if options else {})
            )
            for dead_node in dead_nodes:
                del values[dead_node]
        return map_arg(output.args[0], get_value)

    return replay
