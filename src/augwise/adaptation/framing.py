"""Stage 0: decide, without labels, whether the encoder sees whole images or close-ups."""

from __future__ import annotations

import numpy as np

from augwise.adaptation.job import Job
from augwise.adaptation.pretrained import on_bands
from augwise.adaptation.survey import SURVEYED_IMAGES
from augwise.embeddings.close_ups import may_hold_small_things, search_close_ups
from augwise.models.close_up import CloseUp
from augwise.models.spec import CLOSE_UP


def choose_close_up(job: Job) -> CloseUp | None:
    """Unasked, only that of a small object that stands out in every image. Labels must vouch for any other."""
    options = job.options
    asked = options.frame == CLOSE_UP
    if not asked and (options.frame is not None or options.student):
        return None
    rows = job.training_rows[:SURVEYED_IMAGES]
    images = job.load(rows, job.model.spec.stored_side)
    model = on_bands(job.model, images, job.bands)
    if not asked and not may_hold_small_things(model, images):
        return None
    sample = job.catalog.subset(np.sort(rows).tolist())
    likeliest = search_close_ups(model, sample, job.conversion, job.machine, job.progress)[0]
    return likeliest if asked or likeliest.info.stands_out else None
