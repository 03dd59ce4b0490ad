"""What the page's buttons write: the files of `predict` and `export`, perhaps after `finetune`."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from augwise.classifiers.results import Expected, ExpectedNumbers
from augwise.classifiers.saved import SUFFIX
from augwise.errors import InputError
from augwise.labelling.session import Json
from augwise.storage.outputs import Outputs

_OUTCOMES = {  # by what `finetune` shipped
    "student": "That is the fine-tuned network.",
    "both": "That is the fine-tuned network together with the earlier one.",
    "teacher": "Fine-tuning showed no gain, so that is the earlier network, unchanged.",
}


def command_line(arguments: Sequence[str], options: Mapping[str, Any]) -> str:
    """A call of a verb, as it is typed."""
    words = ["augwise", *arguments]
    for name, value in options.items():
        if value is True:
            words.append(f"--{name}")
        elif value:
            for each in value if isinstance(value, list | tuple) else [value]:
                words += [f"--{name}", str(each)]
    return shlex.join(words)


class Written(BaseModel):
    files: list[str]
    model: str  # the only one that the classifier works with
    expected: Expected | ExpectedNumbers | None
    finetuning: str | None = None  # what came of it


@dataclass
class Writing:
    """`options` are those of `predict`. `encoding` goes to `export` too."""

    data: str
    options: Mapping[str, Any]
    encoding: Mapping[str, Any]
    folder: Path
    overwrite: bool
    minutes: float | None  # for `finetune`
    task: Callable[[], str | None] = lambda: None  # as it is by then, since the page may add grades
    latest: Written | None = None

    def check(self, model: str) -> None:
        """Refuse now what would be refused after the labelling."""
        table, onnx = self._outputs(self.overwrite)
        outputs = Outputs(model, self.data, self.options["labels"], self.options["fit"], overwrite=self.overwrite)
        for file in (table, table.with_suffix(".html"), table.with_suffix(SUFFIX), onnx):
            outputs.file(file, "--out, or leave out --overwrite" if self.overwrite else "--out", file.suffix)
        # A table that is yet to be made is no input so far.
        if table.resolve() == self.options["labels"].resolve():
            raise InputError(f"{table} would replace the labels. Choose another --out, or leave out --overwrite.")

    @property
    def can_finetune(self) -> bool:
        """An update has only the new labels, and `finetune` takes no heads."""
        return self.options["fit"] is None and self.encoding["heads"] is None

    def write(self, model: str, run: Callable[[str, Json], Json]) -> None:
        self._predict_and_export(model, self._options(), self.encoding, run)

    def finetune(self, model: str, run: Callable[[str, Json], Json]) -> None:
        names = (f"finetuned-{number}" if number > 1 else "finetuned" for number in itertools.count(1))
        out = next(path for name in names if not (path := self.folder / "runs" / name).exists())
        options = {name: each for name, each in self._options().items() if name not in ("fit", "update")}
        framing = {name: each for name, each in self.encoding.items() if name != "heads"}
        tuned = run(
            "finetune", {"model": model, "data": self.data, "out": out, "minutes": self.minutes, **options, **framing}
        )
        self._predict_and_export(tuned["out"], options, {}, run)  # the run has its own size and frame
        assert self.latest
        self.latest.finetuning = f"{_OUTCOMES[tuned['shipped']]} The reasons are in {tuned['report']}."

    def _predict_and_export(
        self, model: str, options: Json, encoding: Mapping[str, Any], run: Callable[[str, Json], Json]
    ) -> None:
        table, onnx = self._outputs(self.overwrite)
        shared = {"model": model, "overwrite": self.overwrite, **encoding}
        predicted = run("predict", {"data": self.data, "out": table, **options, **shared})
        files = [predicted["out"], predicted["report"], predicted["classifier"]]
        self.latest = Written(files=files, model=model, expected=predicted.get("expected"))
        run("export", {"classifier": predicted["classifier"], "out": onnx, **shared})
        self.latest.files.append(str(onnx))

    def command(self, model: str) -> str:
        """The one that writes the same predictions."""
        options = {**self._options(), **self.encoding, "out": self._outputs(overwrite=False)[0]}
        return command_line(["predict", model, self.data], options)

    def _options(self) -> Json:
        return {**self.options, **({"task": task} if (task := self.task()) else {})}

    def _outputs(self, overwrite: bool) -> tuple[Path, Path]:
        """The table of predictions and the ONNX file. Without `overwrite` they are numbered, so that none is lost."""
        for number in itertools.count(1):
            suffix = f"-{number}" if number > 1 else ""
            # Each verb writes further files that differ only in their endings.
            earlier = [*self.folder.glob(f"predictions{suffix}.*"), *self.folder.glob(f"classifier{suffix}.*")]
            labels = (self.folder / f"predictions{suffix}.csv").resolve() == self.options["labels"].resolve()
            if overwrite or not (earlier or labels):
                break
        return self.folder / f"predictions{suffix}.csv", self.folder / f"classifier{suffix}.onnx"
