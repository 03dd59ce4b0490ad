import shutil

import pytest

import augwise


@pytest.fixture(scope="session")
def fitted(teacher, folder, tmp_path_factory):
    """A classifier with a threshold, and a class whose name a page could take for markup."""
    root = tmp_path_factory.mktemp("fitted")
    shutil.copytree(folder, root / "images")
    (root / "images/reds").rename(root / "images/<b>reds*")
    return augwise.predict(teacher, root / "images", root / "p.csv", threshold="greens=0.02", quiet=True)


@pytest.fixture(scope="session")
def exported(teacher, fitted, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "model.onnx"
    return augwise.export(teacher, out, classifier=fitted.classifier, quiet=True)
