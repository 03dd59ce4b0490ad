"""The linear probe on shifted domains (Zhao et al. 2023). A domain is a policy, applied once to every image."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from augwise.classifiers.intervals import Estimate
from augwise.classifiers.linear import LogisticProblem
from augwise.embeddings.embedder import Embedder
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
    """`accuracy` is of a probe refitted on the domain, with the penalty that was chosen on clean images."""

    clean_probe: float
    policy: str
    train_images: int


def shift(embedder: Embedder, task: Task, domains: Mapping[str, Policy], sample: int | None) -> dict[str, DomainScores]:
    fit, test = (shuffled(part, "shift")[:sample] for part in (task.split.fit, task.split.test))
    both, truth, scores = np.concatenate([fit, test]), task.codes[test], {}
    with embedder.progress.task("Shifting", len(domains) * len(both)) as advance:
        for name, policy in domains.items():
            features = embedder.planned(both, embedder.plan(both, policy), advance)[:, 0]
            bank, queries = features.split([len(fit), len(test)])
            refitted = LogisticProblem(bank, task.codes[fit]).solve(task.penalty)
            scores[name] = DomainScores.of(
                refitted.predict(queries) == truth,
                task.group_ids_of(test),
                clean_probe=Estimate.of(task.probe.predict(queries) == truth).accuracy,
                policy=str(policy),
                train_images=len(fit),
            )
    return scores
