"""From what the user calls MODEL to an Encoder, and from an Encoder to its file."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pydantic import BaseModel
from torch import nn

from augwise.data.catalog import Catalog
from augwise.data.loading import load_images
from augwise.errors import InputError, require_within
from augwise.models import hub
from augwise.models.backbones import BACKBONES
from augwise.models.backbones.huggingface import HuggingFaceBackbone
from augwise.models.backbones.joined import build_encoder
from augwise.models.backbones.module import Function, Wrapped, module_spec
from augwise.models.close_up import CloseUp, CloseUpInfo
from augwise.models.deferred import DeferredEncoder, note_path, read_note, write_note
from augwise.models.encoder import Encoder, Heads
from augwise.models.framing import ONE_SQUARE, Squares
from augwise.models.spec import CLOSE_UP, EncoderSpec, Frame
from augwise.models.weights import load_weights, skipping_init
from augwise.progress import Progress
from augwise.sources import sample_catalog, typical_side
from augwise.storage.run import RunFolder, is_any_run
from augwise.storage.tensors import format_of, read_tensors, write_tensors
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE
from augwise.views.policy import Policy, stored_side

ModelLike = str | os.PathLike[str] | nn.Module | Function
_MODULE_SIZE = 224
# A pretrained model then saw a central square, resized bilinearly.
_FRAMING_OF_VERSION_1 = {"frame": "center", "crop_mode": "center", "interpolation": "bilinear"}


def as_encoder(
    model: ModelLike,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    catalog: Catalog | None = None,
    progress: Progress | None = None,
) -> Encoder:
    """Every verb opens its MODEL through this. A bare module takes its channels and its size from `catalog`."""
    if isinstance(model, Encoder):
        encoder = model
    elif isinstance(model, str | os.PathLike):
        spec = pretrained_spec(model, progress=progress)
        encoder = Encoder(spec, pretrained=True) if spec else _stored_encoder(model)
    elif callable(model):
        encoder = _module_encoder(model, size, catalog)
    else:
        raise InputError(f"A {type(model).__name__} is no model. Give a path, a name or an nn.Module.")
    return encoder if heads is None and size is None and frame is None else encoder.variant(heads, size, frame)


def encoder_of_file(
    model: ModelLike, fingerprint: str, path: str | os.PathLike[str], progress: Progress | None
) -> Encoder:
    """MODEL, if it is the encoder that the detector or the segmenter in `path` was fitted on."""
    encoder = as_encoder(model, progress=progress)
    if not encoder.has_fingerprint(fingerprint):
        raise InputError(
            f"{path} was fitted on another encoder. Give the MODEL that it was fitted with, or fit a new one."
        )
    return encoder


def deferred_encoder(
    model: ModelLike,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    catalog: Catalog | None = None,
    progress: Progress | None = None,
) -> Encoder:
    """As `as_encoder`, for a verb that may find all its embeddings cached. The network is built when it is needed."""
    if not isinstance(model, str | os.PathLike):
        return as_encoder(model, heads, size, frame, catalog, progress)
    progress = progress or Progress()
    stored = encoder_file(model)
    place = Path(os.fspath(model).split(":")[-1]).expanduser()
    path_for = partial(note_path, os.fspath(model), str(stored), place.exists() and str(Path.cwd()), heads)
    if note := read_note(path := path_for(size, frame)):
        return DeferredEncoder(note, path, lambda: as_encoder(model, heads, size, frame))
    said = len(progress.notices)
    encoder = as_encoder(model, heads, size, frame, progress=progress)
    if len(progress.notices) == said:  # a notice must be given again
        files = [stored.absolute()] if stored else hub.files_in(encoder.family.folder())
        write_note([path, path_for(encoder.spec.size, encoder.spec.frame)], encoder, files)  # as a classifier will ask
    return encoder


class EncoderStamp(BaseModel):
    """What a classifier stores of its encoder. The defaults are what a file of format version 1 meant."""

    encoder: str  # a fingerprint
    heads: tuple[str, ...] | None = None
    size: int | None = None
    frame: Frame | None = None
    close_up: CloseUpInfo | None = None
    squares: Squares = ONE_SQUARE
    measures: bool = False

    @classmethod
    def of(cls, encoder: Encoder) -> EncoderStamp:
        spec = encoder.spec
        return EncoderStamp(
            encoder=encoder.fingerprint(),
            heads=spec.heads,
            size=spec.size,
            frame=spec.frame,
            close_up=encoder.close_up and encoder.close_up.info,
            squares=spec.squares,
            measures=encoder.measures,
        )


def stamped_encoder(
    model: ModelLike,
    stamp: EncoderStamp,
    close_up: CloseUp | None,
    path: object,
    heads: Heads = None,
    size: int | None = None,
    frame: str | None = None,
    progress: Progress | None = None,
    deferred: bool = False,
) -> Encoder:
    """MODEL as the classifier at `path` knew it, with its heads, size and framing. Any other model is refused."""
    if frame is not None and ((frame == CLOSE_UP) != (close_up is not None) or stamp.squares != ONE_SQUARE):
        raise InputError(f"{path} was fitted with another --frame. Leave it out, or fit a new one on the labels.")
    frame = stamp.frame if frame in (None, CLOSE_UP) else frame
    size = size or stamp.size
    opened = (deferred_encoder if deferred else as_encoder)(model, heads, size, frame, progress=progress)
    for encoder in _as_each_release_opened(opened, model, heads):
        if heads is None and stamp.heads is not None and set(stamp.heads) < set(encoder.spec.heads):
            encoder = encoder.variant(stamp.heads or "none")
        encoder = encoder.with_close_up(close_up) if close_up else encoder.in_squares(stamp.squares)
        encoder = encoder.for_measuring() if stamp.measures else encoder
        if encoder.has_fingerprint(stamp.encoder):
            return encoder
        if stamp.encoder == _fingerprint_of_version_1(encoder):
            encoder = copy.copy(encoder)
            encoder.spec = encoder.spec.model_copy(update=_FRAMING_OF_VERSION_1)
            return encoder
    raise InputError(
        f"{path} was fitted on another encoder, or on images prepared in another way. Give the MODEL, --heads, "
        "--size and --frame that it was fitted with, or fit a new one on the labels."
    )


def _as_each_release_opened(encoder: Encoder, model: ModelLike, heads: Heads) -> Iterator[Encoder]:
    yield encoder
    family, spec = encoder.family, encoder.spec
    if isinstance(family, HuggingFaceBackbone) and isinstance(model, str | os.PathLike) and not encoder_file(model):
        earlier = Encoder(family.spec_without_processor(spec.architecture), network=encoder.backbone)
        yield earlier.variant(heads, spec.size, spec.frame)


def _fingerprint_of_version_1(encoder: Encoder) -> str:
    digest = hashlib.sha256(f"{encoder.spec.size} {encoder.spec.crop_fraction}".encode())
    for _, tensor in sorted(encoder.state_dict().items()):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def model_name(model: ModelLike) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    return model.spec.backbone if isinstance(model, Encoder) else getattr(model, "__name__", type(model).__name__)


def pretrained_spec(
    model: str | os.PathLike[str], channels: int = 3, progress: Progress | None = None
) -> EncoderSpec | None:
    """If `model` is someone else's published model, rather than one that augwise stored."""
    if encoder_file(model) or is_any_run(RunFolder(model).path):
        return None
    found = (backbone.find(os.fspath(model), channels, progress or Progress()) for backbone in reversed(BACKBONES))
    return next(filter(None, found), None)


def encoder_file(model: str | os.PathLike[str]) -> Path | None:
    run = RunFolder(model)
    if run.path.is_file() and run.path.suffix == ".safetensors":
        return run.path
    exported = run.path / hub.WEIGHTS
    return run.encoder if run.encoder.is_file() else exported if exported.is_file() and format_of(exported) else None


def save_encoder(encoder: Encoder, path: Path) -> None:
    spec, weights = encoder.family.stored(encoder.with_close_up(None).spec, encoder.backbone)
    named = {f"backbone.{name}": tensor for name, tensor in weights.items()}
    header = spec.without_paths().model_dump(mode="json")
    if encoder.close_up:
        named |= encoder.close_up.stored_tensors()
        header["close_up"] = encoder.close_up.info.model_dump(mode="json")
    write_tensors(path, "encoder", named, header)


def _stored_encoder(model: str | os.PathLike[str]) -> Encoder:
    if (path := encoder_file(model)) is None:
        if is_any_run(RunFolder(model).path):
            raise InputError(f"The run in {model} has no encoder yet. Finish it: give its command again with --resume.")
        raise InputError(
            f"{model} is no model. Give a folder made by augwise adapt, train or export, or by transformers or timm, "
            "or a name such as hf:facebook/dinov2-small or timm:resnet50."
        )
    exported = format_of(path) == "export"
    weights, info = read_tensors(path, "export" if exported else "encoder")
    close_up = CloseUp.taken_from(weights, info.pop("close_up", None))
    with skipping_init():
        encoder = build_encoder(EncoderSpec.model_validate(info))
    load_weights(encoder.backbone if exported else encoder, weights, path, "Restore the file from a copy.")
    return encoder.with_close_up(close_up)


def _module_encoder(model: Function, size: int | None, catalog: Catalog | None) -> Encoder:
    network = Wrapped(model)
    if catalog:
        channels = load_images(sample_catalog(catalog, 32), SMALLEST_SIZE, Progress(quiet=True)).channels
    else:
        channels = next((layer.in_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), 3)
    if size is None:
        size = min(max(typical_side(catalog), SMALLEST_SIZE), _MODULE_SIZE) if catalog else _MODULE_SIZE
    require_within("size", size, SMALLEST_SIZE, LARGEST_SIZE)
    spec = module_spec(model, channels, size, stored_side(Policy.parse("standard"), size))
    return Encoder(spec, network=network.cpu())
