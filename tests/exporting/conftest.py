import shutil

import pytest
from exporting.shipping import predicted

import augwise


@pytest.fixture(scope="session")
def fitted(teacher, folder, tmp_path_factory):
    """A classifier with a threshold, and a class whose name a page could take for markup."""
    root = tmp_path_factory.mktemp("fitted")
    shutil.copytree(folder, root / "images")
    (root / "images/reds").rename(root / "images/<b>reds*")
    plain = augwise.predict(teacher, root / "images", root / "plain.csv", quiet=True)
    # Halfway between two images' probabilities, so that it overrules five labels and rounding decides none.
    greens = sorted(float(row["p_greens"]) for row in predicted(teacher, folder, plain).values())
    threshold = f"greens={(greens[-25] + greens[-26]) / 2:.6f}"
    return augwise.predict(teacher, root / "images", root / "p.csv", threshold=threshold, quiet=True)


@pytest.fixture(scope="session")
def exported(teacher, fitted, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "model.onnx"
    return augwise.export(teacher, out, classifier=fitted.classifier, quiet=True)
