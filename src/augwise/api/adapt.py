from __future__ import annotations

import os

from augwise.adaptation.results import Adaptation
from augwise.adaptation.teacher import Bands, parse_bands
from augwise.advice.results import Advice
from augwise.data.choices import ReadOption
from augwise.data.sources import Data, LabelsOption, open_catalog
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.errors import validated
from augwise.models.registry import ModelLike, as_encoder, model_name
from augwise.progress import Progress
from augwise.report.adaptation import write_adaptation
from augwise.result import Result
from augwise.runs.adaptation import AdaptOptions, AdaptRun, options_to_use
from augwise.storage.run import RunFolder
from augwise.views.policy import Policy


class AdaptResult(Result, Adaptation):
    out: str
    report: str
    advice: Advice | None = None


@documented
def adapt(
    data: Data,
    out: str | os.PathLike[str],
    *,
    from_: ModelLike | None = None,
    minutes: float | None = None,
    student: str | None = None,
    bands: Bands = None,
    policy: str | os.PathLike[str] | Policy | None = None,
    size: int | None = None,
    frame: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    device: str | None = None,
    quiet: bool = False,
) -> AdaptResult:
    """Adapt a pretrained model to `data`, without labels, and write the run folder `out`.

    Labels, where there are some, guide the choice of augmentations and score the result.

    Parameters
    ----------
    out : str or path
        The run folder. It is a model that every other function takes.
    from_ : str, path or nn.Module, optional
        The pretrained model. By default it is `hf:facebook/dinov2-small`.
    minutes : float, optional
        About how long to take in all. By default it is 10, or 20 with a student.
    student : str, optional
        A timm network, such as "resnet18", to distil the result into. The run's encoder is then that network.
    bands : str or list of int, optional
        The bands, counted from 1, that the pretrained model sees as red, green and blue.
    policy : str, path or Policy, optional
        The specialist's augmentations. By default the advisor chooses them.
    resume : bool
        Continue the run in `out`.

    Returns
    -------
    AdaptResult
        The `policy`, the embedding's `parts`, the `seconds` taken, and whether it was `worth` it. With labels it has
        the accuracies `knn`, `linear` and `few_labels`, and the same of the `frozen` model.

    Examples
    --------
    >>> result = augwise.adapt("images/", "runs/adapted", minutes=10)
    >>> encoder = augwise.load(result.out)
    """
    given: dict[str, object] = {"model": None if from_ is None else model_name(from_), "minutes": minutes}
    given |= {"bands": parse_bands(bands), "policy": policy and str(Policy.parse(policy))}
    given |= {"student": student, "size": size, "frame": frame, "seed": seed}
    options = validated(AdaptOptions, {name: value for name, value in given.items() if value is not None}, "option")
    folder, machine, progress = RunFolder(out), Machine.choose(device), Progress(quiet)
    options = options_to_use(folder, options, resume, overwrite)
    catalog = open_catalog(data, labels, target, group, strict, read)
    teacher = as_encoder(
        options.model if from_ is None else from_, None, options.size, options.frame, catalog, progress
    )

    with AdaptRun.claimed(folder, catalog, teacher, options, overwrite, machine, progress) as run:
        policy = run.choose_policy()
        joined = run.join(run.train_specialist(policy))
        found = run.finish(joined, run.distil(joined, policy))
        advice = run.record.advice
        write_adaptation(found, advice, run.images, run.frozen_features, run.features, progress.notices, folder.report)
    files = {"out": str(folder.path), "report": str(folder.report)}
    return AdaptResult(**dict(found) | files, advice=advice, notices=progress.notices)
