"""Where in each image the classifier sees the class that it gives: class activation maps (Zhou et al. 2016).

Near an image, the classifier is linear in the pooled features. Its weights there are applied to each patch, as if that
patch were the whole image. Where the embedding is not pooled from patches, each region is covered in turn instead.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, cosine_similarity, interpolate, layer_norm, normalize, one_hot

from augwise.classifiers.saved import Classifier
from augwise.embeddings import chunks
from augwise.embeddings.embedder import Embedder
from augwise.embeddings.extraction import WHOLE_IMAGE_REMEDY
from augwise.embeddings.patches import hottest_points
from augwise.models.backbones.base import Intermediate
from augwise.models.backbones.joined import Joined, join
from augwise.models.encoder import SPREAD_WEIGHT, Encoder
from augwise.models.framing import ONE_SQUARE, lies_across

# Every map is resampled to this side, which places a point more finely than its patch does.
_SIDE = 64
# A patch is blended with its neighbours by this share, so that one odd token is not the hottest point.
_NEIGHBOURS_SHARE = 0.5
# An embedding is taken to be a layer's class token, or the mean of its patches, from this cosine.
_SAME_DIRECTION = 0.99
# Where regions are covered, the image has this many cells a side, and a region is two by two of them.
_CELLS = 8
# A picture shows what is over this share of the way from a map's median to its top.
_FIRST_COLOUR = 0.25
_IMAGES_AT_ONCE = 8
_TINY = 1e-12


@dataclass(frozen=True)
class ClassMaps:
    rows: np.ndarray  # [image]: which of the data set's
    classes: Tensor  # [image]: the one that is mapped
    maps: Tensor  # [image, rows, columns], over the whole image
    points: np.ndarray  # [image, (x, y)]: the hottest, in the file's own pixels

    @classmethod
    def of(cls, embedder: Embedder, classifier: Classifier, rows: np.ndarray, classes: Tensor) -> ClassMaps:
        """Of the embedder's images at `rows`, each for its class in `classes` [row]."""
        return cls._over_whole_images(_of_views(embedder, classifier, rows, classes), embedder, rows, classes)

    @classmethod
    def of_few(cls, embedder: Embedder, classifier: Classifier, rows: np.ndarray, classes: Tensor) -> ClassMaps | None:
        """As `of`, through the cache, so that a command that embeds nothing need not run the network for them.

        There are none if they would take long.
        """
        cache = embedder.cache and embedder.cache.of_changed_images("maps")
        weights = hashlib.sha256(classifier.weight.contiguous().numpy().tobytes()).digest()
        keys = embedder.keys[rows] + np.frombuffer(weights[:8], np.uint64) + classes.numpy().astype(np.uint64)
        maps = torch.full((len(rows), _SIDE, _SIDE), torch.nan)
        for places, known in cache.read(keys) if cache else ():
            maps[places] = torch.from_numpy(known)
        missing = np.flatnonzero(maps[:, 0, 0].isnan().numpy())
        if len(missing):
            if not _are_quick(embedder):
                return None
            maps[missing] = _of_views(embedder, classifier, rows[missing], classes[missing])
            if cache:
                cache.write(keys[missing], maps[missing].numpy())
        return cls._over_whole_images(maps, embedder, rows, classes)

    @classmethod
    def _over_whole_images(cls, maps: Tensor, embedder: Embedder, rows: np.ndarray, classes: Tensor) -> ClassMaps:
        """A model may see the centre or a close-up alone. The rest of an image then gets its map's lowest value."""
        boxes = embedder.boxes(rows)
        for own, shape in zip(maps, embedder.images.shapes[rows], strict=True):
            if lies_across(shape, embedder.framing.squares):
                own.copy_(own.T.clone())
        in_pixels = boxes * np.tile(embedder.images.native_shapes[rows], 2)
        points = hottest_points(maps, in_pixels[:, 2:]) + in_pixels[:, [1, 0]].astype(np.int64)
        for own, box in zip(maps, boxes * _SIDE, strict=True):
            top, left = box[:2].astype(int).tolist()
            height, width = np.rint(box[2:]).clip(min=1).astype(int).tolist()
            region = own[top : top + height, left : left + width]
            shrunk = interpolate(own[None, None], region.shape, mode="bilinear", antialias=True)[0, 0]
            own.fill_(own.min())
            region.copy_(shrunk)
        if ignore := embedder.images.reading.ignore:
            ignored = torch.tensor(ignore.mask(maps.shape[1:]))
            points = hottest_points(maps.masked_fill(ignored, -torch.inf), embedder.images.native_shapes[rows])
            for own in maps:
                own[ignored] = own.min()
        return cls(rows, classes, maps, points)

    def heat(self, index: int) -> np.ndarray:
        """For a picture: 1 at the hottest point, and at most 0 wherever little is seen."""
        values = self.maps[index].numpy()
        median = np.median(values)
        share = (values - median) / (values.max() - median + _TINY)
        return (share - _FIRST_COLOUR) / (1 - _FIRST_COLOUR)


def _of_views(embedder: Embedder, classifier: Classifier, rows: np.ndarray, classes: Tensor) -> Tensor:
    """[row, rows, columns], over what the network is shown."""
    encoder, machine = embedder.network, embedder.machine
    assert isinstance(encoder, Encoder)
    classifier = copy.deepcopy(classifier).to(machine.device)
    maps = chunks.empty(len(rows), _SIDE, _SIDE)
    memory = machine.explaining_memory(f"Images of {embedder.size} px", WHOLE_IMAGE_REMEDY)
    with embedder.progress.task("Mapping", len(rows)) as advance, memory:
        for first in range(0, len(rows), _IMAGES_AT_ONCE):
            part = slice(first, first + _IMAGES_AT_ONCE)
            views = embedder.views(rows[part])
            maps[part] = class_maps(encoder, classifier, views, classes[part].to(machine.device)).cpu()
            advance(len(views))
    return maps


@torch.no_grad()
def _are_quick(embedder: Embedder) -> bool:
    """Whether a map takes a pass or two through the network, and not a pass for each covered region."""
    encoder = embedder.network
    assert isinstance(encoder, Encoder)
    if _is_adapted(encoder) or encoder.measures or encoder.spec.squares != ONE_SQUARE:
        return True
    return _last_layer(encoder, embedder.views(np.arange(1))) is not None


def _is_adapted(encoder: Encoder) -> bool:
    network = encoder.backbone
    return (
        isinstance(network, Joined)
        and bool(network.projections and network.teacher.num_layers)
        and not network.teacher.measures
    )


@torch.no_grad()
def class_maps(encoder: Encoder, classifier: Classifier, views: Tensor, classes: Tensor) -> Tensor:
    """[N, rows, columns] over floats 0..1 [N,C,size,size]: the evidence for each image's class in `classes` [N]."""
    if encoder.spec.squares != ONE_SQUARE:
        return _of_strips(encoder, classifier, views, classes)
    if encoder.measures:
        return _of_pooled(encoder, classifier, views, classes)
    if _is_adapted(encoder):
        assert isinstance(encoder.backbone, Joined)
        found = _of_adapted(encoder.backbone, partial(_log_odds, classifier, classes=classes), views)
    else:
        found = _of_plain(encoder, classifier, views, classes)
    if found is None:
        return _by_covering(encoder, classifier, views, classes)
    if encoder.num_prefix_tokens:
        # A transformer keeps what it knows of an object in background patches too, so those count for less.
        return found * _distinctness(encoder, views).square()
    return found


def _distinctness(encoder: Encoder, views: Tensor) -> Tensor:
    """[N, rows, columns]: each patch's squared distance from the image's median patch, in the middle layer."""
    (layer,) = encoder.intermediates(views, [(encoder.num_layers - 1) // 2])
    patches = normalize(layer.patches, dim=1)
    median = patches.flatten(2).median(dim=2).values[:, :, None, None]
    squares = (patches - median).square().sum(dim=1)
    return (_resampled(squares) + squares.mean(dim=(1, 2), keepdim=True)).clamp(min=0)


def _of_plain(encoder: Encoder, classifier: Classifier, views: Tensor, classes: Tensor) -> Tensor | None:
    last = _last_layer(encoder, views)
    if last is None:
        return None
    embeddings, patches = last
    weights = _gradient(partial(_log_odds, classifier, classes=classes), embeddings)
    return _resampled(_weighted(patches, weights))


def _of_strips(encoder: Encoder, classifier: Classifier, views: Tensor, classes: Tensor) -> Tensor:
    """The evidence in what each patch has beyond the usual."""
    embeddings, excess = encoder.along_strips(views)
    weights = _gradient(partial(_log_odds, classifier, classes=classes), embeddings)
    evidence = _weighted(excess.clamp(min=0), weights[:, -excess.shape[1] :])
    return interpolate(evidence[:, None], (_SIDE, _SIDE), mode="bicubic", antialias=True)[:, 0]


def _of_pooled(encoder: Encoder, classifier: Classifier, views: Tensor, classes: Tensor) -> Tensor:
    """The evidence in the means and spreads of the patches, which an encoder for measuring gives first."""
    embeddings, layers = encoder.pooled_patches(views)
    weights = _gradient(partial(_log_odds, classifier, classes=classes), embeddings)
    of_means, of_spreads = weights[:, : 2 * layers[0].patches.shape[1]].chunk(2, dim=1)
    found = [_pooled_evidence(layer, True, of_means, SPREAD_WEIGHT * of_spreads) for layer in layers]
    return torch.stack([_resampled(each) for each in found]).sum(dim=0)


def _of_adapted(network: Joined, score: Callable[[Tensor], Tensor], views: Tensor) -> Tensor | None:
    """The evidence for a `score` of the embeddings: in the pretrained model's own, and in its inner layers."""
    features = network.teacher_features(views)
    specialist = network.specialist_features(views) if network.specialist else None
    weights = _gradient(lambda own: score(join(network.projections, own, specialist)), features)

    views = views[:, network.bands]
    start = network.teacher.dim
    found = []
    if _is_adapted(network.teacher):  # beside a student of `finetune`
        assert isinstance(network.teacher.backbone, Joined)
        return _of_adapted(network.teacher.backbone, lambda own: own * weights[:, :start], views)
    if last := _last_layer(network.teacher, views):
        found.append(_weighted(last[1], weights[:, :start]))
    layers = network.teacher.intermediates(views, network.layers or [])
    are_tokens = len(layers) > 1 and layers[0].patches.shape[1:] == layers[-1].patches.shape[1:]
    for layer in layers:
        channels = layer.patches.shape[1]
        if layer.class_token is not None:  # which stands for no place
            start += channels
        of_means, of_spreads = weights[:, start : start + 2 * channels].chunk(2, dim=1)
        found.append(_pooled_evidence(layer, are_tokens, of_means, of_spreads))
        start += 2 * channels
    return torch.stack([_resampled(each) for each in found]).sum(dim=0) if found else None


def _last_layer(encoder: Encoder, views: Tensor) -> tuple[Tensor, Tensor] | None:
    """The embeddings and the last patches, if the two lie in one space."""
    if not encoder.num_layers:
        return None
    embeddings, (layer,) = encoder.forward_intermediates(views, [-1], norm=True)
    if layer.patches.shape[1] != embeddings.shape[1]:
        return None
    for pooled in (layer.class_token, layer.patches.mean(dim=(2, 3))):
        if pooled is not None and (cosine_similarity(pooled, embeddings) > _SAME_DIRECTION).all():
            return embeddings, layer.patches
    return None


def _pooled_evidence(layer: Intermediate, are_tokens: bool, of_means: Tensor, of_spreads: Tensor) -> Tensor:
    """[N, rows, columns]: how each patch pulls at the channels' means and spreads, under their weights."""
    patches = layer.patches
    if are_tokens:
        patches = layer_norm(patches.movedim(1, -1), patches.shape[1:2], eps=1e-6).movedim(-1, 1)
    deviations = patches - patches.mean(dim=(2, 3), keepdim=True)
    spreads = (deviations.square().mean(dim=(2, 3), keepdim=True) + _TINY).sqrt()
    return _weighted(deviations, of_means) + _weighted(deviations.square() / (2 * spreads), of_spreads)


def _by_covering(encoder: Encoder, classifier: Classifier, views: Tensor, classes: Tensor) -> Tensor:
    """How far the log odds fall when a region is painted in the image's mean colour."""
    edges = np.linspace(0, views.shape[2], _CELLS + 1).round().astype(int).tolist()
    whole = _log_odds(classifier, encoder(views), classes)
    falls = views.new_zeros(len(views), _CELLS, _CELLS)
    counts = views.new_zeros(_CELLS, _CELLS)
    for row, column in np.ndindex(_CELLS - 1, _CELLS - 1):
        covered = views.clone()
        region = covered[:, :, edges[row] : edges[row + 2], edges[column] : edges[column + 2]]
        region.copy_(views.mean(dim=(2, 3), keepdim=True))
        fall = whole - _log_odds(classifier, encoder(covered), classes)
        falls[:, row : row + 2, column : column + 2] += fall[:, None, None]
        counts[row : row + 2, column : column + 2] += 1
    # Halfway between the sum and the mean. The mean would favour the edges, which fewer regions cover.
    return interpolate((falls / counts.sqrt())[:, None], (_SIDE, _SIDE), mode="bicubic")[:, 0]


@torch.enable_grad()
def _gradient(score: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    """[N, feature]: the weights with which each image's `score` is linear near its features."""
    features = features.clone().requires_grad_()
    return torch.autograd.grad(score(features).sum(), features)[0]


def _log_odds(classifier: Classifier, embeddings: Tensor, classes: Tensor) -> Tensor:
    """[N]: of each image's class. Unlike a probability, they still move when the classifier is sure."""
    logits = classifier.logits(embeddings)
    own = one_hot(classes, logits.shape[1]).bool()
    if not classifier.target.exclusive:
        return logits[own]
    return logits[own] - logits.masked_fill(own, -torch.inf).logsumexp(dim=1)


def _weighted(patches: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("ncij,nc->nij", patches, weights)


def _resampled(maps: Tensor) -> Tensor:
    maps = (maps - maps.mean(dim=(1, 2), keepdim=True))[:, None]
    maps = (1 - _NEIGHBOURS_SHARE) * maps + _NEIGHBOURS_SHARE * avg_pool2d(maps, 3, stride=1, padding=1)
    return interpolate(maps, (_SIDE, _SIDE), mode="bicubic")[:, 0]
