"""ArCL's loss and augwise's views in a loop of your own: python examples/own_loop.py [IMAGES.npy] [STEPS]"""

import sys

import numpy as np
import torch
from torch import nn

import augwise

VIEWS, BATCH = 4, 32


def blobs(count=256):
    """Stand-ins for your images: uint8 [N,H,W,C]."""
    return np.random.default_rng(0).integers(0, 256, (count, 2, 2, 3), np.uint8).repeat(12, axis=1).repeat(12, axis=2)


def train(images, steps=60):
    network = nn.Sequential(
        *(nn.Conv2d(images.shape[3], 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, stride=2), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 32)),
    )
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    policy, losses = augwise.Policy.parse("crop(scale=0.5)+flip+jitter(strength=0.25)"), []
    for step in range(steps):
        batch = images[torch.randperm(len(images))[:BATCH].numpy()]
        views = policy.views(batch, n_views=VIEWS, size=16, seed=step)  # a new seed for new views
        z = network(views.flatten(0, 1)).unflatten(0, (-1, VIEWS))
        loss = augwise.losses.arcl(z, temperature=0.2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    losses = train(np.load(sys.argv[1]) if sys.argv[1:] else blobs(), *map(int, sys.argv[2:]))
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
