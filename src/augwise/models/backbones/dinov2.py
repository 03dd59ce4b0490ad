"""DINOv2 in plain torch, with timm's parameter names.

It is the default model, so a plain install must load it, and without the seconds that importing timm takes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, scaled_dot_product_attention

from augwise.models.backbones.base import Intermediate

_LAYER_NORM_EPS = 1e-6  # as DINOv2 was trained
# From transformers' parameter names to timm's.
_RENAMED = {
    "dinov2.": "",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
    "layernorm": "norm",
}


def is_dinov2(config: Mapping[str, Any]) -> bool:
    """Whether `Dinov2` computes the model of this transformers config."""
    return (
        config.get("model_type") == "dinov2"
        and not config.get("use_swiglu_ffn")
        and config.get("qkv_bias", True)
        and config.get("hidden_act", "gelu") == "gelu"
    )


def timm_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "img_size": config["image_size"],
        "patch_size": config["patch_size"],
        "in_chans": config.get("num_channels", 3),
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config.get("mlp_ratio", 4),
    }


def timm_weights(published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for key, tensor in published.items():
        for theirs, ours in _RENAMED.items():
            key = key.replace(theirs, ours)
        if not key.startswith(("classifier.", "embeddings.mask_token")):
            weights[key] = tensor
    for query in [key for key in weights if ".attention.attention.query." in key]:
        parts = [weights.pop(query.replace("query", role)) for role in ("query", "key", "value")]
        weights[query.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    return weights


class _PatchEmbed(nn.Module):
    def __init__(self, channels: int, dim: int, patch_size: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(channels, dim, patch_size, stride=patch_size)

    def forward(self, images: Tensor) -> Tensor:
        return self.proj(images)


class _Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, tokens: Tensor) -> Tensor:
        by_head = self.qkv(tokens).unflatten(2, (3, self.heads, -1))
        query, key, value = by_head.permute(2, 0, 3, 1, 4).unbind(0)
        attended = scaled_dot_product_attention(query, key, value)
        return self.proj(attended.transpose(1, 2).flatten(2))


class _Mlp(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden)
        self.fc2 = nn.Linear(hidden, dim)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(gelu(self.fc1(tokens)))


class _LayerScale(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(dim))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.gamma


class _Block(nn.Module):
    def __init__(self, dim: int, heads: int, mlp_ratio: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim, eps=_LAYER_NORM_EPS)
        self.attn = _Attention(dim, heads)
        self.ls1 = _LayerScale(dim)
        self.norm2 = nn.LayerNorm(dim, eps=_LAYER_NORM_EPS)
        self.mlp = _Mlp(dim, int(dim * mlp_ratio))
        self.ls2 = _LayerScale(dim)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class Dinov2(nn.Module):
    """Images of any size to the class token. Pixels beyond the last whole patch are left out."""

    num_prefix_tokens = 1

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = timm_arguments(config)
        self.dim = sizes["embed_dim"]
        self.patch_size = sizes["patch_size"]
        self.trained_grid = sizes["img_size"] // self.patch_size
        self.cls_token = nn.Parameter(torch.zeros(1, 1, self.dim))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + self.trained_grid**2, self.dim))
        self.patch_embed = _PatchEmbed(sizes["in_chans"], self.dim, self.patch_size)
        blocks = [_Block(self.dim, sizes["num_heads"], sizes["mlp_ratio"]) for _ in range(sizes["depth"])]
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(self.dim, eps=_LAYER_NORM_EPS)

    @property
    def num_layers(self) -> int:
        return len(self.blocks)

    def positions(self, rows: int, columns: int) -> Tensor:
        """Resampled as DINOv2 was trained to expect. timm's own resampling antialiases, and moves the features."""
        grid = self.pos_embed[:, 1:].unflatten(1, (self.trained_grid, self.trained_grid)).movedim(-1, 1)
        grid = interpolate(grid, (rows, columns), mode="bicubic")
        return torch.cat([self.pos_embed[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.blocks(self._tokens(images))[:, 0])

    def forward_intermediates(
        self, images: Tensor, indices: Sequence[int], norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        grid = (images.shape[2] // self.patch_size, images.shape[3] // self.patch_size)
        tokens = self._tokens(images)
        layers = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in indices:
                layers.append(Intermediate.of_tokens(self.norm(tokens) if norm else tokens, grid, class_token=True))
            if stop_early and index == indices[-1]:
                return None, layers
        return self.norm(tokens[:, 0]), layers

    def _tokens(self, images: Tensor) -> Tensor:
        patches = self.patch_embed(images)
        class_token = self.cls_token.expand(patches.shape[0], -1, -1)
        tokens = torch.cat([class_token, patches.flatten(2).transpose(1, 2)], dim=1)
        return tokens + self.positions(*patches.shape[2:])
