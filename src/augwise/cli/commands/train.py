from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from augwise.cli.flags import (
    DEVICE,
    LABELS,
    OUTPUT,
    OVERWRITE,
    READING,
    SEED,
    Data,
    Devices,
    Frame,
    Neighbours,
    Policy,
    Teacher,
    option,
    with_flags,
)
from augwise.cli.lines import finding_lines, table_lines
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.train import TrainResult


@with_flags(LABELS, READING, SEED, OVERWRITE, DEVICE, OUTPUT)
def train(
    context: typer.Context,
    data: Data,
    out: Annotated[str, option("RUN", "The run folder to write.")],
    method: Annotated[
        str | None,
        option(
            "NAME",
            "simclr (default), moco, simsiam, barlow, byol, vicreg, dino, align-uniform, arcl, moco-arcl, aal, "
            "hard-views, looc or looc++.",
        ),
    ] = None,
    policy: Policy = None,
    teacher: Teacher = None,
    backbone: Annotated[str | None, option("NAME", "tiny (default on a CPU), plain, or any timm model.")] = None,
    stem: Annotated[str | None, option("NAME", "A ResNet's: small (default up to 64 px) or standard.")] = None,
    pooling: Annotated[str | None, option("NAME", "For tiny: power (default), or mean as in the papers.")] = None,
    init: Annotated[
        str | None, option("MODEL", "Start from any MODEL, or from a state dict in a .safetensors file.")
    ] = None,
    size: Annotated[int | None, option("PX", "The encoder's image size.")] = None,
    frame: Frame = None,
    native_crops: Annotated[int | None, option("PX", "Train on squares of this size, cut without resizing.")] = None,
    epochs: Annotated[int | None, option("N", "Passes over the training images.")] = None,
    minutes: Annotated[float | None, option("M", "Train for about this long instead.")] = None,
    batch_size: Annotated[int | None, option("N", "Images in a step, over all processes.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    config: Annotated[str | None, option("FILE.toml", "Read options from a file. Flags win over it.")] = None,
    optimizer: Annotated[str | None, option("NAME", "muon, sgd, lars or adamw.")] = None,
    lr: Annotated[float | None, option("X", "The peak learning rate.")] = None,
    schedule: Annotated[str | None, option("NAME", "cosine (default), or drops: to a tenth at 60% and 80%.")] = None,
    weight_decay: Annotated[float | None, option("X", "For weight matrices only.")] = None,
    view_sizes: Annotated[str | None, option("PX,...", "Train at each of these sizes for equally many steps.")] = None,
    views: Annotated[int | None, option("N", "simclr, and arcl and its kin: views of each image.")] = None,
    local_views: Annotated[int | None, option("N", "dino: small views beside the two large ones.")] = None,
    preselect: Annotated[
        bool, Option("--preselect", help="arcl: find the worst pair without gradients. Faster with many views.")
    ] = False,
    heads: Annotated[
        str | None, option("OP,...", "looc and looc++: the ops to stay sensitive to, or none. Default: color,rotate.")
    ] = None,
    share: Annotated[str | None, option("OP,...", "Ops that are drawn once for all the views of an image.")] = None,
    temperature: Annotated[float | None, option("T", "Of the softmax, in the methods that have one.")] = None,
    queue_size: Annotated[int | None, option("N", "moco and looc: keys kept as negatives.")] = None,
    momentum: Annotated[float | None, option("X", "moco, looc, byol, dino: how slowly the copy follows.")] = None,
    redundancy_weight: Annotated[float | None, option("X", "barlow: lambda.")] = None,
    head_width: Annotated[int | None, option("N", "The projection head's hidden width.")] = None,
    head_dim: Annotated[int | None, option("N", "The projection head's output width.")] = None,
    k: Neighbours = None,
    devices: Devices = None,
    micro_batch: Annotated[int | None, option("N", "Hold the activations of only so many images at a time.")] = None,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile. It pays in long runs on a GPU.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to RUN/tensorboard.")] = False,
    precision: Annotated[str | None, option("NAME", "float32, bfloat16 or float16.")] = None,
    checkpoint_seconds: Annotated[float | None, option("S", "Time between checkpoints. Default: 30.")] = None,
) -> None:
    """Train an encoder without labels, score it, and write a report.

    What you leave out is chosen from the machine and the data, and shown before training starts.
    """
    run("train", context.params, summary)


def summary(result: "TrainResult") -> list[str]:
    from augwise.evaluation.suite import Evaluation
    from augwise.progress import duration
    from augwise.report.tables import evaluation_tables
    from augwise.report.verdict import verdict

    speed = f"Trained for {duration(result.train_seconds)}, at {result.images_per_second:,.0f} images a second"
    speed += f", {result.data_wait:.0%} of it waiting for data."
    loss = f"The loss ended at {result.loss:.3g}; chance is {result.chance_loss:.3g}."
    findings = finding_lines(finding for finding in result.findings if finding.topic != "bound")
    tables = table_lines(evaluation_tables(Evaluation(columns=result.columns)))
    return [f"{speed} {loss}", *tables, *verdict(result.columns, result.before), *findings, f"Report: {result.report}"]
