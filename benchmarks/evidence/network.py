"""The network and the optimizers of every task but image classification."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.evidence.peers import normalize_rms
from lookthem.models.mixers import get_output_parameters
from lookthem.ops.precision import cast_like_autocast
from lookthem.training.muon import Muon
from lookthem.training.optimizer import compute_rate_factor

_MUON_RATE, _EMBEDDING_RATE, _ADAM_RATE = 0.02, 0.1, 0.005
_WARMUP = 0.02


class Block(nn.Module):
    """A mixer and a 4x MLP, each behind an RMS norm, and each with an output of 0 at first."""

    def __init__(self, mixer: nn.Module, dim: int) -> None:
        super().__init__()
        self.mixer = mixer
        expand, contract = nn.Linear(dim, 4 * dim, bias=False), nn.Linear(4 * dim, dim, bias=False)
        self.mlp = nn.Sequential(expand, nn.GELU(), contract)
        for parameter in (contract.weight, *get_output_parameters(mixer)):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mixer(normalize_rms(x))
        return x + self.mlp(normalize_rms(x))


class TokenNetwork(nn.Module):
    """Returns [B, N, dim] features. The task selects or pools them, and applies `head`."""

    def __init__(
        self,
        embedding: nn.Module,
        build_mixer: Callable[[], nn.Module],
        dim: int,
        depth: int,
        class_count: int,
    ) -> None:
        super().__init__()
        self.embedding = embedding
        self.blocks = nn.Sequential(*(Block(build_mixer(), dim) for _ in range(depth)))
        self.head = nn.Linear(dim, class_count, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        return normalize_rms(self.blocks(cast_like_autocast(self.embedding(inputs))))


class TokenOptimizers:
    """Muon for the blocks' matrices and Adam for the rest, with `ScheduledOptimizers`' schedule."""

    def __init__(self, model: TokenNetwork, rate_scale: float, dtype: torch.dtype) -> None:
        matrices = [m.weight for m in model.blocks.modules() if isinstance(m, nn.Linear)]
        tables = [m.weight for m in model.modules() if isinstance(m, nn.Embedding)]
        others = [p for p in model.parameters() if p not in {*matrices, *tables}]
        device = model.head.weight.device
        self.peaks = rate_scale * torch.tensor([_MUON_RATE, _EMBEDDING_RATE, _ADAM_RATE]).to(device)
        self.rates = self.peaks.clone()
        self.muon = Muon(matrices, self.rates[0], 0.9, 0.01, dtype)
        groups = [{"params": tables, "lr": self.rates[1]}, {"params": others, "lr": self.rates[2]}]
        self.adam = torch.optim.Adam(
            groups, betas=(0.9, 0.99), fused=True, capturable=device.type == "cuda"
        )

    def set_progress(self, progress: float) -> None:
        torch.mul(self.peaks, compute_rate_factor(progress, _WARMUP), out=self.rates)

    def step(self) -> None:
        self.muon.step()
        self.adam.step()
