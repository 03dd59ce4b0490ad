"""The user's stylised copies of the images, for `texture(source=DIR)`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from augwise.data.choices import ReadChoices
from augwise.data.decode.planes import resized
from augwise.data.imageset import ImageSet
from augwise.data.loading import load_images
from augwise.data.reading import Conversion
from augwise.errors import InputError, listing
from augwise.progress import Progress
from augwise.sources.folders import catalog_folder


def with_stylised_copies(images: ImageSet, source: str | None, progress: Progress) -> ImageSet:
    """A copy has its image's path below `source`, with any suffix and at any size. Only training needs them."""
    if source is None:
        return images
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise InputError(f"texture's source {source} is no folder. Give the folder of the stylised copies.")
    wanted = {_stem(path) for path in images.ids}
    catalog = catalog_folder(folder, ReadChoices())
    catalog = catalog.subset([index for index, path in enumerate(catalog.ids) if _stem(path) in wanted])
    position = {_stem(path): index for index, path in enumerate(catalog.ids)}
    if missing := [images.ids[i] for i in images.training_indices if _stem(images.ids[i]) not in position]:
        raise InputError(
            f"{source} has no stylised copy of {listing(missing)}. Give each copy the path that its image has in "
            f"{images.name}."
        )
    originals = images.batch(np.arange(len(images)))
    image_size = int(originals.shapes.min(axis=1).max())
    catalog = replace(catalog, strict=True, notices=[])
    stylised = load_images(catalog, image_size, progress, like=Conversion(images.channels, images.value_range))
    found = stylised.batch(np.arange(len(stylised)))
    low, high = np.array([originals.range.low, originals.range.high])

    def copy_of(index: int) -> np.ndarray:
        image = originals.image(index)
        if (row := position.get(_stem(images.ids[index]))) is None:
            return image
        copy = resized(found.image(row), image.shape[:2])
        unit = (copy - np.array(found.range.low)) / np.subtract(found.range.high, found.range.low)
        return np.rint(low + unit.clip(0, 1) * (high - low)).astype(image.dtype)

    return replace(images, _store=originals.with_copies([copy_of(index) for index in range(len(images))]))


def _stem(path: str) -> PurePosixPath:
    return PurePosixPath(path).with_suffix("")
