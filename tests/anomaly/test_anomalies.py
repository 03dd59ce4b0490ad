"""`anomalies` on woven strips, some of which have a stain."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from support import cli, cli_json, new_encoder, noise_images, refusal, save_image
from torch.nn.functional import interpolate

import augwise
from augwise.anomaly import fitting
from augwise.anomaly.detector import ImageDetector
from augwise.embeddings.embedder import images_for
from augwise.models.framing import render_whole
from augwise.progress import Progress
from augwise.sources import open_catalog

HEIGHT, WIDTH = 56, 140
STAINS = {0: (20, 14), 1: (120, 40), 2: (70, 28), 3: (100, 12)}  # x and y


def strip(seed, stain=None):
    random = np.random.default_rng(seed)
    pixels = 120 + 30 * np.sin(np.arange(WIDTH) * 0.9)[:, None] + random.normal(0, 6, (HEIGHT, WIDTH, 3))
    if stain:
        pixels[mask_of(stain) > 0] = (230, 30, 30)
    return pixels.clip(0, 255).astype(np.uint8)


def mask_of(stain):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[stain[1] - 6 : stain[1] + 6, stain[0] - 6 : stain[0] + 6] = 255
    return mask


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def scores_of(result):
    return {path: float(row["score"]) for path, row in rows_of(result.out).items() if row["score"]}


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    """In MVTec's layout. The good and the stained test images have the same names."""
    root = tmp_path_factory.mktemp("product")
    for index in range(24):
        save_image(root / f"train/good/{index:03}.png", strip(index))
    for index in range(20):
        save_image(root / f"test/good/{index:03}.png", strip(100 + index))
    for index, stain in STAINS.items():
        save_image(root / f"test/stain/{index:03}.png", strip(200 + index, stain))
        save_image(root / f"ground_truth/stain/{index:03}_mask.png", mask_of(stain))
    return root


@pytest.fixture(scope="module")
def found(product, teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("found")
    return augwise.anomalies(teacher, product, out / "scores.csv", maps=out / "maps", quiet=True)


def test_it_finds_the_stains_and_checks_itself(found):
    rows = rows_of(found.out)
    assert len(rows) == found.images == 48 and found.good_images == 24
    for index, (x, y) in STAINS.items():
        row = rows[f"test/stain/{index:03}.png"]
        assert row["flagged"] == "yes" and abs(int(row["x"]) - x) <= 14 and abs(int(row["y"]) - y) <= 14
    tested = {path: score for path, score in scores_of(found).items() if path.startswith("test")}
    check = found.check
    assert check.auroc.value == roc_auc_score(["stain" in path for path in tested], list(tested.values())) == 1
    assert (check.faulty, check.caught, check.good, check.masks, check.pointed) == (4, 4, 20, 4, 4)
    assert 0 < found.expected_false_alarms.low < found.expected_false_alarms.high == pytest.approx(0.05)
    assert check.false_alarms <= 3 and not found.drift.detected
    assert not [notice for notice in found.notices if "augwise anomalies" in notice]


def test_each_image_has_a_picture_with_colour_only_at_a_fault(found):
    assert len(list(Path(found.maps).rglob("*.png"))) == 48
    with Image.open(Path(found.maps, "test/stain/001.png")) as picture:
        pixels = np.asarray(picture.resize((WIDTH, HEIGHT)), int)
        assert picture.width / picture.height == pytest.approx(WIDTH / HEIGHT, rel=0.02)
    tint = pixels[..., 0] - pixels[..., 2]
    assert tint[40, 111] > 40 and np.median(np.abs(tint[:, :60])) < 15
    assert Path(found.report).read_text().count("<figure>") >= 4


def test_a_saved_detector_gives_the_same_score_alone_and_as_a_module(found, product, teacher, tmp_path):
    (tmp_path / "one").mkdir()
    shutil.copy(product / "test/stain/002.png", tmp_path / "one/=a.png")
    (tmp_path / "one/broken.png").write_text("text")
    alone = augwise.anomalies(teacher, tmp_path / "one", tmp_path / "one.csv", fit=found.detector, quiet=True)
    expected = scores_of(found)["test/stain/002.png"]
    assert scores_of(alone) == {"./=a.png": pytest.approx(expected, abs=2e-3)} and alone.threshold == found.threshold
    assert rows_of(alone.out)["broken.png"]["skipped"] == "not an image" and alone.detector == found.detector

    module = ImageDetector.load(teacher, found.detector)
    images = images_for(module.spec, open_catalog(tmp_path / "one"), Progress(quiet=True))
    views = render_whole(images.batch(np.array([0, 0])), module.shape)
    traced = torch.export.export(module, (views,)).module()
    assert module.shape == (HEIGHT, WIDTH) and traced(views).tolist() == pytest.approx([expected] * 2, abs=2e-3)
    assert module.outputs(views)["flagged"].all() and module.outputs(views)["map"].shape == (2, 4, 10)


def test_the_file_names_no_image_and_is_for_its_own_encoder(found, product, tmp_path):
    content = Path(found.detector).read_bytes()
    assert b".png" not in content and product.name.encode() not in content
    with pytest.raises(augwise.InputError, match="another encoder"):
        augwise.anomalies(new_encoder(), product, tmp_path / "a.csv", fit=found.detector)


def test_a_saved_detector_takes_another_share_of_false_alarms(found, product, teacher, tmp_path):
    options = {"fit": found.detector, "quiet": True}
    lax = augwise.anomalies(teacher, product / "test", tmp_path / "lax.csv", false_alarms=0.5, **options)
    assert lax.threshold < found.threshold and lax.check.false_alarms >= 4 and lax.check.pointed == 4
    assert ImageDetector.load(teacher, lax.detector).threshold == lax.threshold
    assert ImageDetector.load(teacher, found.detector).threshold == found.threshold


def test_darker_images_are_drift(found, teacher, tmp_path):
    for index in range(20):
        save_image(tmp_path / f"dark/{index}.png", strip(300 + index) // 2)
    flags = ("--fit", found.detector, "--out", tmp_path / "a.csv", "--fail-on-drift")
    result = cli("anomalies", teacher, tmp_path / "dark", *flags)
    assert result.exit_code == 3 and "half as bright" in result.stdout
    assert "Fitted on" in (tmp_path / "a.html").read_text()


def test_a_folder_of_faults_is_no_drift_and_the_module_agrees(found, teacher, tmp_path):
    faulty = np.stack([strip(400 + index, (15 + 5 * index, 28)) for index in range(20)])
    result = augwise.anomalies(teacher, faulty, tmp_path / "a.csv", fit=found.detector, quiet=True)
    assert result.flagged == 20 and not result.drift.detected

    module = augwise.load(teacher, classifier=found.detector)
    good = np.stack([strip(500 + index) for index in range(12)])
    faulty, good = (torch.from_numpy(each).permute(0, 3, 1, 2) / 255 for each in (faulty, good))
    assert not module.outputs(faulty)["unfamiliar"].any() and module.outputs(good / 2)["unfamiliar"].all()
    assert not module.drift(torch.cat([faulty, good])).detected
    assert module.drift(good / 2).detected and module.drift(faulty / 2).detected
    assert module.drift(faulty[:1].expand(20, -1, -1, -1)).codes == ["frozen"]


@pytest.mark.slow
def test_seams_and_borders_are_no_faults_and_what_is_missed_is_shown(tmp_path):
    images = noise_images(24, 32, 1600) // 8 + 180
    images[-1, 10:22, 794:806] = 0  # on a seam
    names = [
        *(f"train/good/{n}" for n in range(12)),
        *(f"test/good/{n}" for n in range(10)),
        "test/bad/a",
        "test/bad/b",
    ]
    for name, image in zip(names, images, strict=True):
        save_image(tmp_path / f"strips/{name}.png", image)
    encoder = new_encoder("test_resnet", size=32).eval()
    result = augwise.anomalies(encoder, tmp_path / "strips", tmp_path / "a.csv", size=64, quiet=True)

    module = augwise.load(encoder, classifier=result.detector)
    assert module.detector.info.layout.tiles == (1, 2)
    views = interpolate(torch.from_numpy(images[12:22]).permute(0, 3, 1, 2) / 255, module.shape, mode="bicubic")
    columns = module.outputs(views)["map"].mean(dim=(0, 1)).detach()
    seam = len(columns) // 2
    assert columns[[0, seam - 1, seam, -1]].max() < 1.1 * columns.median()
    assert abs(int(rows_of(result.out)["test/bad/b.png"]["x"]) - 800) < 20
    assert result.check.missed == ["test/bad/a.png"]
    page = Path(result.report).read_text()
    assert "test/bad/a.png" in page.partition("<h2>Missed")[2].partition("<h2>")[0] and "dinov2-small" in page


def test_a_table_of_predictions_is_not_replaced_unasked(found, product, teacher, tmp_path):
    (tmp_path / "a.csv").write_text("path,label,confidence,unfamiliar\na.png,corrected,0.5,\n")
    assert "--overwrite" in refusal("anomalies", teacher, product, "--fit", found.detector, "--out", tmp_path / "a.csv")


def test_a_mixed_folder_needs_no_labels_and_starts_the_labelling(product, teacher, tmp_path):
    for path in [*product.glob("t*/*/*.png")]:
        save_image(tmp_path / "all" / "-".join(path.parts[-3:]), np.asarray(Image.open(path)))
    table = tmp_path / "labels.csv"
    flags = ("--out", tmp_path / "a.csv", "--to-label", table, "--count", 10)
    result = cli_json("anomalies", teacher, tmp_path / "all", *flags)
    assert result["presumed_good"] and 4 <= result["flagged"] <= 9 and "check" not in result
    assert "expected_false_alarms" not in result
    rows = rows_of(table)
    assert [row["chosen_by"] for row in rows.values()] == (["rare"] * 4 + ["random"]) * 2
    assert sum("stain" in path for path in rows) == 4 and not any(row["label"] for row in rows.values())
    more = augwise.suggest(teacher, tmp_path / "all", tmp_path / "more.csv", labels=table, count=3, quiet=True)
    assert not set(more.suggested) & set(rows)


def test_the_good_images_may_be_a_folder_or_a_class(found, product, teacher, tmp_path):
    shutil.copytree(product / "train/good", tmp_path / "new/fine")
    shutil.copytree(product / "test/stain", tmp_path / "new/stain")
    by_folder = augwise.anomalies(teacher, tmp_path / "new", tmp_path / "a.csv", good=product / "train", quiet=True)
    assert by_folder.threshold == pytest.approx(found.threshold, abs=1e-3)
    by_class = augwise.anomalies(teacher, tmp_path / "new", tmp_path / "b.csv", good="fine", quiet=True)
    assert not by_class.presumed_good and by_class.check.caught == 4
    assert by_class.check.good == 24 - by_class.good_images > 0


def test_more_good_images_are_not_even_decoded(teacher, tmp_path, monkeypatch):
    class Good:
        def __init__(self):
            self.fetched = set()

        def __len__(self):
            return 5000

        def __getitem__(self, index):
            self.fetched.add(index)
            return strip(index)

    monkeypatch.setattr(fitting, "_MOST_IMAGES", 12)
    good = Good()
    result = augwise.anomalies(teacher, strip(0, (20, 20))[None], tmp_path / "a.csv", good=good, quiet=True)
    assert (result.good_images, result.flagged) == (12, 1) and len(good.fetched) <= 12 + 32 + 1


def test_what_cannot_work_is_refused(found, product, teacher, tmp_path):
    command = ("anomalies", teacher, product, "--out", tmp_path / "a.csv")
    for index in range(3):
        save_image(tmp_path / f"few/{index}.png", strip(index))
    assert "it takes 4" in refusal(*command, "--good", tmp_path / "few")
    assert "such as 0.05" in refusal(*command, "--false-alarms", 5)
    assert "Leave out --good" in refusal(*command, "--fit", found.detector, "--good", product)
    assert "--overwrite" in refusal("anomalies", teacher, product, "--out", found.out)
    assert not (tmp_path / "a.csv").exists()


@pytest.mark.slow
def test_real_cracks_are_found_and_pointed_at(real_model, real_data, tmp_path):
    good = sorted((real_data / "kolektor/train/good").iterdir())
    cracks = sorted((real_data / "kolektor/train/crack").iterdir())
    for folder, files in {"good": good[:160:5], "new/good": good[170::3], "new/crack": cracks[-12:]}.items():
        (tmp_path / folder).mkdir(parents=True)
        for file in files:
            shutil.copy(file, tmp_path / folder)
    options = {"good": tmp_path / "good", "masks": real_data / "kolektor-masks", "quiet": True}
    check = augwise.anomalies(real_model, tmp_path / "new", tmp_path / "a.csv", **options).check
    assert check.auroc.value > 0.9 and check.pointed >= 11
