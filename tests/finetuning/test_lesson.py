"""What the student is shown, and whether the labels that judge it stay out of its reach."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from blobs import blobs
from support import noise_images, read

from augwise.classifiers.fitting import fit_labels
from augwise.classifiers.metric import NeighbourMetric
from augwise.data.imageset import NO_LABEL, Findings, Labels
from augwise.finetuning import lesson as lessons
from augwise.finetuning.lesson import Labelled, Lesson, foregone_answers, make_lesson
from augwise.prediction.fitting import Embedded

CLASSES = ("a", "b", "c")


def lesson_for(labelled_count, count=400, groups=None, signal=0.35, seed=0):
    features, codes = blobs(count, (0.4, 0.4, 0.2), signal, seed=seed)
    given = np.where(np.arange(count) < labelled_count, codes, NO_LABEL)
    images = replace(
        read(noise_images(count, 8, 8))[0],
        splits=np.full(count, "train"),
        columns={"label": Labels(CLASSES, given)},
        groups=None if groups is None else Labels.from_names([str(each) for each in groups]),
    )
    embedded = Embedded(features, torch.zeros(count, 1), NeighbourMetric(features), images.group_ids)
    return make_lesson(images, embedded, Labelled.of(images)), features, images, codes


def test_few_labels_are_all_held_out_and_the_agreed_answers_beat_the_teachers_own():
    lesson, features, images, codes = lesson_for(30)
    assert lesson.held_out.tolist() == list(range(30)) and not len(lesson.taught) and lesson.rows.min() >= 30
    teacher = fit_labels(features, images.target).answers(features).numpy()
    assert 100 < len(lesson.rows) < 370
    assert (lesson.answers.numpy() == codes[lesson.rows]).mean() > (teacher == codes)[30:].mean()


def test_a_class_with_two_labels_keeps_most_of_what_the_teacher_gives_it(monkeypatch):
    _, features, images, codes = lesson_for(400, signal=1)
    images.target.codes[np.flatnonzero(codes == 2)[2:]] = NO_LABEL
    images.target.codes[60:][codes[60:] != 2] = NO_LABEL
    # Teachers that never agree on that class.
    own = fit_labels(features, images.target).answers(features)
    monkeypatch.setattr(lessons, "_consensus", lambda *given: (own[given[-1]], (own[given[-1]] != 2).numpy()))
    embedded = Embedded(features, torch.zeros(400, 1), NeighbourMetric(features))
    lesson = make_lesson(images, embedded, Labelled.of(images))
    taught = lesson.rows[lesson.answers == 2]
    assert len(taught) >= 0.75 * (own == 2).sum() - 2 > 10 and (codes[taught] == 2).mean() > 0.9


def test_of_a_labelled_folder_a_fifth_is_held_out_and_the_rest_is_taught_as_given(tmp_path):
    lesson, _, _, codes = lesson_for(400)
    assert len(lesson.held_out) == 80 and sorted([*lesson.held_out, *lesson.taught]) == list(range(400))
    assert (lesson.answers.numpy() == codes[lesson.rows]).all()
    assert np.allclose(np.bincount(codes[lesson.held_out]), np.bincount(codes) / 5, atol=4)
    lesson.save(tmp_path / "lesson.safetensors")
    for name, value in vars(Lesson.load(tmp_path / "lesson.safetensors")).items():
        assert np.array_equal(value, getattr(lesson, name))


@pytest.mark.parametrize("count", [4, 20])
def test_no_image_of_a_held_out_group_is_shown(count):
    groups = np.arange(400) % count
    lesson = lesson_for(100, groups=groups)[0]
    assert len(set(groups[lesson.held_out])) >= 2 and len(lesson.taught)
    assert set(groups[lesson.held_out]).isdisjoint(groups[lesson.rows])


def test_labels_that_the_encoder_learnt_are_fitted_on_but_flatter_no_figure():
    random = torch.Generator().manual_seed(0)
    codes = torch.randint(3, (300,), generator=random)
    features = torch.randn(300, 20, generator=random)
    features[:200, :3] += 8 * torch.eye(3)[codes[:200]]  # learnt by heart: the other images hold nothing of their class
    labels = Labels(CLASSES, codes.numpy())

    def accuracy(evidence):
        return float((evidence.logits[:, 0].argmax(dim=1) == evidence.truth).float().mean())

    assert accuracy(fit_labels(features, labels).evidence) > 0.7
    honest = fit_labels(features, labels, taught=np.arange(200))
    assert len(honest.evidence) == 100 and accuracy(honest.evidence) < 0.45 and honest.label_count == 300
    assert fit_labels(features, labels, taught=np.arange(300)).evidence is None


def test_an_answer_is_foregone_where_every_teacher_without_the_label_gives_it():
    _, features, images, codes = lesson_for(30, signal=3)
    images.target.codes[7] = (codes[7] + 1) % 3
    embedded, labelled = Embedded(features, torch.zeros(400, 1), NeighbourMetric(features)), Labelled.of(images)
    lesson = make_lesson(images, embedded, labelled)
    assert foregone_answers(embedded, labelled, lesson) == {7: (CLASSES[codes[7]],)}
    assert not foregone_answers(embedded, labelled, replace(lesson, labelled=~lesson.labelled))


@pytest.mark.parametrize("several", [False, True])
def test_cross_validation_gives_the_foregone_answers_and_the_classifier_its_own(several):
    features, codes = blobs(120, (0.4, 0.4, 0.2), 3, seed=0)
    names = [(CLASSES[code],) for code in codes]
    labels = Findings.from_sets(names) if several else Labels(CLASSES, codes)
    foregone = {row: (CLASSES[(codes[row] + 1) % 3],) for row in range(0, 120, 10)}
    fit = fit_labels(features, labels, foregone=foregone)
    held_out = fit.target.answers(fit.evidence.logits[:, 0])
    assert [fit.target.names(each, CLASSES) for each in held_out] == [foregone.get(n, names[n]) for n in range(120)]
    assert [fit.target.names(each, CLASSES) for each in fit.answers(features)] == names
