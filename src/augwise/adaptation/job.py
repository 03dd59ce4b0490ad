"""What `adapt` was asked, and all that its stages work with."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from augwise.adaptation import pretrained
from augwise.data.catalog import Catalog
from augwise.data.imageset import TRAINING_SPLITS, ImageSet
from augwise.data.loading import load_images
from augwise.data.reading import Conversion
from augwise.device import Machine
from augwise.embeddings.close_ups import cut_outs
from augwise.embeddings.embedder import Embedder
from augwise.models.close_up import CloseUp
from augwise.models.encoder import Encoder
from augwise.models.spec import FrameOption
from augwise.progress import Progress
from augwise.storage.run import RunFolder
from augwise.training.options import Size
from augwise.views.draw import shuffled

MethodName = Literal["simclr", "arcl", "aal", "looc", "none"]


class AdaptOptions(BaseModel):
    """All that decides the result. None means: choose for me."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(default_factory=lambda: pretrained.DEFAULT_MODEL)
    minutes: Annotated[float, Field(gt=0)] | None = None
    method: MethodName | None = None
    fast: bool = False
    student: str | None = None
    bands: tuple[int, ...] | None = None
    policy: str | None = None
    size: Size | None = None
    frame: FrameOption | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    # How the data is read.
    labels: tuple[str, ...] | None = None
    target: str | None = None
    group: str | None = None
    read: str | None = None


@dataclass(frozen=True)
class Job:
    options: AdaptOptions
    catalog: Catalog
    model: Encoder  # the pretrained one, which stays as it is
    bands: list[int]  # that it sees, counted from 0
    conversion: Conversion  # from the files to pixels: the same for every sample of them
    folder: RunFolder
    machine: Machine
    progress: Progress
    close_up: CloseUp | None = None  # with one, every stage sees close-ups in place of the images

    @property
    def adapted_file(self) -> Path:
        """Where the adapted encoder goes. With a student, that is not the run's own encoder yet."""
        return self.folder.joined if self.options.student else self.folder.encoder

    @property
    def training_rows(self) -> np.ndarray:
        """Of the catalogue, shuffled. Every stage takes the start of them, so no label has a say in any sample."""
        rows = np.flatnonzero(np.isin(self.catalog.splits, TRAINING_SPLITS))
        return shuffled(rows, f"{self.options.seed}/adapt")

    def load(self, rows: np.ndarray, side: int) -> ImageSet:
        sample = self.catalog.subset(np.sort(rows).tolist(), labelled=True)
        if self.close_up is None:
            return load_images(sample, side, self.progress, like=self.conversion)
        whole = load_images(sample, self.close_up.layout.stored_side, self.progress, like=self.conversion)
        model = pretrained.on_bands(self.model, whole, self.bands)
        return cut_outs(model, [self.close_up], whole, self.machine, self.progress)[0]

    def embedder(self, encoder: Encoder, images: ImageSet) -> Embedder:
        return Embedder.of(encoder, images, self.machine, self.progress)
