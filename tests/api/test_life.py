"""A classifier's whole life as a state machine: whatever is done to it, in any order, what it says stays true."""

import csv
import itertools
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine
from support import save_image

import augwise

CLASSES = ("Ash", "Birch", "Cedar", "Elm", "Fir")
FIRST_CLASSES = CLASSES[:3]
# Each site's camera: a gain and an offset for each channel.
SITES = {"home": (1, 0), "warm": ((1.3, 0.9, 0.6), 0), "foggy": (0.7, (40, 70, 70))}
SECRET = "secret"  # every image, group and folder has it in its name
SIZE = 16
MODEL = torch.nn.Sequential(torch.nn.AvgPool2d(4), torch.nn.Flatten())
CHECKED_PER_CLASS = 50
# The checked images are a sample themselves, so their accuracy may lie this far outside a true interval.
SAMPLING_ERROR = 0.07


@cache
def picture(site, name, number):
    """A class is a faint pattern of blocks, under blocks of noise. The best possible answer is right 19 times in 20."""
    pattern = np.random.default_rng(CLASSES.index(name)).normal(0, 6, (4, 4, 3))
    noise = np.random.default_rng([CLASSES.index(name), number]).normal(0, 14, (4, 4, 3))
    gain, offset = SITES[site]
    blocks = (120 + pattern + noise) * gain + offset
    return blocks.repeat(4, axis=0).repeat(4, axis=1).clip(0, 255).astype(np.uint8)


def rows_of(table):
    return list(csv.DictReader(Path(table).read_text(encoding="utf-8-sig").splitlines()))


class Life(RuleBasedStateMachine):
    root: Path
    exports: bool  # after every step, which takes seconds
    lives = itertools.count()

    def __init__(self):
        super().__init__()
        self.home = self.root / f"{SECRET}-life-{next(self.lives)}"
        self.numbers = itertools.count(CHECKED_PER_CLASS)
        self.site, self.classes, self.thresholded = "home", list(FIRST_CLASSES), False

    def new_path(self, suffix=""):
        return self.home / f"{SECRET}-{next(self.numbers)}{suffix}"

    def new_images(self, site, per_class):
        """A flat folder, with the class of each file. Their order says nothing of the class."""
        folder, truth = self.new_path(), {}
        for name in np.random.default_rng(0).permutation([each for each, n in per_class.items() for _ in range(n)]):
            number = next(self.numbers)
            truth[save_image(folder / f"{SECRET}{number:05}.png", picture(site, name, number)).name] = str(name)
        return folder, truth

    def new_table(self, labels, patients=0):
        table = self.new_path(".csv")
        rows = [[path, name, f"{SECRET}-{row % (patients or 1)}"] for row, (path, name) in enumerate(labels.items())]
        lines = [["path", "label", "PatientID"], *rows]
        table.write_text("\n".join(",".join(line if patients else line[:2]) for line in lines))
        return table

    def predict(self, data, **options):
        return augwise.predict(MODEL, data, self.new_path(".csv"), size=SIZE, quiet=True, **options)

    def update(self, data, **options):
        self.file = self.predict(data, fit=self.file, update=True, **options).classifier

    @initialize(patients=st.sampled_from([0, 6]), min_accuracy=st.sampled_from([None, 0.8]))
    def fit(self, patients, min_accuracy):
        folder, truth = self.new_images("home", dict.fromkeys(FIRST_CLASSES, 50))
        labels = self.new_table(dict(itertools.islice(truth.items(), 90)), patients)
        self.file = self.predict(folder, labels=labels, min_accuracy=min_accuracy).classifier
        self.marks_unsure = min_accuracy is not None

    @rule(probability=st.sampled_from([0.05, 0.3, None]), shown=st.sampled_from(FIRST_CLASSES))
    def set_a_threshold(self, probability, shown):
        folder, _ = self.new_images(self.site, {shown: 12})
        threshold = "none" if probability is None else {"Ash": probability}
        self.file = self.predict(folder, fit=self.file, threshold=threshold).classifier
        self.thresholded = probability is not None

    @rule(site=st.sampled_from(list(SITES)), unlabelled_classes=st.integers(0, 1))
    def update_with_labels(self, site, unlabelled_classes):
        folder, truth = self.new_images(site, dict.fromkeys(self.classes, 30))
        labelled = self.classes[unlabelled_classes:]
        labels = itertools.islice((row for row in truth.items() if row[1] in labelled), 8 * len(labelled))
        self.update(folder, labels=self.new_table({path: name.lower() for path, name in labels}))
        self.site = site

    @rule(site=st.sampled_from(list(SITES)))
    def update_without_labels(self, site):
        self.update(self.new_images(site, dict.fromkeys(self.classes, 30))[0])
        self.site = site

    @rule()
    def update_with_mistakes(self):
        folder, truth = self.new_images(self.site, dict.fromkeys(self.classes, 50))
        missed = self.new_path()
        for row in rows_of(self.predict(folder, fit=self.file).out):
            if row["label"] != truth[row["path"]]:
                (missed / truth[row["path"]]).mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / row["path"], missed / truth[row["path"]])
        if missed.exists():
            self.update(missed)

    @precondition(lambda self: len(self.classes) < len(CLASSES))
    @rule(old_images=st.sampled_from([0, 2]))
    def add_a_class(self, old_images):
        added = CLASSES[len(self.classes)]
        folder, truth = self.new_images(self.site, {added: 30, "Ash": old_images})
        for path, name in truth.items():
            (folder / name).mkdir(exist_ok=True)
            (folder / path).rename(folder / name / path)
        self.update(folder)
        self.classes.append(added)

    @rule()
    def move_to_another_folder(self):
        self.file = shutil.move(self.file, self.new_path(".safetensors"))

    @invariant()
    def it_keeps_its_classes_and_its_promise(self):
        folder = self.root / f"{SECRET}-{self.site}-{len(self.classes)}"
        shown = [(name, number) for number in range(CHECKED_PER_CLASS) for name in self.classes]
        self.pixels = np.stack([picture(self.site, *each) for each in shown])
        if not folder.exists():
            for row, pixels in enumerate(self.pixels):
                save_image(folder / f"{row:03}.png", pixels)
        result = self.predict(folder, fit=self.file)
        self.rows = rows_of(result.out)

        assert sorted(title[2:] for title in self.rows[0] if title.startswith("p_")) == self.classes
        assert ("unsure" in self.rows[0]) == self.marks_unsure
        truth = np.array([name for name, _ in shown])
        right = truth == [row["label"] for row in self.rows]
        assert min(right[truth == name].mean() for name in self.classes) > (0.25 if self.thresholded else 0.4)
        if expected := result.expected:
            assert expected.low - SAMPLING_ERROR <= right.mean() <= expected.high + SAMPLING_ERROR
        assert SECRET.encode() not in Path(self.file).read_bytes()

        module = augwise.load(MODEL, classifier=self.file)
        images = torch.from_numpy(self.pixels).permute(0, 3, 1, 2) / 255
        self.agrees_with_predict(module.classes, module.outputs(images))
        assert module.drift(images).detected == result.drift.detected
        if self.exports:
            self.check_the_export()

    def check_the_export(self):
        folder = self.new_path()
        exported = augwise.export(MODEL, folder / "model.onnx", classifier=self.file, quiet=True)
        session = onnxruntime.InferenceSession(exported.out)
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(None, {"pixels": self.pixels}), strict=True))
        self.agrees_with_predict(exported.classes, outputs)
        assert not [file for file in folder.rglob("*.*") if file.is_file() and SECRET.encode() in file.read_bytes()]

    def agrees_with_predict(self, classes, outputs):
        expected = [[float(row[f"p_{name}"]) for name in classes] for row in self.rows]
        np.testing.assert_allclose(np.array(outputs["probabilities"].tolist()), expected, atol=0.002)
        # Rounding may tip one image that lies on a limit.
        labels = [classes[place] for place in outputs["label"].tolist()]
        assert sum(label != row["label"] for label, row in zip(labels, self.rows, strict=True)) <= 1
        for column in ("unfamiliar", "unsure")[: 1 + self.marks_unsure]:
            flags = zip(outputs[column].tolist(), self.rows, strict=True)
            assert sum(bool(flag) != (row[column] == "yes") for flag, row in flags) <= 1, column


@pytest.mark.parametrize(
    ("lives", "steps", "exports"), [(3, 5, False), pytest.param(4, 5, True, marks=pytest.mark.slow)]
)
def test_what_a_classifier_says_stays_true_for_its_whole_life(lives, steps, exports, tmp_path):
    machine = type("Life", (Life,), {"root": tmp_path, "exports": exports})
    chosen = settings(
        max_examples=lives, stateful_step_count=steps, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    run_machine(machine, settings=chosen)
