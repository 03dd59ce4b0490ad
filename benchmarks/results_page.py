"""Write the tables of docs/results.md: python benchmarks/results_page.py [reproduced/cpu]

Given a folder of `augwise reproduce`, it first takes the result files and the pictures from there.
"""

import re
import shutil
import sys
from pathlib import Path

from augwise.experiments.index import EXPERIMENTS
from augwise.experiments.results import Reproduction
from augwise.experiments.tables import claim_table, score_tables
from augwise.storage.files import read_model

RESULTS = Path(__file__).parent / "results" / "papers"
PAGE = Path(__file__).parents[1] / "docs" / "results.md"
MARK = "<!-- benchmarks/results_page.py writes all that follows. -->"
PICTURES = {
    "richness": ("richness-maps.png", "SimCLR's features of CIFAR-10 test images, before tiny's last layer, by t-SNE."),
    "looc-transfer": (
        "looc-transfer-retrieval.png",
        "Retrieval on EuroSAT (Helber et al. 2019, MIT licence; contains Copernicus Sentinel data).",
    ),
}


def markdown(table):
    def text(cell):
        shown = f"**{cell.text}**" if cell.tone in ("gain", "loss") else cell.text
        return f"{shown} ({cell.detail})" if cell.detail else shown

    rows = [table.header, ["---"] * len(table.header), *([name, *map(text, row)] for name, row in table.rows.items())]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page():
    results = {name: read_model(RESULTS / f"{name}.json", "reproduction", Reproduction) for name in EXPERIMENTS}
    parts = [PAGE.read_text().split(MARK)[0] + MARK]
    said = set()

    def unsaid(text):
        sentences = [each for each in re.split(r"(?<=[a-z0-9)]\.) (?=[A-Z]|tiny|kNN)", text) if each not in said]
        said.update(sentences)
        return " ".join(sentences)

    for name, result in results.items():
        tables = score_tables(result)
        length, _, rest = result.recipe.partition(". ")
        parts += [f"## {name}", f"{result.source}. {length}. {unsaid(rest)}".strip(), *map(markdown, tables)]
        parts += [*filter(None, (unsaid(table.note) for table in tables)), markdown(claim_table(result))]
        if name in PICTURES:
            parts.append("![{1}]({0})\n\n*{1}*".format(*PICTURES[name]))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        RESULTS.mkdir(exist_ok=True)
        for name in EXPERIMENTS:
            shutil.copyfile(folder / f"{name}.json", RESULTS / f"{name}.json")
        for picture, _ in PICTURES.values():
            shutil.copyfile(folder / picture, PAGE.with_name(picture))
    PAGE.write_text(page())
