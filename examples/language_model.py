"""Train a byte-level language model on a text file, then generate text from a fixed-size state.

python examples/language_model.py [--text FILE] [--prompt TEXT]

The default text is the language reference that comes with Python. The same model with softmax
attention is trained for comparison.
"""

import math
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import tyro
from torch import Tensor, nn
from torch.nn import functional as F

from lookthem import LogRatioAttention
from lookthem.models.mixers import SoftmaxAttention

DIM, HEADS, DEPTH, CONTEXT, BATCH = 64, 4, 2, 128, 16


class Block(nn.Module):
    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(DIM), attention
        self.mlp = nn.Sequential(
            nn.LayerNorm(DIM), nn.Linear(DIM, 4 * DIM), nn.ReLU(), nn.Linear(4 * DIM, DIM)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x), causal=True)
        return x + self.mlp(x)

    def decode(self, x: Tensor, state: tuple | None) -> tuple[Tensor, tuple]:
        y, state = self.attention.decode(self.norm(x), state)
        x = x + y
        return x + self.mlp(x), state


class LanguageModel(nn.Module):
    def __init__(self, use_softmax: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, DIM)
        # Log-ratio attention needs no position embedding, so its context has no limit.
        self.position = nn.Parameter(0.3 * torch.randn(CONTEXT, DIM)) if use_softmax else 0
        self.blocks = nn.Sequential()
        for _ in range(DEPTH):
            if use_softmax:
                self.blocks.append(Block(SoftmaxAttention(DIM, HEADS)))
            else:
                self.blocks.append(Block(LogRatioAttention(DIM, HEADS, causal=True)))
        self.head = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 256))

    def forward(self, sequences: Tensor) -> Tensor:
        """The loss of [B, N + 1] byte sequences, in bits per byte."""
        sequences = sequences.long()
        logits = self.head(self.blocks(self.embed(sequences[:, :-1]) + self.position))
        return F.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten()) / math.log(2)

    @torch.inference_mode()
    def generate(self, prompt: bytes, byte_count: int, temperature: float = 0.7) -> bytes:
        """Each byte takes the same time and memory, however many precede it."""
        output, tokens, states = bytearray(prompt), torch.tensor([list(prompt)]), [None] * DEPTH
        for _ in range(byte_count):
            x = self.embed(tokens)  # the whole prompt, then one byte at a time
            for index, block in enumerate(self.blocks):
                x, states[index] = block.decode(x, states[index])
            tokens = (self.head(x[:, -1]) / temperature).softmax(-1).multinomial(1)
            output.append(tokens.item())
        return bytes(output)


def train_model(model: LanguageModel, data: Tensor, steps: int) -> float:
    """Train on random windows of `data`, and return the elapsed seconds."""
    sequences = data.unfold(0, CONTEXT + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    model(sequences[:BATCH]).backward()  # compiles the kernels before timing
    start = time.perf_counter()
    for batch in torch.randint(len(sequences), (steps, BATCH)):
        optimizer.zero_grad()
        model(sequences[batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return time.perf_counter() - start


def main(
    text: Path | None = None,
    prompt: str = "The ",
    steps: int = 1000,
    byte_count: int = 400,
    seed: int = 0,
) -> None:
    """Train on the first 90% of a text, evaluate on the rest, and continue a prompt.

    Args:
        text: A text file, in UTF-8 or ASCII.
        prompt: The start of the generated text.
        steps: Optimizer steps for each model.
        byte_count: The number of bytes to generate.
        seed: The seed of the weights, the batches and the sampling.
    """
    try:
        content = text.read_bytes() if text else "".join(dict.fromkeys(topics.values())).encode()
    except OSError as error:
        raise SystemExit(f"cannot read {text}: {error.strerror}") from None
    if len(content) < (minimum_size := 10 * (CONTEXT + 1)):
        raise SystemExit(f"{text} must have at least {minimum_size} bytes, got {len(content)}")
    data = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    train, held_out = data.tensor_split([len(data) * 9 // 10])
    for name in ("Softmax", "Log-ratio"):
        torch.manual_seed(seed)
        model = LanguageModel(use_softmax=name == "Softmax")
        seconds = train_model(model, train, steps)
        with torch.inference_mode():
            bits = model(held_out.unfold(0, CONTEXT + 1, CONTEXT)[:512])
        print(f"{name:9} {bits:.2f} bits per held-out byte, {seconds:.0f} s")
    print(f"\n{model.generate(prompt.encode() or b' ', byte_count).decode(errors='replace')}")


if __name__ == "__main__":
    tyro.cli(main)
