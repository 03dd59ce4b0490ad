"""Write the tables of docs/results.md: python benchmarks/results_page.py [reproduced/cpu benchmarks/results/long]

Given folders of `augwise reproduce`, it first takes the result files and the pictures from there. A later folder's
replace an earlier one's.
"""

import re
import shutil
import sys
from pathlib import Path

from augwise.experiments.page import claim_table, score_tables, tally
from augwise.experiments.reproduce import EXPERIMENTS
from augwise.experiments.results import Reproduction
from augwise.report.tables import Cell, Table
from augwise.storage.files import read_model

RESULTS = Path(__file__).parent / "results" / "papers"
PAGE = Path(__file__).parents[1] / "docs" / "results.md"
HEADLINES_MARK = "<!-- benchmarks/results_page.py writes the next table. -->"
MARK = "<!-- benchmarks/results_page.py writes all that follows. -->"
PICTURES = {
    "richness": ("richness-maps.png", "SimCLR's features of CIFAR-10 test images, before tiny's last layer, by t-SNE."),
    "looc-transfer": (
        "looc-transfer-retrieval.png",
        "Retrieval on EuroSAT (Helber et al. 2019, MIT licence; contains Copernicus Sentinel data).",
    ),
}
FIGURE = "arcl-length.png"
# The claim in brief, what the paper found in points, the experiment, and how the experiment words the claim.
HEADLINES = [
    ("Richer augmentation is better", "+27.0", "richness", "SimCLR on CIFAR-10: more ops"),
    ("Stronger jitter is better", "+8.5", "strength", "SimCLR on CIFAR-10: stronger"),
    ("The error follows concentration", "a plot", "concentration", "Over the ten pairs, the error"),
    ("ArCL beats SimCLR on shifted images", "+2.5", "arcl-length", "On shifted images, ArCL beats SimCLR"),
    ("ArCL beats SimCLR on clean images", "+2.2", "arcl-length", "On clean images"),
    (
        "ArCL beats AAL, which only has more views",
        "+1.1, on other data",
        "arcl-length",
        "Added: on shifted images, ArCL beats AAL",
    ),
    ("ArCL beats SimCLR given as much time", "", "arcl-length", "Added: on shifted images, ArCL beats SimCLR"),
    ("ArCL beats SimCLR on a plain network", "", "arcl-controls", "Added: on a plain network"),
    (
        "LooC keeps the rotation that views erase",
        "+21.9",
        "looc-rotation",
        "LooC tells rotations better than MoCo with",
    ),
    ("LooC's colour head transfers better", "+5.0", "looc-transfer", "On EuroSAT, the colour head"),
    ("LooC's rotation head transfers better", "+3.8", "looc-transfer", "On EuroSAT, the rotation head"),
    ("LooC's gain outlasts fine-tuning", "", "looc-transfer", "Added: fine-tuned"),
    ("LooC++ beats MoCo as wide, on its own data", "", "looc-transfer", "Added: on CIFAR-10"),
    ("Training DINOv2 further helps on changed images", "", "adapt-methods", "Added: on changed images, SimCLR"),
    ("ArCL does that better than SimCLR", "", "adapt-methods", "Added: on changed images, ArCL beats SimCLR"),
    ("With labels, the worse of two views beats their mean", "", "finetune-views", "Added: at made-up laboratories"),
]


def headlines(results):
    rows = {}
    for text, published, name, start in HEADLINES:
        (claim,) = (claim for claim in results[name].claims if claim.claim.startswith(start))
        ours = claim.evidence.partition(", where")[0].rpartition(": ")[2]
        verdict = claim_table(results[name]).rows[claim.claim][0]
        rows[f"[{text}](#{name})"] = [Cell(published), Cell(ours), verdict]
    return Table(["Claim", "Published", "Ours", "Verdict"], rows)


def verdicts(result):
    failed = [f"*{claim.claim}*" for claim in result.claims if claim.verdict == "does not hold"]
    return tally(result) + f" Not holding: {'; '.join(failed)}." * bool(failed)


def markdown(table):
    def text(cell):
        shown = f"**{cell.text}**" if cell.tone in ("gain", "loss") else cell.text
        return f"{shown} ({cell.detail})" if cell.detail else shown

    rows = [table.header, ["---"] * len(table.header), *([name, *map(text, row)] for name, row in table.rows.items())]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page():
    files = {name: RESULTS / f"{name}.json" for name in EXPERIMENTS}
    results = {name: read_model(file, "reproduction", Reproduction) for name, file in files.items() if file.exists()}
    title, rest = PAGE.read_text().split(MARK)[0].split(HEADLINES_MARK)
    parts = [title + HEADLINES_MARK, markdown(headlines(results)), rest.strip().split("\n\n", 1)[1], MARK]
    said = set()

    def unsaid(text):
        sentences = [each for each in re.split(r"(?<=[a-z0-9)]\.) (?=[A-Z]|tiny|kNN)", text) if each not in said]
        said.update(sentences)
        return " ".join(sentences)

    for name, result in results.items():
        tables = score_tables(result)
        length, _, rest = result.recipe.partition(". ")
        parts += [f"## {name}", f"{result.source}. {length}. {unsaid(rest)}".strip(), *map(markdown, tables)]
        parts += [*filter(None, (unsaid(table.note) for table in tables)), verdicts(result)]
        if name in PICTURES:
            parts.append("![{1}]({0})\n\n*{1}*".format(*PICTURES[name]))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        RESULTS.mkdir(exist_ok=True)
        places = {f"{name}.json": RESULTS for name in EXPERIMENTS}
        places |= dict.fromkeys([FIGURE, *(picture for picture, _ in PICTURES.values())], PAGE.parent)
        for name, place in places.items():
            if (folder / name).exists():
                shutil.copyfile(folder / name, place / name)
    PAGE.write_text(page())
