"""Train the student on its lesson, and turn what it has learnt into an embedding."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from augwise.classifiers.cross_validation import USUAL_BLEND
from augwise.classifiers.regression import USUAL_PENALTY
from augwise.classifiers.training_set import with_constant
from augwise.data.imageset import ImageSet
from augwise.embeddings.embedder import Embedder
from augwise.finetuning.lesson import Labelled, Lesson
from augwise.finetuning.plan import FinetuningPlan, Start
from augwise.methods.supervised import TwoViews
from augwise.models.backbones.joined import Joined, Projection, joined_encoder
from augwise.models.encoder import Encoder
from augwise.models.statistics import measure_batch_norm
from augwise.numerics import ridge
from augwise.training.loop import fit
from augwise.training.trainer import Trainer
from augwise.views.draw import shuffled
from augwise.views.policy import Policy

STAGE = "student"
_SMOOTHING = 0.05  # of the labels
_LABELLED_SHARE = 1 / 8  # of the views, at least, where there are labels to teach
_MOST_REPEATS = 8  # of an image in one epoch
_VIEWS_FOR_HEAD = 384


class Head(nn.Module):
    """Linear in the features, once they are centred and scaled to unit length: `each`, or the typical one."""

    def __init__(self, views: Tensor, aims: Tensor, each: bool) -> None:
        """It starts as ridge regression, since a random head's first gradients would damage the features."""
        super().__init__()
        self.scaling = Projection.of_unit_length(views, None, each)
        self.scale = views.shape[1] ** 0.5  # so that its weights are of the size that a learning rate expects
        solution = (USUAL_BLEND[0] if each else 1) * ridge(with_constant(self.scaling(views)), aims, USUAL_PENALTY)
        self.weight = nn.Parameter((solution[:-1].T / self.scale).contiguous())
        self.bias = nn.Parameter(solution[-1].clone())

    def forward(self, features: Tensor) -> Tensor:
        return linear(self.scale * self.scaling(features), self.weight, self.bias)


def train_student(start: Start, plan: FinetuningPlan, labelled: Labelled, lesson: Lesson) -> Encoder:
    job, recipe, target = start.job, plan.recipe, labelled.target
    features = start.features(plan.size)
    images = start.images(features)
    taught = target.marks(lesson.answers, len(labelled.classes)).float()
    marks = taught[np.arange(len(images)) % len(taught)]  # the other rows only count towards the loss by chance
    marks[lesson.rows] = taught
    epoch = _epoch(labelled, lesson, recipe.seed)

    some = np.sort(epoch[:_VIEWS_FOR_HEAD])
    head = Head(
        _views(start.embedder(recipe.view_sizes[0]), some, plan), target.aims(marks[some]), not labelled.is_number
    )
    method = TwoViews(features, head, target.smoothed(marks, _SMOOTHING), target.loss, job.options.views == "worst")
    job.progress.say(
        f"Training the student on {len(lesson.rows):,} images: {recipe.steps:,} steps of {recipe.batch_size}."
    )
    fit(Trainer(method, images, recipe, job.machine, epoch), job.folder.stage(STAGE), job.progress)
    if not start.network.spec.fixed_statistics:
        measure_batch_norm(features, images, job.machine.device)
    clean = job.embedder(features.cpu().eval(), images, cached=False).features_of(np.unique(some))
    return _as_encoder(features, head.cpu(), clean, target.exclusive, job.images)


@torch.no_grad()
def _as_encoder(features: Encoder, head: Head, clean: Tensor, exclusive: bool, images: ImageSet) -> Encoder:
    """Its embedding has the head's logits, so that few labels find the classes again, and the network's own features.

    The two weigh alike. The features are for what the head cannot tell: drift, new classes and new sites.
    """
    network = features.backbone
    assert isinstance(network, Joined)
    centred = clean - clean.mean(dim=0)
    to_logits = head.weight.T - exclusive * head.weight.T.mean(dim=1, keepdim=True)
    to_features = torch.eye(clean.shape[1], network.teacher.dim)
    blocks = [each / (centred @ each).norm().clamp(min=1e-12) for each in (to_logits, to_features)]
    projections = {"trained": Projection.of_unit_length(clean, torch.cat(blocks, dim=1), head.scaling.unit)}
    return joined_encoder(Joined(network.teacher, network.bands, None, projections, network.layers), images)


def _epoch(labelled: Labelled, lesson: Lesson, seed: int) -> np.ndarray:
    """The images of one epoch, shuffled. Rare classes and given labels come several times."""
    strata = labelled.target.strata(lesson.answers)
    counts = np.bincount(strata)
    repeats = counts.max() / counts[strata]
    if lesson.labelled.any():
        repeats[lesson.labelled] *= max(1, _LABELLED_SHARE / lesson.labelled.mean())
    # Rounding the running total spreads each fraction over the images.
    order = strata.argsort(kind="stable")
    whole = np.diff(np.rint(repeats[order].clip(max=_MOST_REPEATS).cumsum()), prepend=0).astype(np.int64)
    return shuffled(np.repeat(lesson.rows[order], whole), f"{seed}/epoch")


def _views(embedder: Embedder, rows: np.ndarray, plan: FinetuningPlan) -> Tensor:
    """[row, feature]: of one view of each image, like those of training."""
    with embedder.progress.task("Embedding views", len(rows)) as advance:
        views = embedder.plan(rows, Policy.parse(plan.recipe.policy), seed=plan.recipe.seed + 1)
        return embedder.planned(rows, views, advance)[:, 0]
