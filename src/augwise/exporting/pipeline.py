"""The stages of an ONNX export. Everything is made and checked in a scratch folder, and only then put in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from onnxscript import ir

from augwise.errors import InputError
from augwise.exporting import card, onnx_file, vectors
from augwise.exporting.int8 import Calibration
from augwise.exporting.masks import give_masks
from augwise.exporting.onnx_file import Session, weights_file
from augwise.exporting.preprocessing import PixelInput, preprocessing_alone, take_pixels
from augwise.exporting.shipped import ExportResult, Int8, Shipped
from augwise.progress import Progress
from augwise.segmentation.segmenter import SegmenterInfo
from augwise.storage.files import stamp, writing

_EXAMPLE_IMAGES = 3  # the graph is traced on two, so this shows that it takes any number


def card_path(out: Path) -> Path:
    return out.with_suffix(".card.md")


def vectors_path(out: Path) -> Path:
    return out.with_suffix(".vectors")


def require_room_beside(out: Path) -> None:
    """What augwise wrote beside an earlier export goes with it. Nothing else is ever replaced."""
    for path, signed, signature in (
        (card_path(out), card_path(out), card.SIGNATURE),
        (vectors_path(out), vectors_path(out) / vectors.INDEX, '"augwise.export"'),
    ):
        ours = signed.is_file() and signature.encode() in signed.read_bytes()
        if path.exists() and not ours:
            raise InputError(f"{path} exists, and augwise did not write it. Move it, or choose another --out.")


@dataclass(frozen=True)
class OnnxExport:
    shipped: Shipped
    given: PixelInput  # the user's images, which a file for floats leaves to its caller
    takes_pixels: bool
    progress: Progress
    calibration: Calibration | None = None
    own_images: Sequence[np.ndarray] = ()  # for test vectors

    def write(self, out: Path) -> ExportResult:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent, ignore_cleanup_errors=True) as name:
                scratch = Path(name)
                finished = scratch / "finished" / out.name
                finished.parent.mkdir()

                source = self._trace_and_check(scratch / "floats.onnx")
                int8 = self.calibration.quantise(source, scratch / "int8.onnx") if self.calibration else None
                self._finish(scratch / "int8.onnx" if int8 else source, finished)
                result = self._measure_and_explain(finished, out, int8)
                _move_into_place(finished, out)
        return result

    def _trace_and_check(self, path: Path) -> Path:
        shipped = self.shipped
        spec = shipped.spec
        shape = (_EXAMPLE_IMAGES, spec.channels, *shipped.sizes)
        examples = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        with self.progress.if_slow("Exporting the network."), torch.no_grad():
            onnx_file.save(onnx_file.trace(shipped.module, examples, shipped.module.names, spec.backbone), path)
            expected = dict(zip(shipped.module.names, shipped.module(examples), strict=True))
            onnx_file.require_agreement(Session(path)(examples.numpy()), expected, spec.backbone)
        return path

    def _finish(self, source: Path, target: Path) -> None:
        """Add the preprocessing and the metadata."""
        spec = self.shipped.spec
        model = ir.load(source)
        if self.takes_pixels:
            take_pixels(model, spec, self.given, self.shipped.sizes)
        if isinstance(self.shipped.info, SegmenterInfo):
            give_masks(model, self.shipped.info)
        settings = self._settings()
        if self.shipped.info is None and not self.takes_pixels:
            settings = spec.model_dump(mode="json", exclude={"architecture", "learnt", "foregone"}) | settings
        model.metadata_props.update(self.shipped.metadata)
        model.metadata_props["instructions"] = "\n".join(self._instructions())
        model.metadata_props["augwise"] = stamp("export", settings)
        onnx_file.save(model, target)

    def _settings(self) -> dict[str, object]:
        if self.takes_pixels:
            return card.settings_for_pixels(self.shipped.spec, self.given)
        return card.settings_for_floats(self.shipped.spec, self.shipped.sizes)

    def _instructions(self) -> list[str]:
        if self.takes_pixels:
            return card.instructions_for_pixels(self.shipped.spec, self.given)
        return card.instructions_for_floats(self.shipped.spec, self.given, self.shipped.sizes)

    def _measure_and_explain(self, finished: Path, out: Path, int8: Int8 | None) -> ExportResult:
        """Time the file, and write the test vectors and the card of what was fitted beside it."""
        shipped = self.shipped
        session = Session(finished)
        maker = vectors.VectorMaker(shipped.spec, self.given, self._tensor_of(), session, int8 is not None)
        milliseconds = session.milliseconds(maker.tensor_of(maker.picture(vectors.PHOTOGRAPH)))
        result = self._result(finished, out, milliseconds, int8)
        if shipped.info is None:
            return result

        result = result.model_copy(update={"card": str(card_path(out)), "test_vectors": str(vectors_path(out))})
        card_path(finished).write_text(card.card(shipped, result, self._instructions()), "utf-8")
        header = {"model": out.name, "classes": shipped.classes} | self._settings()
        vectors_path(finished).mkdir()
        with self.progress.if_slow("Making test vectors."):
            for name, content in maker.files(header, self.own_images).items():
                (vectors_path(finished) / name).write_bytes(content)
        return result

    def _tensor_of(self) -> Callable[[np.ndarray], np.ndarray]:
        """From a decoded image to the file's input."""
        if self.takes_pixels:
            return self.given.arranged
        prepare = Session(preprocessing_alone(self.shipped.spec, self.given, self.shipped.sizes))
        return lambda image: next(iter(prepare(self.given.arranged(image)).values()))

    def _result(self, finished: Path, out: Path, milliseconds: float, int8: Int8 | None) -> ExportResult:
        spec = self.shipped.spec
        channels = self.given.channels if self.takes_pixels else spec.channels
        return ExportResult(
            out=str(out),
            format="onnx",
            input_shape=(spec.channels, *self.shipped.sizes),
            dim=self.shipped.dim,
            value_range=spec.value_range,
            classes=self.shipped.classes,
            bytes=onnx_file.bytes_of(finished),
            input="pixels" if self.takes_pixels else "floats",
            dtype=self.given.dtype if self.takes_pixels else "float32",
            channels=channels,
            channel_order=card.channel_order(channels, self.given.bgr),
            outputs=list(self.shipped.outputs),
            milliseconds=milliseconds,
            int8=int8,
            weights=str(weights_file(out)) if weights_file(finished).exists() else None,
            notices=self.progress.notices,
        )


def _move_into_place(finished: Path, out: Path) -> None:
    """The model goes last, so that it is never found without the rest."""
    card_path(out).unlink(missing_ok=True)
    for file in vectors.files_in(vectors_path(out)):
        file.unlink()
    for file in sorted(finished.parent.rglob("*")):
        target = out.parent / file.relative_to(finished.parent)
        if file.is_dir():
            target.mkdir(exist_ok=True)
        elif file != finished:
            file.replace(target)
    finished.replace(out)
