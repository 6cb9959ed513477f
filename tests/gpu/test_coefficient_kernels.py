"""The fused kernels that compute each layer's coefficients. With no GPU they are interpreted."""

import pytest
import torch
from gpu_helpers import DEVICE, assert_matches_reference, ignore_interpreter_overflow

from lookthem import LogRatioAttention, LookThemAttention, LookThemLayer
from lookthem.ops.log_ratio_scores import LOG_RATIO_SCORES
from lookthem.ops.shared_mlp import SHARED_MLP
from lookthem.ops.token_mlps import TOKEN_MLPS

pytest.importorskip("triton")
from lookthem.ops.log_ratio_scores import triton as log_ratio_scores
from lookthem.ops.shared_mlp import triton as shared_mlp
from lookthem.ops.token_mlps import triton as token_mlps

pytestmark = ignore_interpreter_overflow


@pytest.mark.parametrize(
    ("dim", "head_count", "hidden_dim", "x_dtype"),
    [(70, 5, 21, torch.float16), (1, 1, 1, torch.float32), (64, 16, 64, torch.float32)],
)
def test_the_shared_mlp(dim, head_count, hidden_dim, x_dtype):
    torch.manual_seed(1)
    module = LookThemAttention(dim, head_count, hidden_dim=hidden_dim).to(DEVICE)
    x = torch.randn(75, dim, device=DEVICE).to(x_dtype)
    arguments = [x, *module.hidden.parameters(), *module.to_coefficients.parameters()]
    assert_matches_reference(shared_mlp, SHARED_MLP.reference, arguments, 3e-6)


@pytest.mark.parametrize("shape", [(70, 3, 37, 21), (2, 2, 1, 5), (3, 1, 64, 64)])
def test_the_token_mlps(shape):
    torch.manual_seed(0)
    layer = LookThemLayer(*shape[1:]).to(DEVICE)
    arguments = [torch.randn(shape[:3], device=DEVICE), *layer.parameters()]
    assert_matches_reference(token_mlps, TOKEN_MLPS.reference, arguments, 3e-6)


@pytest.mark.parametrize(
    ("dim", "head_count", "position", "x_scale"),
    [(70, 5, "sequence", 1), (36, 18, "sequence", 30), (9, 3, "grid", 1), (16, 8, "none", 1)],
)
def test_the_log_ratio_scores(dim, head_count, position, x_scale):
    torch.manual_seed(0)
    module = LogRatioAttention(dim, head_count, position=position, device=DEVICE)
    x = x_scale * torch.randn(3, 25, dim, device=DEVICE)
    arguments = [x, *module.score_proj.parameters(), module.log_rate, module.shift, position]
    reference = LOG_RATIO_SCORES.reference
    assert_matches_reference(log_ratio_scores, reference, arguments, 3e-6, saves_outputs=True)
