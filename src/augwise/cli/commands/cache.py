from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from augwise.cli.flags import (
    AsJson,
)
from augwise.cli.running import run

if TYPE_CHECKING:
    from augwise.api.cache import CacheResult


def cache(
    context: typer.Context,
    clear: Annotated[bool, Option("--clear", help="Delete them. They are made again when needed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show where decoded images are cached, and how large they are."""
    run("cache", context.params, summary)


def summary(result: "CacheResult") -> list[str]:
    from augwise.progress import amount

    lines = [f"{amount(entry.bytes):>9}  {entry.source}, at up to {entry.side} px" for entry in result.entries]
    lines += [f"Freed {amount(result.freed)}."] * bool(result.freed)
    advice = " To delete them: augwise cache --clear" * bool(result.entries)
    return [*lines, f"{amount(result.bytes)} of decoded images in {result.folder}.{advice}"]
