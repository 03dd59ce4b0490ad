"""The commands and their flags. Nothing heavy is imported here, so that `--help` answers at once."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from augwise._version import __version__
from augwise.cli import summaries
from augwise.cli.running import run

app = typer.Typer(
    help="Contrastive self-supervised learning on your own images. Start with: augwise demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is read and piped as easily, and loads in a fraction of the time
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, show_default=False)


Data = Annotated[str, Argument(metavar="DATA", help="A folder of images, a .npz or .npy file, or 'shapes'.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A run folder, or timm:NAME with pretrained weights.")]
Labels = Annotated[str | None, _option("none", "Ignore the labels.")]
Target = Annotated[str | None, _option("COLUMN", "The main label column, if there are several.")]
Strict = Annotated[bool, Option("--strict", help="Refuse unreadable files instead of skipping them.")]
Policy = Annotated[
    str | None,
    _option(
        "POLICY",
        "A preset (standard, satellite, microscopy, xray, ...), a TOML file, "
        "or ops such as 'crop(scale=0.2)+flip+jitter'. Default: standard.",
    ),
]
Heads = Annotated[str | None, _option("OP,...", "looc++: the spaces to use beside space 0, or none. Default: all.")]
Size = Annotated[int | None, _option("PX", "Give the encoder images of this side. Default: its own.")]
Seed = Annotated[int | None, _option("N", "Default: 0.")]
Neighbours = Annotated[int | None, Option("--k", metavar="N", help="Neighbours that vote in kNN. Default: 20.")]
Device = Annotated[str | None, _option("NAME", "cpu, cuda, cuda:N or mps. Default: the fastest there is.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress and no notices.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"augwise {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    context: typer.Context,
    out: Annotated[str | None, _option("RUN", "The run folder. Default: a new one, runs/demo.")] = None,
    minutes: Annotated[float | None, _option("M", "How long to train. Default: 1.")] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Train on built-in generated shapes and write a report. Downloads nothing."""
    run("demo", context.params, summaries.trained)


@app.command()
def inspect(
    context: typer.Context,
    data: Data,
    labels: Labels = None,
    target: Target = None,
    strict: Strict = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Count the images, classes and splits, and name unreadable files."""
    run("inspect", context.params, summaries.inspected)


@app.command()
def preview(
    context: typer.Context,
    data: Data,
    policy: Policy = None,
    out: Annotated[str | None, _option("FILE.png", "Default: preview.png.")] = None,
    size: Annotated[int | None, _option("PX", "The side of a view. Default: the images', up to 128.")] = None,
    views: Annotated[int | None, _option("N", "Views of each image. Default: 8.")] = None,
    seed: Seed = None,
    labels: Labels = None,
    target: Target = None,
    strict: Strict = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Draw what a policy does to your images."""
    run("preview", context.params, summaries.previewed)


@app.command()
def train(
    context: typer.Context,
    data: Data,
    out: Annotated[str, _option("RUN", "The run folder to write.")],
    method: Annotated[
        str | None,
        _option(
            "NAME", "simclr (default), moco, simsiam, barlow, align-uniform, arcl, moco-arcl, aal, looc or looc++."
        ),
    ] = None,
    policy: Policy = None,
    backbone: Annotated[str | None, _option("NAME", "tiny (default on a CPU), or any timm model.")] = None,
    init: Annotated[str | None, _option("MODEL", "Start from a run's weights, or from timm:NAME's.")] = None,
    size: Annotated[int | None, _option("PX", "The side of the encoder's input.")] = None,
    epochs: Annotated[int | None, _option("N", "Passes over the training images.")] = None,
    minutes: Annotated[float | None, _option("M", "Train for about this long instead.")] = None,
    batch_size: Annotated[int | None, _option("N", "Images in a step.")] = None,
    seed: Seed = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    overwrite: Overwrite = False,
    config: Annotated[str | None, _option("FILE.toml", "Read options from a file. Flags win over it.")] = None,
    labels: Labels = None,
    target: Target = None,
    strict: Strict = False,
    optimizer: Annotated[str | None, _option("NAME", "muon, sgd, lars or adamw.")] = None,
    lr: Annotated[float | None, _option("RATE", "The peak learning rate.")] = None,
    weight_decay: Annotated[float | None, _option("X", "For weight matrices only.")] = None,
    view_sizes: Annotated[str | None, _option("PX,...", "Train at each of these sides for equally many steps.")] = None,
    views: Annotated[int | None, _option("N", "simclr, arcl, moco-arcl and aal: views of each image.")] = None,
    preselect: Annotated[
        bool, Option("--preselect", help="arcl: find the worst pair without gradients. Faster with many views.")
    ] = False,
    heads: Annotated[
        str | None, _option("OP,...", "looc and looc++: the ops to stay sensitive to, or none. Default: color,rotate.")
    ] = None,
    share: Annotated[str | None, _option("OP,...", "Ops that are drawn once for all the views of an image.")] = None,
    temperature: Annotated[float | None, _option("T", "Of the softmax, in the methods that have one.")] = None,
    queue_size: Annotated[int | None, _option("N", "moco and looc: keys kept as negatives.")] = None,
    momentum: Annotated[float | None, _option("X", "moco and looc: how slowly the key network follows.")] = None,
    redundancy_weight: Annotated[float | None, _option("X", "barlow: lambda.")] = None,
    head_width: Annotated[int | None, _option("N", "The projection head's hidden width.")] = None,
    head_dim: Annotated[int | None, _option("N", "The projection head's output width.")] = None,
    k: Neighbours = None,
    device: Device = None,
    precision: Annotated[str | None, _option("NAME", "float32, bfloat16 or float16.")] = None,
    checkpoint_seconds: Annotated[float | None, _option("S", "Time between checkpoints. Default: 30.")] = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Train an encoder without labels, score it, and write a report.

    What you leave out is chosen from the machine and the data, and shown before training starts.
    """
    run("train", context.params, summaries.trained)


@app.command(context_settings={"allow_extra_args": True})
def evaluate(
    context: typer.Context,
    model: Model,
    data: Data,
    protocol: Annotated[
        list[str] | None,
        _option(
            "NAME...",
            "knn and linear (default), centers, rotation, few_shot, shift, corruption, finetune, retrieval, or all.",
        ),
    ] = None,
    k: Neighbours = None,
    shots: Annotated[str | None, _option("N,...", "few_shot: labelled images per class. Default: 5,10.")] = None,
    policy: Annotated[list[str] | None, _option("POLICY", "shift: a domain of your own. Repeat for more.")] = None,
    against: Annotated[str | None, _option("MODEL", "retrieval: the model to compare with.")] = None,
    finetune_steps: Annotated[int | None, _option("N", "finetune: steps of 64 images. Default: 500.")] = None,
    sample: Annotated[int | None, _option("N", "rotation, shift and corruption: the most images of a split.")] = None,
    heads: Heads = None,
    size: Size = None,
    report: Annotated[str | None, _option("FILE.html", "Write a page with the scores and pictures.")] = None,
    labels: Labels = None,
    target: Target = None,
    strict: Strict = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Score an encoder on labelled images, beside an untrained one."""
    # An option takes one value, so in `--protocol knn linear` the second name arrives as an extra argument.
    run("evaluate", context.params | {"protocol": [*(protocol or ()), *context.args]}, summaries.evaluated)


@app.command()
def diagnose(
    context: typer.Context,
    model: Model,
    data: Data,
    policy: Annotated[str | None, _option("POLICY", "Makes the views. Default: the run's own, else standard.")] = None,
    sample: Annotated[int | None, _option("N", "Images to look at. Default: 2,000 at 32 px, down to 300.")] = None,
    views: Annotated[int | None, _option("N", "Views of each image, itself included. Default: 8.")] = None,
    seed: Seed = None,
    heads: Heads = None,
    size: Size = None,
    report: Annotated[str | None, _option("FILE.html", "Write a page with the findings and pictures.")] = None,
    labels: Labels = None,
    target: Target = None,
    strict: Strict = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Show what an encoder kept and what it is blind to. Labels are optional."""
    run("diagnose", context.params, summaries.diagnosed)


@app.command()
def compare(
    context: typer.Context,
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Two or more finished run folders.")],
    out: Annotated[str | None, _option("FILE.html", "Default: compare.html.")] = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Put several runs on one page."""
    run("compare", context.params, summaries.compared)


@app.command()
def embed(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, _option("FILE", "A .npz or .csv file.")],
    heads: Heads = None,
    size: Size = None,
    labels: Labels = None,
    target: Target = None,
    strict: Strict = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Write each image's embedding to a file."""
    run("embed", context.params, summaries.embedded)
