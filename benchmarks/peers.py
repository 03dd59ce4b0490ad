"""The standard policy in each peer library, from decoded images to a float batch."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would look for a newer release on import

import albumentations
import cv2
import kornia.augmentation as kornia
import numpy as np
import torch
from lightly.transforms import SimCLRTransform
from PIL import Image
from torchvision.transforms import v2

from augwise.views.formulas import blur_radius

SCALE, JITTER, SIGMA = (0.2, 1.0), (0.4, 0.4, 0.4, 0.1), (0.1, 2.0)


def lightly_transform(size):
    return SimCLRTransform(input_size=size, min_scale=SCALE[0], cj_strength=0.5, normalize=None)


def lightly_views(images, size):
    transform, pictures = lightly_transform(size), [Image.fromarray(image) for image in images]
    return lambda: torch.stack([view for picture in pictures for view in transform(picture)])


def torchvision_views(images, size):
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(size, SCALE),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*JITTER)], p=0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(2 * blur_radius(size) + 1, SIGMA)], p=0.5),
            v2.ToDtype(torch.float32, scale=True),
        ]
    )
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2)
    return lambda: torch.stack([transform(image) for image in tensors for _ in range(2)])


def kornia_views(images, size):
    transform = torch.nn.Sequential(
        kornia.RandomResizedCrop((size, size), SCALE, cropping_mode="resample"),
        kornia.RandomHorizontalFlip(),
        kornia.ColorJitter(*JITTER, p=0.8),
        kornia.RandomGrayscale(p=0.2),
        kornia.RandomGaussianBlur(2 * blur_radius(size) + 1, SIGMA, p=0.5),
    )
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    return lambda: transform((tensors / 255).repeat(2, 1, 1, 1))


def albumentations_views(images, size):
    cv2.setNumThreads(1)
    kernel = 2 * blur_radius(size) + 1
    transform = albumentations.Compose(
        [
            albumentations.RandomResizedCrop((size, size), SCALE),
            albumentations.HorizontalFlip(),
            albumentations.ColorJitter(*JITTER, p=0.8),
            albumentations.ToGray(p=0.2),
            albumentations.GaussianBlur((kernel, kernel), SIGMA, p=0.5),
        ]
    )

    def views():
        batch = np.stack([transform(image=image)["image"] for image in images for _ in range(2)])
        return torch.from_numpy(batch).permute(0, 3, 1, 2).float().div_(255)

    return views


PEERS = {
    "lightly": lightly_views,
    "torchvision": torchvision_views,
    "kornia": kornia_views,
    "albumentations": albumentations_views,
}
