"""Until its callers use augwise.data.labels.table."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from augwise.data.imageset import ImageSet
from augwise.data.labels import findings, table
from augwise.data.sources import LabelsOption, open_catalog


def label_cell(images: ImageSet, image: int) -> str:
    if images.findings is not None:
        return findings.label_cell(images.findings.names(image), True)
    name = images.target and images.target.name(image)
    return findings.label_cell((name,) if name else None, False)


@dataclass(frozen=True)
class LabelTable:
    images: ImageSet
    labels: LabelsOption
    group: str | None
    chosen_by: list[str]

    @classmethod
    def read(cls, labels: LabelsOption, images: ImageSet, group: str | None = None) -> LabelTable:
        return cls(images, labels, group, getattr(images, "chosen_by", None) or [""] * len(images))

    def write(self, path: Path, choices: list[Any]) -> None:
        catalog = open_catalog(self.images.name, self.labels or "none", group=self.group)
        asked = {self.images.ids[choice.image]: choice.chosen_by for choice in choices}
        table.LabelTable.copy_of(catalog, self.labels, path).ask(asked)
