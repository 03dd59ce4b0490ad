"""What the page's button writes: the files of `predict` and `export`."""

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


@dataclass
class Writing:
    """`options` are those of `predict`. `encoding` goes to `export` too."""

    data: str
    options: Mapping[str, Any]
    encoding: Mapping[str, Any]
    folder: Path
    overwrite: bool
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

    def write(self, model: str, run: Callable[[str, Json], Json]) -> None:
        table, onnx = self._outputs(self.overwrite)
        shared = {"model": model, "overwrite": self.overwrite, **self.encoding}
        predicted = run("predict", {"data": self.data, "out": table, **self._options(), **shared})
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
