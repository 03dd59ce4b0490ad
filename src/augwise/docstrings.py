"""The parameters that the verbs share, described once. The command line's help is made from the same words."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Verb = TypeVar("Verb", bound=Callable[..., Any])

_SHARED = {
    "model": (
        "str, path or nn.Module",
        "A run or an export, `hf:OWNER/NAME`, `timm:NAME`, or a folder saved by transformers or timm. In Python it\n"
        "    may be any module from floats 0..1 [N,C,H,W] to features.",
    ),
    "data": (
        "str, path, array or data set",
        "A folder or an archive of images, a scene, a .parquet or .npz file, or a name such as cifar10. In Python it\n"
        "    may be images in memory.",
    ),
    "labels": (
        "str, path or a list of them, optional",
        'Tables of paths and labels, or "none" to ignore the labels of `data`.',
    ),
    "target": ("str, optional", "The main label column, if there are several. By default it is the first."),
    "task": (
        '{"classes", "findings", "number", "grade"}',
        "What the labels are. Unless it is given, that follows from them, and whole numbers stay classes. Grades in\n"
        '    words may need their order, as in "grade=none,mild,severe".',
    ),
    "group": (
        "str, optional",
        "The column of the patient, slide or scene, which no split or fold divides. By default a column such as\n"
        '    `patient_id` is used if its values repeat. "folder" or "prefix" takes it from the paths, and "none" none.',
    ),
    "strict": ("bool", "Refuse unreadable files instead of skipping them."),
    "read": (
        "str, list of str or dict, optional",
        'Settles what the files leave open, as in "task=multilabel" or "pages=max".',
    ),
    "ignore": (
        "str, path or a list of them, optional",
        'A part of every image to ignore: a box "LEFT,TOP,RIGHT,BOTTOM" in pixels or in shares of the image, or a\n'
        "    mask that is white there. It is saved with what is fitted, and is inside its export.",
    ),
    "heads": ("str or list of str, optional", 'For looc++, the spaces to use beside space 0, or "none".'),
    "size": ("int, optional", "The image size in pixels. By default it is the model's own."),
    "frame": (
        '{"whole", "center", "close-up"}, optional',
        "Show the model the whole image, its central square, or a small thing that it finds in a large image. By\n"
        "    default a stored encoder keeps its own choice, and any other model sees the whole image. Only `adapt`\n"
        "    and `predict` learn a close-up, and they choose it unasked where it helps.",
    ),
    "device": ("str, optional", "cpu, cuda, cuda:N or mps. By default it is the fastest there is."),
    "devices": (
        "int",
        "The number of processes to start on this machine, one for each GPU. They share the embedding. Under\n"
        "    torchrun, any number above 1 shares it among the job's processes, which must then all make this call.",
    ),
    "precision": (
        '{"float32", "bfloat16", "float16"}, optional',
        "Of the network's arithmetic. By default it is float32, or on a GPU float16 if a trial finds that harmless.\n"
        "    A classifier takes embeddings of any precision.",
    ),
    "seed": ("int", "Decides every random choice."),
    "overwrite": ("bool", "Replace an output that exists. An input is never replaced."),
    "quiet": ("bool", "Show no progress. The result still has the notices."),
}
_PARAMETERS = re.compile(r"(?s)(?<=Parameters\n----------\n).*?(?=\n\n\w+\n-+\n|\Z)")


def documented(verb: Verb) -> Verb:
    verb.__doc__ = completed(inspect.cleandoc(verb.__doc__ or ""), inspect.signature(verb).parameters)
    return verb


def completed(docstring: str, names: Iterable[str]) -> str:
    """With the shared parameters that its `Parameters` leave out, in the order of the `names`."""
    if "Parameters\n" not in docstring:
        docstring = docstring.replace("Returns\n", "Parameters\n----------\n\n\nReturns\n", 1)
    entries = _SHARED | parameter_entries(docstring)
    section = "\n".join(f"{name} : {entries[name][0]}\n    {entries[name][1]}" for name in names if name in entries)
    return _PARAMETERS.sub(lambda _: section, docstring, count=1)


def parameter_entries(docstring: str) -> dict[str, tuple[str, str]]:
    """By parameter, its type and its meaning."""
    section = _PARAMETERS.search(docstring)
    entries = re.findall(r"(?m)^(\w+) : (.*)((?:\n .*)+)", section[0] if section else "")
    return {name: (kind, meaning.strip()) for name, kind, meaning in entries}
