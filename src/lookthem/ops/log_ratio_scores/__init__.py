"""The projection and activations that give `LogRatioAttention` its coefficients."""

from lookthem.ops.dispatch import NUMBA, TRITON, Backend
from lookthem.ops.log_ratio_scores import reference
from lookthem.ops.operator import Operator

# A backend's second output is the projection's, [B, N, 4, H].
LOG_RATIO_SCORES = Operator(
    reference.compute_coefficients,
    [
        Backend("numba", "lookthem.ops.log_ratio_scores.cpu", NUMBA),
        Backend("triton", "lookthem.ops.log_ratio_scores.triton", TRITON, is_verified=False),
    ],
    saves_outputs=True,
)
