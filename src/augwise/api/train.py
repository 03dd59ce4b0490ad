from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Never

from augwise import distributed
from augwise.data.choices import ReadOption
from augwise.device import Machine
from augwise.docstrings import documented
from augwise.models.registry import ModelLike
from augwise.runs.job import Request, TrainResult, finish_encoder, open_run, score_and_report, stored_result
from augwise.runs.launch import launch
from augwise.sources import Data, LabelsOption
from augwise.training.monitor import Listener
from augwise.views.policy import Policy


@documented
def train(
    data: Data,
    out: str | os.PathLike[str],
    *,
    method: str | None = None,
    policy: str | os.PathLike[str] | Policy | None = None,
    teacher: str | os.PathLike[str] | None = None,
    backbone: ModelLike | None = None,
    stem: str | None = None,
    pooling: str | None = None,
    init: ModelLike | None = None,
    size: int | None = None,
    frame: str | None = None,
    native_crops: int | None = None,
    view_sizes: int | str | Sequence[int] | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    lr: float | None = None,
    schedule: str | None = None,
    weight_decay: float | None = None,
    views: int | None = None,
    local_views: int | None = None,
    preselect: bool | None = None,
    heads: str | Sequence[str] | None = None,
    share: str | Sequence[str] | None = None,
    temperature: float | None = None,
    queue_size: int | None = None,
    momentum: float | None = None,
    redundancy_weight: float | None = None,
    head_width: int | None = None,
    head_dim: int | None = None,
    labels: LabelsOption = None,
    target: str | None = None,
    group: str | None = None,
    strict: bool | None = None,
    read: ReadOption = None,
    k: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    devices: int | None = None,
    micro_batch: int | None = None,
    precision: str | None = None,
    compile: bool | None = None,
    tensorboard: bool | None = None,
    checkpoint_seconds: float | None = None,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    callback: Listener | None = None,
    **misspelt: Never,
) -> TrainResult:
    """Train an encoder on images without using their labels, score it, and write a report.

    An option that is None takes its value from `config`, or from the run that is resumed, or else is chosen from the
    machine and the data. An unknown keyword raises an InputError that names the nearest option.

    Parameters
    ----------
    out : str or path
        The run folder to write.
    method : str, optional
        simclr (the default), moco, simsiam, barlow, byol, vicreg, dino, align-uniform, arcl, moco-arcl, aal,
        hard-views, looc or looc++.
    policy : str, path or Policy, optional
        The augmentations: a preset, ops joined by `+`, or a TOML file. The default, "auto", asks the advisor.
    teacher : str or path, optional
        The pretrained model that helps the advisor under the policy "auto", or "none".
    backbone : str, optional
        "tiny", "plain" or a timm name. The default is "tiny" on a CPU and "resnet18" elsewhere. Any other model means
        `init`.
    stem : {"small", "standard"}, optional
        The first layers of a ResNet that starts from random weights. The default is "small" up to 64 px.
    pooling : {"power", "mean"}, optional
        For "tiny". The default, "power", takes the root of the mean features, and under a policy that flips it embeds
        the mirror image too. "mean" is plain average pooling, as in the papers.
    init : str, path or nn.Module, optional
        Start from this model, or from the state dict in a .safetensors file. A module is copied, and its frozen
        parameters stay frozen.
    size : int, optional
        The encoder's image size in pixels. By default it is the images' own, as far as the machine can afford that.
    native_crops : int, optional
        Train on squares of this many pixels, cut from the files without resizing.
    view_sizes : int or list of int, optional
        Train on views of each of these sizes in turn, for equally many steps.
    epochs : int, optional
        The number of passes over the training images.
    minutes : float, optional
        Train for about this long instead.
    batch_size : int, optional
        The number of images in a step, over all processes.
    optimizer : {"muon", "sgd", "lars", "adamw"}, optional
        By default it follows the backbone.
    lr : float, optional
        The peak learning rate. By default it follows the optimiser and the batch size.
    schedule : {"cosine", "drops"}, optional
        After the warm-up the learning rate follows a cosine (the default), or falls to a tenth at 60% and at 80%.
    weight_decay : float, optional
        It applies to weight matrices only.
    views : int, optional
        For simclr, arcl, moco-arcl, aal and hard-views, the number of views of each image.
    local_views : int, optional
        For dino, the number of small views of each image beside the two large ones.
    preselect : bool, optional
        For arcl, find the least similar pair without gradients, which is faster with five views or more.
    heads : str or list of str, optional
        For looc and looc++, the ops to stay sensitive to, or "none". The default is "color,rotate".
    share : str or list of str, optional
        The ops that are drawn once for all the views of an image.
    temperature : float, optional
        Of the softmax, in the methods that have one.
    queue_size : int, optional
        For the methods built on moco, the number of keys that are kept as negatives.
    momentum : float, optional
        For byol, dino and the methods built on moco, how slowly the copy of the network follows it, from 0 to 1.
    redundancy_weight : float, optional
        For barlow, the paper's lambda.
    head_width : int, optional
        The hidden width of the projection head.
    head_dim : int, optional
        The output width of the projection head. For dino it is the number of prototypes.
    k : int, optional
        The number of neighbours in the kNN score. The default is 20.
    devices : int, optional
        The number of processes to start on this machine, one for each GPU.
    micro_batch : int, optional
        Hold the activations of only this many images at a time. The loss still sees the whole batch.
    precision : {"float32", "bfloat16", "float16"}, optional
        By default it is the fastest that the device supports.
    compile : bool, optional
        Run the network through `torch.compile`. That takes a minute or more, and pays in long runs on a GPU.
    tensorboard : bool, optional
        Also log to the folder `tensorboard` in the run.
    checkpoint_seconds : float, optional
        The time between checkpoints. The default is 30.
    config : str or path, optional
        A TOML file of these options. Keywords win over it.
    resume : bool
        Continue the run in `out` from its last checkpoint. A finished run only gives its result again.
    callback : callable, optional
        It is given the metrics of each logged step, as a dict.

    Returns
    -------
    TrainResult
        The run's settings, speed and findings, and the paths `out` and `report`. With labels it also has the
        accuracies `knn` and `linear`, and those of the `untrained` network.

    Examples
    --------
    >>> result = augwise.train("images/", "runs/new", policy="standard", epochs=2)
    >>> encoder = augwise.load(result.out)
    """
    request = Request.of(**locals())
    if request.options.devices > 1 and not distributed.launched():
        Machine.for_training(request.options)  # refuses before any process starts
        # Each of its processes calls this function.
        return launch("train", request.arguments(), request.options.devices)
    with open_run(request) as run:  # reads the images, and chooses the policy, the encoder and the recipe
        if finished := distributed.run_on_rank0(lambda: stored_result(run)):
            return finished
        position = run.fit()
        encoder = finish_encoder(run.trainer, run.folder)
        return score_and_report(encoder, run, position)
