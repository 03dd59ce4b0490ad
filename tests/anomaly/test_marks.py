"""The objects that `anomalies` measures, and what it learns from marks."""

import csv
from pathlib import Path

import numpy as np
import pytest
from anomaly.test_anomalies import HEIGHT, WIDTH, mask_of, rows_of, scores_of, strip
from exporting.shipping import Exported, decoded
from PIL import Image
from support import refusal, save_image

import augwise
from augwise.segmentation.masks import Legend, write_mask

PLACES = [(21 + 14 * step, 21 + 14 * (step % 2)) for step in range(8)]
COLOURS = {"stain": (170, 90, 90), "sticker": (30, 30, 230), "hole": (20, 230, 20)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A stain is a faint fault, a sticker is glaring and harmless, and a hole is a fault that nobody marks."""
    root = tmp_path_factory.mktemp("strips")
    for index in range(24):
        save_image(root / f"good/{index}.png", strip(index))
    for kind, (name, colour) in enumerate(COLOURS.items(), 1):
        for index, place in enumerate(PLACES):
            image = strip(100 * kind + index)
            image[mask_of(place) > 0] = colour
            save_image(root / f"new/{name}{index}.png", image)
    return root


def run(teacher, root, out, **options):
    return augwise.anomalies(teacher, root / "new", out, good=root / "good", labels="none", quiet=True, **options)


def marks_on(folder, kind, name, count=3):
    for index, place in enumerate(PLACES[:count]):
        write_mask(folder / f"{kind}{index}.png", np.where(mask_of(place), 0, 255), Legend.named([name]))
    (folder / "classes.txt").write_text(name)
    return folder


def unmarked(result, kind):
    return np.array([scores_of(result)[f"{kind}{index}.png"] for index in range(3, len(PLACES))])


@pytest.fixture(scope="module")
def plain(teacher, root, tmp_path_factory):
    return run(teacher, root, tmp_path_factory.mktemp("plain") / "scores.csv")


def objects_in(result):
    with Path(result.objects).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_each_flagged_image_has_an_object_at_its_fault(plain):
    objects = objects_in(plain)
    assert {row["path"] for row in objects} == {path for path, row in rows_of(plain.out).items() if row["flagged"]}
    for index, (x, y) in enumerate(PLACES):
        row = max((row for row in objects if row["path"] == f"hole{index}.png"), key=lambda row: int(row["area"]))
        left, top, width, height = (int(row[name]) for name in ("left", "top", "width", "height"))
        assert left <= x - 6 and x + 6 <= left + width <= WIDTH and top <= y - 6 and y + 6 <= top + height <= HEIGHT
        assert abs(float(row["x"]) - x) < 14 and row["class"] == "anomaly"


def test_no_object_lies_in_a_region_to_ignore(teacher, root, tmp_path):
    objects = objects_in(run(teacher, root, tmp_path / "a.csv", ignore="0,0,45,56"))
    assert "hole2.png" in {row["path"] for row in objects} and min(int(row["left"]) for row in objects) == 45


def test_marked_faults_raise_their_kind_and_hide_no_other(teacher, root, plain, tmp_path):
    found = run(teacher, root, tmp_path / "a.csv", marks=marks_on(tmp_path / "marks", "stain", "stain"))
    assert found.marked_images == 3
    assert (unmarked(found, "stain") / found.threshold).mean() > 1.2 * (
        unmarked(plain, "stain") / plain.threshold
    ).mean()
    assert (unmarked(found, "hole") > 0.95 * unmarked(plain, "hole")).all()
    again = augwise.anomalies(
        teacher, root / "new", tmp_path / "b.csv", fit=found.detector, false_alarms=0.1, quiet=True
    )
    assert scores_of(again) == pytest.approx(scores_of(found), abs=1e-3)
    assert "Give --good" in refusal(
        "anomalies", teacher, root / "new", "--fit", found.detector, "--marks", tmp_path, "--out", tmp_path / "c.csv"
    )


def test_marked_false_alarms_lower_their_kind_and_hide_no_other(teacher, root, plain, tmp_path):
    found = run(teacher, root, tmp_path / "a.csv", marks=marks_on(tmp_path / "marks", "sticker", "good"))
    assert found.threshold == plain.threshold and (unmarked(plain, "sticker") > plain.threshold).all()
    assert (unmarked(found, "sticker") - 1).mean() < 0.3 * (unmarked(plain, "sticker") - 1).mean()
    assert (unmarked(found, "hole") > found.threshold).all()

    alone = run(teacher, root, tmp_path / "b.csv", marks=marks_on(tmp_path / "one", "sticker", "good", count=1))
    assert "marks-unused" in alone.notice_codes and scores_of(alone) == scores_of(plain)


def test_marked_images_are_not_checked_nor_taken_for_good(teacher, root, tmp_path):
    for index in range(24):
        save_image(tmp_path / f"data/good/{index}.png", strip(index))
    for index in range(4):
        save_image(tmp_path / f"data/hole/hole{index}.png", np.asarray(Image.open(root / f"new/hole{index}.png")))
    save_image(tmp_path / "data/good/hole4.png", np.asarray(Image.open(root / "new/hole4.png")))
    for index in (0, 4):
        save_image(tmp_path / f"marks/hole{index}.png", mask_of(PLACES[index]))
    options = {"marks": tmp_path / "marks", "quiet": True}
    found = augwise.anomalies(teacher, tmp_path / "data", tmp_path / "a.csv", **options)
    assert found.check.faulty == found.check.caught == 3 and rows_of(found.out)["good/hole4.png"]["flagged"]
    assert "hole4" not in dict(zip(found.notice_codes, found.notices, strict=True)).get("odd-good-images", "")


@pytest.mark.slow
def test_the_export_has_what_was_learnt(teacher, root, tmp_path):
    found = run(teacher, root, tmp_path / "a.csv", marks=marks_on(tmp_path / "marks", "stain", "stain"))
    model = Exported(augwise.export(teacher, tmp_path / "a.onnx", classifier=found.detector, quiet=True).out)
    for path, score in scores_of(found).items():
        assert model(decoded(root / "new" / path))["score"] == pytest.approx(score, rel=0.02)
