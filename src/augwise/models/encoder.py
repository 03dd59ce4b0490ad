"""The Encoder: a network together with everything that prepares its images."""

from __future__ import annotations

import copy
import hashlib
import math
from collections.abc import Sequence

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize

from augwise.data.decode.planes import MAX_ELONGATION
from augwise.data.pixels import Pixels
from augwise.errors import InputError, require_within, validated
from augwise.models.backbones import backbone_named
from augwise.models.backbones.base import Backbone, Branched, Intermediate, Part, base_of
from augwise.models.close_up import CloseUp
from augwise.models.framing import ONE_SQUARE, Squares, as_strip, join_squares, render_whole, split_squares
from augwise.models.spec import CLOSE_UP, EncoderSpec, FrameOption
from augwise.models.weights import Weights, every_spelling, published_weights
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE, OpNames

Heads = str | Sequence[str] | None
# The length of what a strip's squares share, in its embedding. More hides flaws, and less the kind of material.
_USUAL_SHARE = 0.25
# In an embedding for measuring, these give the spreads and the usual embedding about as much say as the means.
SPREAD_WEIGHT = 2.0
_EMBEDDING_WEIGHT = 0.1
_TINY = 1e-12


class Encoder(nn.Module):
    """A module from floats 0..1 [N,C,H,W] to embeddings [N,dim]. It normalises its input itself.

    Get one from `augwise.load`.

    Attributes
    ----------
    dim : int
        The length of an embedding.
    parts : list of (name, dim)
        The runs of features that an embedding is made of. Only an adapted encoder has several.
    num_layers : int
        How many inner layers `forward_intermediates` and `intermediates` can give. A module of your own has none.
    num_prefix_tokens : int
        How many class tokens and registers a transformer has beside its patches.
    spec : EncoderSpec
        How images are prepared: `size`, `channels`, `frame`, `interpolation`, and for 16-bit or float images the
        `value_range` that maps them to 0..1.
    backbone : nn.Module
        The network, which takes normalised images.
    close_up : CloseUp or None
        If `adapt` chose close-ups, what finds them. `embed` then gives `encoder(encoder.framed(images))`.

    Examples
    --------
    >>> encoder = augwise.load("runs/first")
    >>> embeddings = encoder(torch.rand(4, 3, encoder.spec.size, encoder.spec.size))
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        spec: EncoderSpec,
        pretrained: bool = False,
        *,
        network: nn.Module | None = None,
        family: Backbone | None = None,
    ) -> None:
        super().__init__()
        self._prepare(spec)
        self.family = family or backbone_named(spec.backbone)
        if network is None:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(spec.seed)
                network = Branched(self.family, spec, pretrained) if spec.heads else self.family.build(spec, pretrained)
        self.backbone = network
        self.dim = self.eval().check_size(spec.size, "--size")

    def _prepare(self, spec: EncoderSpec) -> None:
        self.spec = spec
        self.close_up: CloseUp | None = None
        self.measures = False  # see `for_measuring`
        self._whole_side = spec.stored_side  # for when it is shown one square again
        self.register_buffer("mean", torch.tensor(spec.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(-1, 1, 1), persistent=False)

    @property
    def parts(self) -> list[Part]:
        if self.spec.squares != ONE_SQUARE:
            return [Part("strip", self.dim)]
        if self.measures:
            return [Part("patches", self.dim)]
        return self.family.parts(self.backbone, self.dim)

    @property
    def num_layers(self) -> int:
        return self.family.num_layers(base_of(self.backbone))

    @property
    def num_prefix_tokens(self) -> int:
        return self.family.num_prefix_tokens(base_of(self.backbone))

    @property
    def cacheable(self) -> bool:
        """Whether the weights and the spec alone decide the embeddings."""
        return self.family.cacheable(self.backbone)

    @property
    def few_label_basis(self) -> Tensor | None:
        """[feature, feature]: a linear map after which a few labels are learnt better, if there is one."""
        return (
            self.family.few_label_basis(self.backbone)
            if self.spec.squares == ONE_SQUARE and not self.measures
            else None
        )

    def check_size(self, size: int, option: str) -> int:
        """Refuse a size that the backbone cannot take; else return the length of an embedding."""
        is_plain = not self.spec.heads and not self.measures and self.spec.squares == ONE_SQUARE
        if is_plain and (known := self.family.known_dim(self.backbone, size)):
            return known
        try:
            with torch.no_grad():
                return self(self.mean.new_zeros(2, self.spec.channels, size, size)).shape[1]
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{self.spec.backbone} cannot take images of {size} px ({error}). Choose another {option}."
            ) from None

    def normalise(self, images: Tensor) -> Tensor:
        return (images.to(self.mean.dtype) - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        if self.measures:
            return self.pooled_patches(images)[0]
        return self._embed(images) if self.spec.squares == ONE_SQUARE else self.along_strips(images)[0]

    def pooled_patches(self, images: Tensor) -> tuple[Tensor, list[Intermediate]]:
        """Each channel's mean and spread over the patches, averaged over the later layers, then the usual embedding.

        Also those layers. Of a network that widens, only the ones as wide as its middle are taken.
        """
        first = self.num_layers // 4
        embeddings, layers = self.forward_intermediates(images, range(first, self.num_layers))
        width = int(layers[self.num_layers // 2 - first].patches.shape[1])
        layers = [layer for layer in layers if layer.patches.shape[1] == width]
        pooled = []
        for layer in layers:
            patches = layer_norm(layer.patches.flatten(2).transpose(1, 2), [width], eps=1e-6)
            mean = patches.mean(dim=1)
            spread = ((patches - mean[:, None]).square().mean(dim=1) + _TINY).sqrt()
            pooled.append(torch.cat([mean, SPREAD_WEIGHT * spread], dim=1) / width**0.5)
        return torch.cat([torch.stack(pooled).mean(dim=0), _EMBEDDING_WEIGHT * normalize(embeddings)], dim=1), layers

    def along_strips(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, and how far each patch exceeds a usual square's peak [N,C,rows,columns].

        An embedding is the mean of its squares', in which a small flaw drowns, and then each channel's largest excess.
        """
        squares = self.spec.squares
        pieces = split_squares(self.framed(images), squares)
        if self.num_layers > 1:  # the last layer has learnt to overlook small things
            embeddings, (layer,) = self.forward_intermediates(pieces, [-2], norm=True)
            patches = layer.patches
        else:
            embeddings = self._embed(pieces)
            patches = embeddings[:, :, None, None]
        by_image = (-1, math.prod(squares))
        peaks = patches.amax(dim=(2, 3), keepdim=True).unflatten(0, by_image).mean(dim=1)
        length = (peaks.square().sum(dim=1, keepdim=True) + _TINY).sqrt()
        excess = (join_squares(patches, squares) - peaks) / length
        usual = normalize(embeddings.unflatten(0, by_image).mean(dim=1))
        return torch.cat([_USUAL_SHARE * usual, excess.amax(dim=(2, 3))], dim=1), excess

    def _embed(self, images: Tensor) -> Tensor:
        self._check_images(images)
        return self.backbone(self.normalise(images))

    def framed(self, images: Tensor) -> Tensor:
        """What the network is shown of whole images [N,C,H,W]: their close-ups, their squares, or themselves."""
        self._check_images(images)
        if self.close_up:
            return self.close_up.views_and_maps(self, images, self.spec.size)[0]
        return images if self.spec.squares == ONE_SQUARE else as_strip(images, self.spec.squares, self.spec.size)

    @property
    def input_shape(self) -> tuple[int, int]:
        """The height and width of images that `framed` need not resize."""
        down, across = self.spec.squares
        return self.close_up.layout.shape if self.close_up else (down * self.spec.size, across * self.spec.size)

    def render(self, pixels: Pixels) -> Tensor:
        """Decoded images as floats 0..1 [N,C,*input_shape]."""
        if self.close_up:
            return render_whole(pixels, self.input_shape)
        return self.spec.framing.render(pixels, self.spec.size)

    def describe_framing(self) -> str | None:
        """What it looks at, unless that is one square of the image."""
        if self.spec.squares != ONE_SQUARE:
            return f"{math.prod(self.spec.squares)} squares of {self.spec.size} px along each image"
        return str(self.close_up.info) if self.close_up else None

    def forward_intermediates(
        self, images: Tensor, indices: Sequence[int] | None = None, *, norm: bool = False
    ) -> tuple[Tensor, list[Intermediate]]:
        """The embeddings, and the inner layers at `indices`, which are all by default. -1 is the last.

        Each layer has `patches` [N,C,rows,columns] and, in most transformers, a `class_token` [N,C].
        With `norm`, tokens pass through the network's final LayerNorm, as the embedding does.
        """
        embeddings, layers = self._run_layers(images, indices, norm, stop_early=bool(self.spec.heads))
        return self._embed(images) if embeddings is None else embeddings, layers

    def intermediates(
        self, images: Tensor, indices: Sequence[int] | None = None, *, norm: bool = False
    ) -> list[Intermediate]:
        """The layers of `forward_intermediates` alone. The network stops after the last that is asked for."""
        return self._run_layers(images, indices, norm, stop_early=True)[1]

    def _run_layers(
        self, images: Tensor, indices: Sequence[int] | None, norm: bool, stop_early: bool
    ) -> tuple[Tensor | None, list[Intermediate]]:
        self._check_images(images)
        asked = self._layer_numbers(indices)
        if not asked:
            return None, []
        ascending = sorted(set(asked))
        network = base_of(self.backbone)
        features, layers = self.family.forward_intermediates(
            network, self.normalise(images), ascending, norm, stop_early
        )
        return features, [layers[ascending.index(number)] for number in asked]

    def _layer_numbers(self, indices: Sequence[int] | None) -> list[int]:
        count = self.num_layers
        if indices is None:
            return list(range(count))
        if indices and not count:
            raise InputError(
                f"{self.spec.backbone} does not show its inner layers. "
                "Give a model of timm or transformers, such as hf:facebook/dinov2-small."
            )
        for index in indices:
            if not -count <= index < count:
                raise InputError(f"{self.spec.backbone} has no layer {index}. Choose from 0 to {count - 1}.")
        return [index % count for index in indices]

    def _check_images(self, images: Tensor) -> None:
        if images.ndim != 4 or images.shape[1] != self.spec.channels or not images.is_floating_point():
            raise InputError(
                f"Got {images.dtype} images of shape {list(images.shape)}. "
                f"Pass floats from 0 to 1, shaped [N,{self.spec.channels},H,W]."
            )

    def variant(self, heads: Heads = None, size: int | None = None, frame: str | None = None) -> Encoder:
        """A copy that keeps only these heads beside space 0, or that has its images prepared in another way."""
        asked = validated(_Variant, {"heads": heads, "frame": frame}, "option")
        keeps_close_up = frame in (None, CLOSE_UP) and size in (None, self.spec.size)
        if frame == CLOSE_UP and not (keeps_close_up and self.close_up):
            raise InputError(
                "This model has not learnt where to take close-ups. Give --frame close-up to augwise adapt or predict, "
                "and then use the run or the classifier without --size."
            )
        encoder = copy.deepcopy(self.with_close_up(None)).eval()
        spec = encoder.spec
        if asked.heads is not None:
            for name in set(asked.heads) - set(spec.heads):
                remedy = f"Choose from: {', '.join(spec.heads)}, none" if spec.heads else "Only looc++ keeps heads"
                raise InputError(f"The encoder has no head '{name}'. {remedy}.")
            if isinstance(encoder.backbone, Branched):
                encoder.backbone = encoder.backbone.keeping(asked.heads)
            spec = spec.model_copy(update={"heads": tuple(name for name in spec.heads if name in asked.heads)})
        if size is not None and size != spec.size:
            require_within("size", size, SMALLEST_SIZE, LARGEST_SIZE)
            spec = spec.model_copy(update={"size": size, "stored_side": math.ceil(spec.stored_side * size / spec.size)})
            self.family.resize(encoder.backbone, size)
        encoder.spec = spec if asked.frame in (None, CLOSE_UP) else spec.model_copy(update={"frame": asked.frame})
        encoder.dim = encoder.check_size(spec.size, "--size")
        if self.spec.squares != ONE_SQUARE and frame is None:
            return encoder.in_squares(self.spec.squares)
        return encoder.with_close_up(self.close_up if keeps_close_up else None)

    def with_close_up(self, close_up: CloseUp | None) -> Encoder:
        """The same weights, shown these close-ups. None means whole images, each in one square."""
        return self._reframed(close_up, ONE_SQUARE)

    def in_squares(self, squares: Squares) -> Encoder:
        """The same weights, shown each whole image in so many squares."""
        return self._reframed(None, squares)

    def for_measuring(self, measures: bool = True) -> Encoder:
        """The same weights, with embeddings that say how much of each thing an image holds, and not only what it is."""
        encoder = copy.copy(self)
        encoder.measures = measures
        encoder.dim = encoder.check_size(self.spec.size, "--size")
        return encoder

    def _reframed(self, close_up: CloseUp | None, squares: Squares) -> Encoder:
        if close_up is self.close_up and squares == self.spec.squares:
            return self
        encoder = copy.copy(self)
        encoder.close_up = close_up
        if self.describe_framing() is None:
            encoder._whole_side = self.spec.stored_side
        # Files are decoded larger, so that the detail is there.
        side = math.ceil(encoder._whole_side * max(1, max(squares) / MAX_ELONGATION))
        side = close_up.layout.stored_side if close_up else side
        encoder.spec = self.spec.model_copy(update={"stored_side": side, "frame": "whole", "squares": squares})
        if squares != self.spec.squares:
            encoder.dim = encoder.check_size(self.spec.size, "--size")
        return encoder

    def fingerprint(self) -> str:
        """It changes with the weights and with the preparation of images, but not with where the model lies."""
        return self._digest(published_weights(self))

    def has_fingerprint(self, fingerprint: str) -> bool:
        """Whether a stored fingerprint is this encoder's. Before format version 3 it followed transformers' names."""
        return any(self._digest(weights) == fingerprint for weights in every_spelling(self))

    def _digest(self, weights: Weights) -> str:
        spec = self.spec
        digest = hashlib.sha256(repr((spec.size, spec.framing, spec.mean, spec.std, spec.value_range)).encode())
        if spec.squares != ONE_SQUARE:
            digest.update(repr(spec.squares).encode())
        if self.measures:
            digest.update(b"measures")
        for _, tensor in sorted(weights.items()):
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


class _Variant(BaseModel):
    heads: OpNames | None
    frame: FrameOption | None
