"""Every kind of page, in a real browser."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from support import QUICK, shrink_experiments, write_classes, write_copies

import augwise

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = ("<script>alert(1)", '"><img src=x onerror=alert(2)>', "{{ 7 }} $\\bad{$ " + "long" * 30)

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")


@pytest.fixture(scope="module")
def pages(tmp_path_factory, trained, folder):
    root = tmp_path_factory.mktemp("pages")
    data, run = write_classes(root / "<i>data", HOSTILE, 14), root / "<u>run"
    augwise.train(data, run, **QUICK)
    options = {"finetune_steps": 1, "against": run, "sample": 8, "quiet": True}
    augwise.evaluate(run, data, protocol="all", report=root / "evaluation.html", **options)
    augwise.diagnose(run, data, policy="flip", report=root / "diagnosis.html", quiet=True)
    augwise.compare([run, trained.out], root / "comparison.html", quiet=True)
    augwise.advise(data, policy=["crop", "standard"], report=root / "advice.html", quiet=True)
    augwise.predict(run, folder / "reds", root / "prediction.csv", fit=data, quiet=True)
    return {path.stem: path for path in root.rglob("*.html")}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.mark.parametrize("name", ["report", "evaluation", "diagnosis", "comparison", "advice", "prediction"])
@pytest.mark.parametrize("width", [1200, 375])
@pytest.mark.slow
def test_a_page_is_quiet_offline_whole_and_shows_names_as_text(browser, pages, name, width):
    page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    for kind in ("console", "pageerror", "dialog", "request"):
        page.on(kind, lambda event: events.append(getattr(event, "url", str(event))))
    page.goto(pages[name].as_uri())
    assert [event for event in events if not event.startswith("data:")] == [pages[name].as_uri()]
    assert all(text in page.inner_text("main") for text in (["<i>data"] if name == "advice" else HOSTILE))
    assert page.locator("script, u, img[onerror]").count() == 0
    assert page.evaluate("document.images.length > 0 && [...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.slow
def test_an_experiments_page_fits_a_phone_and_shows_its_chart(browser, tmp_path, monkeypatch):
    shrink_experiments(monkeypatch)
    result = augwise.reproduce("looc-rotation", out=tmp_path, data=write_copies(tmp_path / "copies"), seeds=1)
    page = browser.new_page(viewport={"width": 375, "height": 800}, offline=True)
    page.goto(Path(result.report).as_uri())
    assert page.evaluate("document.images[0].naturalWidth > 0 && document.documentElement.scrollWidth <= 375")
