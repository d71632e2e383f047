"""A small language model in plain PyTorch, and its data."""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

WORDS, WIDTH, LENGTH = 101, 64, 16
ROWS = 2  # Of a rank's micro-batch.
MICRO_BATCHES = 2  # Of a step.

Norm = Callable[[int], nn.Module]


def texts() -> torch.Tensor:
    """The tokens of all ranks. Every step takes all of them, so their order does not matter."""
    rows = dist.get_world_size() * MICRO_BATCHES * ROWS
    return torch.randint(WORDS, (rows, LENGTH), generator=torch.Generator().manual_seed(1))


class _Positions(nn.Module):
    """Moves a tensor of its own when the model moves, as torchmetrics' modules do."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers = torch.arange(LENGTH)
        self.table = nn.Embedding(LENGTH, WIDTH)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.numbers = fn(self.numbers)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def forward(self, states: torch.Tensor) -> Any:
        # Indexing would accept numbers that were left on the CPU.
        return states + self.table(self.numbers)


class _Block(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = norm(WIDTH), norm(WIDTH)
        self.heads = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH + 1), nn.Linear(3 * WIDTH + 1, WIDTH)

    def forward(self, states: torch.Tensor) -> Any:
        heads = self.heads(self.attention_norm(states)).unflatten(-1, (3, 2, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + attended.transpose(1, 2).flatten(2)
        return states + self.down(functional.gelu(self.up(self.mlp_norm(states))))


class LanguageModel(nn.Module):
    """It has a tied head, a buffer, and sizes that no even number of ranks divides."""

    def __init__(self, seed: int = 0, norm: Norm = nn.LayerNorm) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.positions = nn.Embedding(WORDS, WIDTH), _Positions()
        self.blocks = nn.ModuleList(_Block(norm) for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.bias: torch.Tensor
        self.register_buffer("bias", torch.randn(WORDS) / 10)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Any:
        """As a model of transformers is called."""
        states = self.positions(self.embedding(input_ids))
        for block in self.blocks:
            states = block(states)
        logits = (self.head(states).float() + self.bias)[:, :-1]
        loss = functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())
        return types.SimpleNamespace(loss=loss)
