"""Distil an adapted encoder into one small timm network, which learns to give the same embeddings."""

from __future__ import annotations

import math
import time

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.embeddings.embedder import Embedder
from augwise.errors import InputError, ModelUnavailableError
from augwise.models.backbones.timm import PREFIX, TimmBackbone
from augwise.models.encoder import Encoder
from augwise.models.spec import EncoderSpec
from augwise.models.statistics import measure_batch_norm
from augwise.progress import Progress
from augwise.training.optimizers import build_optimizers, lr_factor
from augwise.views.draw import Draw, shuffled
from augwise.views.ops import Crop
from augwise.views.policy import Policy
from augwise.views.render import render

_SMALLEST_SIZE, _CPU_SIZE = 32, 96
_BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY, _MOST_EPOCHS = 32, 1.5e-3, 0.05, 100
_RIDGE, _SCHEDULE_STEPS = 1e-3, 1000
# A view has the whole image's embedding as its target, so only what leaves that alone may change.
_MILD_CROP, _SYMMETRIES = Crop(scale=0.7, ratio=1.15), ("flip", "vflip", "rotate")


def student_spec(backbone: str, channels: int, image_size: int, machine: Machine, progress: Progress) -> EncoderSpec:
    if backbone == "tiny" or backbone.startswith("hf:"):
        raise InputError(f"A student is a timm network, which {backbone} is not. Give one such as resnet18.")
    spec = TimmBackbone.find(PREFIX + backbone.removeprefix(PREFIX), channels, progress)
    assert spec is not None
    largest = spec.size if machine.accelerated else _CPU_SIZE
    size = max(_SMALLEST_SIZE, min(math.ceil(1.5 * image_size / 32) * 32, largest))
    prepared = {"size": size, "stored_side": math.ceil(size / _MILD_CROP.scale**0.5), "interpolation": "bilinear"}
    return spec.model_copy(update=prepared | {"crop_fraction": 1.0, "crop_mode": "center"})


def distil(
    spec: EncoderSpec,
    images: ImageSet,
    indices: np.ndarray,
    targets: Tensor,
    policy: Policy,
    seconds: float,
    machine: Machine,
    progress: Progress,
) -> Encoder:
    """`targets` [image, feature] are the embeddings of these images. The learning rate follows the clock."""
    architecture = spec.architecture | {"outputs": targets.shape[1]}
    spec = spec.model_copy(update={"architecture": architecture, "value_range": images.value_range})
    try:
        student = Encoder(spec, pretrained=True)
    except ModelUnavailableError:
        progress.notice(f"There are no pretrained weights of {spec.backbone} at hand, so the student will learn less.")
        student = Encoder(spec)
    policy = Policy((_MILD_CROP, *(op for op in policy.ops if op.name in _SYMMETRIES)))
    machine.place(student.train())
    (optimizer,), scaler = build_optimizers("adamw", student, _LEARNING_RATE, _WEIGHT_DECAY), machine.scaler()
    targets, batch_size = normalize(targets), min(_BATCH_SIZE, len(indices))
    per_epoch, started, step, done = len(indices) // batch_size, time.perf_counter(), 0, 0.0
    with progress.task("Distilling", _SCHEDULE_STEPS) as advance, machine.seeded(spec.seed):
        while done < 1:
            epoch, position = divmod(step, per_epoch)
            order = shuffled(np.arange(len(indices)), f"{spec.seed}/student/{epoch}")
            rows = order[position * batch_size : (position + 1) * batch_size]
            pixels = images.batch(indices[rows])
            views = render(pixels, policy.sample(Draw(spec.seed, step, pixels.shapes), 1), spec.size, machine.device)
            with machine.autocast():
                outputs = student(views[:, 0])
            loss = 1 - (normalize(outputs.float()) * targets[rows].to(machine.device)).sum(dim=1).mean()
            for group in optimizer.param_groups:
                group["lr"] = _LEARNING_RATE * lr_factor(int(done * _SCHEDULE_STEPS), _SCHEDULE_STEPS)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            step, before = step + 1, int(done * _SCHEDULE_STEPS)
            done = max((time.perf_counter() - started) / seconds, step / (_MOST_EPOCHS * per_epoch))
            advance(int(min(done, 1) * _SCHEDULE_STEPS) - before)
    measure_batch_norm(student, images, machine.device)
    _refit_head(student.eval(), images, indices, targets, machine, progress)
    return student.cpu()


@torch.no_grad()
def _refit_head(
    student: Encoder, images: ImageSet, indices: np.ndarray, targets: Tensor, machine: Machine, progress: Progress
) -> None:
    """A short run leaves the last layer far from its optimum, which ridge regression gives at once."""
    network = student.backbone
    head = network.get_classifier()  # type: ignore[operator]
    if not isinstance(head, nn.Linear) or head.bias is None:
        return

    def pooled(views: Tensor) -> Tensor:
        return network.forward_head(network.forward_features(student.normalise(views)), pre_logits=True)  # type: ignore[operator]

    features = (
        Embedder(pooled, images, student.spec.size, student.spec.framing, machine, progress).clean(indices).double()
    )
    centre, mean = features.mean(dim=0), targets.double().mean(dim=0)
    gram = (features - centre).T @ (features - centre)
    ridge = (_RIDGE * gram.trace() + 1e-9) * torch.eye(len(gram)) * 100 / len(features)
    weight = torch.linalg.solve(gram + ridge, (features - centre).T @ (targets - mean))
    head.weight.copy_(weight.T)
    head.bias.copy_(mean - centre @ weight)


@torch.no_grad()
def images_per_second(encoder: Encoder, images: ImageSet, machine: Machine, seconds: float = 1.0) -> float:
    """Of embedding, images' preparation included."""
    embedder = Embedder.of(encoder, images, machine, Progress(quiet=True), cached=False)
    some = np.arange(min(64 if machine.accelerated else 8, len(images)))
    timings: list[float] = []
    while len(timings) < 2 or sum(timings) < seconds:
        started = time.perf_counter()
        embedder.clean(some)
        timings.append(time.perf_counter() - started)
    return len(some) / float(np.median(timings[1:]))  # the first round allocates
