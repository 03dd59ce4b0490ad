"""A vision model of the transformers library, as a network from images to one vector each."""

from __future__ import annotations

import inspect
import math
import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from augwise.errors import InputError, import_extra, listing
from augwise.models.backbones.base import Intermediate
from augwise.models.weights import ForeignNames, Weights

# What transformers calls the learnt tokens that stand before the patches.
_CLASS_TOKENS = ("cls_token", "class_embedding")
_REGISTERS = ("distillation_token", "register_tokens")
# What it calls the LayerNorm after the last layer.
_FINAL_NORMS = ("layernorm", "post_layernorm", "norm")
# The inputs that augwise can give. The last two are those of SigLIP 2's NaFlex models.
_INPUTS = ("self", "pixel_values", "pixel_attention_mask", "spatial_shapes")

# Pairs of a part of a published name and what transformers 5.27 calls it.
_ATTENTION = (
    ("attention.attention.query", "attention.q_proj"),
    ("attention.attention.key", "attention.k_proj"),
    ("attention.attention.value", "attention.v_proj"),
    ("attention.output.dense", "attention.o_proj"),
)
_MLP = (("intermediate.dense", "mlp.fc1"), ("output.dense", "mlp.fc2"))
_VIT = (("encoder.layer.", "layers."), *_ATTENTION, *_MLP)
_SWIN = (
    *((published.replace(".attention.", ".self."), later) for published, later in _ATTENTION),
    ("attention.self.relative_position", "attention.relative_position_bias.relative_position"),
    *_MLP,
)
_DINOV2 = (*_ATTENTION, ("mlp.weights_out", "mlp.down_proj"))
_RENAMED = {
    "vit": _VIT,
    "vit_mae": _VIT,
    "vit_msn": _VIT,
    "deit": _VIT,
    "ijepa": _VIT,
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2,
    "dinov3_vit": (("layer.", "model.layer."),),
    "dinov3_convnext": (("stages.", "model.stages."),),
    "swin": _SWIN,
}
# A large DINOv2 was published with one layer where 5.27 has two.
_FUSED = "mlp.weights_in"
_HALVES = ("mlp.gate_proj", "mlp.up_proj")
# Swin computes this table from its sizes. transformers 5.0 counted it among the weights.
_COMPUTED = "relative_position_index"
# These were published as one tower of a model of images and text.
_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
_TOWER = "vision_model."


def import_transformers(place: str) -> Any:
    return import_extra("transformers", "transformers", f"The model {place}")


class TransformersModel(ForeignNames):
    """Its output is the model's pooled output if it has one, or else its class token."""

    def __init__(self, place: str, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._place = place
        self._config = config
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
        output = self.model(**self._inputs(images))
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

    def published_weights(self) -> Weights:
        return _under_model(_published(self.model))

    def released_weights(self, later: bool) -> Weights:
        if not later:
            return _under_model(_early_weights(self.model))
        published = _published(self.model)
        return _under_model(with_later_names(published, self.model.config.model_type))

    def with_own_names(self, weights: Weights) -> Weights:
        own = self.state_dict()
        if not weights or weights.keys() == own.keys():
            return weights
        stored = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        published = with_published_names(stored, self.model.config.model_type)
        loaded = _under_model(_build(self._place, self._config, published).state_dict())
        return {name: loaded[name] for name in own}

    def _inputs(self, images: Tensor) -> dict[str, Any]:
        inputs: dict[str, Any] = {"pixel_values": images}
        if "interpolate_pos_encoding" in self._accepted:
            inputs["interpolate_pos_encoding"] = True
        if "noise" in self._accepted:  # MAE sorts its patches by this, and would shuffle them
            patch = self.model.config.patch_size
            count = (images.shape[2] // patch) * (images.shape[3] // patch)
            inputs["noise"] = torch.arange(count, device=images.device).float().expand(images.shape[0], -1)
        if "spatial_shapes" in self._accepted:
            inputs |= _as_patches(images, self.model.config.patch_size)
        return inputs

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


def _under_model(weights: Weights) -> Weights:
    return {f"model.{name}": tensor for name, tensor in weights.items()}


def _as_patches(images: Tensor, patch: int) -> dict[str, Tensor]:
    """A NaFlex model takes each image as a list of flat patches, with the shape of their grid."""
    grid = images.unfold(2, patch, patch).unfold(3, patch, patch)  # [N,C,rows,columns,patch,patch]
    patches = grid.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
    return {
        "pixel_values": patches,
        "pixel_attention_mask": patches.new_ones(patches.shape[:2], dtype=torch.int32),
        "spatial_shapes": torch.tensor(grid.shape[2:4]).expand(images.shape[0], -1),
    }


def _build(place: str, config: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    transformers = import_transformers(place)
    if "mask_ratio" in config:  # MAE would hide patches
        config = config | {"mask_ratio": 0.0}
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model of type '{config.get('model_type')}', and augwise runs no code that comes "
            f"with {place}. Upgrade transformers, or load the model yourself and pass it in Python."
        )
    try:
        settings = transformers.AutoConfig.for_model(**config)
        model_class = transformers.MODEL_MAPPING[type(settings)]
    except Exception as error:  # each config checks its values in its own way
        raise InputError(
            f"transformers cannot build {place} from its config.json ({' '.join(str(error).split())}). "
            "Load the model yourself and pass it in Python."
        ) from None
    _require_images_alone(place, model_class)
    if not weights:
        return model_class(settings)

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the classifier's weights as unused
    transformers.logging.disable_progress_bar()
    try:
        model, found = model_class.from_pretrained(
            None, config=settings, state_dict=weights, output_loading_info=True, dtype="float32"
        )
    except RuntimeError:
        raise InputError(
            f"The weights in {place} have other shapes than its config.json says. Download or save the model again."
        ) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = [key for key in found["missing_keys"] if not key.startswith("pooler.dense") and _COMPUTED not in key]
    if missing:
        raise InputError(f"The weights in {place} lack {listing(missing)}. Download or save the model again.")
    return model


def _require_images_alone(place: str, model_class: Any) -> None:
    accepted = inspect.signature(model_class.forward).parameters
    if model_class.main_input_name != "pixel_values" or "pixel_values" not in accepted:
        raise InputError(f"{place} is no model of images. Give one such as hf:facebook/dinov2-small.")
    named = [each for each in accepted.values() if each.kind == each.POSITIONAL_OR_KEYWORD]
    needed = [each.name for each in named if each.default is each.empty and each.name not in _INPUTS]
    if needed:
        raise InputError(
            f"{place} needs {listing(needed)} beside an image. Wrap it in your own module, and pass that in Python."
        )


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


# The names of a transformers model's parameters.
#
# transformers renames them in memory from one version to the next, but always reads the names under which a model was
# published. So augwise stores those. Format version 2 stored the names in memory, which in transformers 5.0 were the
# published ones, and in 5.27 were not.


def _published(model: Any) -> Weights:
    """As `save_pretrained` would write them."""
    from transformers.core_model_loading import revert_weight_conversion

    weights = with_published_names(revert_weight_conversion(model, model.state_dict()), model.config.model_type)
    is_swin = model.config.model_type == "swin"
    return {name: tensor for name, tensor in weights.items() if not (is_swin and name.endswith(_COMPUTED))}


def _early_weights(model: Any) -> Weights:
    """As transformers 5.0 had them in memory."""
    kind = model.config.model_type
    weights = _published(model)
    if kind == "swin":
        return weights | with_published_names({n: t for n, t in model.named_buffers() if n.endswith(_COMPUTED)}, kind)
    if kind == "pixio":  # a later version takes its MLP for a renamed one
        for published, later in _MLP:
            weights = {re.sub(rf"(?<=\d\.){published}", later, name): tensor for name, tensor in weights.items()}
    return weights


def with_published_names(weights: Mapping[str, Tensor], model_type: str) -> Weights:
    """From the published names, or from those of transformers 5.27."""
    renamed = {}
    for name, tensor in weights.items():
        for published, later in _RENAMED.get(model_type, ()):
            name = name.replace(later, published)
        if model_type in _TOWERS and not name.startswith(_TOWER):
            name = _TOWER + name
        renamed[name] = tensor
    if _RENAMED.get(model_type) is _DINOV2:
        gate, up = _HALVES
        for name in [name for name in renamed if gate in name]:
            halves = [renamed.pop(name), renamed.pop(name.replace(gate, up))]
            renamed[name.replace(gate, _FUSED)] = torch.cat(halves)
    return renamed


def with_later_names(weights: Mapping[str, Tensor], model_type: str) -> Weights:
    """From the published names to those of transformers 5.27."""
    renamed: Weights = {}
    for name, tensor in weights.items():
        for published, later in _RENAMED.get(model_type, ()):
            name = name.replace(published, later)
        if _FUSED in name:
            renamed |= {name.replace(_FUSED, half): part for half, part in zip(_HALVES, tensor.chunk(2), strict=True)}
        else:
            renamed[name.removeprefix(_TOWER)] = tensor
    return renamed
