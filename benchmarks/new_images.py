"""What the benchmarks of drift and shift share: data sets as arrays, changes to them, and a fitted classifier."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d, interpolate

import augwise
from augwise.device import Machine
from augwise.drift.statistics import measure_statistics
from augwise.embeddings.embedder import Embedder, images_for
from augwise.evaluation import corruptions
from augwise.progress import Progress

SIDES = {"eurosat": 64, "flowers": 96}  # the other folders are read at 128 px


@dataclass(frozen=True)
class Pictures:
    pixels: np.ndarray  # [N,H,W,3] uint8
    labels: np.ndarray  # class names
    parts: np.ndarray | None = None

    def __getitem__(self, rows):
        return Pictures(self.pixels[rows], self.labels[rows], None if self.parts is None else self.parts[rows])


def read(data, name, split, most):
    """A random sample of one split. Kolektor's images stay in the order of their parts."""
    random = np.random.RandomState(0)
    if (data / f"{name}.npz").exists():
        arrays = np.load(data / f"{name}.npz")
        labels = arrays[f"{split}_labels"]
        rows = random.permutation(len(labels))[:most]
        pixels = arrays[f"{split}_images"][rows]
        return Pictures(pixels.repeat(3 // pixels.shape[3], axis=3), labels[rows].astype(str))
    paths = sorted((data / name / split).glob("*/*"))
    paths = [paths[row] for row in random.permutation(len(paths))[:most]]
    parts = None
    if name == "kolektor":
        paths.sort(key=lambda path: path.name)
        parts = np.array([path.name.partition("-")[0] for path in paths])
    side = SIDES.get(name, 128)
    pixels = np.stack([Image.open(path).convert("RGB").resize((side, side), Image.BICUBIC) for path in paths])
    return Pictures(pixels, np.array([path.parent.name for path in paths]), parts)


def fit(model, size, pictures, labels, folder):
    """The classifier that `predict` saves, from the first `labels` of the pictures."""
    saved = folder / "fitted.classifier.safetensors"
    if not saved.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "fitted.npz", images=pictures.pixels)
        parts = np.arange(len(pictures.labels)) if pictures.parts is None else pictures.parts
        rows = [f"images/{row},{name},{parts[row]}" for row, name in enumerate(pictures.labels[:labels])]
        (folder / "labels.csv").write_text("\n".join(["path,label,part", *rows]))
        options = {"fit": folder / "labels.csv", "group": None if pictures.parts is None else "part", "size": size}
        augwise.predict(model, folder / "fitted.npz", folder / "fitted.csv", overwrite=True, quiet=True, **options)
    return augwise.load(model, classifier=saved)


def embedder_for(encoder, catalog):
    """Its embeddings and statistics are cached, so a second run is quick."""
    progress = Progress(quiet=True)
    images = images_for(encoder.spec, catalog, progress)
    return Embedder.of(encoder, images, Machine.choose(), progress)


def arrays(shipped, catalog):
    """The embeddings, pixel statistics and probabilities."""
    embedder = embedder_for(shipped.encoder, catalog)
    return embedder.features, measure_statistics(embedder), shipped.classifier(embedder.features)


def balanced_accuracy(answers, labels):
    """Classes with under five images are left out."""
    names, counts = np.unique(labels, return_counts=True)
    return float(np.mean([(answers[labels == name] == name).mean() for name in names[counts >= 5]]))


def changed(pixels, name):
    views = torch.from_numpy(pixels).movedim(-1, 1).contiguous() / 255
    views = CHANGES[name](views, random=torch.Generator().manual_seed(0))
    return views.clamp(0, 1).mul(255).round().byte().movedim(1, -1).contiguous().numpy()


def _places(views):
    return torch.linspace(-1, 1, views.shape[2])


def _blurred(views, random):
    for _ in range(max(1, views.shape[2] ** 2 // 4096)):
        views = avg_pool2d(views, 3, 1, 1, count_include_pad=False)
    return views


def _vignetted(views, random):
    return views * (1 - 0.35 * (_places(views).square() + _places(views)[:, None].square()))


def _dirty(views, random):
    distance = ((_places(views) - 0.2).square() + (_places(views)[:, None] + 0.15).square()).sqrt()
    return views * (1 - 0.7 * torch.sigmoid(30 * (0.3 - distance)))


def _a_third_smeared(views, random):
    smeared = interpolate(interpolate(views, (8, 8), mode="area"), views.shape[2:], mode="bicubic")
    return torch.where(torch.rand(len(views), 1, 1, 1, generator=random) < 1 / 3, smeared, views)


# The constants of the test for drift were chosen with these kinds of change, on training images.
TUNED_ON = {
    "cool": lambda views, random: views * torch.tensor([0.88, 0.97, 1.1]).view(3, 1, 1),
    "JPEG": partial(corruptions.jpeg, quality=20),
    "dark": lambda views, random: 0.8 * views**1.3,
    "a quarter less light": lambda views, random: 0.75 * views,
    "blur": _blurred,
    "noise": partial(corruptions.gaussian_noise, std=0.04),
    "a quarter turn": lambda views, random: views.rot90(1, (2, 3)),
}
HELD_OUT = {
    "motion blur": partial(corruptions.motion_blur, length=0.08),
    "fog": partial(corruptions.fog, density=1.3),
    "dead pixels": partial(corruptions.impulse_noise, share=0.01),
    "pixelated": partial(corruptions.pixelate, share=0.4),
    "warped": partial(corruptions.elastic, distance=0.023),
    "vignette": _vignetted,
    "dirt on the lens": _dirty,
    "red and blue swapped": lambda views, random: views.flip(1),
    "sharpened": lambda views, random: 3 * views - 2 * _blurred(views, random),
    "off centre": lambda views, random: views.roll(views.shape[3] // 4, 3),
    "stripes": lambda views, random: views + 0.04 * (30 * _places(views)).sin()[:, None],
    "a third smeared": _a_third_smeared,
}
CHANGES = TUNED_ON | HELD_OUT
