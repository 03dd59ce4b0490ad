from __future__ import annotations

import os

from PIL.PngImagePlugin import PngInfo

from augwise.data.choices import ReadOption
from augwise.data.loading import load_images
from augwise.docstrings import documented
from augwise.errors import require_within
from augwise.progress import Progress
from augwise.report.pictures import contact_sheet, sample_views
from augwise.result import Result
from augwise.sources import Data, LabelsOption, open_catalog, sample_catalog, typical_side
from augwise.sources.stylised import with_stylised_copies
from augwise.storage.files import atomic_writer
from augwise.storage.outputs import Outputs
from augwise.views.ops import LARGEST_SIZE, SMALLEST_SIZE
from augwise.views.policy import Policy, for_channels, stored_side, stylised_source

# More images are read than shown, to measure the range of 16-bit pixels and to outlast broken files.
_IMAGES_READ = 256
_ROWS, _LARGEST_DEFAULT_SIZE = 8, 128


class PreviewResult(Result):
    out: str
    policy: str
    size: int


@documented
def preview(
    data: Data,
    out: str | os.PathLike[str] = "preview.png",
    *,
    policy: str | os.PathLike[str] | Policy = "standard",
    size: int | None = None,
    views: int = 8,
    seed: int = 0,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> PreviewResult:
    """Draw a few images, each beside its augmented views, to see what a policy does before you train with it.

    Parameters
    ----------
    out : str or path
        The PNG file to write.
    policy : str, path or Policy
        A preset, ops joined by `+`, or a TOML file.
    size : int, optional
        The size of a view in pixels. By default it is the images' own, up to 128.
    views : int
        The number of views of each image.

    Returns
    -------
    PreviewResult
        The path `out`, and the `policy` and the `size` that were drawn.

    Examples
    --------
    >>> result = augwise.preview("images/", "satellite.png", policy="satellite")
    """
    path = Outputs(data, labels, policy, overwrite=overwrite).file(out, "--out", ".png")
    policy, progress = Policy.parse(policy), Progress(quiet)
    require_within("views", views, 1, 64)
    catalog = open_catalog(data, labels, target, group, strict, read)
    size = min(max(typical_side(catalog), SMALLEST_SIZE), _LARGEST_DEFAULT_SIZE) if size is None else size
    require_within("size", size, SMALLEST_SIZE, LARGEST_SIZE)
    catalog = catalog if strict else sample_catalog(catalog, _IMAGES_READ)
    images = load_images(catalog, stored_side(policy, size), progress)
    policy = for_channels(policy, images.channels, progress)
    images = with_stylised_copies(images, stylised_source(policy), progress)
    rows = sample_views(images, policy, size, seed, _ROWS, views)
    (info := PngInfo()).add_text("Software", "augwise")
    with atomic_writer(path) as file:
        contact_sheet(list(rows.values()), f"views at {size} px: {policy}").save(file, "PNG", pnginfo=info)
    return PreviewResult(out=str(path), policy=str(policy), size=size, notices=progress.notices)
