"""The quick draft of a segmenter behind the page: it follows every stroke, and chooses the image to mark next."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from augwise.data.catalog import Catalog, random_order
from augwise.embeddings.embedder import images_for, settled_spec
from augwise.embeddings.patches import spec_under
from augwise.errors import AugwiseError
from augwise.labelling.background import lower_priority
from augwise.labelling.painting.folder import MaskFolder
from augwise.progress import Progress
from augwise.segmentation.features import FeatureExtractor, Features
from augwise.segmentation.head import Head, mask_of
from augwise.segmentation.learning import STEPS, Example, fit_head
from augwise.segmentation.masks import UNMARKED

# The latest marked images. Each one's patches are held in memory, and slow a refit a little.
_MOST_LEARNT = 30
# So many unmarked images are held, of which the next is chosen. Each choice lets as many new ones compete.
_CANDIDATES = 16
_RECENT = 4  # images that were shown, and whose features are held
_STEPS = STEPS // 2  # a draft must keep up with the brush
_IDLE_SECONDS = 0.25
# The work in the background waits until the brush has rested this long.
_REST_SECONDS = 1.0


class Painter:
    """Any thread may ask it. What a request needs it computes itself, so the background only saves time."""

    def __init__(self, folder: MaskFolder, extractor: FeatureExtractor, first: Sequence[str], seed: int) -> None:
        """The images that are to come `first` do so in their order, whatever the draft doubts."""
        catalog = folder.catalog
        self.folder = folder
        self.failures: dict[str, str] = {}  # by image
        self._extractor = extractor
        self._catalog: Catalog = replace(catalog, notices=[], left_out=[])
        self._spec = settled_spec(spec_under(extractor.layout, extractor.encoder), self._catalog)
        self._index_of = {image: index for index, image in enumerate(catalog.ids)}
        self._for_testing = {
            image for image, split in zip(catalog.ids, catalog.splits, strict=True) if split == "test"
        } - set(catalog.ids if catalog.held_out else ())
        self._first = [image for image in first if image in self._index_of and image not in self._for_testing]
        order = dict.fromkeys([*self._first, *(catalog.ids[index] for index in random_order(len(catalog.ids), seed))])
        self._queue = deque(image for image in order if image not in self._for_testing)
        self._shown = lru_cache(_RECENT)(self._features)

        self._lock = threading.RLock()  # of all that follows
        self._examples: dict[str, tuple[object, Example | None]] = {}  # with its mask's stamp. None if that failed
        self._fitted: tuple[object, Head | None] = (None, None)
        self._candidates: dict[str, Features] = {}
        self._doubts: dict[str, float] = {}  # of candidates, under today's head
        self._passed: set[str] = set()  # the images that have been offered
        self._looks_left = 2 * _CANDIDATES
        self._last_asked = 0.0

    @property
    def waiting(self) -> int:
        """The marked images that are still to be learnt from."""
        return len(self._outdated())

    def predict(self, image: str) -> tuple[np.ndarray, list[str]] | None:
        """Its mask, no larger than the network sees it, and the classes. None until two of them are marked."""
        self._last_asked = time.monotonic()
        features = self._shown(image)
        for outdated in self._outdated():
            if outdated == image or outdated in self._examples:  # the others wait for the background
                self._learn(outdated, self._shown)
        head, classes = self._head()
        if head is None:
            return None
        probabilities = head(features)
        shape = np.minimum(probabilities.shape[2:], self.folder.shape_of(image))
        self._last_asked = time.monotonic()
        return mask_of(probabilities, shape.tolist(), self._catalog.ignore), classes

    def choose(self, shown: Collection[str] = ()) -> tuple[str, bool] | None:
        """The unmarked image to mark next, and whether it was chosen because the draft doubts it most.

        One that was offered or `shown` comes again only after all the others. None if all are marked.
        """
        while not any(map(self._is_open, self._first)) and self._rate_one():
            pass
        with self._lock:
            self._passed.update(shown)
            self._looks_left = _CANDIDATES
            if not any(map(self._is_open, self._queue)):
                self._passed = set(shown)
            doubts = {image: doubt for image, doubt in self._doubts.items() if self._is_open(image)}
            ranked = [
                *self._first,
                *sorted(doubts, key=doubts.__getitem__, reverse=True),
                *self._candidates,
                *self._queue,
            ]
            if (image := next(filter(self._is_open, ranked), None)) is None:
                return None
            self._passed.add(image)
            if image in self._candidates:
                self._shown(image)  # before it loses its place there
            return image, image in doubts and image not in self._first

    @contextmanager
    def working(self) -> Iterator[None]:
        stopped = threading.Event()

        def work() -> None:
            lower_priority()
            torch.optim.AdamW(
                [torch.zeros(1)]
            )  # the first one takes seconds of imports, which no stroke should wait for
            while not stopped.is_set():
                if time.monotonic() - self._last_asked < _REST_SECONDS or not self.step():
                    stopped.wait(_IDLE_SECONDS)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def step(self) -> bool:
        """Do a little of what a request will need. False if there is nothing."""
        if outdated := self._outdated():
            self._learn(outdated[0], self._shown if outdated[0] in self._examples else self._features)
            return True
        return self._rate_one() or self._look_at_another()

    def _features(self, image: str) -> Features:
        if held := self._candidates.get(image):
            return held
        alone = self._catalog.subset([self._index_of[image]])
        return self._extractor.of_image(images_for(self._spec, alone, Progress(quiet=True), embedding=False), 0)

    def _wanted(self) -> dict[str, object]:
        """The images to learn from, with the stamps of their masks."""
        with self.folder.lock:
            images = [image for image in self.folder.latest_first() if image not in self._for_testing]
            return {image: self.folder.stamp_of(image) for image in images[:_MOST_LEARNT]}

    def _outdated(self) -> list[str]:
        return [image for image, stamp in self._wanted().items() if self._examples.get(image, (None,))[0] != stamp]

    def _learn(self, image: str, features_of: Callable[[str], Features]) -> None:
        stamp = self._wanted().get(image)
        example = None
        try:
            features = features_of(image)
            with self.folder.lock:
                stamp, mask = self.folder.stamp_of(image), self.folder.mask(image)
            example = Example.of(features, mask, self._catalog.ignore)
            self.failures.pop(image, None)
        except AugwiseError as error:
            self.failures[image] = str(error)
        with self._lock:
            self._examples[image] = stamp, example

    def _head(self) -> tuple[Head | None, list[str]]:
        """Of the examples that are up to date, and its classes."""
        with self._lock:
            with self.folder.lock:
                wanted, classes = self._wanted(), self.folder.legend.names
            self._examples = {image: known for image, known in self._examples.items() if image in wanted}
            current = {image: known for image, known in sorted(self._examples.items()) if known[0] == wanted[image]}
            stamps = [len(classes), *(stamp for stamp, _ in current.values())]
            if stamps != self._fitted[0]:
                examples = [example for _, example in current.values() if example]
                marked = {number for example in examples for number in torch.unique(example.classes).tolist()}
                self._fitted = (
                    stamps,
                    fit_head(examples, len(classes), _STEPS) if len(marked - {UNMARKED}) > 1 else None,
                )
                self._doubts = {}
            return self._fitted[1], classes

    def _is_open(self, image: str) -> bool:
        return image not in self.folder.files and image not in self._passed and image not in self.failures

    def _rate_one(self) -> bool:
        with self._lock:
            head, _ = self._head()
            unrated = [image for image in self._candidates if image not in self._doubts and self._is_open(image)]
            if head is None or not unrated:
                return False
            image, features = unrated[0], self._candidates[unrated[0]]
        highest = head(features).amax(dim=1)[0].numpy()
        ignore = self._catalog.ignore
        doubt = 1 - float((highest[~ignore.mask(highest.shape)] if ignore else highest).mean())
        with self._lock:
            if head is self._fitted[1]:
                self._doubts[image] = doubt
        return True

    def _look_at_another(self) -> bool:
        """It takes the place of the candidate that is doubted least, which goes to the end of the queue."""
        with self._lock:
            held = [image for image in self._candidates if self._is_open(image)]
            is_full = len(held) >= _CANDIDATES
            image = next((each for each in self._queue if each not in self._candidates and self._is_open(each)), None)
            if image is None or self._looks_left <= 0 or (is_full and not self._doubts):
                return False
            self._looks_left -= 1
            self._queue.remove(image)
            self._queue.append(image)
            if is_full:
                held.remove(min(held, key=lambda each: self._doubts.get(each, 1)))
            self._candidates = {each: self._candidates[each] for each in held}
            self._doubts = {each: doubt for each, doubt in self._doubts.items() if each in self._candidates}
        try:
            features = self._features(image)
        except AugwiseError as error:
            self.failures[image] = str(error)
        else:
            with self._lock:
                self._candidates[image] = features
        return True
