"""The commands and their flags. Nothing heavy is imported here, so that `--help` answers at once."""

from typing import Annotated

import typer
from typer import Argument, Option

from augwise._version import __version__
from augwise.cli import summaries
from augwise.cli.flags import (
    AsJson,
    Data,
    Device,
    Devices,
    Group,
    Heads,
    Labels,
    Model,
    Neighbours,
    Overwrite,
    Policy,
    Quiet,
    Seed,
    Size,
    Strict,
    Target,
    option,
)
from augwise.cli.running import run
from augwise.cli.train import train

app = typer.Typer(
    help="Contrastive self-supervised learning on your own images. Start with: augwise demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help is read and piped as easily, and loads in a fraction of the time
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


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
    out: Annotated[str | None, option("RUN", "The run folder. Default: a new one, runs/demo.")] = None,
    minutes: Annotated[float | None, option("M", "How long to train. Default: 1.")] = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Advise, train and diagnose on built-in generated shapes. Downloads nothing."""
    run("demo", context.params, summaries.trained)


@app.command()
def inspect(
    context: typer.Context,
    data: Data,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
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
    out: Annotated[str | None, option("FILE.png", "Default: preview.png.")] = None,
    size: Annotated[int | None, option("PX", "The side of a view. Default: the images', up to 128.")] = None,
    views: Annotated[int | None, option("N", "Views of each image. Default: 8.")] = None,
    seed: Seed = None,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Draw what a policy does to your images."""
    run("preview", context.params, summaries.previewed)


@app.command()
def advise(
    context: typer.Context,
    data: Data,
    policy: Annotated[list[str] | None, option("POLICY", "One to score. Repeat for more. Default: search.")] = None,
    size: Annotated[int | None, option("PX", "The side of the views that are judged, up to 128. Default: 24.")] = None,
    verify: Annotated[int | None, option("K", "Settle the best K by short real training.")] = None,
    seed: Seed = None,
    report: Annotated[str | None, option("FILE.html", "Write a page with the ranking and sample views.")] = None,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Say which augmentations and method suit your images, before any training."""
    run("advise", context.params, summaries.advised)


app.command()(train)


@app.command(context_settings={"allow_extra_args": True})
def evaluate(
    context: typer.Context,
    model: Model,
    data: Data,
    protocol: Annotated[
        list[str] | None,
        option(
            "NAME...",
            "knn and linear (default), centers, rotation, few_shot, shift, corruption, finetune, retrieval, or all.",
        ),
    ] = None,
    k: Neighbours = None,
    shots: Annotated[str | None, option("N,...", "few_shot: labelled images per class. Default: 5,10.")] = None,
    policy: Annotated[list[str] | None, option("POLICY", "shift: a domain of your own. Repeat for more.")] = None,
    against: Annotated[str | None, option("MODEL", "retrieval: the model to compare with.")] = None,
    finetune_steps: Annotated[int | None, option("N", "finetune: steps of 64 images. Default: 500.")] = None,
    sample: Annotated[int | None, option("N", "rotation, shift and corruption: the most images of a split.")] = None,
    heads: Heads = None,
    size: Size = None,
    report: Annotated[str | None, option("FILE.html", "Write a page with the scores and pictures.")] = None,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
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
    policy: Annotated[str | None, option("POLICY", "Makes the views. Default: the run's own, else standard.")] = None,
    sample: Annotated[int | None, option("N", "Images to look at. Default: 2,000 at 32 px, down to 300.")] = None,
    views: Annotated[int | None, option("N", "Views of each image, itself included. Default: 8.")] = None,
    seed: Seed = None,
    heads: Heads = None,
    size: Size = None,
    report: Annotated[str | None, option("FILE.html", "Write a page with the findings and pictures.")] = None,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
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
    out: Annotated[str | None, option("FILE.html", "Default: compare.html.")] = None,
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
    out: Annotated[str, option("FILE", "A .npz or .csv file.")],
    heads: Heads = None,
    size: Size = None,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Write each image's embedding to a file."""
    run("embed", context.params, summaries.embedded)


@app.command()
def predict(
    context: typer.Context,
    model: Model,
    data: Data,
    out: Annotated[str, option("FILE.csv", "The classifier and the report are written beside it.")],
    fit: Annotated[
        str | None,
        option("LABELLED", "Labelled data, a CSV of labels for DATA, or a saved classifier. Default: DATA's labels."),
    ] = None,
    suggest: Annotated[int | None, option("N", "Images to suggest for labelling. Default: 24.")] = None,
    report: Annotated[str | None, option("FILE.html", "Default: named after --out.")] = None,
    heads: Heads = None,
    size: Size = None,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    overwrite: Overwrite = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Label every image from a few labels, with calibrated confidence."""
    run("predict", context.params, summaries.predicted)


@app.command()
def export(
    context: typer.Context,
    model: Model,
    out: Annotated[str, option("PATH", "A folder for timm, or a file ending in .onnx.")],
    format: Annotated[str | None, option("timm|onnx", "Default: by the name of --out.")] = None,
    heads: Heads = None,
    size: Size = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Write an encoder in a form that needs no augwise."""
    run("export", context.params, summaries.exported)


@app.command()
def reproduce(
    context: typer.Context,
    experiment: Annotated[str | None, Argument(metavar="EXPERIMENT", help="One of those of --list.")] = None,
    scale: Annotated[
        str | None, option("cpu|paper", "Short runs for a CPU (default), or the published recipe.")
    ] = None,
    list: Annotated[bool, Option("--list", help="Name the experiments.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the runs and the data needed, and do nothing.")] = False,
    data: Annotated[str | None, option("FOLDER", "Local copies, as NAME/ or NAME.npz. Default: download.")] = None,
    out: Annotated[str | None, option("FOLDER", "For the runs and the results. Default: reproduced.")] = None,
    seeds: Annotated[int | None, option("N", "Seeds where a difference is near the noise. Default: 3.")] = None,
    device: Device = None,
    devices: Devices = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Run an experiment of the three papers, and judge its claims. Run it again to go on."""
    run("reproduce", context.params, summaries.reproduced)


@app.command()
def cache(
    context: typer.Context,
    clear: Annotated[bool, Option("--clear", help="Delete them. They are made again when needed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where decoded images are cached, and how large they are."""
    run("cache", context.params, summaries.cached)
