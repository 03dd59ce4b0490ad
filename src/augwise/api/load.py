from __future__ import annotations

import os
from pathlib import Path
from typing import overload

from augwise.anomaly.detector import ImageDetector
from augwise.classifiers.module import ImageClassifier
from augwise.docstrings import documented
from augwise.errors import InputError
from augwise.models.encoder import Encoder
from augwise.models.registry import Heads, ModelLike, as_encoder
from augwise.segmentation.segmenter import ImageSegmenter
from augwise.storage.tensors import format_of


@overload
def load(
    model: ModelLike, heads: Heads = None, *, classifier: None = None, size: int | None = None, frame: str | None = None
) -> Encoder: ...


@overload
def load(
    model: ModelLike,
    heads: Heads = None,
    *,
    classifier: str | os.PathLike[str],
    size: int | None = None,
    frame: str | None = None,
) -> ImageClassifier | ImageDetector | ImageSegmenter: ...


@documented
def load(
    model: ModelLike,
    heads: Heads = None,
    *,
    classifier: str | os.PathLike[str] | None = None,
    size: int | None = None,
    frame: str | None = None,
) -> Encoder | ImageClassifier | ImageDetector | ImageSegmenter:
    """Load a model as an `nn.Module` in evaluation mode, which takes floats 0..1 [N,C,H,W].

    Parameters
    ----------
    classifier : str or path, optional
        The `.classifier.safetensors` that `predict` wrote for this model. It brings its own heads, size and frame.
        Or the `.detector.safetensors` that `anomalies` wrote, or the `.segmenter.safetensors` of `segment`.

    Returns
    -------
    Encoder, ImageClassifier, ImageDetector or ImageSegmenter
        A module that returns embeddings [N,dim]. With a classifier it returns `predict`'s probabilities [N,class],
        and names their columns in `classes`.

    Examples
    --------
    >>> encoder = augwise.load("runs/first")
    >>> images = torch.rand(4, 3, encoder.spec.size, encoder.spec.size)
    >>> embeddings = encoder(images)
    >>> result = augwise.predict("runs/first", "images/", "predictions.csv", fit="labels.csv", overwrite=True)
    >>> probabilities = augwise.load("runs/first", classifier=result.classifier)(images)
    """
    if classifier is None:
        return as_encoder(model, heads, size, frame)
    path = Path(classifier).expanduser()
    kind = format_of(path) if path.suffix == ".safetensors" and path.is_file() else None
    if kind in ("detector", "segmenter"):
        if heads is not None or size is not None or frame is not None:
            raise InputError(f"A {kind} brings its own way of preparing images. Leave out heads, size and frame.")
        return ImageDetector.load(model, path) if kind == "detector" else ImageSegmenter.load(model, path)
    return ImageClassifier.load(model, classifier, heads, size, frame)
