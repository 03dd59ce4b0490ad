import shutil
import unicodedata

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageFilter
from playwright.sync_api import expect, sync_playwright
from scipy.ndimage import gaussian_filter
from sklearn.metrics import adjusted_rand_score
from support import cli_json, new_encoder, noise_images, read, refusal, save_image

import augwise
from augwise.data.neighbours import nearest_others
from augwise.data.originals import Originals
from augwise.exploration.overview import _left_out_distances, find_clusters, rank_outliers
from augwise.report.exploration import distinct_colours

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


def test_copies_are_grouped_with_the_original_first(explored):
    resized = ["train/a/2.png", "train/a/stretched.webp", "train/a/small.jpg"]
    same, recompressed = ["test/a/same.bmp", "train/a/0.png"], ["train/b/1.png", "train/a/recompressed.jpg"]
    assert explored["duplicates"] == [resized, same, recompressed]
    assert explored["exact_duplicates"] == explored["duplicates_across_splits"] == [same]
    assert explored["duplicates_across_labels"] == [recompressed]


def test_flips_and_quarter_turns_are_copies(tmp_path):
    for number, turn in enumerate(Image.Transpose):
        original = save_image(tmp_path / f"images/train/a/{number}.png", scene(number)[:64])
        save_image(tmp_path / f"images/train/a/other{number}.png", scene(10 + number))
        save_image(tmp_path / f"images/test/a/{number}.jpg", np.asarray(Image.open(original).transpose(turn)))
    found = explore(tmp_path / "images", tmp_path)
    pairs = [[f"test/a/{number}.jpg", f"train/a/{number}.png"] for number in range(7)]
    assert sorted(map(sorted, found.duplicates_across_splits)) == pairs
    assert len(found.duplicates) == 7 and found.exact_duplicates == []


@pytest.mark.parametrize("resampling", ["NEAREST", "BICUBIC", "LANCZOS"])
def test_an_enlarged_copy_never_comes_before_its_original(tmp_path, resampling):
    original = Image.open(save_image(tmp_path / "images/original.png", scene(0)))
    enlarged = original.resize((192, 192), Image.Resampling[resampling])
    enlarged.save(tmp_path / "images/enlarged.png")
    enlarged.filter(ImageFilter.GaussianBlur(1)).save(tmp_path / "images/blurred.png")
    (group,) = explore(tmp_path / "images", tmp_path).duplicates
    assert len(group) == 3 and group[0] == "original.png"


def test_a_sample_is_drawn_and_named(folder, tmp_path):
    found = augwise.explore(new_encoder(), folder, tmp_path / "page.html", sample=15, quiet=True)
    assert found.images == 15 and "a sample of 15 of the 60 images" in " ".join(found.notices)


def test_no_colour_repeats():
    assert len(set(distinct_colours(200))) == 200


def test_faulty_images_are_named_and_every_image_has_a_cluster(explored):
    assert (explored["blank"], explored["blurred"]) == (["train/b/black.png"], ["train/b/soft.png"])
    assert "train/b/black.png" in explored["outliers"][:3]
    assert sum(cluster["size"] for cluster in explored["clusters"]) == explored["images"] == 37


def test_images_that_only_look_alike_are_no_duplicates(tmp_path):
    random, part = np.random.default_rng(0), np.full((96, 96, 3), 60.0)
    part[20:76, 20:76], part[40:44] = 190, 20
    parts = np.stack([part] * 12) + random.normal(0, 1, (12, 96, 96, 1))
    for number, each in enumerate(parts):  # one make, and a small flaw of its own on each
        each[50 + number : 54 + number, 22 + 4 * number : 26 + 4 * number] -= 60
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
    images, _ = read(tmp_path)
    originals = Originals(images.ids, images.original)
    usual, turned = np.asarray(originals.picture(0, 64)), np.asarray(originals.picture(1, 64, [6]))
    assert usual[0].max() < 10 and usual[-1].min() > 245
    assert np.abs(usual.astype(int) - turned[::-1]).max() <= 1
    assert originals.picture(0, 64) != originals.picture(1, 64)


def test_left_out_distances_are_those_of_a_fit_without_the_images():
    features = torch.randn(40, 6)
    neighbours = nearest_others(features, 3)[1]
    points = torch.nn.functional.normalize(features).double().numpy()
    points -= points.mean(axis=0)
    ridge = (points**2).sum(axis=1).mean() * np.eye(6)

    def distance(image, left_out):
        rest = np.delete(points, left_out, axis=0)
        return 1 + points[image] @ np.linalg.solve(rest.T @ rest + ridge, points[image])

    without, beside = _left_out_distances(features, neighbours)
    assert without.tolist() == pytest.approx([distance(n, [n, *neighbours[n]]) for n in range(40)], rel=1e-4)
    assert beside.tolist() == pytest.approx([distance(n, [n]) for n in range(40)], rel=1e-4)


@pytest.mark.slow
def test_a_few_blood_cells_among_flowers_are_most_unusual(real_model, real_data, tmp_path):
    (data := tmp_path / "images").mkdir()
    for name, step in (("flowers", 12), ("blood", 700)):
        for number, file in enumerate(sorted((real_data / name / "train").glob("*/*"))[::step]):
            shutil.copy(file, data / f"{name}{number}{file.suffix}")
    found = augwise.explore(real_model, data, tmp_path / "page.html", size=70, quiet=True)
    assert sum(path.startswith("blood") for path in found.outliers) == 5


def test_clusters_are_recovered_and_strays_rank_first():
    truth = np.arange(300) % 5
    features = torch.randn(5, 32)[truth] + 0.3 * torch.randn(300, 32)
    found = np.zeros(300)
    for number, members in enumerate(find_clusters(features, 0)):
        found[members] = number
    assert adjusted_rand_score(truth, found) == 1
    features[:4] = torch.randn(32) + 0.1 * torch.randn(4, 32)  # alike, and unlike the rest
    features[4] *= 3
    assert sorted(rank_outliers(features, nearest_others(features, 20)[1])[:5]) == [0, 1, 2, 3, 4]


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
        page.click("#canvas")
        expect(page.locator("#details .path")).to_have_text("train/b/black.png")
        page.fill("#search", ".png")
        expect(page.locator("#details")).to_contain_text("33 of the names")

        page.set_viewport_size({"width": 375, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert [event for event in events if not event.startswith("data:")] == [url]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A page with lists too long to show at once, and a name as macOS stores it."""
    data = tmp_path_factory.mktemp("crowded") / "images"
    for number in range(8):
        save_image(data / f"good/copy{number}.png", scene(0, 32))
    save_image(data / "scrap/mislabelled.png", scene(0, 32))
    for number in range(1, 41):
        save_image(data / f"good/part{number}.png", scene(number, 32))
    save_image(data / unicodedata.normalize("NFD", "scrap/café.png"), scene(50, 32))
    return explore(data, data.parent).out


@pytest.fixture
def open_page():
    if CHROMIUM is None:
        pytest.skip("no Chromium on the PATH")
    errors = []
    with sync_playwright() as playwright:

        def opened(path, **options):
            page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(**options)
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(f"file://{path}")
            page.wait_for_selector("#legend button")
            return page

        yield opened
    assert errors == []


@pytest.mark.slow
def test_the_search_and_the_lists_reach_every_image(crowded, open_page):
    page = open_page(crowded)
    group = page.locator("#duplicates .panel")
    expect(group.locator(".more")).to_contain_text("6 of 9")
    expect(group.locator(".card").nth(1)).to_have_attribute("title", "scrap/mislabelled.png")
    group.get_by_text("Show more").click()
    expect(group.locator(".card")).to_have_count(9)

    page.fill("#search", "part")
    expect(page.locator("#details .more")).to_contain_text("30 of 40")
    page.click("#details .more button")
    expect(page.locator("#details .card")).to_have_count(40)

    page.select_option("#colouring", "Label")
    page.click("#legend button:has-text('good')")
    for _ in range(6):
        page.click("#zoom-in")
    page.fill("#search", "CAFÉ")
    expect(page.locator("#details .path")).to_contain_text("scrap/caf")
    page.fill("#search", "")
    page.uncheck("#pictures")
    page.hover("#canvas")  # at its middle, to which the search has moved the match
    expect(page.locator("#details .path")).to_contain_text("scrap/caf")


def test_a_phone_can_pinch_and_sees_the_map_above_the_sheet(crowded, open_page):
    page = open_page(crowded, viewport={"width": 375, "height": 667}, has_touch=True, color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 28)"
    page.fill("#search", "café")
    canvas, sheet = page.locator("#canvas").bounding_box(), page.locator("#inspector").bounding_box()
    assert canvas["y"] >= 0 and canvas["y"] + canvas["height"] <= sheet["y"]

    drawn = "new Promise(requestAnimationFrame).then(() => document.getElementById('canvas').toDataURL())"
    whole, touch = page.evaluate(drawn), page.context.new_cdp_session(page)
    for kind, spread in (("touchStart", 20), ("touchMove", 50), ("touchMove", 90), ("touchEnd", None)):
        fingers = [{"x": 187 + side * spread, "y": canvas["y"] + 100} for side in (-1, 1)] if spread else []
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    assert page.evaluate(drawn) != whole
    for _ in range(4):  # each undoes a factor of 1.6, of the pinch's 4.5
        page.click("#zoom-out")
    assert page.evaluate(drawn) == whole


def test_the_map_works_by_keyboard(crowded, open_page):
    page = open_page(crowded)
    page.focus("#canvas")
    visited = []
    for key in ("ArrowRight", "ArrowRight", "ArrowLeft", "ArrowUp", "ArrowDown"):
        page.keyboard.press(key)
        visited.append(page.inner_text("#details .path"))
    assert len(set(visited)) > 1 and page.text_content("#status").endswith(".png")

    for key in ("Enter", "Enter"):  # to the details, and to the enlarged picture
        page.keyboard.press(key)
    expect(page.locator("#enlarged")).to_be_visible()
    for key in ("Escape", "Tab"):
        page.keyboard.press(key)
    neighbour = page.locator("#details .card:focus").get_attribute("title")
    page.keyboard.press("Enter")
    expect(page.locator("#details .path")).to_have_text(neighbour)
    page.keyboard.press("Escape")
    expect(page.locator("#canvas")).to_be_focused()


def test_long_pictures_are_wide_and_one_cluster_is_singular(tmp_path, open_page):
    strips = np.stack([np.hstack([scene(number, 32) for number in range(first, first + 12)]) for first in (0, 12)])
    page = open_page(explore(strips, tmp_path).out)
    expect(page.locator("nav a").first).to_have_text("1 cluster")
    box = page.locator("#clusters .card img").first.bounding_box()
    assert box["width"] > 300 and box["width"] / box["height"] == pytest.approx(12, rel=0.05)
