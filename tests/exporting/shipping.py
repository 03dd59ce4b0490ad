"""What the tests of exported classifiers share."""

import csv
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

import augwise


def decoded(file):
    return np.atleast_3d(ImageOps.exif_transpose(Image.open(file)))


class Exported:
    """An exported file, used as its card says."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.names = [output.name for output in self.session.get_outputs()]

    def __call__(self, *images):
        found = self.session.run(None, {self.session.get_inputs()[0].name: np.stack(images)})
        return {name: values[0] for name, values in zip(self.names, found, strict=True)}


def predicted(model, data, fitted):
    """By path, predict's rows from the saved classifier. When it fits, it gives labelled images held-out answers."""
    with TemporaryDirectory() as folder:
        table = augwise.predict(model, data, Path(folder, "p.csv"), fit=fitted.classifier, quiet=True).out
        with Path(table).open(encoding="utf-8-sig") as file:
            return {row["path"]: row for row in csv.DictReader(file)}


def probabilities_in(row):
    return np.array([float(cell) for title, cell in row.items() if title.startswith("p_")])


def vectors_of(result):
    return json.loads((Path(result.test_vectors) / "vectors.json").read_text())
