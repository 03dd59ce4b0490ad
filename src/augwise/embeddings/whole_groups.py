"""A group's embedding, for choosing and guessing whole groups: the mean of its images'."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from augwise.data.catalog import Catalog
from augwise.embeddings.embedder import Embedder, images_for
from augwise.models.spec import EncoderSpec
from augwise.sources.whole_groups import WholeGroups


def features_of(embedder: Embedder, catalog: Catalog, spec: EncoderSpec) -> Tensor:
    """[image, feature] of the embedder's images, which are some of the `catalog`'s and may stand for groups."""
    if not isinstance(catalog, WholeGroups):
        return embedder.features
    members = [catalog.members[name] for name in embedder.images.ids]
    own = replace(catalog.of_images, notices=[]).subset([image for images in members for image in images])
    images = images_for(spec, own, embedder.progress, embedding=False)
    features = replace(embedder, images=images).features
    row_of = {path: row for row, path in enumerate(images.ids)}  # of those that could be read
    paths = ([catalog.of_images.ids[image] for image in images] for images in members)
    return torch.stack([features[[row_of[path] for path in own if path in row_of]].mean(dim=0) for own in paths])
