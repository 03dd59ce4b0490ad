"""The program: each command calls its verb, and turns the outcome into output and an exit status."""

import gc
import inspect
import json
import logging
import os
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

import augwise
from augwise.cli import summaries
from augwise.cli.flags import Flag, Verb

# In the order of `--help`.
COMMANDS = (
    *("demo", "inspect", "adapt", "explore", "suggest", "label", "predict", "finetune", "anomalies", "segment"),
    *("export", "embed", "advise", "preview", "train", "evaluate", "diagnose", "compare", "reproduce", "cache"),
)
_CHECK_FOR_DRIFT = ("predict", "anomalies", "segment")

# Exit statuses.
_FAILED = 1
_USERS_MISTAKE = 2
_DRIFT = 3
_INTERRUPTED = 130

_JSON = Flag("json", "bool", "Print the result as one JSON object.", bool)
_FAIL_ON_DRIFT = Flag("fail_on_drift", "bool", "Exit with status 3 if the images differ from those fitted on.", bool)

_HELP = """From a folder of unlabelled images to a classifier that you can ship.

The usual path is adapt, label, predict, finetune and export. To see it on generated images, offline: augwise demo"""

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
        typer.echo(f"augwise {augwise.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _add_command(verb: Verb) -> None:
    def command(context: typer.Context, **parsed: Any) -> None:
        if context.args:
            parsed["protocol"] = [*(parsed["protocol"] or ()), *context.args]
        try:
            _run(verb, parsed)
        except augwise.AugwiseError as error:
            typer.secho(f"Error: {error}", fg="red", err=True)
            raise typer.Exit(_USERS_MISTAKE if isinstance(error, augwise.InputError) else _FAILED) from None
        except KeyboardInterrupt:
            raise typer.Exit(_INTERRUPTED) from None

    flags = [*verb.flags, *[_FAIL_ON_DRIFT] * (verb.name in _CHECK_FOR_DRIFT), _JSON]
    parameters = [inspect.signature(command).parameters["context"], *(flag.for_typer() for flag in flags)]
    # Typer reads a command's flags from these two.
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    app.command(
        verb.name,
        help=verb.description,
        short_help=verb.description.splitlines()[0],  # given whole, or the list of commands would cut it short
        # A flag takes one value, so in `evaluate --protocol knn linear` the second name is an extra argument.
        context_settings={"allow_extra_args": verb.name == "evaluate"},
    )(command)


def _run(verb: Verb, parsed: dict[str, Any]) -> None:
    # What the user left out stays out, so that the verb's defaults and a config file apply.
    values = {flag.name: flag.value_of(parsed[flag.name]) for flag in verb.flags}
    given = {name: value for name, value in values.items() if value is not None}
    in_job = "devices" in values and "RANK" in os.environ  # under torchrun
    speaks = not in_job or os.environ["RANK"] == "0"
    if in_job and verb.name != "train":  # which joins the job unasked
        given["devices"] = int(os.environ.get("WORLD_SIZE", "1"))
    if speaks and "quiet" in values and not values["quiet"] and "torch" not in sys.modules:
        typer.echo(f"Starting augwise {verb.name}.", err=True)  # the imports that follow take seconds
    if verb.name == "label" and not parsed["json"] and not sys.stdout.isatty():
        _print_the_address_first()

    with redirect_stdout(sys.stderr):  # standard output is for the result alone
        result = _imported(verb.name)(**given)
    if speaks:
        if values.get("quiet") and not parsed["json"]:  # they came with the progress, which was not shown
            for notice in result.notices:
                typer.echo(f"Note: {notice}")
        summary = getattr(summaries, verb.name)
        typer.echo(json.dumps(result.to_dict()) if parsed["json"] else "\n".join(summary(result)))
    if parsed.get("fail_on_drift") and result.drift and result.drift.detected:
        raise typer.Exit(_DRIFT)


def _imported(verb: str) -> Any:
    """torch makes a million objects that last, and the garbage collector would go through them again and again."""
    if "torch" in sys.modules:
        return getattr(augwise, verb)
    gc.disable()
    try:
        return getattr(augwise, verb)
    finally:
        gc.freeze()
        gc.enable()


def _print_the_address_first() -> None:
    """For a script that reads the output."""
    address = logging.getLogger("augwise.address")
    address.handlers = [logging.StreamHandler(sys.stdout)]
    address.propagate = False
    address.setLevel(logging.INFO)


for _name in COMMANDS:
    _add_command(Verb.read(_name))
