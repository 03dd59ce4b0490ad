"""Painting masks: what reaches the files, what is learnt from them, and the page in a real browser."""

import csv
import shutil
import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from labelling.test_page import CHROMIUM, HOSTILE, browser  # noqa: F401 (a fixture)
from PIL import Image
from playwright.sync_api import expect
from support import refusal, save_image
from werkzeug.serving import make_server

import augwise
from augwise.device import Machine
from augwise.errors import InputError
from augwise.labelling.painting.edits import as_png
from augwise.labelling.painting.serving import open_painter, painting_app
from augwise.progress import Progress
from augwise.segmentation.marks import Marks
from augwise.sources import open_catalog

HEIGHT, WIDTH = 56, 84
LEFT, RIGHT = [(6.5, 8.5), (6.5, 48.5)], [(77.5, 8.5), (77.5, 48.5)]
QUIET = Progress(quiet=True)


def truth(number):
    """Class 1 lies right of an edge, whose place differs."""
    return (np.indices((HEIGHT, WIDTH))[1] >= 30 + 4 * number).astype(np.uint8)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    root = tmp_path_factory.mktemp("halves")
    for number in range(6):
        colours = np.array([(40, 160, 60), (200, 50, 50)])[truth(number)]
        noise = np.random.default_rng(number).normal(0, 4, colours.shape)
        save_image(root / f"{number}.png", (colours + noise).clip(0, 255).astype(np.uint8))
    return root


@pytest.fixture
def masks(tmp_path):
    return tmp_path / "masks"


class Tab:
    def __init__(self, painter, classes):
        self.painter = painter
        self.app = painting_app(painter, classes, None, "token")
        self.client = self.app.test_client()
        self.key = self.get("state")["state"]["table"]

    def get(self, what, **query):
        return self.client.get(f"/token/{what}", query_string=query).json

    def post(self, action, body):
        return self.client.post(f"/token/{action}?table={self.key}", json=body)

    def stroke(self, path, label, points, radius=3.5):
        return self.post("stroke", {"path": path, "label": label, "points": points, "radius": radius})

    def undo(self, response):
        return self.post(**response.json["undo"])


@pytest.fixture
def start(teacher, images, masks):
    def started(classes=("leaf", "rust"), data=images, ignore=None, first=None):
        options = {"size": 56, "strict": False, "read": None, "ignore": ignore}
        return Tab(open_painter(teacher, data, masks, first, options, 0, Machine.choose("cpu"), QUIET), classes)

    return started


def values(masks, number=0):
    return np.asarray(Image.open(masks / f"{number}.png"))


def as_segment_reads(masks, data, image):
    """Each pixel's class by its name, or an empty one."""
    catalog = open_catalog(data)
    marks = Marks.find(masks, catalog, QUIET)
    names = np.array([*marks.legend.names, *[""] * (256 - len(marks.legend.names))])
    return names[marks.legend.mask_of(marks._drawers[image]())]


def test_a_stroke_marks_what_is_within_its_radius(start, masks):
    start().stroke("0.png", "rust", [(10.5, 10.5), (60.5, 40.5)], radius=5.5)
    rows, columns = np.indices((HEIGHT, WIDTH)) - 10
    along = ((50 * columns + 30 * rows) / (50**2 + 30**2)).clip(0, 1)
    distances = np.hypot(columns - 50 * along, rows - 30 * along)
    assert (values(masks)[distances < 4.5] == 1).all() and (values(masks)[distances > 6.5] == 255).all()
    assert (masks / "classes.txt").read_text() == "leaf\nrust\n"


def test_an_undo_outlasts_a_restart_and_spares_later_strokes(start, masks):
    tab = start()
    first = tab.stroke("0.png", "leaf", [(0, 20), (80, 20)])
    assert tab.stroke("0.png", "leaf", [(0, 20), (80, 20)]).json["undo"] is None  # as when an answer was lost
    second = tab.stroke("0.png", "rust", [(40, 0), (40, 50)])
    crossing = values(masks) == 1
    tab = start(classes=())
    assert "painted over since" in tab.undo(first).json["warning"]
    np.testing.assert_array_equal(values(masks), np.where(crossing, 1, 255))
    tab.undo(second)
    assert set(np.unique(values(masks))) == {0, 255}
    erased = tab.stroke("0.png", None, [(40, 20)], radius=30)
    assert not (masks / "0.png").exists() and erased.json["state"]["marked"] == []
    tab.undo(erased)
    assert set(np.unique(values(masks))) == {0, 255}


@pytest.mark.parametrize(
    ("picture", "adds"),
    [
        (lambda mask: Image.fromarray(mask * np.uint8(7)), True),
        (lambda mask: Image.fromarray(mask > 0), False),
        (lambda mask: Image.fromarray(np.array([(0, 0, 0), (9, 90, 200)], np.uint8)[mask]), True),
        (lambda mask: Image.fromarray(np.array([(0, 0, 0), (9, 90, 200)], np.uint8)[mask]).quantize(2), True),
    ],
    ids=["index", "black and white", "colour", "palette"],
)
def test_the_users_masks_keep_their_form_their_meaning_and_a_copy(start, images, masks, picture, adds):
    masks.mkdir()
    picture(truth(0)).save(masks / "0_mask.png")
    picture(truth(0)).save(masks / "1.bmp")
    original = (masks / "0_mask.png").read_bytes()
    tab = start(classes=("one", "other"))
    before = as_segment_reads(masks, images, "0.png")
    assert {before[0, 0], before[0, -1]} == {"one", "other"}

    assert (tab.post("classes", {"name": "third"}).status_code == 200) == adds
    label = "third" if adds else before[0, -1]
    tab.stroke("0.png", label, [(5, 5)], radius=0.5)
    tab.stroke("0.png", None, [(6, 5)], radius=0.5)
    tab.stroke("2.png", before[0, 0], [(5, 5)], radius=0.5)
    assert "only a PNG" in tab.stroke("1.png", label, [(5, 5)]).json["error"]
    np.testing.assert_array_equal(as_segment_reads(masks, images, "1.png"), before)
    assert set(as_segment_reads(masks, images, "2.png").ravel()) == {before[0, 0], ""}
    before[5, 5:7] = label, ""
    np.testing.assert_array_equal(as_segment_reads(masks, images, "0.png"), before)
    start(classes=()).stroke("0.png", label, LEFT)
    assert (masks / ".0_mask.png.original").read_bytes() == original


def test_images_of_one_name_get_masks_of_their_own(start, images, masks, tmp_path):
    paths = ["x.png", "sub/x.png", "sub/y.png", "sub/y.bmp", "sub/z.png"]
    for path in paths:
        save_image(tmp_path / "data" / path, np.asarray(Image.open(images / "0.png")))
    tab = start(data=tmp_path / "data")
    for place, path in enumerate(paths):
        assert tab.stroke(path, "rust", [(place, 0)], radius=0.5).status_code == 200
    for place, path in enumerate(paths):
        assert np.flatnonzero(as_segment_reads(masks, tmp_path / "data", path) == "rust").tolist() == [place]


def test_a_stroke_waits_while_the_folder_is_gone_or_wrong_and_joins_an_editors_work(start, masks, tmp_path):
    tab = start()
    tab.stroke("0.png", "leaf", LEFT)
    masks.rename(tmp_path / "away")
    assert tab.stroke("0.png", "rust", RIGHT).status_code == 503 and not masks.exists()
    (tmp_path / "away").rename(masks)
    shutil.copy(masks / "0.png", masks / "stray.png")
    assert tab.stroke("0.png", "rust", RIGHT).status_code == 503
    (masks / "stray.png").unlink()
    with Image.open(masks / "0.png") as edited:
        edited.putpixel((40, 0), 1)
        edited.save(masks / "0.png")
    assert tab.stroke("0.png", "rust", RIGHT).status_code == 200
    assert values(masks)[[20, 0, 20], [6, 40, 77]].tolist() == [0, 1, 1]

    Image.open(masks / "0.png").resize((20, 20)).save(masks / "1.png")
    assert "20 x 20 px" in tab.get("marks", path="1.png")["obstacle"]
    assert tab.stroke("1.png", "rust", LEFT).status_code == 409 and values(masks, 1).shape == (20, 20)


def test_it_learns_asks_about_the_least_sure_image_and_accepts_what_was_seen(start, masks):
    tab = start(ignore="0,0,84,2")
    tab.stroke("0.png", "leaf", LEFT)
    assert tab.get("prediction", path="0.png") == {}
    tab.stroke("0.png", "rust", RIGHT)
    tab.stroke("0.png", "leaf", [(24, 8), (24, 48)])
    tab.stroke("0.png", "rust", [(36, 8), (36, 48)])
    while tab.painter.step():
        pass
    offered = [tab.get("next")["path"] for _ in range(6)]
    head, _ = tab.painter._head()
    sureness = {f"{n}.png": head(tab.painter._features(f"{n}.png")).amax(dim=1)[0, 2:].mean() for n in range(1, 6)}
    assert offered[:5] == sorted(sureness, key=sureness.get) and offered[5] == offered[0]

    tab.stroke("1.png", "rust", [(2, 50)], radius=0.5)
    seen = tab.get("prediction", path="1.png")
    accepted = tab.post("accept", {"path": "1.png", "classes": seen["classes"], "png": seen["png"]})
    mask = values(masks, 1)
    assert (mask[2:] == truth(1)[2:]).mean() > 0.9 and mask[50, 2] == 1 and (mask[:2] == 255).all()
    assert seen["shares"][1] == pytest.approx((mask[2:] == 1).mean(), abs=0.002)
    tab.undo(accepted)
    assert np.count_nonzero(values(masks, 1) != 255) == 1


def test_the_images_of_a_table_come_first(start, tmp_path):
    (tmp_path / "faults.csv").write_text("path,label,chosen_by\n4.png,,rare\n1.png,,rare\n3.png,,random\n")
    tab = start(first=tmp_path / "faults.csv")
    tab.stroke("1.png", "leaf", LEFT)
    assert [tab.get("next")["path"] for _ in range(2)] == ["4.png", "3.png"]


def test_bad_requests_change_nothing(start, masks):
    tab = start()
    large = as_png(np.zeros((HEIGHT + 1, WIDTH), np.uint8))
    for action, body in [
        ("stroke", {"path": "../x.png", "label": "leaf", "points": LEFT, "radius": 2}),
        ("stroke", {"path": "0.png", "label": "unknown", "points": LEFT, "radius": 2}),
        ("stroke", {"path": "0.png", "label": "leaf", "points": [], "radius": 2}),
        ("accept", {"path": "0.png", "classes": ["leaf"], "png": "no picture"}),
        ("accept", {"path": "0.png", "classes": ["leaf"], "png": large}),
        ("classes", {"name": " "}),
    ]:
        assert tab.post(action, body).status_code == 409
    stroke = {"path": "0.png", "label": "leaf", "points": LEFT, "radius": 2}
    assert tab.client.post("/token/stroke?table=other", json=stroke).status_code == 409
    assert tab.client.post(f"/wrong/stroke?table={tab.key}", json=stroke).status_code == 403
    assert [file.name for file in masks.iterdir()] == ["classes.txt"]


def test_what_could_lose_work_is_refused_at_the_start(start, teacher, images, masks):
    assert "holds the images" in refusal("label", teacher, images, "--masks", images)
    assert "no use for --multilabel" in refusal("label", teacher, images, "--masks", masks, "--multilabel")
    masks.mkdir()
    shape = '{"label": "a", "points": [[0, 0], [9, 0], [9, 9]], "shape_type": "polygon"}'
    (masks / "0.json").write_text(f'{{"imagePath": "0.png", "imageHeight": 56, "imageWidth": 84, "shapes": [{shape}]}}')
    with pytest.raises(InputError, match="has outlines"):
        start()


@pytest.fixture
def serving(start):
    """Starts a server, and gives its port and a function that stops it."""

    @contextmanager
    def served(port, classes):
        tab = start(classes)
        server = make_server("127.0.0.1", port, tab.app, threaded=True)
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        with tab.painter.working():
            thread.start()
            try:
                yield server.port
            finally:
                server.shutdown()
                thread.join()

    with ExitStack() as running:
        yield lambda port=0, classes=(): (running.enter_context(served(port, classes)), running.close)


@pytest.fixture
def visit(browser):  # noqa: F811
    context, errors = browser.new_context(viewport={"width": 1100, "height": 700}), []

    def opened(port):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"http://127.0.0.1:{port}/token/#image=0.png")
        page.wait_for_selector("#sheet.ready")
        return page

    yield opened
    context.close()
    assert errors == []


def drag(page, points):
    """Through points in the image's own pixels, however it is zoomed."""
    box = page.locator("#sheet").bounding_box()
    first, *others = [(box["x"] + x * box["width"] / WIDTH, box["y"] + y * box["height"] / HEIGHT) for x, y in points]
    page.mouse.move(*first)
    page.mouse.down()
    for point in others:
        page.mouse.move(*point, steps=2)
    page.mouse.up()


def settled(page):
    page.wait_for_selector("#saved.good")
    page.wait_for_selector("#sheet.ready.settled")


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")
def test_from_nothing_to_areas_in_a_browser(serving, visit, teacher, images, masks, tmp_path):
    page = visit(serving()[0])
    page.keyboard.type(f"{HOSTILE}\nrust\n")
    page.keyboard.press("Escape")
    expect(page.locator(".class span")).to_have_text([HOSTILE, "rust"])
    page.keyboard.type("]]]")
    for key, x in (("1", 6), ("1", 24), ("2", 36), ("2", 77)):
        page.keyboard.press(key)
        drag(page, [(x, 8), (x, 48)])
    expect(page.locator("#prediction")).to_be_visible()
    settled(page)
    painted = values(masks)
    assert painted[28, [6, 24, 36, 77, 50]].tolist() == [0, 0, 1, 1, 255]

    page.mouse.move(*(lambda box: (box["x"] + 5, box["y"] + box["height"] / 2))(page.locator("#sheet").bounding_box()))
    page.keyboard.type("ze")
    drag(page, [(6.5, 28.5)])
    settled(page)
    erased = np.argwhere(values(masks) != painted)
    assert 1 <= len(erased) <= 9 and erased.mean(axis=0).tolist() == [28, 6]
    expect(page.locator("#zoom")).to_have_attribute("aria-pressed", "true")
    page.reload()
    settled(page)
    page.keyboard.press("u")
    settled(page)
    np.testing.assert_array_equal(values(masks), painted)

    page.keyboard.press("s")
    expect(page.locator("#path")).not_to_have_text("0.png")
    settled(page)
    accepted = page.inner_text("#path")
    page.wait_for_timeout(400)
    page.keyboard.press("Enter")
    expect(page.locator("#count")).to_have_text("2")
    assert set(np.unique(Image.open(masks / accepted))) == {0, 1}

    page.keyboard.type("g0.p\n")
    expect(page.locator("#path")).to_have_text("0.png")

    found = augwise.segment(teacher, images, tmp_path / "areas.csv", masks=masks, size=56, quiet=True)
    with open(found.out, encoding="utf-8-sig") as file:  # noqa: PTH123
        areas = {row["path"]: float(row["area_rust"]) for row in csv.DictReader(file)}
    assert found.classes == [HOSTILE, "rust"] and areas["2.png"] == pytest.approx(truth(2).mean(), abs=0.06)


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")
def test_two_tabs_and_a_lost_server_lose_no_stroke(serving, visit, masks):
    port, stop = serving(classes=("leaf", "rust"))
    first, second = visit(port), visit(port)
    drag(first, LEFT)
    second.keyboard.press("2")
    drag(second, RIGHT)
    settled(first)
    settled(second)
    assert values(masks)[28, [6, 77]].tolist() == [0, 1]

    stop()
    drag(second, [(50.5, 8), (50.5, 48)])
    expect(second.locator("#saved")).to_have_text("1 change not saved yet")
    assert values(masks)[28, 50] == 255
    serving(port)
    settled(second)
    settled(first)
    first.keyboard.press("u")
    settled(first)
    assert values(masks)[28, [6, 50, 77]].tolist() == [255, 1, 1]
