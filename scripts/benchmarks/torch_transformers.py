"""MiniLM, ViT and distilgpt2 in plain PyTorch, with random weights. Attention is PyTorch's fused one."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.whole_models import DECODER_HEADS, DECODER_LAYERS, HEAD_SIZE


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, normalises_first: bool, gelu: str = "none") -> None:
        super().__init__()
        self.heads, self.normalises_first = heads, normalises_first
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(gelu), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor | None = None, *past: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and the keys and values so far."""
        batch, length, width = x.shape
        parts = self.qkv(self.first_norm(x) if self.normalises_first else x).split(
            self.mix.in_features, dim=2
        )
        q, k, v = (part.reshape(batch, length, self.heads, -1).transpose(1, 2) for part in parts)
        if past:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        x = x + self.mix(
            scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(batch, length, width)
        )
        if self.normalises_first:
            return x + self.feed(self.second_norm(x)), k, v
        x = self.first_norm(x)
        return self.second_norm(x + self.feed(x)), k, v


def _penalties(mask: Tensor, like: Tensor) -> Tensor:
    return (1 - mask[:, None, None, :].to(like.dtype)) * -1e4


class MiniLm(nn.Module):
    def __init__(self, layers: int = 6) -> None:
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(count, 384) for count in (30522, 512, 2))
        self.norm = nn.LayerNorm(384)
        self.layers = nn.ModuleList(_Layer(384, 12, normalises_first=False) for _ in range(layers))

    def forward(self, ids: Tensor, mask: Tensor, kinds: Tensor) -> Tensor:
        x = self.norm(self.words(ids) + self.kinds(kinds) + self.places.weight[: ids.shape[1]])
        penalties = _penalties(mask, x)
        for layer in self.layers:
            x, _, _ = layer(x, penalties)
        return x


class Vit(nn.Module):
    def __init__(self, layers: int = 12) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 768, 16, 16)
        self.summary, self.places = nn.Parameter(torch.randn(1, 1, 768)), nn.Parameter(torch.randn(197, 768))
        self.layers = nn.ModuleList(_Layer(768, 12, normalises_first=True) for _ in range(layers))
        self.norm, self.classes = nn.LayerNorm(768), nn.Linear(768, 1000)

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.summary.expand(images.shape[0], -1, -1), patches], dim=1) + self.places
        for layer in self.layers:
            x, _, _ = layer(x)
        return self.classes(self.norm(x)[:, 0])


class DecodeStep(nn.Module):
    """One new token of distilgpt2. It takes and gives a key and a value for each layer."""

    def __init__(self, layers: int = DECODER_LAYERS) -> None:
        super().__init__()
        width = DECODER_HEADS * HEAD_SIZE
        self.words, self.places, self.norm = (
            nn.Embedding(50257, width),
            nn.Embedding(1024, width),
            nn.LayerNorm(width),
        )
        self.layers = nn.ModuleList(_Layer(width, DECODER_HEADS, True, gelu="tanh") for _ in range(layers))

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        x, present = self.words(ids) + self.places(positions), []
        penalties = _penalties(mask, x)
        for number, layer in enumerate(self.layers):
            x, key, value = layer(x, penalties, *past[2 * number : 2 * number + 2])
            present += [key, value]
        return nn.functional.linear(self.norm(x), self.words.weight), *present
