"""GPT-2 small with random weights, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 50304
POSITIONS = 1024
WIDTH = 768
HEADS = 12
LAYERS = 12


class Block(nn.Module):
    """Attention and a feed-forward layer."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: Tensor, cache: Tensor | None, position: int) -> Tensor:
        parts = self.project(x).split(WIDTH, dim=2)
        query, key, value = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        if cache is not None:
            cache[0, :, :, position : position + 1] = key
            cache[1, :, :, position : position + 1] = value
            key, value = cache[:, :, :, : position + 1]
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=cache is None)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.feed_forward(x)
        return result


class Gpt2(nn.Module):
    """Logits for whole sequences or, with a cache, for the one token at `position`."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(POSITIONS, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, ids: Tensor, cache: Tensor | None = None, position: int = 0) -> Tensor:
        x = functional.embedding(ids, self.tokens)
        x = x + self.positions[position : position + ids.shape[1]]
        for layer, block in enumerate(self.blocks):
            x = block(x, None if cache is None else cache[layer], position)
        return functional.linear(self.norm(x), self.tokens)

    def new_cache(self, length: int) -> Tensor:
        """Room for the keys and values of one sequence."""
        return self.tokens.new_zeros(LAYERS, 2, 1, HEADS, length, WIDTH // HEADS)
