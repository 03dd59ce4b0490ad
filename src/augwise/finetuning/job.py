"""What `finetune` was asked, and all that its stages work with."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from augwise.adaptation.plan import work_in
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.models.encoder import Encoder
from augwise.models.spec import FrameOption
from augwise.prediction.fitting import Embedded
from augwise.progress import Progress
from augwise.storage.run import RunFolder
from augwise.training.options import Size

Shipped = Literal["student", "both", "teacher"]


class FinetuneOptions(BaseModel):
    """All that decides the result. None means: choose for me."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str
    minutes: Annotated[float, Field(gt=0)] | None = None
    student: str | None = None
    ship: Shipped | None = None
    policy: str | None = None
    views: Literal["worst", "mean"] = "worst"
    size: Size | None = None
    frame: FrameOption | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    # How the data is read.
    labels: tuple[str, ...] | None = None
    task: str = "auto"
    target: str | None = None
    group: str | None = None
    read: str | None = None


@dataclass(frozen=True)
class Job:
    options: FinetuneOptions
    catalog: Catalog  # the labelled images, and as many of the others as can be used
    teacher: Encoder  # MODEL, framed as `predict` would frame it. It stays as it is
    images: ImageSet  # of the catalogue, as the teacher reads them
    folder: RunFolder
    machine: Machine
    progress: Progress

    @property
    def work(self) -> float:
        """In FLOP."""
        return work_in(self.options.minutes, self.machine)

    @cached_property
    def teacher_embedder(self) -> Embedder:
        return self.embedder(self.teacher, self.images)

    @cached_property
    def by_teacher(self) -> Embedded:
        return Embedded.of(self.teacher_embedder)

    def embedder(self, encoder: Encoder, images: ImageSet, cached: bool = True) -> Embedder:
        return Embedder.of(encoder, images, self.machine, self.progress, cached)
