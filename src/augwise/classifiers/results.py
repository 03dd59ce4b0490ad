"""What the labels say of a classifier, as it is reported and stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel

from augwise.classifiers.metrics import Bounded, Estimate, MultilabelScores
from augwise.classifiers.targets import Task
from augwise.data.scale import Scale


class CrossValidation(BaseModel):
    """Means over the repeats. All but `accuracy` are of the linear classifier."""

    images: int
    groups: int | None = None
    folds: int
    repeats: int
    accuracy: dict[str, Estimate]  # by protocol
    balanced_accuracy: Bounded | None = None
    auroc: Bounded | None = None
    classes: list[str]
    confusion: list[list[float]] = []  # [true class, predicted class]


class CalibrationBin(BaseModel):
    """The cross-validated predictions whose confidence lies in one range."""

    low: float
    high: float
    images: float
    confidence: float
    accuracy: float


class RecallThreshold(BaseModel):
    """How to find 95% of a class: take every image whose probability of it is at least `threshold`."""

    threshold: float
    flagged: float  # the share of all images that this takes
    precision: float  # the share of those that have the class


class OperatingPoint(BaseModel):
    """What to expect if an image is given a class whenever its probability is at least `threshold`."""

    threshold: float
    misses: Bounded  # the share of the class's images that do not get it
    false_alarms: Bounded  # the share of the other images that do


class AutomaticShare(BaseModel):
    """What to expect if only the answers with at least this `confidence` are kept, and a person labels the rest."""

    confidence: float
    share: float  # of the images, whose answers are kept
    accuracy: float  # of those answers
    low: float  # the lower end of its 95% interval


class Expected(BaseModel):
    """In a multi-label task, an image counts as right if all its findings are."""

    accuracy: float
    low: float
    high: float
    recall: dict[str, float]
    recall_intervals: dict[str, tuple[float, float]] = {}
    catch: dict[str, RecallThreshold] = {}
    majority: float = 0  # the accuracy of always giving the commonest answer
    labels: dict[str, int] = {}  # of each class
    random_labels: int = 0
    unsettled: float = 0  # the share of the answers that would differ with half of the labels
    more_labels_help: Literal["likely", "unlikely", "unclear"] = "unclear"
    with_twice_the_labels: float | None = None  # the accuracy to expect then
    often_missed: list[str] = []  # classes
    warnings: list[str] = []  # whole sentences

    def knows_recall(self, name: str) -> bool:
        """A class with no label among these images has an interval from 0 to 1."""
        low, high = self.recall_intervals.get(name, (0, 0))
        return name in self.recall and high - low < 0.99

    @property
    def is_guessing(self) -> bool:
        return self.accuracy <= self.majority


class NumberScores(BaseModel):
    """Of a number or a grade, on labels that were not learnt from."""

    error: float  # the mean absolute error, in the labels' units
    low: float  # its 95% interval
    high: float
    bias: float  # by how much the values are too high, on average
    held: float  # the share of the labels that lie within their intervals
    test_images: int
    kappa: float | None = None  # of grades, with quadratic weights
    exact: float | None = None  # the share of the grades that are right


class ExpectedNumbers(BaseModel):
    """What `Expected` is for classes."""

    error: float  # the mean absolute error, in the labels' units
    low: float  # its 95% interval
    high: float
    scale: Scale
    guessing: float  # the error of always answering the median
    width: float  # of an image's 90% interval, on average
    kappa: float | None = None  # of grades, with quadratic weights
    exact: float | None = None  # the share of the grades that are right
    label_count: int
    random_labels: int
    warnings: list[str] = []  # whole sentences

    @property
    def is_guessing(self) -> bool:
        return self.error >= self.guessing

    @property
    def in_words(self) -> str:
        return self.scale.amount_between(self.error, self.low, self.high)


class ChangeError(BaseModel):
    """What `ChangeScores` is for classes."""

    images: int
    error: float
    rise: Bounded  # of the error
    shift: float  # of the values, on average
    balanced_cost: float  # for the drift test: how much of what it takes to be harmless the rise uses up
    verdict: Literal["withstood", "costly", "unclear"] = "unclear"
    learnt: bool  # the classifier learnt to ignore the change

    @property
    def cost(self) -> float:
        return self.rise.value

    @property
    def withstood(self) -> bool:
        return self.verdict == "withstood"


class ChangeScores(BaseModel):
    """Cross-validated, on changed copies of some of the labelled images."""

    images: int
    accuracy: float
    cost: float  # the accuracy that the change takes away
    low: float = -1  # the interval of that cost
    high: float = 1
    balanced_cost: float  # the same for the mean recall of the classes
    worst_class: str | None = None  # the one that most clearly loses
    worst_cost: Bounded | None = None  # the recall that it loses
    verdict: Literal["withstood", "costly", "unclear"] = "unclear"
    clear: bool  # the loss is more than chance would give
    learnt: bool  # the classifier learnt to ignore the change

    @property
    def withstood(self) -> bool:
        """By every class, and by a classifier that is better than guessing."""
        return self.verdict == "withstood"


class Sites(BaseModel):
    """Where the groups are few and large, such as hospitals or cameras."""

    accuracy: dict[str, Estimate]  # on each site, of a classifier that learnt from the other sites alone
    from_site_alone: float  # the balanced accuracy of guessing an image's class from its site
    chance: float  # that of guessing blindly
    confounded: bool  # the first is clearly the higher, so the class can be told from the site

    def named(self, names: Sequence[str]) -> Sites:
        """For a report. In what is stored, a site has only its place among the groups' `names`, as in "group 1"."""
        by_name = {names[int(key.removeprefix("group ")) - 1]: each for key, each in self.accuracy.items()}
        return self.model_copy(update={"accuracy": by_name})


class Validation(BaseModel):
    task: Task = "multiclass"
    expected: Expected | ExpectedNumbers | None = None  # on the images that have no label
    cross_validation: CrossValidation | None = None  # of a multiclass task
    multilabel: MultilabelScores | None = None  # cross-validated
    calibration: list[CalibrationBin] = []
    part_weights: dict[str, float] | None = None  # factors on the weights that a joined encoder gives its parts
    robustness: dict[str, float] | None = None  # the accuracy to expect under each change, or a number's error
    changes: dict[str, ChangeScores] | None = None
    change_errors: dict[str, ChangeError] | None = None  # the same for a number or a grade
    sites: Sites | None = None
    operating_points: dict[str, list[OperatingPoint]] | None = None  # by class, from the lowest threshold up
    automatic_shares: list[AutomaticShare] | None = None  # from the highest confidence down
