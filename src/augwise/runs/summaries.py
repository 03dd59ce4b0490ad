"""Settings as short phrases, for the terminal and the report."""

from __future__ import annotations

from itertools import groupby, starmap

from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.models.encoder import Encoder
from augwise.training.recipe import Recipe


def describe_data(images: ImageSet) -> str:
    counts = ", ".join(f"{count:,} {split}" for split, count in images.split_counts().items())
    parts = [
        counts + (" (held out by augwise)" if images.held_out else ""),
        f"{len(images.target.classes)} classes" if images.target else "no labels",
        *([f"{len(images.groups.classes):,} groups"] if images.groups else []),
        {1: "gray", 3: "RGB"}.get(images.channels, f"{images.channels} bands"),
    ]
    return f"{images.name}: {'; '.join(parts)}"


def describe_encoder(encoder: Encoder) -> str:
    spec, parameters = encoder.spec, sum(parameter.numel() for parameter in encoder.parameters())
    stem = " with a small stem" if spec.small_stem else ""
    heads = f" and last stages for {'+'.join(spec.heads)}" if spec.heads else ""
    return f"{spec.backbone}{stem}{heads} at {spec.size} px, {parameters / 1e6:.2g}M weights, {encoder.dim} features"


def _describe_setting(name: str, value: float | list[str]) -> str:
    if isinstance(value, bool):
        return name * value
    if isinstance(value, list):
        return f"{name} {'+'.join(value)}" if value else ""
    return f"{name.replace('_', ' ')} {value:g}"


def _describe_sizes(sizes: tuple[int, ...]) -> str:
    return ", then ".join(f"{size} px" for size, _ in groupby(sizes))


def describe_run(
    images: ImageSet, encoder: Encoder, init: str | None, recipe: Recipe, machine: Machine
) -> dict[str, str]:
    settings = ", ".join(filter(None, starmap(_describe_setting, recipe.method_settings.items())))
    epochs = recipe.steps / (len(images.training_indices) // recipe.batch_size)
    return {
        "data": describe_data(images),
        "method": f"{recipe.method} ({settings})",
        "policy": recipe.policy,
        "backbone": describe_encoder(encoder) + (f", starting from {init}" if init else ""),
        "views": _describe_sizes(recipe.view_sizes)
        + (f"; local views of {_describe_sizes(recipe.local_sizes)}" if recipe.local_sizes else ""),
        "length": f"{round(epochs, 1):g} epochs: {recipe.steps:,} steps of {recipe.batch_size} images",
        "optimiser": f"{recipe.optimizer}, learning rate {recipe.lr:g}, weight decay {recipe.weight_decay:g}",
        "machine": str(machine),
        "seed": str(recipe.seed),
    }
