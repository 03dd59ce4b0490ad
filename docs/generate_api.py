"""Write the API reference from the docstrings: make docs"""

import inspect
import re
from pathlib import Path

import augwise

PAGE = Path(__file__).with_name("api.md")
HEADER = """# API reference

This page is generated from the docstrings by `make docs`. The examples take for granted `import augwise`, `numpy as np`
and `torch`, a folder `images/` and a run `runs/first`. [Python](python.md) is the short guide.
"""


def public():
    for module in (augwise, augwise.losses, augwise.theory):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value
    yield from ((f"augwise.Policy.{name}", getattr(augwise.Policy, name)) for name in ("parse", "views"))


def signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return f"`{name}{plain}`"


def section(title, body):
    if title == "Examples":
        return f"```pycon\n{body}\n```"
    items = []
    for entry in re.split(r"\n(?=\S)", body):
        head, _, meaning = entry.partition("\n")
        name, _, kind = head.partition(" : ")
        items.append(f"- `{name}`{f' ({kind})' if kind else ''}: {' '.join(meaning.split())}")
    return f"**{title}**\n\n" + "\n".join(items)


def page():
    blocks = [HEADER.strip()]
    for name, value in public():
        summary, *sections = re.split(r"\n\n(\w+)\n-+\n", inspect.getdoc(value))
        blocks += [f"## {name}", *([] if inspect.isclass(value) else [signature(name, value)]), summary]
        blocks += map(section, sections[::2], sections[1::2])
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
