"""A short run of every method must beat the network that it starts from."""

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from support import new_trainer, read
from tints import POLICY, tinted_noise

from augwise.methods import METHODS
from augwise.models.statistics import measure_batch_norm
from augwise.views.render import render_clean

PIXELS, CLASSES = tinted_noise(256)
SMALL = {"policy": POLICY, "epochs": 6, "batch_size": 32, "view_sizes": 8, "head_width": 64, "head_dim": 64}


@pytest.fixture(scope="module")
def images():
    return read(PIXELS)[0]


def knn_accuracy(encoder, images):
    measure_batch_norm(encoder.eval(), images)
    with torch.no_grad():
        features = encoder(render_clean(images.batch(np.arange(256)), 16)).numpy()
    classifier = KNeighborsClassifier(10, metric="cosine").fit(features[:128], CLASSES[:128])
    return classifier.score(features[128:], CLASSES[128:])


@pytest.fixture(scope="module")
def untrained(images):
    return knn_accuracy(new_trainer(images).method.encoder, images)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_short_run_beats_the_untrained_network(images, untrained, method):
    # LooC's usual head would learn colour even if space 0 learnt nothing, and the usual queue outlasts this run.
    own = {"heads": "flip", "queue_size": 64}
    own = {name: value for name, value in own.items() if name in METHODS[method].Settings.model_fields}
    trainer = new_trainer(images, method=method, **SMALL, **own)
    for step in range(trainer.recipe.steps):
        trainer.step(step)
    accuracy = knn_accuracy(trainer.method.encoder, images)
    assert accuracy > untrained + 0.1
