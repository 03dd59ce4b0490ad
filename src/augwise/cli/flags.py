"""The arguments and flags that several commands share. Each is declared once, here."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Argument, Option

Command = Callable[..., None]
Flags = dict[str, tuple[Any, Any]]  # by the name of its parameter, each flag's annotation and default


def option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, show_default=False)


def with_flags(*groups: Flags) -> Callable[[Command], Command]:
    """Give a command these shared flags after its own. It finds their values in `context.params`."""
    shared = {name: flag for group in groups for name, flag in group.items()}

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for name, (annotation, default) in shared.items()
        ]

        @wraps(command)
        def with_shared(**values: Any) -> None:
            command(**{name: values[name] for name in own})

        # Typer reads a command's flags from these two.
        with_shared.__signature__ = inspect.Signature([*own.values(), *added])  # type: ignore[attr-defined]
        with_shared.__annotations__ = command.__annotations__ | {each.name: each.annotation for each in added}
        return with_shared

    return decorate


Data = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A folder or archive of images, a scene as a TIFF, a .parquet or .npz file, or a name like cifar10.",
    ),
]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A run or an export, hf:OWNER/NAME, timm:NAME, or a transformers folder.")
]
Labels = Annotated[
    list[str] | None, option("FILE.csv|none", "A table of paths and labels, or none to ignore labels. Repeat for more.")
]
Group = Annotated[
    str | None,
    option("COLUMN|none", "The patient, slide or scene, to keep on one side of every split. Default: found by name."),
]
Target = Annotated[str | None, option("COLUMN", "The main label column, if there are several.")]
Strict = Annotated[bool, Option("--strict", help="Refuse unreadable files instead of skipping them.")]
Read = Annotated[
    list[str] | None, option("KEY=VALUE", "Settle what the files leave open, as in task=multilabel or pages=max.")
]
Policy = Annotated[
    str | None,
    option(
        "POLICY",
        "A preset (standard, satellite, microscopy, xray, ...), a TOML file, "
        "or ops such as 'crop(scale=0.2)+flip+jitter'. Default: auto in train, which asks the advisor; else standard.",
    ),
]
Heads = Annotated[str | None, option("OP,...", "looc++: the spaces to use beside space 0, or none. Default: all.")]
Size = Annotated[int | None, option("PX", "Give the encoder images of this side. Default: its own.")]
Frame = Annotated[
    str | None,
    option(
        "whole|center|close-up",
        "Show the model the whole image, its central square, or a small thing that it finds in a large image. "
        "Default: a run's own, or whole; adapt and predict choose close-up where it helps.",
    ),
]
Teacher = Annotated[
    str | None,
    option("MODEL|none", "Where labels are few, its clusters stand in for them. Default: hf:facebook/dinov2-small."),
]
Seed = Annotated[int | None, option("N", "Default: 0.")]
Neighbours = Annotated[int | None, Option("--k", metavar="N", help="Neighbours that vote in kNN. Default: 20.")]
Device = Annotated[str | None, option("NAME", "cpu, cuda, cuda:N or mps. Default: the fastest there is.")]
Devices = Annotated[int | None, option("N", "Processes to start on this machine, one for each GPU.")]
Precision = Annotated[
    str | None,
    option("NAME", "float32, bfloat16 or float16. Default: float32, or on a GPU float16 if that does no harm."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that exists. An input is never replaced.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress and no notices.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]

# How MODEL sees an image.
ENCODING: Flags = {"heads": (Heads, None), "size": (Size, None), "frame": (Frame, None)}
LABELS: Flags = {"labels": (Labels, None)}
# How DATA is read.
READING: Flags = {"target": (Target, None), "group": (Group, None), "strict": (Strict, False), "read": (Read, None)}
SEED: Flags = {"seed": (Seed, None)}
OVERWRITE: Flags = {"overwrite": (Overwrite, False)}
DEVICE: Flags = {"device": (Device, None)}
DEVICES: Flags = {"devices": (Devices, None)}
PRECISION: Flags = {"precision": (Precision, None)}
OUTPUT: Flags = {"quiet": (Quiet, False), "as_json": (AsJson, False)}
