"""The ReLU MLP that gives `LookThemAttention` its coefficients, in float32 or better.

The arguments are [T, dim] tokens, and the weights and biases of two linear maps, in any dtypes.
"""

from torch import Tensor

from lookthem.ops.dispatch import NUMBA, TRITON, Backend
from lookthem.ops.operator import Operator
from lookthem.ops.precision import compute_linear


def compute_reference(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return compute_linear(compute_linear(x, w1, b1).relu(), w2, b2)


def _fits_one_tile(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> bool:
    return max(w2.shape) <= 64


SHARED_MLP = Operator(
    compute_reference,
    [
        Backend("numba", "lookthem.ops.shared_mlp.cpu", NUMBA),
        Backend("triton", "lookthem.ops.shared_mlp.triton", TRITON, _fits_one_tile),
    ],
)
