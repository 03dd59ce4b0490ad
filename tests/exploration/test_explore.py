import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageFilter
from playwright.sync_api import expect, sync_playwright
from scipy.ndimage import gaussian_filter
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors
from support import cli_json, new_encoder, noise_images, read, refusal, save_image

import augwise
from augwise.data.sources import open_catalog
from augwise.exploration.neighbours import nearest_neighbours
from augwise.exploration.originals import Originals
from augwise.exploration.overview import find_clusters, rank_outliers

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = "train/<b>/script><img src=x onerror=alert(1)><!--.png"


def scene(seed, size=96):
    """Detail at every scale, as a photograph has."""
    random = np.random.default_rng(seed)
    layers = [sigma * gaussian_filter(random.normal(size=(size, size, 1)), (sigma, sigma, 0)) for sigma in (0.7, 2, 6)]
    return (random.uniform(90, 160, 3) + 60 * sum(layers)).clip(0, 255).astype(np.uint8)


def explore(data, tmp_path):
    return augwise.explore(new_encoder(), data, tmp_path / "page.html", quiet=True)


@pytest.fixture(scope="module")
def explored(tmp_path_factory, trained):
    data = tmp_path_factory.mktemp("explored") / "images"
    for number in range(30):
        save_image(data / f"train/{'ab'[number % 2]}/{number}.png", scene(number))
    save_image(data / HOSTILE, scene(30))
    save_image(data / "test/a/same.bmp", scene(0))
    save_image(data / "train/a/recompressed.jpg", scene(1), quality=40)
    Image.fromarray(scene(2)).resize((48, 48)).save(data / "train/a/small.jpg", quality=70)
    Image.fromarray(scene(2)).resize((200, 150)).save(data / "train/a/stretched.webp")
    Image.fromarray(scene(31)).filter(ImageFilter.GaussianBlur(3)).save(data / "train/b/soft.png")
    save_image(data / "train/b/black.png", np.zeros((96, 96, 3), np.uint8))
    (data / "train/a/0-broken.png").write_bytes(b"no image")
    return cli_json("explore", trained.out, data, "--out", data.parent / "page.html")


def test_copies_are_grouped_with_the_largest_first(explored):
    resized = ["train/a/stretched.webp", "train/a/2.png", "train/a/small.jpg"]
    same, recompressed = ["test/a/same.bmp", "train/a/0.png"], ["train/a/recompressed.jpg", "train/b/1.png"]
    assert explored["duplicates"] == [resized, same, recompressed]
    assert explored["exact_duplicates"] == explored["duplicates_across_splits"] == [same]
    assert explored["duplicates_across_labels"] == [recompressed]


def test_faulty_images_are_named_and_every_image_has_a_cluster(explored):
    assert (explored["blank"], explored["blurred"]) == (["train/b/black.png"], ["train/b/soft.png"])
    assert "train/b/black.png" in explored["outliers"][:3]
    assert sum(cluster["size"] for cluster in explored["clusters"]) == explored["images"] == 37


def test_images_that_only_look_alike_are_no_duplicates(tmp_path):
    random, part = np.random.default_rng(0), np.full((96, 96, 3), 60.0)
    part[20:76, 20:76], part[40:44] = 190, 20
    parts = np.stack([part] * 12) + random.normal(0, 1, (12, 96, 96, 1))
    for number, each in enumerate(parts):  # one make, and a small flaw of its own on each
        each[50:54, 22 + 4 * number : 26 + 4 * number] -= 60
    seas = np.array([30, 50, 80]) + random.normal(0, 1, (12, 96, 96, 1))
    tinted = np.stack([scene(0), scene(0)[..., ::-1]])
    assert explore(np.concatenate([parts, seas, tinted]).round().astype(np.uint8), tmp_path).duplicates == []


@pytest.mark.parametrize("name", ["blood/test/platelet", "eurosat/test/Highway", "flowers/test/roses"])
def test_planted_copies_of_real_images_are_found_and_nothing_else(real_data, tmp_path, name):
    (data := tmp_path / "images").mkdir()
    files = [shutil.copyfile(file, data / file.name) for file in sorted((real_data / name).iterdir())[:40]]
    for file, scale in zip(files, (0.5, 0.75, 1, 2), strict=False):
        picture = Image.open(file)
        picture.resize([round(scale * side) for side in picture.size]).save(data / f"copy-{file.name}", quality=60)
    found = explore(data, tmp_path).duplicates
    assert sorted(map(sorted, found)) == sorted(sorted([file.name, f"copy-{file.name}"]) for file in files[:4])


@pytest.mark.parametrize("count", [1, 2, 12])
def test_one_image_or_many_copies_of_it_give_a_page(tmp_path, count):
    result = explore(noise_images(1).repeat(count, axis=0), tmp_path)
    assert [len(group) for group in result.exact_duplicates] == [count] * (count > 1)
    assert [cluster.size for cluster in result.clusters] == [count]


def test_only_augwises_own_page_is_replaced(explored, trained, folder, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    assert "did not write it" in refusal("explore", trained.out, folder, "--out", notes)
    shutil.copy(explored["out"], tmp_path / "page.html")
    assert explore(noise_images(3), tmp_path).images == 3


def test_deep_images_of_many_bands_are_made_visible(tmp_path):
    ramp = np.linspace(1000, 1400, 32 * 32).reshape(32, 32, 1)
    for number, bands in enumerate(([0] * 7, [0] * 6 + [1])):  # the second is turned round in its last band
        pixels = np.where(bands, ramp[::-1], ramp).astype(np.uint16)
        tifffile.imwrite(tmp_path / f"{number}.tif", pixels, photometric="minisblack", planarconfig="contig")
    originals = Originals(open_catalog(tmp_path), read(tmp_path)[0])
    usual, turned = np.asarray(originals.picture(0, 64)), np.asarray(originals.picture(1, 64, [6]))
    assert usual[0].max() < 10 and usual[-1].min() > 245
    assert np.abs(usual.astype(int) - turned[::-1]).max() <= 1
    assert originals.picture(0, 64) != originals.picture(1, 64)


@pytest.mark.parametrize(("most_exact", "least_recall"), [(2000, 0.999), (100, 0.95)])
def test_neighbours_are_scikit_learns(monkeypatch, most_exact, least_recall):
    monkeypatch.setattr("augwise.exploration.neighbours._MOST_EXACT", most_exact)
    features = torch.randn(20, 16).repeat(50, 1) + 0.5 * torch.randn(1000, 16)
    distances, truth = NearestNeighbors(n_neighbors=5, metric="cosine").fit(features).kneighbors()
    cosines, found = nearest_neighbours(features, 5)
    assert (found == truth).mean() >= least_recall
    assert cosines[found == truth] == pytest.approx(1 - distances[found == truth], abs=1e-5)
    assert (nearest_neighbours(torch.ones(200, 4), 5)[1] != np.arange(200)[:, None]).all()


def test_clusters_are_recovered_and_strays_rank_first():
    truth = np.arange(300) % 5
    features = torch.randn(5, 32)[truth] + 0.3 * torch.randn(300, 32)
    found = np.zeros(300)
    for number, members in enumerate(find_clusters(features, 0)):
        found[members] = number
    assert adjusted_rand_score(truth, found) == 1
    features[:4] = torch.randn(32) + 0.1 * torch.randn(4, 32)  # alike, and unlike the rest
    features[4] *= 3
    assert sorted(rank_outliers(features, *nearest_neighbours(features, 30))[:5]) == [0, 1, 2, 3, 4]


@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")
def test_the_page_works_offline_and_shows_names_as_text(explored):
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=CHROMIUM).new_page(offline=True), []
        for kind in ("console", "pageerror", "dialog", "request"):
            page.on(kind, lambda event: events.append(getattr(event, "url", str(event))))
        page.goto(url := f"file://{explored['out']}")
        page.wait_for_selector("#legend button")
        page.fill("#search", "ONERROR")
        expect(page.locator("#details .path")).to_have_text(HOSTILE)
        page.fill("#search", "")

        page.click("#zoom-in")
        page.click('#duplicates [title="test/a/same.bmp"]')  # which a zoomed map moves to its middle
        expect(page.locator("#details .cards").last.locator(".card").first).to_have_attribute("title", "train/a/0.png")
        page.click('#blank [title="train/b/black.png"]')
        page.uncheck("#pictures")
        page.fill("#search", ".png")
        expect(page.locator("#details")).to_contain_text("33 of the names")
        page.hover("#canvas")
        expect(page.locator("#details .path")).to_have_text("train/b/black.png")

        page.set_viewport_size({"width": 375, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert [event for event in events if not event.startswith("data:")] == [url]
