"""The program, and its commands in the order that `--help` lists them."""

from importlib import import_module
from typing import Annotated

import typer
from typer import Option

from augwise._version import __version__

_COMMANDS = (
    *("demo", "inspect", "adapt", "explore", "suggest", "label", "predict", "anomalies", "export", "embed"),
    *("advise", "preview", "train", "evaluate", "diagnose", "compare", "reproduce", "cache"),
)

_HELP = """From a folder of unlabelled images to a classifier that you can ship.

The usual path is adapt, label, predict and export. To see it on generated images, offline: augwise demo"""

app = typer.Typer(
    help=_HELP,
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


def _add_command(name: str) -> None:
    command = getattr(import_module(f"augwise.cli.commands.{name}"), name)
    first_sentence = command.__doc__.splitlines()[0]  # given whole, or the list of commands would cut it short
    # An option takes one value, so in `evaluate --protocol knn linear` the second name is an extra argument.
    app.command(short_help=first_sentence, context_settings={"allow_extra_args": name == "evaluate"})(command)


for _name in _COMMANDS:
    _add_command(_name)
