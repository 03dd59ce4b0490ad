import typer

from augwise.cli.flags import AsJson, Data, Device, Group, Labels, Model, Quiet, Strict, Target
from augwise.cli.running import run


def label(
    context: typer.Context,
    model: Model,
    data: Data,
    labels: Labels = None,
    target: Target = None,
    group: Group = None,
    strict: Strict = False,
    device: Device = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Label images in your browser, on a page that learns as you go."""
    run("label", context.params, lambda result: [f"Wrote {result.out}"])
