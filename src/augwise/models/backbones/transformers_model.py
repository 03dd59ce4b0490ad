"""A vision model of the transformers library, as a network from images to one vector each."""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from augwise.errors import InputError, import_extra, listing
from augwise.models.backbones.base import Intermediate

# What transformers calls the learnt tokens that stand before the patches.
_CLASS_TOKENS = ("cls_token", "class_embedding")
_REGISTERS = ("distillation_token", "register_tokens")
# What it calls the LayerNorm after the last layer.
_FINAL_NORMS = ("layernorm", "post_layernorm", "norm")


def import_transformers(place: str) -> Any:
    return import_extra("transformers", "transformers", f"The model {place}")


class TransformersModel(nn.Module):
    """Its output is the model's pooled output if it has one, or else its class token."""

    def __init__(self, place: str, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._place = place
        self.model = _build(place, config, weights)
        # A dense pooler is left untrained by most checkpoints.
        if hasattr(getattr(self.model, "pooler", None), "dense"):
            self.model.pooler = None
        self._accepted = set(inspect.signature(self.model.forward).parameters)
        self._has_class_token = self._count_tokens(_CLASS_TOKENS) > 0
        self._registers = self._count_tokens(_REGISTERS)
        self.num_prefix_tokens = self._has_class_token + self._registers

        # transformers cannot stop after a layer, and its `hidden_states` differ in kind from model to model.
        # So each layer gets one hook for life, which is idle unless its thread has asked for layers.
        layers = layers_of(self.model)
        for layer in layers:
            layer.register_forward_hook(_record)
        self.num_layers = len(layers)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self._options(images))
        pooled = output.get("pooler_output")
        if pooled is not None:
            return pooled.flatten(1)
        hidden = output.last_hidden_state
        return hidden.mean(dim=(2, 3)) if hidden.ndim == 4 else hidden[:, 0]

    def forward_intermediates(
        self, images: Tensor, indices: Sequence[int], norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        outputs: list[Tensor] = []
        embeddings = None
        _RECORDING.outputs = outputs
        # A tracer cannot follow the exception, and itself drops the layers whose outputs are not used.
        _RECORDING.stop_after = indices[-1] + 1 if stop_early and not torch.compiler.is_compiling() else None
        try:
            with suppress(_StopEarly):
                embeddings = self(images)
        finally:
            _RECORDING.outputs = None
        return embeddings, [self._intermediate(outputs[index], images, norm) for index in indices]

    def _options(self, images: Tensor) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in self._accepted:
            options["interpolate_pos_encoding"] = True
        if "noise" in self._accepted:  # MAE sorts its patches by this, and would shuffle them
            patch = self.model.config.patch_size
            count = (images.shape[2] // patch) * (images.shape[3] // patch)
            options["noise"] = torch.arange(count, device=images.device).float().expand(images.shape[0], -1)
        return options

    def _count_tokens(self, names: Sequence[str]) -> int:
        found = [each for name, each in self.model.named_parameters() if name.rpartition(".")[2] in names]
        return sum(math.prod(tokens.shape[:-1]) for tokens in found)

    def _intermediate(self, output: Tensor, images: Tensor, norm: bool) -> Intermediate:
        if output.ndim == 4:
            return Intermediate(output)
        if norm:
            output = self._final_norm(output)
        grid = self._grid(images, output.shape[1] - self.num_prefix_tokens)
        return Intermediate.of_tokens(output, grid, self._has_class_token, self._registers)

    def _final_norm(self, tokens: Tensor) -> Tensor:
        for name, layer in self.model.named_modules():
            final = name.removeprefix("vision_model.") in _FINAL_NORMS and isinstance(layer, nn.LayerNorm)
            if final and layer.normalized_shape == tokens.shape[-1:]:
                return layer(tokens)
        return tokens

    def _grid(self, images: Tensor, patches: int) -> tuple[int, int]:
        """The rows and columns of patches. Swin pads an image to whole patches, and halves its grid at each stage."""
        patch = getattr(self.model.config, "patch_size", None)
        if isinstance(patch, int):
            height, width = images.shape[2:]
            if (height // patch) * (width // patch) == patches:
                return height // patch, width // patch
            for stage in range(self.num_layers):
                stride = patch * 2**stage
                if math.ceil(height / stride) * math.ceil(width / stride) == patches:
                    return math.ceil(height / stride), math.ceil(width / stride)
        raise InputError(
            f"The tokens of {self._place} form no grid of patches, so its inner layers cannot be used. "
            "Give another model, such as hf:facebook/dinov2-small."
        )


def _build(place: str, config: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    transformers = import_transformers(place)
    if "mask_ratio" in config:  # MAE would hide patches
        config = config | {"mask_ratio": 0.0}
    try:
        settings = transformers.AutoConfig.for_model(**config)
        model_class = transformers.MODEL_MAPPING[type(settings)]
    except (KeyError, ValueError):
        raise InputError(
            f"transformers has no model of type '{config.get('model_type')}', and augwise runs no code that comes "
            f"with {place}. Upgrade transformers, or load the model yourself and pass it in Python."
        ) from None
    accepted = inspect.signature(model_class.forward).parameters
    if model_class.main_input_name != "pixel_values" or "pixel_values" not in accepted:
        raise InputError(f"{place} is no model of images. Give one such as hf:facebook/dinov2-small.")
    if not weights:
        return model_class(settings)

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the classifier's weights as unused
    transformers.logging.disable_progress_bar()
    try:
        model, found = model_class.from_pretrained(
            None, config=settings, state_dict=weights, output_loading_info=True, dtype="float32"
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = [key for key in found["missing_keys"] if not key.startswith("pooler.dense")]
    if missing:
        raise InputError(f"The weights in {place} lack {listing(missing)}. Download or save the model again.")
    return model


def layers_of(model: nn.Module) -> list[nn.Module]:
    """A transformer's blocks, or a convolutional network's stages."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1:
            return list(module)
    return []


class _Recording(threading.local):
    outputs: list[Tensor] | None = None
    stop_after: int | None = None


class _StopEarly(Exception):
    """The last layer that was asked for has run."""


_RECORDING = _Recording()


def _record(layer: nn.Module, inputs: Any, output: Any) -> None:
    if _RECORDING.outputs is None:
        return
    _RECORDING.outputs.append(output if isinstance(output, Tensor) else output[0])
    if len(_RECORDING.outputs) == _RECORDING.stop_after:
        raise _StopEarly
