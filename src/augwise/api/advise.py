from __future__ import annotations

import os
import shlex
from pathlib import Path

from augwise.advice.preparation import advice_for, training_of
from augwise.advice.results import Advice
from augwise.data.choices import ReadChoices, ReadOption
from augwise.data.loading import check_every_file
from augwise.docstrings import documented
from augwise.errors import InputError, require_within
from augwise.models.backbones import backbone_named
from augwise.models.registry import ModelLike
from augwise.progress import Progress
from augwise.report.advice import write_advice
from augwise.result import Result
from augwise.sources import Data, LabelsOption, label_files, open_catalog
from augwise.storage.outputs import Outputs
from augwise.training.options import flag, read_options
from augwise.views.policy import Policies, parse_several

_LARGEST_SIZE = 128


class AdviseResult(Result, Advice):
    data: str
    report: str | None


@documented
def advise(
    data: Data,
    *,
    policy: Policies = None,
    teacher: ModelLike | None = None,
    backbone: str | None = None,
    size: int | None = None,
    verify: int = 0,
    seed: int = 0,
    report: str | os.PathLike[str] | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool = False,
    read: ReadOption = None,
    overwrite: bool = False,
    device: str | None = None,
    quiet: bool = False,
) -> AdviseResult:
    """Rank the given policies for `data`, or search for one, without training. Only training images are read.

    Parameters
    ----------
    policy : str, path, Policy or a list of them, optional
        The policies to rank. By default, policies are searched.
    teacher : str, path or nn.Module, optional
        Where labels are few or none, this model's clusters stand in for them. By default it is
        `hf:facebook/dinov2-small`, if that can be had. With "none", no model is used.
    backbone : str, optional
        The network that you will train. On a CPU, any other than "tiny" learns slowly, and so wants milder views.
    size : int, optional
        The size in pixels that you will train at, up to 128. By default the advice is for 32, and is judged at 24.
    verify : int
        Settle so many of the best policies by short real training. It needs labels.
    report : str or path, optional
        A page to write, with the ranking and sample views.

    Returns
    -------
    AdviseResult
        The `ranking`, each op's `effects`, and the `recommended` policy, method and command.

    Examples
    --------
    >>> advice = augwise.advise("images/")
    >>> policy = advice.recommended.policy
    """
    given, progress = parse_several(policy), Progress(quiet)
    if size is not None:
        require_within("size", size, 8, _LARGEST_SIZE)
    require_within("verify", verify or 2, 2, 32)
    intended = read_options(None, {"backbone": backbone, "device": device})
    if intended.backbone:
        backbone_named(intended.backbone)  # refuses an unknown name
    page = Outputs(data, labels, overwrite=overwrite).page(report)
    catalog = open_catalog(data, labels, target, group, strict, read)
    if verify and not catalog.columns:
        raise InputError(f"--verify compares accuracies, and {catalog.name} has no labels. Add some, or leave it out.")
    check_every_file(catalog, progress)
    advice, images = advice_for(catalog, given, progress, seed, size, verify, training_of(intended), teacher, device)
    flags = {
        "policy": advice.recommended.policy,
        "backbone": backbone,
        "target": target,
        "group": group,
        "read": str(ReadChoices.parse(read)) or None,
    }
    if heads := advice.recommended.heads:
        flags |= {"method": advice.recommended.method, "heads": ",".join(heads)}
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else "DATA"
    words = [word for option, value in flags.items() if value is not None for word in (flag(option), str(value))]
    words += [word for table in label_files(labels) for word in ("--labels", table)]
    advice.recommended.command = shlex.join(
        ["augwise", "train", name, "--out", f"runs/{Path(name).stem or 'first'}", *words]
    )
    if page is not None:
        write_advice(advice, images, seed, progress.notices, page)
    return AdviseResult(**dict(advice), data=catalog.name, report=page and str(page), notices=progress.notices)
