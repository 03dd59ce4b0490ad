"""A policy: which ops make the views and how strongly, and how it is read from text or from a TOML file."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from augwise.data.pixels import MAX_CHANNELS, Pixels
from augwise.errors import InputError, unknown, validated
from augwise.progress import Progress
from augwise.storage.files import read_toml
from augwise.views.draw import Draw
from augwise.views.ops import OPS, Crop, Op, Texture, ops_named
from augwise.views.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor

# Named policies.
PRESETS = {
    "none": "",
    "standard": "crop(scale=0.2)+flip+jitter+gray+blur",
    # The papers' recipes. ArCL uses `concentration` on CIFAR and `moco-v2` on ImageNet.
    "simclr": "crop+flip+jitter(strength=1)+gray+blur",
    "moco-v2": "crop(scale=0.2)+flip+jitter+gray+blur",
    "concentration": "crop+flip+jitter+gray+blur(sigma=1,min_sigma=1)",
    "looc": "crop(scale=0.2)+flip+rotate+jitter+gray+blur",
    # Seen from above there is no upright, and colour is evidence.
    "satellite": "crop(scale=0.2)+flip+vflip+rotate(p=0.75)+jitter(strength=0.125)",
    # No upright either; stain, focus and sensor noise vary between slides.
    "microscopy": "crop(scale=0.3)+flip+vflip+rotate(p=0.75)+jitter(strength=0.25)+blur(p=0.3)+noise(std=0.04)",
    # H&E slides: no upright, and the stains vary between laboratories.
    "histology": "crop(scale=0.3)+flip+vflip+rotate(p=0.75)+stain+jitter(strength=0.125)+blur(p=0.3)",
    # Left and right differ, and findings are small: no flips and mild crops. Exposure varies.
    "xray": "crop(scale=0.4)+jitter(saturation=0,hue=0)+blur(sigma=1,p=0.3)+noise(std=0.04)",
}

AUTO = "auto"
_MOST_CHARACTERS, _NEVER_SHRUNK = 10_000, 16_384

_TERM = re.compile(r"\s*([\w-]+)\s*(?:\(([^()]*)\))?\s*(\+(?=\s*\S)|$)")
_EXAMPLE = "crop(scale=0.2)+flip+jitter(strength=0.5,p=0.8)"


@dataclass(frozen=True, repr=False)
class Policy:
    """A set of augmentation ops, which apply in one fixed order.

    Make one with `Policy.parse`. `str(policy)` parses back to an equal policy.

    Parameters
    ----------
    ops : tuple
        The ops with their settings, in the order in which they apply.

    Examples
    --------
    >>> policy = augwise.Policy.parse("crop(scale=0.2)+flip+jitter")
    >>> result = augwise.preview("images/", "views.png", policy=policy)
    """

    ops: tuple[Op, ...]

    @classmethod
    def parse(cls, source: str | os.PathLike[str] | Policy) -> Policy:
        """Read a policy from text or from a file.

        Parameters
        ----------
        source : str, path or Policy
            Presets and ops joined by `+`, or the path of a TOML file with one table for each op.

        Returns
        -------
        Policy
            The ops that `source` names. One that is spelt out replaces a preset's.

        Examples
        --------
        >>> policy = augwise.Policy.parse("satellite+blur(p=0.3)")
        """
        if isinstance(source, Policy):
            return source
        text = os.fspath(source).strip()
        if not text:
            raise InputError("The policy is empty. Name a preset such as 'standard', or 'none' for no ops.")
        if text.lower() == AUTO:
            raise InputError("'auto' is for train, which then chooses a policy. Run augwise advise to see its choice.")
        if len(text) > _MOST_CHARACTERS:
            raise InputError(f"The policy has over {_MOST_CHARACTERS:,} characters. Name each op once.")
        ops = _parse_file(Path(text)) if text.lower().endswith(".toml") else _parse_text(text)
        return cls(tuple(sorted(ops, key=lambda op: list(OPS).index(op.name))))

    def __str__(self) -> str:
        return "+".join(map(str, self.ops)) or "none"

    def __repr__(self) -> str:
        return f"Policy.parse({str(self)!r})"

    def sample(self, draw: Draw, views: int) -> Plan:
        columns = {op.name: op.sample(draw, views) for op in self.ops}
        if "crop" not in columns:
            columns["crop"] = Crop.central(draw.shapes, views)
        return Plan(columns)

    def views(self, images: np.ndarray | Tensor, n_views: int = 2, size: int = 32, seed: int = 0) -> Tensor:
        """Make augmented views of a batch of images, for a training loop of your own.

        Parameters
        ----------
        images : array or Tensor
            uint8 or uint16 [N,H,W,C], with 1 to 16 channels.
        n_views : int
            The number of views of each image.
        size : int
            The size of a view in pixels.
        seed : int
            Decides every random choice. Pass another one at each step.

        Returns
        -------
        Tensor
            Floats 0..1 [N,n_views,C,size,size]. A tensor's views are made on its device.

        Examples
        --------
        >>> import torch
        >>> images = torch.randint(256, (8, 48, 48, 3), dtype=torch.uint8)
        >>> views = augwise.Policy.parse("standard").views(images, n_views=2, size=32, seed=0)
        """
        import torch  # here, so that a misspelt policy is refused before torch has loaded

        from augwise.views.render import render, render_tensor

        images = images if isinstance(images, torch.Tensor) else np.asarray(images)
        dtype, shape = str(images.dtype).removeprefix("torch."), list(images.shape)
        if len(shape) != 4 or 0 in shape or shape[3] > MAX_CHANNELS or dtype not in ("uint8", "uint16"):
            raise InputError(
                f"Got {dtype} images of shape {shape}. "
                f"Pass uint8 or uint16 [N,H,W,C] with 1 to {MAX_CHANNELS} channels."
            )
        if n_views < 1 or size < 2:
            raise InputError(f"Got n_views={n_views} and size={size}. Ask for 1 or more views of 2 px or more.")
        if isinstance(images, torch.Tensor):
            return render_tensor(images, lambda shapes: self.sample(Draw(seed, 0, shapes), n_views), size)
        pixels = Pixels.from_array(images)
        return render(pixels, self.sample(Draw(seed, 0, pixels.shapes), n_views), size)


Policies = str | os.PathLike[str] | Policy | Sequence[str | os.PathLike[str] | Policy] | None


def parse_several(given: Policies) -> dict[str, Policy]:
    """By the text that each was given as."""
    sources = [given] if isinstance(given, str | os.PathLike | Policy) else given or ()
    return {str(source): Policy.parse(source) for source in sources}


def stored_side(policy: Policy, size: int) -> int:
    """The length of an image's shorter edge at which the policy's smallest crop still has about size x size pixels."""
    if native_side(policy):
        return _NEVER_SHRUNK
    scale = min((op.scale for op in policy.ops if isinstance(op, Crop)), default=1.0)
    return math.ceil(size / math.sqrt(scale))


def native_side(policy: Policy) -> int | None:
    """The size of its crops in pixels, if they are cut without resizing."""
    return next((op.side for op in policy.ops if isinstance(op, Crop)), None)


def for_local_views(policy: Policy, size_share: float) -> Policy:
    """With smaller crops, for views of this share of the size. `standard` gives DINO's 5% to 40% of the area."""

    def smaller(crop: Crop) -> Crop:
        side = crop.side and round(crop.side * size_share)
        return crop.model_copy(update={"scale": crop.scale / 4, "max_scale": 0.4 * crop.max_scale, "side": side})

    return Policy(tuple(smaller(op) if isinstance(op, Crop) else op for op in policy.ops))


def stylised_source(policy: Policy) -> str | None:
    return next((op.source for op in policy.ops if isinstance(op, Texture)), None)


def including(policy: Policy, names: Iterable[str]) -> Policy:
    """The policy with these ops, or groups of ops, added at their defaults where it lacks them."""
    ops = {op: OPS[op]() for name in names for op in ops_named(name)} | {op.name: op for op in policy.ops}
    return Policy(tuple(ops[name] for name in OPS if name in ops))


def for_channels(policy: Policy, channels: int, progress: Progress) -> Policy:
    """The policy without what means nothing on these channels."""
    names = {op.name for op in policy.ops}
    if channels == 1 and names & {"gray", "jitter"}:
        progress.notice("op-left-out", "The images have one channel, so gray, saturation and hue are left out.")
    elif channels != 3 and names & {"gray", "jitter"}:
        progress.notice(
            "op-left-out",
            f"The images have {channels} bands: jitter leaves out hue, "
            "and saturation and gray blend towards the mean of the bands.",
        )
    for op in policy.ops:
        if channels not in op.channels and op.name != "gray":
            progress.notice(
                "op-left-out",
                f"{op.name} means nothing on images of {channels} channel{'s' * (channels > 1)}, so it is left out.",
            )
    return suited(policy, channels)


def suited(policy: Policy, channels: int) -> Policy:
    return Policy(tuple(op for op in policy.ops if channels in op.channels))


def without(policy: Policy, name: str) -> Policy:
    """The policy less an op, or a group of ops."""
    return Policy(tuple(op for op in policy.ops if op.name not in ops_named(name)))


def single_ops(channels: int) -> dict[str, Policy]:
    """Each op alone and always on, to measure what it does. `gray` is there even where it can do nothing."""
    names = [name for name, op in OPS.items() if channels in op.channels or name == "gray"]
    return {name: Policy.parse("crop(scale=0.2)" if name == "crop" else f"{name}(p=1)") for name in names}


def _parse_text(text: str) -> list[Op]:
    """Ops and presets joined by `+`. An op that is spelt out replaces a preset's."""
    from_presets: dict[str, Op] = {}
    spelt_out: dict[str, Op] = {}
    position = 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            raise InputError(f"Cannot read the policy at '{text[position:]}'. Write it like {_EXAMPLE}.")
        position = term.end()
        name, settings = term[1].lower(), _settings(term[1], term[2] or "")
        if name in PRESETS:
            if settings:
                raise InputError(f"The preset '{name}' has no parameters. Add an op, as in {name}+blur(p=1).")
            from_presets |= {op.name: op for op in _parse_text(PRESETS[name])}
        elif name not in OPS:
            raise unknown("op or preset", name, [*OPS, *PRESETS])
        elif name in spelt_out:
            raise InputError(f"The policy names '{name}' twice. Each op applies once: keep one of them.")
        else:
            spelt_out[name] = _build(name, settings)
    return list((from_presets | spelt_out).values())


def _parse_file(path: Path) -> list[Op]:
    """One table per op, beside an optional `version`."""
    tables = read_toml(path, "policy")
    for name, settings in tables.items():
        if name not in OPS:
            raise unknown(f"op in {path}:", name, OPS)
        if not isinstance(settings, dict):
            raise InputError(f"In {path}, '{name}' must be a table. Write [{name}] above its parameters.")
    return [_build(name, settings) for name, settings in tables.items()]


def _build(name: str, settings: Mapping[str, object]) -> Op:
    return validated(OPS[name], settings, f"{name} parameter")


def _settings(op: str, text: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or key in settings:
            raise InputError(f"In {op}({text}), give each parameter once, as name=value: {_EXAMPLE}.")
        settings[key] = value
    return settings
