import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lookthem import LookThemBlock
from lookthem.models.mixers import MeanPooling, SoftmaxAttention


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [9, 300])
def test_softmax_attention_matches_multihead_attention(length, causal):
    torch.manual_seed(0)
    mixer, reference = SoftmaxAttention(16, 2), nn.MultiheadAttention(16, 2, batch_first=True)
    reference.in_proj_weight, reference.in_proj_bias = mixer.qkv.weight, mixer.qkv.bias
    reference.out_proj = mixer.out_proj
    x = torch.randn(2, length, 16)
    future = nn.Transformer.generate_square_subsequent_mask(length) if causal else None
    torch.testing.assert_close(mixer(x, causal=causal), reference(x, x, x, attn_mask=future)[0])


@settings(max_examples=40)
@given(st.booleans(), st.booleans(), st.lists(st.booleans(), min_size=1, max_size=7))
def test_a_token_reads_only_unmasked_and_causally_visible_tokens(is_softmax, causal, mask):
    torch.manual_seed(0)
    mixer = SoftmaxAttention(8, 2) if is_softmax else MeanPooling(8)
    mask = torch.tensor([mask])
    x = torch.randn(*mask.shape, 8).masked_fill(~mask[..., None], torch.nan)
    actual = mixer(x, mask, causal=causal)
    assert not actual[~mask].any()
    tokens = x[mask][None]
    for index, output in enumerate(actual[mask]):
        visible = tokens[:, : index + 1] if causal else tokens
        torch.testing.assert_close(output, mixer(visible)[0, index])
    actual.sum().backward()
    assert all(p.grad.isfinite().all() for p in mixer.parameters())


@pytest.mark.parametrize("mixer", [SoftmaxAttention(8, 2), MeanPooling(8)])
def test_a_baseline_works_in_a_block(mixer):
    block, x = LookThemBlock(8, 2, mixer=mixer), torch.randn(2, 5, 8)
    torch.testing.assert_close(block(x, causal=True)[:, :3], block(x[:, :3], causal=True))
