"""The policy auto for a run that the proxy model was not fitted to: a few policies are tried with the run's network."""

from __future__ import annotations

from augwise.advice.results import Advice, Recommendation, Trial
from augwise.advice.scoring import label_columns
from augwise.advice.space import SAFEST, STANDARD
from augwise.advice.verification import cross_validated_knn
from augwise.data.catalog import Catalog
from augwise.data.imageset import ImageSet
from augwise.device import Machine
from augwise.models.backbones.tiny import TINY
from augwise.models.spec import EncoderSpec
from augwise.progress import Progress
from augwise.runs.init_weights import starting_point
from augwise.training.options import Options
from augwise.training.recipe import Recipe, choose_recipe, training_policy
from augwise.training.trainer import Trainer
from augwise.views.policy import for_channels, suited

_SHARE = 20  # a trial sees a twentieth of the images that the run will see
_LARGEST_SHARE = 3  # or up to a third of them, if it needs that many for its steps
STEPS = 500  # after so many the order of policies is mostly settled
BATCH_SIZE = 32  # the smallest that leaves a view enough negatives
FEWEST_STEPS = 160  # a shorter trial tells nothing
# Clusters are not the user's classes, so by them a smaller lead does not overrule the advice.
_CLEAR_LEAD = 0.01


def needs_trials(spec: EncoderSpec, advice: Advice) -> bool:
    """Large views are easier to match by colour alone, and a slower network gains less from hard ones."""
    return bool(advice.labelled or advice.teacher) and (spec.backbone != TINY or spec.size > 2 * advice.size)


def trial_length(run: Recipe) -> tuple[int, int] | None:
    """Steps and batch size. None if the run is too short to be worth trials that could tell anything."""
    seen = run.steps * run.batch_size
    each = max(seen // _SHARE, min(STEPS * BATCH_SIZE, seen // _LARGEST_SHARE))
    batch_size = min(run.batch_size, max(BATCH_SIZE, each // STEPS))
    return (each // batch_size, batch_size) if each >= FEWEST_STEPS * BATCH_SIZE else None


def try_policies(
    advice: Advice,
    sample: ImageSet,
    catalog: Catalog,
    options: Options,
    length: tuple[int, int],
    machine: Machine,
    progress: Progress,
) -> Advice:
    """Between the best scored policy, the standard one and one that keeps colour, on the advice's `sample`."""
    advised = advice.recommended.policy
    steps, batch_size = length
    quiet = Progress(quiet=True)
    rivals = (str(suited(each, sample.channels)) for each in (STANDARD, SAFEST))
    policies = list(dict.fromkeys([advised, advice.ranking[0].policy, *rivals]))
    row_of = {name: row for row, name in enumerate(catalog.ids)}
    catalog = catalog.subset([row_of[name] for name in sample.ids], labelled=True)
    # A rate that was given is for the run's batch.
    options = options.model_copy(update={"batch_size": batch_size, "lr": None})
    column = next(iter(label_columns(sample).values()))
    trials = []
    with progress.task(f"Trying {len(policies)} policies", steps * len(policies)) as advance:
        for name in policies:
            policy = training_policy(options, quiet, name)
            images, encoder = starting_point(catalog, options, policy, machine, quiet)
            policy = for_channels(policy, images.channels, quiet)
            count = len(images.training_indices)
            recipe = choose_recipe(options, policy, encoder, count, machine, quiet).model_copy(update={"steps": steps})
            trainer = Trainer(encoder, images, recipe, machine)
            for step in range(steps):
                trainer.step(step)
                advance()
            trials.append(Trial(policy=name, steps=steps, knn=cross_validated_knn(trainer, column)))
    lead = 0 if advice.labelled else _CLEAR_LEAD
    trials.sort(key=lambda trial: -trial.knn - lead * (trial.policy == advised))
    # The reasons and the heads were those of the advised policy.
    recommended = advice.recommended if trials[0].policy == advised else Recommendation(policy=trials[0].policy)
    return advice.model_copy(update={"verified": trials, "recommended": recommended})
