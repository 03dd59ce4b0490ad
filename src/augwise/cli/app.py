"""The program, and its commands in the order that `--help` lists them."""

from importlib import import_module
from typing import Annotated

import typer
from typer import Option

from augwise._version import __version__

_COMMANDS = (
    *("demo", "inspect", "adapt", "explore", "suggest", "label", "predict", "export", "embed"),
    *("advise", "preview", "train", "evaluate", "diagnose", "compare", "reproduce", "cache"),
)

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


for _name in _COMMANDS:
    # An option takes one value, so in `evaluate --protocol knn linear` the second name is an extra argument.
    app.command(context_settings={"allow_extra_args": _name == "evaluate"})(
        getattr(import_module(f"augwise.cli.commands.{_name}"), _name)
    )
