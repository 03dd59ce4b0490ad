"""Read a policy's ops from text or from a TOML file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from augwise.errors import InputError, unknown, validated
from augwise.storage.files import read_toml
from augwise.views.ops import OPS, Op
from augwise.views.presets import PRESETS

_TERM = re.compile(r"\s*([\w-]+)\s*(?:\(([^()]*)\))?\s*(\+(?=\s*\S)|$)")
_EXAMPLE = "crop(scale=0.2)+flip+jitter(strength=0.5,p=0.8)"


def parse_text(text: str) -> list[Op]:
    """Ops and presets joined by `+`. An op that is spelt out replaces a preset's."""
    from_presets: dict[str, Op] = {}
    spelt_out: dict[str, Op] = {}
    position = 0
    while position < len(text):
        term = _TERM.match(text, position)
        if term is None:
            raise InputError(f"Cannot read the policy at '{text[position:]}'. Write it like {_EXAMPLE}.")
        position = term.end()
        name, settings = term[1].lower(), _settings(term[1], term[2] or "")
        if name in PRESETS:
            if settings:
                raise InputError(f"The preset '{name}' has no parameters. Add an op, as in {name}+blur(p=1).")
            from_presets |= {op.name: op for op in parse_text(PRESETS[name])}
        elif name not in OPS:
            raise unknown("op or preset", name, [*OPS, *PRESETS])
        elif name in spelt_out:
            raise InputError(f"The policy names '{name}' twice. Each op applies once: keep one of them.")
        else:
            spelt_out[name] = _build(name, settings)
    return list((from_presets | spelt_out).values())


def parse_file(path: Path) -> list[Op]:
    """One table per op, beside an optional `version`."""
    tables = read_toml(path, "policy")
    for name, settings in tables.items():
        if name not in OPS:
            raise unknown(f"op in {path}:", name, OPS)
        if not isinstance(settings, dict):
            raise InputError(f"In {path}, '{name}' must be a table. Write [{name}] above its parameters.")
    return [_build(name, settings) for name, settings in tables.items()]


def _build(name: str, settings: Mapping[str, object]) -> Op:
    return validated(OPS[name], settings, f"{name} parameter")


def _settings(op: str, text: str) -> dict[str, str]:
    settings: dict[str, str] = {}
    for item in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or key in settings:
            raise InputError(f"In {op}({text}), give each parameter once, as name=value: {_EXAMPLE}.")
        settings[key] = value
    return settings
