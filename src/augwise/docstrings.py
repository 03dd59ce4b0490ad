"""The parameters that the verbs share, described once."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

Verb = TypeVar("Verb", bound=Callable[..., Any])

_SHARED = {
    "model": (
        "str, path or nn.Module",
        "A run or an export, `hf:OWNER/NAME`, `timm:NAME`, a folder saved by transformers or timm, or any module\n"
        "    from floats 0..1 [N,C,H,W] to features.",
    ),
    "data": ("str, path, array or data set", "A folder or an archive of images, a .npz file, or images in memory."),
    "labels": (
        "str, path or a list of them, optional",
        'Tables of paths and labels, or "none" to ignore the labels of `data`.',
    ),
    "target": ("str, optional", "The main label column, if there are several. By default it is the first."),
    "group": (
        "str, optional",
        "The column of the patient, slide or scene, which no split or fold divides. By default a column such as\n"
        '    `patient_id` is used if its values repeat, and "none" uses none.',
    ),
    "strict": ("bool", "Refuse unreadable files instead of skipping them."),
    "read": (
        "str or dict, optional",
        'Settles what the files leave open, as in "task=multilabel" or {"pages": "max"}.',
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
    """Complete a docstring's `Parameters` with the shared ones that it leaves out, in the signature's order."""
    text = inspect.cleandoc(verb.__doc__ or "")
    if "Parameters\n" not in text:
        text = text.replace("Returns\n", "Parameters\n----------\n\n\nReturns\n", 1)
    if section := _PARAMETERS.search(text):
        shared = {name: f"{name} : {kind}\n    {meaning}" for name, (kind, meaning) in _SHARED.items()}
        own = {entry.partition(" ")[0]: entry.rstrip() for entry in re.split(r"\n(?=\w)", section[0])}
        entries = ((shared | own).get(name) for name in inspect.signature(verb).parameters)
        verb.__doc__ = text[: section.start()] + "\n".join(filter(None, entries)) + text[section.end() :]
    return verb
