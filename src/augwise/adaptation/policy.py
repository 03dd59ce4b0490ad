"""The views that `adapt` learns from: what varies between cameras and days, and the turns that these images allow."""

from __future__ import annotations

from augwise.adaptation.survey import Survey
from augwise.errors import InputError
from augwise.progress import Progress
from augwise.views.policy import Policy, for_channels, native_side, stylised_source, suited

_CAMERAS_AND_DAYS = (
    "jitter(brightness=0.25,contrast=0.35,saturation=0.4,hue=0.08)",
    "gain(strength=0.15)",
    "gamma(strength=0.2,per_channel=0.3,p=0.8)",
    "blur(sigma=1.2,p=0.25)",
    "jpeg(min_quality=20,quality=80,p=0.3)",
)
# Too harsh to train on, but the projection can learn from them at no cost in accuracy.
_OTHER_SITES = (
    "crop(scale=0.12,max_scale=0.7,ratio=1.15)",
    "jitter(brightness=0.4,contrast=0.5,saturation=0.8,hue=0.25,p=1)",
    "gain(strength=0.25)",
    "gamma(strength=0.4,per_channel=0.4,p=0.8)",
    "gray(p=0.1)",
    "blur(sigma=2.5,p=0.5)",
)
# Bands are measurements, whose ratios are often the class. Only their common brightness varies.
_MANY_BANDS = ("jitter(strength=0.125)",)
_CROP = "crop(scale=0.3,ratio=1.15)"
# Where fine detail matters, the class may be a small spot that a tight crop would miss.
_MILD_CROP = "crop(scale=0.6,ratio=1.15)"
_TURNS = {"flip": "flip", "vflip": "vflip", "rotate": "rotate(p=0.75)"}
MOST_ASYMMETRY = 0.02  # above this, the images have an upright, or a left and a right


def advised_policy(survey: Survey) -> Policy:
    crop = _MILD_CROP if survey.has_fine_detail else _CROP
    turns = [term for op, term in _TURNS.items() if survey.asymmetry[op] <= MOST_ASYMMETRY]
    appearance = _CAMERAS_AND_DAYS if survey.channels <= 3 else _MANY_BANDS
    return suited(Policy.parse("+".join([crop, *turns, *appearance])), survey.channels)


def harsher(policy: Policy, channels: int) -> Policy:
    """With the changes of scale, stain and focus that another laboratory or factory may bring."""
    harsh = Policy.parse("+".join(_OTHER_SITES))
    replaced = {op.name for op in harsh.ops}
    kept = [str(op) for op in policy.ops if op.name not in replaced]
    return suited(Policy.parse("+".join([*kept, *_OTHER_SITES])), channels)


def given_policy(text: str, channels: int, progress: Progress) -> Policy:
    policy = Policy.parse(text)
    if stylised_source(policy):
        raise InputError("This command cannot use texture's source. Leave it out of --policy.")
    if native_side(policy):
        raise InputError("It learns from whole images, so it cannot use crop(side=...). Give a scale instead.")
    return for_channels(policy, channels, progress)
