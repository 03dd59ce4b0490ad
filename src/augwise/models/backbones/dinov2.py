"""DINOv2 as transformers publishes it, on timm's vision transformer, so that a plain install can load it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor
from torch.nn.functional import interpolate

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


class Dinov2(VisionTransformer):
    """Images of any size to the class token."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(
            **timm_arguments(config), init_values=1.0, num_classes=0, dynamic_img_size=True, weight_init="skip"
        )

    def positions(self, rows: int, columns: int) -> Tensor:
        """Resampled as DINOv2 was trained to expect. timm's own resampling antialiases, and moves the features."""
        assert self.pos_embed is not None
        grid = self.pos_embed[:, 1:].unflatten(1, self.patch_embed.grid_size).movedim(-1, 1)
        grid = interpolate(grid, (rows, columns), mode="bicubic")
        return torch.cat([self.pos_embed[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        assert self.cls_token is not None
        patches = self.patch_embed.proj(images)
        tokens = torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches.flatten(2).transpose(1, 2)], dim=1)
        return self.norm(self.blocks(tokens + self.positions(*patches.shape[2:]))[:, 0])
