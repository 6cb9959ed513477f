"""The attention modules that LookThem is timed against, with LookThem's calling convention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lookthem.models.mixers import SoftmaxAttention


class TorchAttention(nn.Module):
    """`nn.MultiheadAttention`, on the fastest path that it has for each kind of call."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(dim, num_heads, batch_first=True)
        self.causal_masks: dict[int, Tensor] = {}

    def forward(self, x: Tensor, mask: Tensor | None = None, *, causal: bool = False) -> Tensor:
        length = x.shape[1]
        if causal and length not in self.causal_masks:
            self.causal_masks[length] = nn.Transformer.generate_square_subsequent_mask(length)
        return self.attention(
            x,
            x,
            x,
            key_padding_mask=None if mask is None else ~mask,
            attn_mask=self.causal_masks[length] if causal else None,
            is_causal=causal,
            need_weights=False,
        )[0]


class LinearAttention(nn.Module):
    """Linear attention with the feature map elu + 1. Not causal."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.in_proj, self.out_proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.in_proj(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        y = q @ (k.mT @ v) / (q @ k.sum(2).unsqueeze(-1))
        return self.out_proj(torch.flatten(y.transpose(1, 2), 2))


def decode_with_cache(attention: SoftmaxAttention, x: Tensor, cache: Tensor) -> Tensor:
    """One token against a full [2, B, H, N, D] cache, whose last slot it overwrites in place."""
    qkv = attention.qkv(x).unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
    cache[:, :, :, -1:] = qkv[1:]
    y = F.scaled_dot_product_attention(qkv[0], cache[0], cache[1])
    return attention.out_proj(y.transpose(1, 2).flatten(2))
