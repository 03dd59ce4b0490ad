"""The labelling page in a real browser."""

import csv
import shutil

import numpy as np
import pytest
import tifffile
from playwright.sync_api import expect, sync_playwright
from support import write_classes

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
CLASSES, HOSTILE = ("reds", "greens", "blues"), "<img src=x onerror=alert(1)>"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    context, events = browser.new_context(viewport={"width": 900, "height": 600}), []

    def opened(port):
        page, url = context.new_page(), f"http://127.0.0.1:{port}/token/"
        page.on("pageerror", lambda error: events.append(error))
        page.on("request", lambda request: request.url.startswith(url) or events.append(request.url))
        page.goto(url)
        shown(page)
        return page

    yield opened
    context.close()
    assert events == []


def shown(page):
    page.wait_for_selector("#picture.seen:not(.loading)")
    return page.inner_text("#path")


def saved(page, table):
    """What the file holds at the moment when the page says that all is saved."""
    page.wait_for_selector("#saved.good")
    with table.open(newline="") as file:
        return {row["path"]: (row["label"], row["chosen_by"]) for row in csv.DictReader(file) if row["label"]}


def labels(page, table):
    return {path: label for path, (label, _) in saved(page, table).items()}


def test_by_keyboard_from_nothing(serve, visit, table):
    page = visit(serve()[0])
    page.keyboard.type(f"{HOSTILE}\nsecond\n")
    page.keyboard.press("Escape")
    expect(page.locator(".class span")).to_have_text([HOSTILE, "second"])
    paths = []
    for key in "12s":
        paths.append(shown(page))
        page.keyboard.press(key)
    assert labels(page, table) == {paths[0]: HOSTILE, paths[1]: "second"} and shown(page) not in paths
    page.reload()
    expect(page.locator("#count")).to_have_text("2")
    page.keyboard.type("uu")
    expect(page.locator("#path")).to_have_text(paths[1])
    assert labels(page, table) == {paths[0]: HOSTILE}
    shown(page)
    page.keyboard.press("1")
    assert shown(page) == paths[2]


@pytest.mark.slow
def test_by_mouse_through_a_batch_a_doubt_and_a_renaming(serve, visit, table):
    rows = [f"{name}/{number}.png,{name}" for name in CLASSES for number in range(8)]
    table.write_text("\n".join(["path,label", *rows, "reds/8.png,blues"]))
    page = visit(serve(classes=CLASSES)[0])
    page.click("[data-view=doubted]")
    page.click("text=Change to reds")
    assert labels(page, table)["reds/8.png"] == "reds"

    page.click("[data-view=batch]")
    page.click(".class:has-text('greens')")
    expect(page.locator("#heading")).to_have_text("Are these all greens?")
    expect(page.locator("#confirm")).to_be_enabled()
    page.locator(".card").first.click()
    left_out, *others = [card.get_attribute("title") for card in page.locator(".card").all()]
    page.click("#confirm")
    grid = {path: label for path, (label, how) in saved(page, table).items() if how == "grid"}
    assert others and grid == {path: path.split("/")[0] for path in others}
    page.click("[data-view=one]")
    assert shown(page) == left_out
    page.click(".class:has-text('blues')")
    assert saved(page, table)[left_out] == ("blues", "user")

    page.click("[data-view=labelled]")
    page.locator(".card").first.click()
    assert shown(page) == left_out
    page.click(".class:has-text('greens')")
    page.click("[aria-label='Rename greens']")
    page.keyboard.type("leaves\n")
    assert {label for path, label in labels(page, table).items() if "greens" in path} == {"leaves"}
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.slow
def test_two_tabs_and_a_lost_server_lose_nothing(serve, visit, table):
    port, stop = serve(classes=CLASSES)
    first, second = visit(port), visit(port)
    stale = second.request.get(f"{second.url}state").json()  # so that it stays at an image that the first tab labels
    second.route("**/state", lambda route: route.fulfill(json=stale))
    path = shown(second)
    first.keyboard.press("1")
    assert labels(first, table) == {path: "reds"}
    second.keyboard.press("2")
    expect(second.locator("#alert")).to_contain_text("was labelled reds elsewhere")
    second.close()

    later = shown(first)
    stop()
    first.keyboard.press("3")
    expect(first.locator("#saved")).to_have_text("Not saved: 1 waiting")
    serve(port)
    assert labels(first, table) == {path: "reds", later: "blues"}
    expect(first.locator(".class span")).to_have_text(list(CLASSES))  # the keys have stayed


def test_several_findings_on_deep_images_of_many_bands(serve, visit, table, tmp_path):
    (data := tmp_path / "scenes").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(900, 1200, (3, 16, 16, 7), np.uint16)):
        tifffile.imwrite(data / f"{number}.tif", pixels, photometric="minisblack", planarconfig="contig")
    page = visit(serve(data=data, classes=CLASSES, multilabel=True)[0])
    with page.expect_response(lambda response: "band=6&band=6&band=6" in response.url and response.ok):
        page.select_option("[aria-label='Red band']", "6")
    paths = []
    for keys in ("1232\n", "\n", "2\n"):
        paths.append(shown(page))
        page.keyboard.type(keys)
    assert labels(page, table) == dict(zip(paths, ["blues|reds", "(no finding)", "greens"], strict=True))
    expect(page.locator("#done")).to_be_visible()


def twice(page, selector=None, key="Enter"):
    """A second click or key 100 ms after the first. The page's clock decides, since the test's machine may be busy."""
    page.evaluate(
        """async ([selector, key]) => {
            const event = () => selector
                ? new MouseEvent("click", { bubbles: true })
                : new KeyboardEvent("keydown", { key, code: key, bubbles: true });
            const target = () => document.querySelector(selector ?? "body");
            const [first, second] = [event(), event()];
            Object.defineProperty(second, "timeStamp", { value: first.timeStamp + 100 });
            target().dispatchEvent(first);
            await new Promise((resolve) => setTimeout(resolve, 900)); // by when the next images show
            target().dispatchEvent(second);
        }""",
        [selector, key],
    )


@pytest.mark.slow
def test_a_double_click_or_key_counts_once_in_every_view(serve, visit, table, tmp_path):
    rows = [f"{name}/{number}.png,{name}" for name in CLASSES for number in range(8)]
    table.write_text("\n".join(["path,label", *rows, "reds/8.png,blues", "greens/8.png,reds"]))
    page = visit(serve(data=write_classes(tmp_path / "images", count=90), classes=CLASSES)[0])
    twice(page, key="1")
    expect(page.locator("#too-quick")).to_be_visible()
    shown(page)
    twice(page, ".class")
    assert len(labels(page, table)) == 28
    page.keyboard.type("uu")
    expect(page.locator("#count")).to_have_text("26")

    page.click("[data-view=batch]")
    for selector, count in (("#confirm", 50), (None, 74)):
        expect(page.locator("#confirm")).to_be_enabled()
        twice(page, selector)
        assert len(labels(page, table)) == count

    page.click("[data-view=doubted]")
    expect(page.locator(".choice").last).to_be_enabled()
    doubted = page.locator(".card").count()
    twice(page, ".choice")
    expect(page.locator(".card")).to_have_count(doubted - 1)


@pytest.mark.slow
def test_a_batch_confirms_only_what_has_been_in_view_and_lists_go_on(serve, visit, table, tmp_path):
    rows = [f"{name}/{number}.png,{name}" for name in CLASSES for number in range(45)]
    table.write_text("\n".join(["path,label", *rows]))
    page = visit(serve(data=write_classes(tmp_path / "images", count=80), classes=CLASSES)[0])
    page.click("[data-view=labelled]")
    expect(page.locator("#more")).to_contain_text("120 of 135")
    page.click("#show-more")
    expect(page.locator(".card")).to_have_count(135)

    page.set_viewport_size({"width": 375, "height": 600})
    page.click("[data-view=batch]")
    expect(page.locator("#confirm")).to_be_enabled()
    bottom = page.evaluate("document.getElementById('cards').getBoundingClientRect().bottom")
    in_view = {card.get_attribute("title") for card in page.locator(".card").all() if card.bounding_box()["y"] < bottom}
    page.click("#confirm")
    confirmed = {path for path, (_, how) in saved(page, table).items() if how == "grid"}
    assert confirmed and confirmed <= in_view and len(in_view) < 24


def test_a_table_that_is_moved_is_named_and_nothing_is_lost(serve, visit, table):
    page = visit(serve(classes=CLASSES)[0])
    first = shown(page)
    page.keyboard.press("1")
    assert labels(page, table) == {first: "reds"}
    table.rename(table.with_name("moved.csv"))
    second = shown(page)
    page.keyboard.press("2")
    expect(page.locator("#alert")).to_contain_text("is gone")
    assert not table.exists()
    page.click("#restore")
    assert labels(page, table) == {first: "reds", second: "greens"}


def test_a_key_shows_the_map_but_never_for_an_image_that_measures_the_accuracy(serve, visit, table):
    rows = [f"{name}/{number}.png,{name}," for name in CLASSES for number in range(4)]
    table.write_text("\n".join(["path,label,chosen_by", *rows, "reds/10.png,,uncertain", "reds/11.png,,random"]))
    page = visit(serve(classes=CLASSES)[0])
    page.keyboard.press("m")
    page.wait_for_selector("#picture[src^='map?']:not(.loading)")
    assert shown(page) == "reds/10.png"
    page.keyboard.press("s")
    expect(page.locator("#path")).to_have_text("reds/11.png")
    page.wait_for_selector("#picture[src^='image?']:not(.loading)")
    expect(page.locator("#map")).to_be_disabled()
    assert page.request.get(f"{page.url}map?path=reds/11.png").status == 404


def test_typing_names_never_labels(serve, visit, table):
    page = visit(serve(multilabel=True)[0])
    page.keyboard.type("water\n\nquarry\n1 road\n")
    expect(page.locator(".class span")).to_have_text(["water", "quarry", "1 road"])
    assert labels(page, table) == {}


@pytest.mark.slow
def test_crosses_outlast_a_renaming_and_its_undo(serve, visit, table):
    table.write_text("\n".join(["path,label", *(f"{name}/{n}.png,{name}" for name in CLASSES for n in range(8))]))
    page = visit(serve(classes=CLASSES)[0])
    page.click("[data-view=batch]")
    expect(page.locator("#heading")).to_have_text("Are these all reds?")
    page.locator(".card").first.click()
    rejected = page.locator(".card").first.get_attribute("title")
    for old, new in (("reds", "pinks"), ("blues", "greens")):
        page.click(f"[aria-label='Rename {old}']")
        page.keyboard.type(f"{new}\n")
    expect(page.locator(".class span")).to_have_text(["pinks", "greens"])
    page.keyboard.press("u")
    expect(page.locator(".class")).to_have_count(3)
    expect(page.locator("#heading")).to_have_text("Are these all pinks?")
    expect(page.locator(".card[aria-checked=false]")).to_have_attribute("title", rejected)
    others = {card.get_attribute("title") for card in page.locator(".card").all()} - {rejected}
    page.click("#confirm")
    assert {path for path, row in saved(page, table).items() if row == ("pinks", "grid")} == others != set()


@pytest.mark.slow
def test_an_editors_save_is_merged_and_a_label_waits_while_it_is_invalid(serve, visit, table):
    page, given, texts = visit(serve(classes=CLASSES)[0]), {}, []
    for _ in range(3):
        given[shown(page)] = "reds"
        page.keyboard.press("1")
        assert labels(page, table) == given
        texts.append(table.read_text())
    table.write_text(texts[0] + "blues/0.png,a,b,c,d\n")
    given[shown(page)] = "greens"
    page.keyboard.press("2")
    expect(page.locator("#saved")).to_have_text("Not saved: 1 waiting")
    table.write_text(texts[0])
    expect(page.locator("#offer")).to_contain_text("put back")
    assert labels(page, table) == given


@pytest.mark.slow
@pytest.mark.parametrize(("width", "font"), [(1100, 16), (1100, 32), (375, 32)])
def test_a_batch_shows_all_that_it_will_save_also_in_large_text(serve, visit, table, width, font):
    findings = {name: f"{name} at the edge|pleural effusion of the {name}|widened mediastinum" for name in CLASSES}
    table.write_text(
        "\n".join(["path,label", *(f"{name}/{n}.png,{findings[name]}" for name in CLASSES for n in range(8))])
    )
    page = visit(serve(multilabel=True)[0])
    page.set_viewport_size({"width": width, "height": 700})
    page.evaluate(f"document.documentElement.style.fontSize = '{font}px'")
    page.click("[data-view=batch]")
    expect(page.locator(".card span").first).to_contain_text("widened mediastinum")
    too_wide = (
        "(nodes) => nodes.filter((node) => node.scrollWidth > node.clientWidth + 1).map((node) => node.outerHTML)"
    )
    parts = page.locator("html, main, aside, button, .card span, .class span")
    assert parts.evaluate_all(too_wide) == []
    page.click("[data-view=one]")
    shown(page)
    page.keyboard.type("123")
    assert parts.evaluate_all(too_wide) == []
