from __future__ import annotations

import os

from augwise.adaptation.job import AdaptOptions
from augwise.adaptation.pretrained import Bands, parse_bands
from augwise.adaptation.scoring import Adaptation
from augwise.data.choices import ReadChoices, ReadOption
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.errors import validated
from augwise.models.registry import ModelLike, model_name
from augwise.progress import Progress
from augwise.result import Result
from augwise.runs.adaptation import run_adaptation
from augwise.runs.launch import share_embedding
from augwise.sources import Data, LabelsOption, label_files
from augwise.storage.run import RunFolder
from augwise.views.policy import Policy


class AdaptResult(Result, Adaptation):
    out: str
    report: str


@documented
def adapt(
    data: Data,
    out: str | os.PathLike[str],
    *,
    from_: ModelLike | None = None,
    minutes: float | None = None,
    method: str | None = None,
    fast: bool = False,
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
    devices: int = 1,
    quiet: bool = False,
) -> AdaptResult:
    """Adapt a pretrained model to `data`, without labels, and write the run folder `out`.

    Labels, where there are some, only score the result.

    Parameters
    ----------
    out : str or path
        The run folder. It is a model that every other function takes.
    from_ : str, path or nn.Module, optional
        The pretrained model. By default it is `hf:facebook/dinov2-small`.
    minutes : float, optional
        How much work to do: about what two cores, or a modest GPU, do in so many minutes. By default it is 10, on a GPU
        2.5, and twice that with a student.
    method : {"simclr", "arcl", "aal", "looc", "none"}, optional
        How to train the model. By default it is simclr, or none where training would not help.
    fast : bool
        Make an encoder that is about three times as fast as the pretrained model, even where that costs accuracy.
    student : str, optional
        A timm network, such as "resnet18", to distil the result into. If it passes its check, it is the encoder.
    bands : str or list of int, optional
        The bands, counted from 1, that the pretrained model sees as red, green and blue.
    policy : str, path or Policy, optional
        The augmentations. By default they are changes of camera and light, and the turns that the images allow.
    resume : bool
        Continue the run in `out`. A finished run only gives its result again.

    Returns
    -------
    AdaptResult
        The `method` and the `reason` for it, the `policy`, the embedding's `parts` and the `seconds` taken. `worth`
        compares it with the frozen model without labels. With labels it has the accuracies `knn`, `linear` and
        `few_labels`, and the same of the `frozen` model.

    Examples
    --------
    >>> result = augwise.adapt("images/", "runs/adapted", minutes=10)
    >>> encoder = augwise.load(result.out)
    """
    if devices != 1:
        return share_embedding(adapt, locals())
    given = {
        "model": None if from_ is None else model_name(from_),
        "minutes": minutes,
        "method": method,
        "fast": fast or None,
        "student": student,
        "bands": parse_bands(bands),
        "policy": policy and str(Policy.parse(policy)),
        "size": size,
        "frame": frame,
        "seed": seed,
        "labels": tuple(label_files(labels)) or None,
        "target": target,
        "group": group,
        "read": str(ReadChoices.parse(read)) or None,
    }
    options = validated(AdaptOptions, {name: value for name, value in given.items() if value is not None}, "option")
    folder = RunFolder(out)
    machine = Machine.choose(device)
    record = run_adaptation(data, folder, options, from_, resume, overwrite, strict, machine, Progress(quiet))
    assert record.results is not None
    notices = {"notices": record.notices, "notice_codes": record.notice_codes}
    return AdaptResult(**dict(record.results), **notices, out=str(folder.path), report=str(folder.report))
