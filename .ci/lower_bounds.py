"""Print a pip constraint that holds each of augwise's dependencies at the oldest version that it allows."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = list(project["dependencies"])
for extra, own in project["optional-dependencies"].items():
    if extra not in ("dev", "benchmarks"):
        requirements += own
for requirement in requirements:
    if ">=" in requirement:
        print(requirement.replace(">=", "=="))
