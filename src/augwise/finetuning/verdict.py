"""Whether to ship the student, the teacher or both, by the labels that the student never saw.

Few labels can seldom tell two good models apart. So there is a usual choice, and another needs clear evidence.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from augwise.classifiers.fitting import Fit
from augwise.classifiers.regression import clear_gain
from augwise.finetuning.job import FinetuneOptions, Shipped
from augwise.finetuning.lesson import FEWEST_LABELS, Labelled
from augwise.finetuning.results import Candidate, Verdict

# Leads in squared error, of which a point of accuracy is about 0.017. Other folds alone move one by 0.01.
_PRICE_OF_SMALLNESS = 0.08
_PRICE_OF_HOLDING_ELSEWHERE = 0.03
_SAME_ANSWERS = 0.995  # of the images. The teacher is then not worth its size and its time


@dataclass(frozen=True)
class Judged:
    summary: Candidate
    losses: Tensor  # [held-out image]
    groups: np.ndarray  # [held-out image], from 0
    answers: Tensor  # of every image

    @classmethod
    def of(cls, fit: Fit, labelled: Labelled) -> Judged:
        common, count = labelled.target, len(labelled.classes)
        truth = fit.held_out.truth[:, None]
        probabilities = fit.target.probabilities(fit.held_out.logits)
        answers = fit.target.decide(probabilities)
        if labelled.is_number:  # each fit has its own scale
            probabilities = common.marks(answers, count)
            figure = {"error": float((answers - truth).abs().mean())}
        else:
            figure = {"accuracy": float(common.score(answers, truth).float().mean())}
        losses = (probabilities - common.marks(truth, count).float()).square().sum(dim=2).mean(dim=1)
        groups = np.unique(labelled.groups[fit.held_out_rows], return_inverse=True)[1]
        summary = Candidate(**figure, squared_error=float(losses.mean()))
        return cls(summary, losses, groups, fit.target.decide(fit.probabilities))

    def lead_over(self, other: Judged) -> float:
        """In squared error. It is zero unless it is clear."""
        return clear_gain(other.losses - self.losses, self.groups)


def judge(fits: dict[Shipped, Fit], labelled: Labelled, options: FinetuneOptions, familiar: bool) -> Verdict:
    """`fits` lack the student where it cannot stand alone, and `both` where a small network was asked for."""
    judged = {name: Judged.of(fit, labelled) for name, fit in fits.items()}
    if options.ship:
        shipped, reason = options.ship, f"That is what --ship {options.ship} asks for."
    elif options.student:
        shipped, reason = _for_a_small_network(judged)
    else:
        shipped, reason = _for_accuracy(judged, labelled, familiar)
    return Verdict(shipped=shipped, reason=reason, candidates={name: each.summary for name, each in judged.items()})


def _for_a_small_network(judged: dict[Shipped, Judged]) -> tuple[Shipped, str]:
    if judged["teacher"].lead_over(judged["student"]) > _PRICE_OF_SMALLNESS:
        return "teacher", (
            "The small network is clearly worse on the labels that it never saw. More --minutes may help, "
            "and --resume --ship student ships it as it is."
        )
    return "student", "On the labels that it never saw, the small network is not clearly worse than the teacher."


def _for_accuracy(judged: dict[Shipped, Judged], labelled: Labelled, familiar: bool) -> tuple[Shipped, str]:
    teacher, both, student = judged["teacher"], judged["both"], judged.get("student")
    if len(teacher.losses) < FEWEST_LABELS and not both.lead_over(teacher):
        return "teacher", "Too few labels could be held out to show that the student helps. Add images or labels."
    if familiar and not both.lead_over(teacher):
        return "teacher", (
            "The student shows no clear gain. The teacher's embeddings of these images are widely spread, as they "
            "are for images like those of its pretraining, and such a model tends to hold better alone. "
            "--resume --ship both adds the student all the same."
        )
    if teacher.lead_over(both) > _PRICE_OF_HOLDING_ELSEWHERE:
        return "teacher", (
            "On the labels that the student never saw, the teacher does clearly better alone. More --minutes may help."
        )
    if labelled.is_number:  # harsh views may change it, and few labels are held out, so the student must earn its place
        if teacher.summary.squared_error < both.summary.squared_error:
            return "teacher", "On the labels that the student never saw, the teacher does better without it."
    elif student and labelled.target.score(student.answers, both.answers).float().mean() >= _SAME_ANSWERS:
        return "student", "The teacher would change next to none of the student's answers."
    return "both", "Together they are safer than either alone, and the student is there for other sites."
