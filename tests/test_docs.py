"""The manual's commands and snippets give right answers, and its links, ops and tables are those of the code."""

import csv
import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import timm
from support import QUICK, cli, noise_images, save_image, shrink_experiments, write_classes, write_copies

import augwise
from augwise.views.ops import OPS
from augwise.views.policy import PRESETS

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?s)```(sh|python)\n(.*?)```")
# All that is changed in a block, so that it takes seconds.
SMALLER = {
    r"(minutes[ =])\d+": r"\g<1>0.002",
    r"timm:resnet18\.a1_in1k": "timm:test_resnet --size 32",
    r"--student resnet18": "--student test_resnet --minutes 0.01",
    r"--student convnext\S+": "--student test_resnet --minutes 0.01",
    r"--protocol all": "--protocol all --finetune-steps 1 --sample 4",
    r"--devices 4": "--devices 2 --device cpu --policy flip --epochs 1",
    r"reproduce richness": "reproduce looc-rotation",
}
# .ci/run and the tests of several processes run such lines.
NOT_RUN = ("git ", "cd ", "make ", "pip ", "source ")


def write_later_images(folder):
    """New, unlabelled images of the same classes, from a foggy camera. `true_class` tells each one's."""
    for index, image in enumerate(noise_images(45, 20, 24, seed=7) // 2):
        image[..., index % 3] += 100
        save_image(folder / f"{index}.png", (0.5 * image + (70, 90, 110)).astype(np.uint8))


def true_class(path):
    return Path(path).parent.name or ("reds", "greens", "blues")[int(Path(path).stem) % 3]


def rows_of(table):
    return list(csv.DictReader(Path(table).read_text(encoding="utf-8-sig").splitlines()))


def fill_in(table):
    """As the reader is asked to."""
    rows = [row | {"label": true_class(row["path"])} for row in rows_of(table)]
    with Path(table).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(rows)


def check_predictions(words, said):
    rows = rows_of(words[words.index("--out") + 1])
    if "more-images/" in words and "--update" not in words:
        assert "Drift" in said and "Expect about" not in said
    elif "scene.tif" not in words:
        accuracy = np.mean([row["label"] == true_class(row["path"]) for row in rows])
        promised = int(re.search(r"Expect about (\d+)%", said)[1]) / 100
        assert accuracy > 0.85 and abs(promised - accuracy) < 0.15


@pytest.fixture(scope="module")
def material(tmp_path_factory):
    """What the pages take for granted: images, a table of their labels, and runs."""
    root = tmp_path_factory.mktemp("material")
    write_classes(root / "images", count=10)
    write_copies(root / "copies")
    tifffile.imwrite(root / "scene.tif", noise_images(1, 256, 320)[0])
    for number, path in enumerate(sorted((root / "images").glob("*/*.png"))):
        (root / "scans" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / "scans" / path.parent.name / f"P{number // 2}_{path.name}")
    patients = sorted({f"{path.name.partition('_')[0]},{path.parent.name}" for path in (root / "scans").glob("*/*")})
    (root / "patients.csv").write_text("\n".join(["patient,label", *patients]))
    (root / "volumes").mkdir()
    tifffile.imwrite(root / "volumes/stack.tif", noise_images(5, channels=1)[..., 0])
    for value, name in enumerate(("reds", "greens", "blues")):
        save_image(root / "masks" / name / "0.png", np.full((20, 24), value, np.uint8))
    (root / "DATA").symlink_to("images")
    write_later_images(root / "more-images")
    files = sorted(path.relative_to(root / "images") for path in (root / "images").glob("*/*.png"))
    rows = [f"{path},{path.parent},P{path.stem}" for path in files]
    (root / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    augwise.train(root / "images", root / "runs/first", **QUICK)
    augwise.train(root / "images", root / "runs/resnet", **QUICK, backbone="test_resnet", stem="standard")
    shutil.copytree(root / "runs/first", root / "runs/second")
    return root


@pytest.fixture
def quickly(monkeypatch, default_teacher):
    create = timm.create_model

    def without_downloads(name, pretrained=False, **options):
        return create(name, pretrained and name.startswith("local-dir:"), **options)

    monkeypatch.setattr(timm, "create_model", without_downloads)
    monkeypatch.setattr("augwise.training.recipe._epochs", lambda *_: 1)
    monkeypatch.setattr("augwise.adaptation.plan.MINUTES", 0.01)
    monkeypatch.setattr("augwise.finetuning.lesson._FEWEST_IMAGES", 30)
    monkeypatch.setattr("augwise.advice.scoring.MOST_POLICIES", 4)
    monkeypatch.setattr("augwise.advice.advisor.STAGES", (1, 2, 3))
    shrink_experiments(monkeypatch)
    known = set(OPS)
    yield
    for name in set(OPS) - known:
        del OPS[name]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_commands_and_snippets_run_in_order(page, material, quickly, teacher, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(material, tmp_path / "home", symlinks=True))
    blocks, names = BLOCK.findall(page.read_text()), {"augwise": augwise}
    if re.search(r"train[ (].*runs/first", "".join(text for _, text in blocks)):
        shutil.rmtree("runs/first")
    for language, text in blocks:
        text = text.replace("hf:facebook/dinov2-small", teacher)
        for pattern, replacement in SMALLER.items():
            text = re.sub(pattern, replacement, text)
        if language == "python":
            exec(text, names)
            continue
        for line in (line for line in text.splitlines() if not line.startswith(NOT_RUN)):
            # What torchrun starts is run here as one process.
            program, *words = shlex.split(re.sub(r"^torchrun .* -m (.*)", r"\1 --overwrite", line), comments=True)
            assert program == "augwise", line
            result = cli(*words)
            assert result.exit_code == 0 and result.stdout, (line, result.stderr)
            if words[0] == "suggest":
                fill_in(words[words.index("--out") + 1])
            if words[0] == "predict":
                check_predictions(words, result.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_every_op_and_preset_is_described():
    page = (ROOT / "docs/policies.md").read_text()
    assert not [name for name in (*OPS, *PRESETS) if f"`{name}`" not in page]


def test_every_public_name_is_described():
    page, names = (ROOT / "docs/python.md").read_text(), (*augwise.__all__, *augwise.losses.__all__)
    assert not [name for name in names if not re.search(rf"`(augwise\.)?{name}[`(]", page)]


def test_the_api_reference_is_that_of_the_docstrings_and_each_has_its_parameters_and_an_example():
    script = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    assert script["page"]().splitlines() == (ROOT / "docs/api.md").read_text().splitlines()
    for name, function in script["public"]():
        if inspect.isroutine(function):
            parameters = inspect.signature(function).parameters.values()
            named = [each.name for each in parameters if each.name != "self" and each.kind is not each.VAR_KEYWORD]
            described = inspect.getdoc(function)
            assert ">>> " in described and all(re.search(rf"(?m)^(\w+, )*{each}\b", described) for each in named), name


def test_the_page_of_results_is_that_of_the_result_files():
    script = runpy.run_path(str(ROOT / "benchmarks/results_page.py"))
    assert script["page"]().splitlines() == (ROOT / "docs/results.md").read_text().splitlines()
