"""Stage 3: train a network on the images, without labels, on the loop that `train` uses."""

from __future__ import annotations

from augwise.adaptation.job import Job
from augwise.adaptation.plan import AdaptationPlan
from augwise.adaptation.pretrained import on_bands, with_inner_layers
from augwise.data.imageset import ImageSet
from augwise.models.encoder import Encoder
from augwise.models.statistics import measure_statistics, tiny_spec, untrained_encoder
from augwise.training.loop import fit
from augwise.training.recipe import Recipe
from augwise.training.trainer import Trainer
from augwise.views.policy import Policy, stored_side

STAGE = "tuning"


def train_networks(job: Job, plan: AdaptationPlan) -> tuple[Encoder, Encoder | None]:
    """The pretrained model at the planned size, trained or frozen, and any specialist to stand beside it."""
    model = job.model.variant(size=plan.size)
    recipe = plan.recipe
    if recipe is None:
        return model, None
    rows = job.training_rows[: recipe.steps * recipe.batch_size]
    images = job.load(rows, stored_side(Policy.parse(recipe.policy), max(recipe.view_sizes)))

    if plan.trained == "tiny":
        tiny = untrained_encoder(tiny_spec(images, plan.specialist_size, recipe.seed), images)
        _train(job, tiny, images, recipe)
        measure_statistics(tiny, images, job.machine.device)
        return model, tiny.cpu()
    if plan.trained == "copy":
        copy = job.model.variant(size=plan.specialist_size)
        _train(job, on_bands(copy, images, job.bands), images, recipe)
        return model, with_inner_layers(copy.cpu().eval(), images, job.bands)
    _train(job, on_bands(model, images, job.bands), images, recipe)
    return model.cpu().eval(), None


def _train(job: Job, encoder: Encoder, images: ImageSet, recipe: Recipe) -> None:
    # Files that turned out to be unreadable may leave less than a batch.
    recipe = recipe.model_copy(update={"batch_size": min(recipe.batch_size, len(images))})
    job.progress.say(
        f"Training by {recipe.method} on {len(images):,} images: {recipe.steps:,} steps of {recipe.batch_size}, "
        f"under {recipe.policy}."
    )
    fit(Trainer(encoder, images, recipe, job.machine), job.folder.stage(STAGE), job.progress)
