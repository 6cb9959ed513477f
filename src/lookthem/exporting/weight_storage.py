"""Storing an ONNX graph's weights compactly. A runtime restores float32 as it loads the file."""

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from lookthem.utils.quantization import quantize_weights

_MIN_FLOAT16_ELEMENTS = 256


def compress_weights(graph: GraphProto, min_int8_elements: int | None) -> None:
    """Use float16 where it is exact. Quantize weights of `min_int8_elements` or more, if given."""
    matmul_weights = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
    for tensor in list(graph.initializer):
        values, name = numpy_helper.to_array(tensor), tensor.name
        if values.dtype != np.float32 or values.size < _MIN_FLOAT16_ELEMENTS:
            continue
        cast_output = name
        if min_int8_elements and values.ndim > 1 and values.size >= min_int8_elements:
            input_axes = (-2,) if name in matmul_weights else tuple(range(1, values.ndim))
            (stored, scale), cast_output = quantize_weights(values, input_axes), f"{name}.unscaled"
            graph.initializer.append(numpy_helper.from_array(scale, f"{name}.scale"))
            # Unlike DequantizeLinear, Cast and Mul are folded into a constant at load time.
            graph.node.insert(0, helper.make_node("Mul", [cast_output, f"{name}.scale"], [name]))
        else:
            with np.errstate(over="ignore"):
                stored = values.astype(np.float16)
            if not np.array_equal(stored, values):
                continue
        tensor.CopyFrom(numpy_helper.from_array(stored, f"{name}.{stored.dtype}"))
        cast = helper.make_node("Cast", [tensor.name], [cast_output], to=TensorProto.FLOAT)
        graph.node.insert(0, cast)
