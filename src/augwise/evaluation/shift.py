"""A classifier on shifted domains (Zhao et al. 2023). A domain is a policy, applied once to every image."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from augwise.classifiers.intervals import Estimate
from augwise.embeddings.embedder import Embedder
from augwise.evaluation.learners import Learner
from augwise.evaluation.scores import Task
from augwise.views.draw import shuffled
from augwise.views.policy import Policy

DOMAINS = {
    "gray": Policy.parse("gray(p=1)"),
    "crop": Policy.parse("crop"),
    "flip": Policy.parse("flip(p=1)"),
    "jitter": Policy.parse("jitter(p=1)"),
    "gray+jitter": Policy.parse("gray(p=1)+jitter(p=1)"),
}


class DomainScores(Estimate):
    """`accuracy` is of a classifier refitted on the domain, and `clean_probe` of the one fitted on clean images."""

    clean_probe: float
    policy: str
    train_images: int


def shift(
    embedder: Embedder, task: Task, learner: Learner, domains: Mapping[str, Policy], sample: int | None
) -> dict[str, DomainScores]:
    fit, test = (shuffled(part, "shift")[:sample] for part in (task.split.fit, task.split.test))
    both = np.concatenate([fit, test])
    truth = task.codes[test]
    predict_clean = learner.clean
    scores = {}
    with embedder.progress.task("Shifting", len(domains) * len(both)) as advance:
        for name, policy in domains.items():
            features = embedder.planned(both, embedder.plan(both, policy), advance)[:, 0]
            bank, queries = features.split([len(fit), len(test)])
            refitted = learner.refitted(bank, fit)
            scores[name] = DomainScores.of(
                refitted(queries) == truth,
                task.group_ids_of(test),
                clean_probe=Estimate.of(predict_clean(queries) == truth).accuracy,
                policy=str(policy),
                train_images=len(fit),
            )
    return scores
