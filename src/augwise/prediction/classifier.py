"""A linear classifier whose confidence is calibrated on images that it did not see."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import cross_entropy

from augwise.data.pixels import PixelRange
from augwise.errors import InputError
from augwise.evaluation.cross_validation import CrossValidation, Folded
from augwise.evaluation.linear import LinearProbe
from augwise.models.encoder import Encoder
from augwise.storage.tensors import read_tensors, write_tensors

_TEMPERATURES = torch.logspace(-1, 2.5, 141)
_BAND_EDGES = (0.0, 0.5, 0.7, 0.9, 0.97, 1.0)


class Band(BaseModel):
    """The cross-validated predictions whose confidence lies in one range."""

    low: float
    high: float
    images: float
    confidence: float
    accuracy: float


class Card(BaseModel):
    """What is known of a classifier."""

    classes: list[str]
    encoder: str  # a fingerprint
    value_range: PixelRange | None = None
    temperature: float
    cross_validation: CrossValidation
    calibration: list[Band]


@dataclass(frozen=True)
class Classifier:
    probe: LinearProbe
    card: Card

    def probabilities(self, features: Tensor) -> Tensor:
        return (self.probe.logits(features) / self.card.temperature).softmax(dim=1)

    def save(self, path: Path) -> None:
        write_tensors(path, "classifier", vars(self.probe), self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path, encoder: Encoder) -> Classifier:
        tensors, info = read_tensors(path, "classifier")
        if (card := Card.model_validate(info)).encoder != fingerprint(encoder):
            raise InputError(
                f"{path} was fitted on another encoder. Give the MODEL, --heads and --size that it was fitted with, "
                "or fit a new one on the labels."
            )
        return cls(LinearProbe(**tensors), card)


def fingerprint(encoder: Encoder) -> str:
    digest = hashlib.sha256(f"{encoder.spec.size} {encoder.spec.crop_fraction}".encode())
    for _, tensor in sorted(encoder.state_dict().items()):
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def judged(folded: Folded) -> Tensor:
    """[image]: its class has images outside its group, so a probe that never saw it could still be right."""
    group_ids = np.arange(len(folded.codes)) if folded.group_ids is None else folded.group_ids
    classes = np.unique(np.stack([folded.codes.numpy(), group_ids]), axis=1)[0]
    return torch.from_numpy(np.bincount(classes) > 1)[folded.codes]


def calibrate(folded: Folded) -> float:
    """The temperature that makes the held-out labels likeliest (Guo et al. 2017).

    The labels are smoothed as Platt's are, so that a few images without a mistake do not give certainty.
    """
    rows = judged(folded)
    if not rows.any():
        return float(_TEMPERATURES[-1])
    logits = folded.logits[rows].flatten(0, 1)
    codes, smoothing = folded.codes[rows].repeat_interleave(folded.logits.shape[1]), 1 / (int(rows.sum()) + 2)
    losses = [cross_entropy(logits / temperature, codes, label_smoothing=smoothing) for temperature in _TEMPERATURES]
    return float(_TEMPERATURES[torch.stack(losses).argmin()])


def bands(folded: Folded, temperature: float) -> list[Band]:
    confidence, said = (folded.logits / temperature).softmax(dim=2).max(dim=2)
    right, places = said == folded.codes[:, None], torch.bucketize(confidence, torch.tensor(_BAND_EDGES[1:-1]))
    return [
        Band(
            low=_BAND_EDGES[place],
            high=_BAND_EDGES[place + 1],
            images=int((inside := places == place).sum()) / confidence.shape[1],
            confidence=float(confidence[inside].mean()),
            accuracy=float(right[inside].double().mean()),
        )
        for place in places.unique().tolist()
    ]
