"""A run of `adapt`, stage by stage. Each choice is recorded as it is made, so a resumed run repeats none."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from augwise._version import __version__
from augwise.adaptation import teacher as teachers
from augwise.adaptation.joining import fit_projections
from augwise.adaptation.results import Adaptation, StudentScores, WeightedPart
from augwise.adaptation.student import distil, images_per_second, student_spec
from augwise.adaptation.teacher import with_inner_layers
from augwise.adaptation.worth import labelled_scores, worth
from augwise.advice.guide import GUIDED_IMAGES, Guide
from augwise.advice.preparation import advice_for
from augwise.advice.results import Advice
from augwise.advice.space import SAFEST
from augwise.data.catalog import Catalog
from augwise.data.imageset import NO_LABEL, ImageSet
from augwise.data.loading import check_every_file, load_images
from augwise.data.sources import sample_catalog, source_fingerprint, typical_side
from augwise.data.splits import probe_split
from augwise.device import Machine, keep_freed_memory
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError
from augwise.evaluation.sampling import choose_sample
from augwise.models.backbones.joined import Joined, join, joined_encoder
from augwise.models.encoder import Encoder
from augwise.models.registry import as_encoder, save_encoder
from augwise.models.spec import EncoderSpec, Frame
from augwise.models.statistics import measure_statistics, tiny_spec, untrained_encoder
from augwise.progress import Progress
from augwise.storage.files import read_model, write_json
from augwise.storage.run import RunFolder, is_adaptation
from augwise.training.budget import steps_within
from augwise.training.loop import fit
from augwise.training.options import Options, Size, flag
from augwise.training.recipe import Recipe, choose_recipe
from augwise.training.trainer import Trainer
from augwise.views.ops import SMALLEST_SIZE
from augwise.views.policy import Policy, for_channels, stored_side, stylised_source

_MINUTES = 10.0
# Shares of the time: for the teacher, and kept back for joining and the report. The specialist gets what is left.
_TEACHER_SHARE, _FINISHING_SHARE = 0.55, 0.05
_FEWEST_IMAGES, _MOST_IMAGES, _SCORED_SHARE = 64, 20_000, 0.25
# A search for the policy would take most of a shorter run.
_SECONDS_FOR_ADVICE = 120
# The specialist takes the largest of these sizes at which it can see enough images. Seeing more gains little.
_SPECIALIST_SIZES, _ENOUGH_SEEN, _MOST_SEEN, _MOST_EPOCHS = (128, 96, 64, 48, 32), 60_000, 400_000, 200
_CPU_SIZE, _BATCH_SIZE, _CHECKPOINT_SECONDS, _UNSEEN_SHARE = 64, 128, 30.0, 0.05


class AdaptOptions(BaseModel):
    """All that decides the result. None means: choose for me."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(default_factory=lambda: teachers.DEFAULT_TEACHER)
    minutes: Annotated[float, Field(gt=0)] | None = None
    student: str | None = None
    bands: tuple[int, ...] | None = None
    policy: str | None = None
    size: Size | None = None
    frame: Frame | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0


class AdaptRecord(BaseModel):
    """`adaptation.json`"""

    augwise: str = __version__
    options: AdaptOptions
    data: str
    data_fingerprint: str
    teacher_fingerprint: str
    teacher_images: int
    seconds: float = 0.0
    advice: Advice | None = None
    policy: str | None = None
    specialist: EncoderSpec | None = None
    recipe: Recipe | None = None
    results: Adaptation | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> AdaptRecord:
        return read_model(folder.adaptation, "adaptation", cls)


def options_to_use(folder: RunFolder, given: AdaptOptions, resume: bool, overwrite: bool) -> AdaptOptions:
    """When resuming, an option that is left out keeps the run's value, and one that is given must be the run's."""
    folder.check_usable(resume, overwrite)
    if not (resume and is_adaptation(folder.path)):
        folder.check_unclaimed(overwrite)
        if folder.path.resolve() in ((model := RunFolder(given.model).path.resolve()), model.parent):
            raise InputError(f"--overwrite would delete the model of --from {given.model}. Choose another --out.")
        return given
    own = AdaptRecord.read(folder).options
    for name in sorted(given.model_fields_set):
        if (value := getattr(given, name)) != getattr(own, name):
            raise InputError(
                f"Cannot resume with other settings: {flag('from' if name == 'model' else name)} is "
                f"{getattr(own, name) or 'not set'} in the run, not {value}. Leave it out, or choose another --out."
            )
    return own


@dataclass
class AdaptRun:
    folder: RunFolder
    record: AdaptRecord
    catalog: Catalog
    sample: Catalog  # what the teacher embeds: training images, and where there are labels, some to score with
    teacher: Embedder  # of the sample, with the inner layers
    started: float
    _features: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def claimed(
        cls,
        folder: RunFolder,
        catalog: Catalog,
        teacher: Encoder,
        options: AdaptOptions,
        overwrite: bool,
        machine: Machine,
        progress: Progress,
    ) -> Iterator[AdaptRun]:
        """A new run or a resumed one. Nothing of an earlier run is touched until all that can be refused has passed."""
        started, stored_size = time.perf_counter(), teacher.spec.stored_side
        keep_freed_memory()
        check_every_file(catalog, progress)
        fingerprints = {"data_fingerprint": source_fingerprint(catalog), "teacher_fingerprint": teacher.fingerprint()}
        few = load_images(sample_catalog(catalog, _FEWEST_IMAGES), stored_size, Progress(quiet=True))
        if options.student:
            student_spec(options.student, few.channels, typical_side(catalog), machine, progress)
        if resuming := is_adaptation(folder.path) and not overwrite:
            record = AdaptRecord.read(folder)
            if record.model_dump(include=set(fingerprints)) != fingerprints:
                raise InputError(
                    f"Cannot resume with other images, labels or weights than {record.data} and {options.model} had. "
                    "Restore them, give the same --labels, --target and --group, or choose another --out."
                )
        else:
            speed = images_per_second(with_inner_layers(teacher, few, options.bands, progress), few, machine)
            count = int(np.clip(speed * _TEACHER_SHARE * _seconds(options), _FEWEST_IMAGES, _MOST_IMAGES))
            record = AdaptRecord(options=options, data=catalog.name, teacher_images=count, **fingerprints)
        sample = _sample(catalog, record.teacher_images, options.seed)
        images = load_images(sample, stored_size, progress, value_range=teacher.spec.value_range)
        if len(images.training_indices) < 2:
            raise InputError(f"{catalog.name} has fewer than two images to learn from. Add more of them.")
        embedder = Embedder.of(with_inner_layers(teacher, images, options.bands, progress), images, machine, progress)
        with folder.locked():
            folder.check_unclaimed(overwrite or resuming)
            if not resuming:
                folder.clear(but=folder.adaptation)
            folder.remove_partial_files()
            run = cls(folder, record, catalog, sample, embedder, started - record.seconds)
            run.save()
            yield run

    def save(self) -> None:
        self.record.seconds = time.perf_counter() - self.started
        write_json(self.folder.adaptation, "adaptation", self.record.model_dump(mode="json"))

    @property
    def images(self) -> ImageSet:
        return self.teacher.images

    @property
    def _network(self) -> Joined:
        assert isinstance(self.teacher.network, Encoder) and isinstance(self.teacher.network.backbone, Joined)
        return self.teacher.network.backbone

    def choose_policy(self) -> Policy:
        record, options, progress = self.record, self.record.options, self.teacher.progress
        progress.say(f"{options.model} looks at {len(self.images):,} of the {len(self.catalog.ids):,} images.")
        features, training = self.teacher.features, self.images.training_indices
        if record.policy is None:
            if options.policy is None and _seconds(options) >= _SECONDS_FOR_ADVICE:
                ids, frozen_dim = [self.images.ids[index] for index in training], self._network.teacher.dim
                guide = Guide(options.model, ids, features[training], frozen_dim)
                device = str(self.teacher.machine.device)
                record.advice, _ = advice_for(
                    self.sample, {}, progress, options.seed, teacher=guide, device=device, most=GUIDED_IMAGES
                )
            policy = Policy.parse(record.advice.recommended.policy if record.advice else options.policy or SAFEST)
            if stylised_source(policy):
                raise InputError("adapt cannot use texture's source. Leave it out of --policy.")
            record.policy = str(for_channels(policy, self.images.channels, progress))
            self.save()
        return Policy.parse(record.policy)

    def train_specialist(self, policy: Policy) -> Encoder:
        """`tiny`, on every training image and every band."""
        record, machine, progress = self.record, self.teacher.machine, self.teacher.progress
        largest = max(SMALLEST_SIZE, min(typical_side(self.catalog), self.teacher.size, _SPECIALIST_SIZES[0]))
        largest = largest if machine.accelerated else min(largest, _CPU_SIZE)
        stored = record.specialist.stored_side if record.specialist else stored_side(policy, largest)
        images = load_images(self.catalog, stored, progress, self.images.channels, self.images.value_range)
        if record.specialist is None or record.recipe is None:
            spec, record.recipe = self._plan_specialist(images, policy, largest)
            record.specialist = spec.model_copy(update={"stored_side": stored})
            self.save()
        specialist, seen = untrained_encoder(record.specialist, images), record.recipe.steps * record.recipe.batch_size
        progress.say(f"A specialist learns from {seen:,} images at {specialist.spec.size} px, under {policy}.")
        fit(Trainer(specialist, images, record.recipe, machine), self.folder, progress)
        measure_statistics(specialist, images, machine.device)
        self.save()
        return specialist

    def _plan_specialist(self, images: ImageSet, policy: Policy, largest: int) -> tuple[EncoderSpec, Recipe]:
        machine, progress, seed = self.teacher.machine, self.teacher.progress, self.record.options.seed
        count, allowed = len(images.training_indices), _seconds(self.record.options)
        seconds = max(0.1 * allowed, (1 - _FINISHING_SHARE) * allowed - (time.perf_counter() - self.started))
        options = Options(batch_size=min(_BATCH_SIZE, max(2, count // 2)), seed=seed)

        def planned(size: int) -> tuple[EncoderSpec, Recipe]:
            encoder = untrained_encoder(tiny_spec(images, size, seed), images)
            recipe = choose_recipe(options, policy, encoder, count, machine, progress)
            steps = steps_within(0.92 * seconds, encoder, images, recipe, machine, progress)
            return encoder.spec, recipe.model_copy(update={"steps": steps})

        spec, recipe = planned(largest)
        most = min(_MOST_SEEN, _MOST_EPOCHS * count)
        affordable = largest * math.sqrt(recipe.steps * recipe.batch_size / min(_ENOUGH_SEEN, most))
        if (size := next((each for each in _SPECIALIST_SIZES if each <= affordable), _SPECIALIST_SIZES[-1])) < largest:
            spec, recipe = planned(size)
        return spec, recipe.model_copy(update={"steps": min(recipe.steps, math.ceil(most / recipe.batch_size))})

    def join(self, specialist: Encoder) -> Encoder:
        teacher, machine, training = self._network.teacher, self.teacher.machine, self.images.training_indices
        machine.place(network := Joined(teacher, self._network.bands, specialist, {}).eval())
        own = replace(self.teacher, network=network.specialist_features, cached=False).features
        network = copy.deepcopy(network).cpu()
        gray = self.images.channels == 1
        parts = fit_projections(self.teacher.features[training], teacher.dim, own[training], gray=gray)
        network.projections.update(parts)
        joined = joined_encoder(network, self.images.channels, self.images.value_range)
        self._features["joined"] = join(network.projections, self.teacher.features, own)
        # A later command finds these embeddings made, by the frozen model too.
        cached = Embedder.of(joined, self.images, machine, self.teacher.progress)
        cached.remember(self._features["joined"])
        if network.bands == list(range(self.images.channels)):
            cached = Embedder.of(teacher, self.images, machine, self.teacher.progress)
            cached.remember(self.frozen_features)
        save_encoder(joined, self.folder.joined if self.record.options.student else self.folder.encoder)
        return joined

    @property
    def frozen_features(self) -> Tensor:
        return self.teacher.features[:, : self._network.teacher.dim].contiguous()

    @property
    def features(self) -> Tensor:
        """Of the run's encoder."""
        return self._features.get("student", self._features["joined"])

    def distil(self, joined: Encoder, policy: Policy) -> StudentScores | None:
        options, machine, progress = self.record.options, self.teacher.machine, self.teacher.progress
        if options.student is None:
            return None
        spec = student_spec(options.student, self.images.channels, typical_side(self.catalog), machine, progress)
        images = load_images(self.sample, spec.stored_side, progress, self.images.channels, self.images.value_range)
        training, targets = images.training_indices, self._features["joined"]
        unseen = choose_sample(training, None, int(_UNSEEN_SHARE * len(training)), options.seed + 1)
        if not self.folder.encoder.exists():
            seen = np.setdiff1d(training, unseen)
            student = distil(spec, images, seen, targets[seen], policy, 0.9 * _seconds(options), machine, progress)
            save_encoder(student, self.folder.encoder)
        student = as_encoder(self.folder.encoder)
        self._features["student"] = features = Embedder.of(student, images, machine, progress).features
        unseen, speed = unseen if len(unseen) else training, images_per_second(student, images, machine)
        return StudentScores(
            backbone=student.spec.backbone,
            size=student.spec.size,
            images_per_second=speed,
            speedup=speed / images_per_second(joined, self.images, machine),
            agreement=float(torch.cosine_similarity(features[unseen], targets[unseen]).mean()),
            joined=labelled_scores(targets, self.images),
        )

    def finish(self, joined: Encoder, student: StudentScores | None) -> Adaptation:
        record, images, training = self.record, self.images, self.images.training_indices
        assert isinstance(joined.backbone, Joined) and record.policy and record.specialist
        weights = [float(projection.weight) for _, projection in joined.backbone.named_projections]
        parts = [
            WeightedPart(name=name, dim=dim, weight=w) for (name, dim), w in zip(joined.parts, weights, strict=True)
        ]
        scores, split = labelled_scores(self.features, images), images.target and probe_split(images, images.target)
        record.results = Adaptation(
            **dict(scores or {}),
            model=record.options.model,
            policy=record.policy,
            parts=[WeightedPart(name="student", dim=joined.dim, weight=1)] if student else parts,
            images=len(training),
            available=int(np.isin(self.catalog.splits, ("train", "unlabeled")).sum()),
            specialist_size=record.specialist.size,
            worth=worth(self.frozen_features[training], self._features["joined"][training], images, training),
            frozen=labelled_scores(self.frozen_features, images),
            train_images=len(split.fit) if split else None,
            test_images=len(split.test) if split else None,
            student=student,
            seconds=time.perf_counter() - self.started,
        )
        self.save()
        return record.results


def _seconds(options: AdaptOptions) -> float:
    """For the joined encoder. A student gets as long again."""
    return 60 * (_MINUTES if options.minutes is None else options.minutes / (2 if options.student else 1))


def _sample(catalog: Catalog, count: int, seed: int) -> Catalog:
    splits, target, group_ids = np.array(catalog.splits), catalog.target(), catalog.group_ids()
    training = np.flatnonzero(np.isin(splits, ("train", "unlabeled")))
    held = splits == ("test" if "test" in splits else "val")
    scored = np.flatnonzero(held & (target.codes != NO_LABEL)) if target else training[:0]
    scored = choose_sample(scored, None, max(int(_SCORED_SHARE * count), count - len(training)), seed)
    chosen = choose_sample(training, target, count - len(scored), seed, group_ids)
    return catalog.subset(np.sort(np.concatenate([chosen, scored])).tolist(), labelled=True)
