import threading
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
from werkzeug.serving import make_server

from augwise.data.originals import Originals
from augwise.device import Machine
from augwise.labelling.background import Background
from augwise.labelling.learner import GrowingEmbeddings, Learner
from augwise.labelling.ledger import Ledger
from augwise.labelling.server import create_app
from augwise.labelling.session import Session
from augwise.labels.table import LabelTable
from augwise.models.registry import as_encoder
from augwise.progress import Progress
from augwise.sources import open_catalog


def mean_colour(images):
    """It gives away the class of the tests' images."""
    return images.mean(dim=(2, 3))


@pytest.fixture(autouse=True)
def _usual_priority(monkeypatch):
    """Or the other tests would starve the work in the background."""
    monkeypatch.setattr("augwise.labelling.background._NICENESS", 0)
    monkeypatch.setattr("augwise.labelling.job._PRIORITY", 0)


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def embeddings_of():
    def opened(catalog, network=mean_colour):
        return GrowingEmbeddings(as_encoder(network, None, 16, None, catalog), catalog, Machine.choose("cpu"))

    return opened


@pytest.fixture
def open_session(folder, table, embeddings_of):
    """With every image embedded, unless `embedded` is False."""

    def opened(data=folder, classes=(), multilabel=False, embedded=True):
        labels = LabelTable.open(table, partial(open_catalog, data), multilabel=multilabel)
        ledger = Ledger(labels, classes)
        with ledger.serving(Progress(quiet=True)):
            session = Session(ledger, Learner(labels.catalog, seed=0))
        if embedded:
            embeddings = embeddings_of(labels.catalog)
            embeddings.add(session.learner.order, Progress(quiet=True))
            session.use(embeddings.embedded, embeddings.unreadable)
        return session

    return opened


@pytest.fixture
def app_of(embeddings_of):
    """Its token is `token`."""

    def made(session):
        catalog = session.ledger.table.catalog
        originals = Originals(catalog.ids, lambda index, size: catalog.decode(index, size).pixels)
        background = Background(session, "colour", lambda _: embeddings_of(catalog), Progress(quiet=True))
        return create_app(session, originals, background, "token")

    return made


@pytest.fixture
def serve(open_session, app_of):
    """Starts a server in this process, and gives its port and a function that stops it."""

    @contextmanager
    def serving(port, **options):
        session = open_session(**options)
        server = make_server("127.0.0.1", port, app_of(session), threaded=True)
        with session.learning():
            thread = threading.Thread(target=server.serve_forever, args=[0.02])
            thread.start()
            try:
                yield server.port
            finally:
                server.shutdown()
                thread.join()

    with ExitStack() as running:
        yield lambda port=0, **options: (running.enter_context(serving(port, **options)), running.close)
