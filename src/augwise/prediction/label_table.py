"""The user's table of labels: how each of its images was chosen, and the same table with more rows to fill in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from augwise.data.imageset import ImageSet
from augwise.data.labels.columns import LABEL_HEADERS, column_name
from augwise.data.labels.findings import findings_cell
from augwise.data.labels.header import Sheet, cell_at, read_sheet
from augwise.data.sources import LabelsOption, label_files
from augwise.prediction.selection import CHOSEN_BY, Choice
from augwise.storage.tables import path_cell, text_cell, write_csv

Row = dict[str, str]  # by the column's title


def label_cell(images: ImageSet, image: int) -> str:
    if images.findings is not None:
        return "" if (names := images.findings.names(image)) is None else text_cell(findings_cell(names))
    return text_cell((images.target and images.target.name(image)) or "")


@dataclass(frozen=True)
class LabelTable:
    images: ImageSet
    titles: list[str]
    rows: list[tuple[int | None, Row]]  # each with the image that it names, if that is at hand
    chosen_by: list[str]  # [image], "" where nothing is recorded

    @classmethod
    def read(cls, labels: LabelsOption, images: ImageSet, group: str | None = None) -> LabelTable:
        """The cells of one table are kept as they are. Labels from anywhere else are written out as a table."""
        files = [Path(each).expanduser() for each in label_files(labels) if each.lower() != "none"]
        sheets = [read_sheet(file, images.ids, images.name) for file in files]
        rows, chosen_by = [row for sheet in sheets for row in _rows(sheet)], [""] * len(images)
        for image, row in rows:
            if image is not None:
                chosen_by[image] = chosen_by[image] or row.get(CHOSEN_BY, "").casefold()
        titles = list(rows[0][1]) if len(sheets) == 1 and rows else []
        names = set(map(column_name, titles))
        if not titles or {"confidence", "given_label"} <= names:
            return cls._written_out(images, chosen_by, group)
        if images.target_name not in names and names.isdisjoint(LABEL_HEADERS):
            # There are no labels yet, or they come from 0/1 columns or from class folders.
            listed, titles = {image for image, _ in rows}, [*titles, "label"]
            missing = (image for image in range(len(images)) if image not in listed and label_cell(images, image))
            rows += [(image, {"path": path_cell(images.ids[image])}) for image in missing]
            rows = [(image, row | {"label": "" if image is None else label_cell(images, image)}) for image, row in rows]
        return cls(images, titles + [CHOSEN_BY] * (CHOSEN_BY not in titles), rows, chosen_by)

    @classmethod
    def _written_out(cls, images: ImageSet, chosen_by: list[str], group: str | None) -> LabelTable:
        others = dict(list(images.columns.items())[1:]) | ({group: images.groups} if group and images.groups else {})
        rows: list[tuple[int | None, Row]] = []
        for image, path in enumerate(images.ids):
            cells = {"label": label_cell(images, image), CHOSEN_BY: chosen_by[image]}
            cells |= {title: text_cell(column.name(image) or "") for title, column in others.items()}
            if any(cells.values()):
                rows.append((image, {"path": path_cell(path)} | cells))
        return cls(images, ["path", "label", *others, CHOSEN_BY], rows, chosen_by)

    def write(self, path: Path, choices: list[Choice]) -> None:
        """The rows so far, then the chosen images. One that has a row already takes it along, with its other cells."""
        chosen = {choice.image: {"path": path_cell(self.images.ids[choice.image])} for choice in choices}
        earlier = []
        for image, row in self.rows:
            if image in chosen:
                chosen[image] |= {title: cell for title, cell in row.items() if cell}
            else:
                earlier.append(row)
        new = [chosen[choice.image] | {CHOSEN_BY: choice.chosen_by} for choice in choices]
        write_csv(path, self.titles, ([row.get(title, "") for title in self.titles] for row in earlier + new))


def _rows(sheet: Sheet) -> Iterator[tuple[int | None, Row]]:
    used = {place for _, cells in sheet.rows for place, cell in enumerate(cells) if cell}
    titles = {place: f"column {place + 1}" for place in used} | sheet.titles | {sheet.paths: "path"}
    for place, title in sheet.titles.items():
        titles[place] = {CHOSEN_BY: CHOSEN_BY, "path": f"{title} {place + 1}"}.get(column_name(title), title)
    for _, cells in sheet.rows:
        found = sheet.matcher.find(named := cell_at(cells, sheet.paths))
        ours = len(found) == 1 and (not sheet.folder or sheet.matcher.folder_above(named) in (None, sheet.folder))
        yield found[0] if ours else None, {titles[place]: cell_at(cells, place) for place in sorted(titles)}
