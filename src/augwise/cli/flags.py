"""A command's arguments and flags, made from its verb's signature and docstring.

Those are read from the source and not imported, so that `--help` and a mistyped flag do not wait for torch.
"""

from __future__ import annotations

import ast
import inspect
import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Annotated, Any

from typer import Argument, Option, echo

import augwise
from augwise.docstrings import completed, parameter_entries
from augwise.errors import InputError

# Unless the signature makes them keywords, these are given by position.
_ARGUMENTS = {"model": "MODEL", "data": "DATA", "runs": "MODEL...", "experiment": "EXPERIMENT"}
_SCALARS: dict[str, type] = {"bool": bool, "int": int, "float": float}
# What a value is called in the help: by its flag's name, or else by the start of its type in the docstring.
_OWN_METAVARS = {
    "labels": "FILE",
    "fit": "PATH",
    "target": "COLUMN",
    "group": "COLUMN",
    "read": "KEY=VALUE",
    "threshold": "CLASS=P",
    "size": "PX",
}
_METAVARS = {
    "int or list": "N,...",
    "int": "N",
    "float": "X",
    "str or path": "PATH",
    "str, path or nn.Module": "MODEL",
    "str, path, array": "DATA",
}
_INPUTS = ("COLUMN", "FILE", "PATH", "MODEL", "DATA")  # whoever gives two of these may well mean both


@dataclass(frozen=True)
class Flag:
    name: str  # of the verb's parameter
    kind: str  # its type, in the docstring's words
    help: str
    type: type = str
    required: bool = False
    positional: bool = False

    @property
    def spelling(self) -> str:
        return "--" + self.name.rstrip("_").replace("_", "-")

    @property
    def metavar(self) -> str:
        if self.name in _OWN_METAVARS:
            return _OWN_METAVARS[self.name]
        if self.kind.startswith("{"):
            return "|".join(re.findall(r'"([^"]+)"', self.kind))
        return next((shown for kind, shown in _METAVARS.items() if self.kind.startswith(kind)), self.name.upper())

    def for_typer(self) -> inspect.Parameter:
        annotation: Any
        default: Any = ... if self.required else None
        if self.positional:
            shown = _ARGUMENTS[self.name]
            annotation = Annotated[
                list[str] if shown.endswith("...") else str | None, Argument(metavar=shown, help=self.help)
            ]
        elif self.type is bool:
            annotation, default = Annotated[bool, Option(self.spelling, help=self.help)], False
        else:
            # Every value is collected, since Click would silently keep only the last.
            option = Option(self.spelling, metavar=self.metavar, help=self.help, show_default=False)
            annotation = Annotated[list[self.type] | None, option]  # type: ignore[name-defined]
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)

    def value_of(self, parsed: Any) -> Any:
        """None if it was not given."""
        if self.positional:
            return parsed
        if not parsed or self.type is bool:
            return parsed or None
        values = list(dict.fromkeys(parsed))
        if len(values) == 1:
            return values[0]
        if re.search("list|dict", self.kind):
            return list(parsed)
        repeated = f"{self.spelling} is given as {' and as '.join(map(str, values))}"
        if self.metavar in _INPUTS and self.name not in ("out", "report"):
            raise InputError(f"{repeated}, and takes only one. Give it once.")
        echo(f"Note: {repeated}. The last one counts.", err=True)  # scripts override their own settings so
        return parsed[-1]


@dataclass(frozen=True)
class Verb:
    name: str
    description: str
    flags: list[Flag]

    @classmethod
    def read(cls, name: str) -> Verb:
        source = (files(augwise) / f"{augwise._home_of(name).replace('.', '/')}.py").read_text("utf-8")
        function = next(node for node in ast.parse(source).body if getattr(node, "name", None) == name)
        assert isinstance(function, ast.FunctionDef)
        signature = function.args
        parameters = [*signature.args, *signature.kwonlyargs]
        required = [None] * (len(signature.args) - len(signature.defaults))
        defaults = [*required, *signature.defaults, *signature.kw_defaults]
        names = [each.arg for each in parameters]
        positional = [each.arg for each in signature.args if each.arg in _ARGUMENTS]
        docstring = completed(ast.get_docstring(function) or "", names)
        entries = parameter_entries(docstring)

        def in_shell_words(text: str) -> str:
            shown = {each: Flag(each, "", "").spelling for each in names} | {each: each.upper() for each in positional}
            return re.sub(r"`([^`]+)`", lambda found: shown.get(found[1], found[1]), text)

        flags = []
        for parameter, default in zip(parameters, defaults, strict=True):
            kind, meaning = entries[parameter.arg]
            assert parameter.annotation is not None
            scalar = _SCALARS.get(ast.unparse(parameter.annotation).removesuffix(" | None"), str)
            meaning = " ".join(in_shell_words(meaning).split()) + _default_sentence(default)
            if not kind.startswith("callable"):
                flags.append(Flag(parameter.arg, kind, meaning, scalar, default is None, parameter.arg in positional))
        return cls(name, in_shell_words(docstring.partition("\n\nParameters\n")[0]), flags)


def _default_sentence(default: ast.expr | None) -> str:
    value = default and ast.literal_eval(default)
    if not value:
        return ""
    return f" Default: {','.join(map(str, value)) if isinstance(value, tuple) else value}."
