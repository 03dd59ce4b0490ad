"""Embeddings as features for scikit-learn: python examples/into_scikit_learn.py MODEL DATA"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from sklearn.svm import SVC

import augwise

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arrays = dict(np.load(augwise.embed(sys.argv[1], sys.argv[2], Path(folder, "embeddings.npz")).out))
    x, y = arrays["embeddings"], arrays["labels"]
    train, test = ((arrays["splits"] == split) & (y != "") for split in ("train", "test"))
    classifier = make_pipeline(Normalizer(), SVC(C=10)).fit(x[train], y[train])
    print(
        f"A support vector machine gets {classifier.score(x[test], y[test]):.1%} of {test.sum():,} test images right."
    )
