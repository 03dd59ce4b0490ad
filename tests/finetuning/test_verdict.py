import numpy as np
import pytest
import torch

from augwise.classifiers.targets import CLASSES, target_for
from augwise.data.imageset import Labels
from augwise.data.scale import Numbers, Scale
from augwise.finetuning import verdict
from augwise.finetuning.job import FinetuneOptions
from augwise.finetuning.lesson import Labelled
from augwise.finetuning.results import Candidate

IMAGES = 1000


@pytest.mark.parametrize(
    ("mistakes", "options", "familiar", "shipped"),
    [
        ({"teacher": 50, "both": 60, "student": 70}, {}, False, "both"),
        ({"teacher": 50, "both": 90, "student": 120}, {}, False, "teacher"),
        ({"teacher": 50, "both": 49, "student": 70}, {}, True, "teacher"),
        ({"teacher": 90, "both": 50, "student": 70}, {}, True, "both"),
        ({"teacher": 120, "both": 90, "student": 50}, {}, False, "both"),
        ({"teacher": 90, "both": 50, "student": 52}, {}, False, "student"),
        ({"teacher": 50, "student": 80}, {"student": "small"}, False, "student"),
        ({"teacher": 50, "student": 150}, {"student": "small"}, False, "teacher"),
        ({"teacher": 50, "both": 90, "student": 150}, {"ship": "student"}, False, "student"),
    ],
)
def test_the_usual_choice_gives_way_to_clear_evidence_alone(mistakes, options, familiar, shipped, monkeypatch):
    def judged(count, _):
        wrong = torch.arange(IMAGES) < count
        return verdict.Judged(Candidate(squared_error=0), 1.7 * wrong, np.arange(IMAGES), wrong.long())

    monkeypatch.setattr(verdict.Judged, "of", judged)
    labelled = Labelled(CLASSES, ["a", "b"], np.arange(IMAGES), torch.zeros(IMAGES), np.arange(IMAGES))
    assert verdict.judge(mistakes, labelled, FinetuneOptions(model="any", **options), familiar).shipped == shipped


@pytest.mark.parametrize(("error", "shipped"), [(0.31, "teacher"), (0.29, "both")])
def test_for_a_number_the_student_must_earn_its_place_and_never_stands_alone(error, shipped, monkeypatch):
    def judged(error, _):
        return verdict.Judged(Candidate(squared_error=error), torch.zeros(30), np.arange(30), torch.ones(30))

    monkeypatch.setattr(verdict.Judged, "of", judged)
    target = target_for(Numbers.on(Scale(), Labels.from_names([str(value) for value in range(30)])))
    labelled = Labelled(target, ["value"], np.arange(30), torch.arange(30.0), np.arange(30))
    errors = {"teacher": 0.3, "both": error, "student": 0.7}
    assert verdict.judge(errors, labelled, FinetuneOptions(model="any"), familiar=False).shipped == shipped
