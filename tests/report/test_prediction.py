import pytest

from augwise.classifiers.results import Expected
from augwise.report.prediction import expected_sentences


@pytest.mark.parametrize(("recall", "said"), [(0.67, "often missed: crack."), (0.95, "unlikely to help")])
def test_more_labels_are_not_discouraged_while_a_rare_class_is_missed(recall, said):
    expected = Expected(
        accuracy=0.94, low=0.9, high=0.98, recall={"good": 0.99, "crack": recall}, more_labels_help="unlikely"
    )
    assert said in expected_sentences(expected, "the images", multilabel=False)[-1]
