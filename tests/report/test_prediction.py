import pytest

from augwise.classifiers.metrics import Estimate, wilson
from augwise.classifiers.results import CrossValidation, Expected
from augwise.prediction.summary import Prediction, _surprise
from augwise.report.prediction import is_alarming, prediction_sentences, prediction_tables

EXPECTED = Expected(
    accuracy=0.8,
    low=0.74,
    high=0.85,
    majority=0.4,
    recall=dict.fromkeys("abc", 0.8),
    recall_intervals=dict.fromkeys("abc", (0.6, 0.9)),
    labels=dict.fromkeys("abc", 20),
    random_labels=60,
)


def prediction(**fields):
    return Prediction(
        **{"images": 60, "counts": dict.fromkeys("abc", 20), "fitted": True, "expected": EXPECTED} | fields
    )


def test_the_pair_that_is_confused_most_is_named_and_its_matrix_is_the_second_table():
    confusion = [[15, 5, 0], [0, 17, 3], [0, 4, 16]]
    folded = CrossValidation(images=60, folds=5, repeats=1, accuracy={}, classes=list("abc"), confusion=confusion)
    found = prediction(cross_validation=folded)
    said = "It most often confuses c and b: 4 of 20 labelled c are taken for b, and 3 of 20 the other way."
    assert said in prediction_sentences(found)
    assert list(prediction_tables(found, with_matrix=True))[1].header[1:] == list("abc")


@pytest.mark.parametrize(
    ("accuracy", "images", "surprise"),
    [(0.95, 103, "above"), (0.95, 10, None), (0.84, 5000, None), (0.6, 100, "below")],
)
def test_a_test_score_far_from_the_expected_one_is_questioned(accuracy, images, surprise):
    low, high = wilson(accuracy, images)
    test = Estimate(accuracy=accuracy, low=low, high=high, test_images=images)
    assert _surprise(test, EXPECTED) == surprise
    sentences = prediction_sentences(prediction(test=dict(test), test_surprise=surprise))
    assert any("than it was expected to get (80%)" in each for each in sentences) == (surprise is not None)


def test_a_classifier_that_only_guesses_is_an_alarm():
    assert not is_alarming(prediction())
    assert is_alarming(prediction(expected=EXPECTED.model_copy(update={"majority": 0.85})))


@pytest.mark.parametrize(("random_labels", "own", "explained"), [(10, 0.6, True), (10, 0.79, False), (60, 0.6, False)])
def test_a_low_score_on_suggested_labels_is_explained(random_labels, own, explained):
    accuracy = {"linear": Estimate(accuracy=own, low=0.5, high=0.9, test_images=60)}
    folded = CrossValidation(images=60, folds=5, repeats=1, accuracy=accuracy, classes=list("abc"))
    found = prediction(cross_validation=folded, expected=EXPECTED.model_copy(update={"random_labels": random_labels}))
    assert any("themselves it gets 60% right" in each for each in prediction_sentences(found)) == explained
