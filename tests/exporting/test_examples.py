"""The example programs, and another runtime, give the answers of the test vectors."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exporting.shipping import decoded, vectors_of

import augwise

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
WITHOUT_TORCH = "import runpy, sys; sys.modules.update(torch=None, augwise=None); runpy.run_path(sys.argv.pop(1))"


@pytest.fixture(scope="module")
def python():
    return [sys.executable, "-c", WITHOUT_TORCH, EXAMPLES / "python/classify.py"]


@pytest.fixture(scope="module")
def cpp(tmp_path_factory):
    if "ONNXRUNTIME_ROOT" not in os.environ:
        pytest.skip("ONNXRUNTIME_ROOT does not name a folder with ONNX Runtime's headers and library")
    build = tmp_path_factory.mktemp("build")
    root = f"-DONNXRUNTIME_ROOT={os.environ['ONNXRUNTIME_ROOT']}"
    subprocess.run(["cmake", "-S", EXAMPLES / "cpp", "-B", build, root], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return [build / "classify"]


@pytest.fixture(scope="module")
def javascript():
    if not shutil.which("node") or not (EXAMPLES / "javascript/node_modules").exists():
        pytest.skip("npm install has not been run in examples/javascript")
    return ["node", EXAMPLES / "javascript/classify.mjs"]


@pytest.fixture(scope="module")
def for_opencv(teacher, fitted, tmp_path_factory):
    out = tmp_path_factory.mktemp("bgr") / "model.onnx"
    return augwise.export(teacher, out, classifier=fitted.classifier, bgr=True, quiet=True)


@pytest.mark.parametrize("export", ["exported", "for_opencv"])
@pytest.mark.parametrize("language", ["python", "cpp", "javascript"])
def test_an_example_passes_the_test_vectors(language, export, request):
    program, result = request.getfixturevalue(language), request.getfixturevalue(export)
    index = vectors_of(result)
    for vector in index["vectors"]:
        file = Path(result.test_vectors) / vector["file"]
        answer = json.loads(subprocess.check_output([*program, result.out, file]))
        assert answer["label"] == index["classes"][vector["label"]]
        assert answer["unfamiliar"] == vector["unfamiliar"]
        tolerance = index["tolerances"]["probabilities"]
        np.testing.assert_allclose(answer["probabilities"], vector["probabilities"], atol=tolerance)


def test_openvino_passes_the_test_vectors(exported, monkeypatch):
    monkeypatch.setenv("CI", "true")  # or it sends usage statistics
    openvino = pytest.importorskip("openvino")
    model = openvino.Core().compile_model(exported.out, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    index = vectors_of(exported)
    for vector in index["vectors"]:
        found = model(decoded(Path(exported.test_vectors) / vector["file"])[None])
        assert (found["label"][0], found["unfamiliar"][0]) == (vector["label"], vector["unfamiliar"])
        for name, tolerance in index["tolerances"].items():
            np.testing.assert_allclose(found[name][0], vector[name], atol=tolerance)
