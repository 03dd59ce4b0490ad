"""Call a verb with the parsed options, and turn its outcome into output and an exit status."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import Any

import typer

import augwise

# Exit statuses.
_FAILED = 1
_USERS_MISTAKE = 2
_INTERRUPTED = 130


def run(verb: str, parameters: Mapping[str, Any], summarise: Callable[[Any], list[str]]) -> Any:
    # What the user left out stays out, so that the verb's defaults and a config file apply.
    given = {name: value for name, value in parameters.items() if value is not False and value not in (None, (), [])}
    as_json = given.pop("as_json", False)
    in_job = "devices" in parameters and "RANK" in os.environ  # under torchrun
    speaks = not in_job or os.environ["RANK"] == "0"
    if in_job and verb != "train":  # which joins the job unasked
        given["devices"] = int(os.environ.get("WORLD_SIZE", "1"))
    if speaks and "quiet" in parameters and not parameters["quiet"] and "torch" not in sys.modules:
        typer.echo(f"Starting augwise {verb}.", err=True)  # the imports that follow take seconds
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the result alone
            result = getattr(augwise, verb)(**given)
    except augwise.AugwiseError as error:
        typer.secho(f"Error: {error}", fg="red", err=True)
        raise typer.Exit(_USERS_MISTAKE if isinstance(error, augwise.InputError) else _FAILED) from None
    except KeyboardInterrupt:
        raise typer.Exit(_INTERRUPTED) from None
    if speaks:
        typer.echo(json.dumps(result.to_dict()) if as_json else "\n".join(summarise(result)))
    return result
