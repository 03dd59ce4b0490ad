import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from support import read
from werkzeug.serving import make_server

from augwise.classifiers.metric import NeighbourMetric
from augwise.data.sources import open_catalog
from augwise.exploration.originals import Originals
from augwise.labelling.learner import Learner
from augwise.labelling.server import create_app
from augwise.labelling.session import Session
from augwise.labelling.table import LiveTable


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def open_session(folder, table):
    """A session and its app. An image's features are its mean colour, which gives its class away."""

    def opened(data=folder, classes=(), target=None, group=None, multilabel=False):
        labels = LiveTable(table, partial(open_catalog, data, group=group), target, multilabel)
        images, _ = read(data)
        pixels = images.batch(np.arange(len(images)))
        features = torch.tensor([pixels.image(index).mean(axis=(0, 1)).tolist() for index in range(len(images))])
        session = Session(labels, Learner(images, features, NeighbourMetric(features), seed=0), classes)
        return session, create_app(session, Originals(labels.catalog, images))

    return opened


@pytest.fixture
def serve(open_session):
    """Starts a server in this process, and gives its port and a function that stops it."""

    @contextmanager
    def serving(port, **options):
        session, app = open_session(**options)
        server = make_server("127.0.0.1", port, app, threaded=True)
        with session.learning():
            (thread := threading.Thread(target=server.serve_forever, args=[0.02])).start()
            try:
                yield server.port
            finally:
                server.shutdown()
                thread.join()

    with ExitStack() as running:
        yield lambda port=0, **options: (running.enter_context(serving(port, **options)), running.close)
