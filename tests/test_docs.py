"""The manual's commands, links and presets are those of the code."""

import re
import shlex
from pathlib import Path

import pytest
from support import cli

from augwise.views.ops import OPS
from augwise.views.presets import PRESETS

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page, monkeypatch):
    calls = []
    for module in ("commands", "train"):
        monkeypatch.setattr(f"augwise.cli.{module}.run", lambda verb, *_: calls.append(verb))
    shell = "".join(re.findall(r"(?s)```sh\n(.*?)```", page.read_text()))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"(?m)^(?:torchrun .*)?augwise (.*)", shell)]
    for words in commands:
        assert cli(*words).exit_code == 0, words
    assert calls == [words[0] for words in commands]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_every_op_and_preset_is_described():
    page = (ROOT / "docs/policies.md").read_text()
    assert not [name for name in (*OPS, *PRESETS) if f"`{name}`" not in page]
