"""Learn a head from masks, whole or partly marked, in a fraction of a second."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, cross_entropy, grid_sample, linear

from augwise.data.region import Region
from augwise.numerics import leading_axes
from augwise.segmentation.features import Features, filter_maps
from augwise.segmentation.head import Head
from augwise.segmentation.masks import UNMARKED

_PIXELS_PER_CLASS = 2000  # of one image
_TOKENS_FOR_AXES = 2000
_AXES = 64
_HIDDEN = 32
STEPS = 300
_BATCH = 512
_LEARNING_RATE = 0.02
_WEIGHT_DECAY = 0.1
# The deviation of the noise that is added to the features, which have one of 1. The pixels of a stroke share a few
# patches, which the network would otherwise learn by heart.
_TOKEN_NOISE = 1.2
_FILTER_NOISE = 0.2
_NOISY_BATCHES = 8
_THRIFT = 0.02  # the weight of the loss that keeps a class from swelling
_RARE = 4  # a rare class's share of the batches is over this many times its share of the images
_SHARES_RATE = 0.05  # of the shares' running mean
_EM_STEPS = 50
# Where in doubt the likeliest class is the common one, so a rare one would lose area. With whole masks its odds grow by
# this power of its rarity. Strokes leave out the doubtful edges, and so give it enough.
_RARE_FAVOUR = 0.25
_TINY = 1e-6


@dataclass(frozen=True)
class Example:
    """A sample of one image's pixels: some of each class, and some that are not marked."""

    tokens: Tensor  # [1, feature, rows, columns]
    points: Tensor  # [pixel, (x, y)], from -1 to 1
    filters: Tensor  # [pixel, filter]
    classes: Tensor  # [pixel], or UNMARKED
    areas: Tensor  # [pixel]: the share of the image that it stands for

    @classmethod
    def of(cls, features: Features, mask: np.ndarray, ignore: Region | None = None) -> Example:
        """`mask` is of class numbers and UNMARKED. It covers the image, at any size."""
        random = np.random.default_rng(0)
        drawn, areas = [], []
        counted = ~ignore.mask(mask.shape) if ignore else np.ones(mask.shape, bool)
        for number in np.unique(mask[counted]):
            places = np.flatnonzero((mask == number) & counted)
            drawn.append(random.choice(places, min(len(places), _PIXELS_PER_CLASS), replace=False))
            areas.append(np.full(len(drawn[-1]), len(places) / len(drawn[-1]) / mask.size, np.float32))
        rows, columns = np.unravel_index(np.concatenate(drawn), mask.shape)
        points = torch.from_numpy((2 * np.stack([columns, rows], axis=1) + 1) / mask.shape[::-1] - 1).float()
        filters = torch.cat([_at(each, points) for each in filter_maps(features.view)], dim=1)
        classes = torch.from_numpy(mask[rows, columns]).long()
        return cls(features.tokens, points, filters, classes, torch.from_numpy(np.concatenate(areas)))

    @property
    def weights(self) -> Tensor:
        """[pixel]: a class counts by the root of its marked area, so that neither a stroke nor a rare class drowns."""
        of_class = torch.bincount(self.classes, self.areas)[self.classes]
        return self.areas * of_class.rsqrt() * (self.classes != UNMARKED)


def _at(maps: Tensor, points: Tensor) -> Tensor:
    """[point, channel] of [1, channel, rows, columns]: what `stretched` has there."""
    return grid_sample(maps, points[None, None], padding_mode="border", align_corners=False)[0, :, 0].T


@torch.no_grad()
def fit_head(examples: Sequence[Example], class_count: int, steps: int = STEPS) -> Head:
    """At least one pixel must be marked. A class that has no mark is never predicted."""
    generator = torch.Generator().manual_seed(0)
    axes = _token_axes(examples, generator)
    tokens = torch.cat([_at(conv2d(each.tokens, axes[:, :, None, None]), each.points) for each in examples])
    filters = torch.cat([each.filters for each in examples])
    classes = torch.cat([each.classes for each in examples])
    weights = torch.cat([each.weights for each in examples])
    areas = torch.cat([each.areas for each in examples])

    rows = torch.cat([tokens, filters], dim=1)
    mean = rows.mean(dim=0)
    widths = [tokens.shape[1], filters.shape[1]]
    token_variances, filter_variances = rows.var(dim=0, correction=0).split(widths)
    variances = torch.cat([token_variances.mean().expand(widths[0]), filter_variances])
    # What never varied, such as the colour of gray images, must have no say in a later image.
    scale = (variances + _TINY).rsqrt() * (variances > _TINY**2)
    pixels = _Pixels((rows - mean) * scale, classes, weights / weights.sum(), areas / areas.sum())
    noise = torch.tensor([_TOKEN_NOISE, _FILTER_NOISE]).repeat_interleave(torch.tensor(widths))
    layers = _trained(pixels, noise, class_count, steps, generator)

    odds = _class_odds(pixels, layers, class_count)
    first, first_bias, second, second_bias = layers
    from_tokens, from_filters = (first * scale).split(widths, dim=1)
    return Head(
        from_tokens=from_tokens @ axes,
        from_filters=from_filters.contiguous(),
        hidden_bias=first_bias - first @ (mean * scale),
        to_classes=second,
        class_bias=second_bias + odds.clamp(min=torch.finfo().tiny).log(),
    )


def _token_axes(examples: Sequence[Example], generator: torch.Generator) -> Tensor:
    """[axis, feature]: principal axes, half whitened. A rare class has its say, as each gave as many pixels."""
    sample = []
    for each in examples:
        drawn = torch.randperm(len(each.points), generator=generator)[: 1 + _TOKENS_FOR_AXES // len(examples)]
        sample.append(_at(each.tokens, each.points[drawn]))
    tokens = torch.cat(sample)
    lengths, axes = leading_axes(tokens - tokens.mean(dim=0), _AXES, spare=_AXES // 4, rounds=1)
    return (axes * (lengths / (lengths[0] + _TINY) + _TINY**0.5).rsqrt()).T.contiguous()


def _logits(rows: Tensor, layers: Sequence[Tensor]) -> Tensor:
    return linear(linear(rows, *layers[:2]).relu(), *layers[2:])


class _Pixels(NamedTuple):
    """Those of all the examples."""

    rows: Tensor  # [pixel, feature], standardised
    classes: Tensor
    weights: Tensor  # in the batches that are learnt from
    areas: Tensor  # which sum to 1

    def shares(self, amounts: Tensor, class_count: int) -> Tensor:
        """[class]: the sum of the `amounts` over its marked pixels."""
        return torch.bincount(self.classes, amounts, UNMARKED + 1)[:class_count]


@torch.enable_grad()
def _trained(pixels: _Pixels, noise: Tensor, class_count: int, steps: int, generator: torch.Generator) -> list[Tensor]:
    """The weights and biases of two layers.

    Nobody strokes the background that lies right beside a thin crack, so by the strokes alone the crack would swell.
    A little of the loss is therefore the likelihood of the strokes as samples of their classes (Cosslett 1981), in
    which a class pays for each pixel that it claims anywhere. All classes but the rare ones pay alike, or else a
    background that was stroked only along the margin would shrink to the margin.
    """
    layers = []
    for outputs, inputs in ((_HIDDEN, len(noise)), (class_count, _HIDDEN)):
        layers += [torch.randn(outputs, inputs, generator=generator) / (3 * inputs) ** 0.5, torch.zeros(outputs)]
    optimizer = torch.optim.AdamW([each.requires_grad_() for each in layers], weight_decay=_WEIGHT_DECAY, fused=True)
    marked, anywhere = (
        torch.multinomial(chances, steps * _BATCH, replacement=True, generator=generator).view(steps, -1)
        for chances in (pixels.weights, pixels.areas)
    )
    # Drawing new noise would take longer than the step itself.
    noises = noise * torch.randn(_NOISY_BATCHES, 2 * _BATCH, len(noise), generator=generator)
    learnt_shares = pixels.shares(pixels.weights, class_count) + _TINY
    shares = learnt_shares
    thrift = _THRIFT * float(pixels.areas[pixels.classes == UNMARKED].sum())
    for step, batch in enumerate(torch.cat([marked, anywhere], dim=1)):
        logits = _logits(pixels.rows[batch] + noises[step % _NOISY_BATCHES], layers)
        corrected = logits + (shares / learnt_shares).log()
        claimed = corrected[_BATCH:].softmax(dim=1).mean(dim=0)
        classes = pixels.classes[batch[:_BATCH]]
        loss = cross_entropy(logits[:_BATCH], classes)
        if step > steps // 10:  # before that, its shares are guesses
            shares = shares.lerp(claimed.detach() + _TINY, _SHARES_RATE)
            prices = (learnt_shares / shares).clamp(min=_RARE)
            loss = loss + thrift * (cross_entropy(corrected[:_BATCH], classes) + prices @ claimed)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [each.detach() for each in layers]


def _class_odds(pixels: _Pixels, layers: Sequence[Tensor], class_count: int) -> Tensor:
    """[class]: how many times as common it is in the images as it was in the batches.

    Strokes do not say, so its share of the pixels that are not marked is found by EM (Saerens et al. 2002).
    """
    unmarked = pixels.classes == UNMARKED
    logits, areas = _logits(pixels.rows[unmarked], layers), pixels.areas[unmarked]
    known, learnt_shares = (pixels.shares(each, class_count) for each in (pixels.areas, pixels.weights))
    odds = (learnt_shares > 0).float()
    for _ in range(_EM_STEPS):
        shares = known + areas @ (logits + odds.log()).softmax(dim=1)
        odds = shares / (learnt_shares + _TINY)
    return odds * (shares + _TINY) ** (-_RARE_FAVOUR * known.sum())
