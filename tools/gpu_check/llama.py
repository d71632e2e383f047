"""A Llama in plain PyTorch, so that the benchmark needs nothing but torch."""

import dataclasses

import torch
from torch import nn
from torch.nn import functional


@dataclasses.dataclass(frozen=True)
class Shape:
    """Llama 3.2 1B's by default: 1.24 billion parameters, with a tied embedding."""

    vocabulary: int = 128_256
    width: int = 2048
    hidden: int = 8192
    layers: int = 16
    heads: int = 32
    key_heads: int = 8
    tied: bool = True


def _rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.width // shape.heads
        self.attention_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.query = nn.Linear(shape.width, shape.width, bias=False)
        self.key = nn.Linear(shape.width, shape.key_heads * self.head_width, bias=False)
        self.value = nn.Linear(shape.width, shape.key_heads * self.head_width, bias=False)
        self.output = nn.Linear(shape.width, shape.width, bias=False)
        self.mlp_norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.gate = nn.Linear(shape.width, shape.hidden, bias=False)
        self.up = nn.Linear(shape.width, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.width, bias=False)

    def forward(self, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(states)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(
            _rotate(query, cos, sin), _rotate(key, cos, sin), value, is_causal=True, enable_gqa=True
        )
        states = states + self.output(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(states)
        change: torch.Tensor = self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return states + change


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.pairs = shape.width // shape.heads // 2
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, eps=1e-5)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        if shape.tied:
            self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token but the first."""
        rates = 500_000 ** -(torch.arange(self.pairs, device=tokens.device) / self.pairs)
        angles = torch.arange(tokens.shape[1] - 1, device=tokens.device)[:, None] * rates
        states = self.embedding(tokens[:, :-1])
        cos, sin = angles.cos().to(states.dtype), angles.sin().to(states.dtype)
        for block in self.blocks:
            states = block(states, cos, sin)
        logits = self.head(self.norm(states))
        return functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
