"""What a release made public stays: its names, parameters and their defaults, flags, and JSON keys.

`released.json` is `interface()` of the last release, without the JSON keys that its manual does not show.
"""

import inspect
import json
import typing
from pathlib import Path

import pytest
import typer

import augwise
from augwise.cli import app

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return {
        "positional": [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD],
        "defaults": {
            each.name: "required" if each.default is each.empty else repr(each.default)
            for each in found
            if each.kind is not each.VAR_KEYWORD
        },
    }


def json_keys(schema, definitions, prefix=""):
    """Dotted paths. `*` stands for any key of a mapping, or any item of a list."""
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    keys = {key for choice in schema.get("anyOf", ()) for key in json_keys(choice, definitions, prefix)}
    for name, inner in schema.get("properties", {}).items():
        keys |= {prefix + name, *json_keys(inner, definitions, f"{prefix}{name}.")}
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            keys |= json_keys(inner, definitions, f"{prefix}*.")
    return keys


def interface():
    modules = (augwise, augwise.losses, augwise.theory)
    named = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    named |= {f"augwise.Policy.{name}": getattr(augwise.Policy, name) for name in ("parse", "views")}
    named |= {f"augwise.Encoder.{name}": getattr(augwise.Encoder, name) for name in ("forward", "variant")}
    commands = typer.main.get_command(app).commands
    results = {verb: typing.get_type_hints(getattr(augwise, verb))["return"] for verb in commands}
    schemas = {verb: result.model_json_schema(mode="serialization") for verb, result in results.items()}
    return {
        "names": sorted(named),
        "functions": {name: parameters(value) for name, value in named.items() if inspect.isroutine(value)},
        "flags": {verb: [flag for each in command.params for flag in each.opts] for verb, command in commands.items()},
        "json": {verb: sorted(json_keys(schema, schema.get("$defs", {}))) for verb, schema in schemas.items()},
    }


@pytest.fixture(scope="module")
def now():
    return interface()


def test_every_name_is_still_there(now):
    assert set(RELEASED["names"]) <= set(now["names"])


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_released_call_still_binds_and_means_the_same(name, now):
    before, after = RELEASED["functions"][name], now["functions"][name]
    assert after["positional"][: len(before["positional"])] == before["positional"]
    for parameter, default in before["defaults"].items():
        assert parameter in after["defaults"]
        assert default in ("required", after["defaults"][parameter])  # a required one may gain a default
    assert not [
        key for key, default in after["defaults"].items() if default == "required" != before["defaults"].get(key)
    ]


@pytest.mark.parametrize("kind", ["flags", "json"])
@pytest.mark.parametrize("verb", RELEASED["flags"])
def test_a_command_keeps_its_flags_and_json_keys(verb, kind, now):
    assert not set(RELEASED[kind][verb]) - set(now[kind][verb])
