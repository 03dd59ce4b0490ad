"""A task that an untrained network does badly, and that a few steps without labels teach."""

import numpy as np

# It hides each image's own noise, so that the tint is what two views have in common.
POLICY = "crop(scale=0.2)+noise(std=0.3,p=1)"


def tinted_noise(count):
    """16 px images of noise, of any strength, over one of four faint tints; and the tint of each."""
    random, classes = np.random.default_rng(0), np.arange(count) % 4
    tints = 6 * np.array([[1, 0, -1], [-1, 0, 1], [0, 1, -1], [0, -1, 1]])[classes, None, None]
    noise = random.normal(size=(count, 16, 16, 3)) * random.uniform(0, 40, (count, 1, 1, 1))
    return (128 + tints + noise).clip(0, 255).astype(np.uint8), classes
