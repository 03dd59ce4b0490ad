"""Numbers and grades on the labelling page."""

import shutil
import sys
import threading

import pytest
from dots import GRADES, rows_of, write_dots, write_table
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

import augwise
from augwise.errors import InputError

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def mean_colour(images):
    return images.mean(dim=(2, 3))


@pytest.fixture
def dots(tmp_path):
    return tmp_path / "images", write_dots(tmp_path / "images", 60)


@pytest.fixture
def label(dots, table, monkeypatch):
    """Calls `augwise.label`, until `use` has done with its page in a browser."""

    def label(use, **options):
        def serve(app, listener, browse):
            server, errors = make_server("127.0.0.1", 0, app, threaded=True), []
            threading.Thread(target=server.serve_forever, args=[0.02]).start()
            try:
                with sync_playwright() as playwright:
                    page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
                    page.on("pageerror", lambda error: errors.append(error))
                    page.goto(f"http://127.0.0.1:{server.port}/{app.config['TOKEN']}/")
                    use(page)
                    page.wait_for_selector("#saved.good")
            finally:
                server.shutdown()
            assert errors == []

        expect.set_options(timeout=30_000)
        monkeypatch.setattr(sys.modules[augwise.label.__module__], "serve", serve)
        return augwise.label(mean_colour, dots[0], table, size=16, port=0, quiet=True, **options)

    return label


def shown(page):
    page.wait_for_selector("#picture.seen:not(.loading)")
    return page.inner_text("#path")


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")
def test_numbers_are_typed_and_a_slip_is_not_saved(label, dots, table):
    counts, typed = dots[1], []
    write_table(table, "label", {name: f"{count}.5" for name, count in list(counts.items())[:25]})

    def use(page):
        expect(page.locator("#figure")).to_have_text("expected error")
        for text in ("{},25\n", "{}\n"):
            typed.append(shown(page))
            page.keyboard.type(text.format(counts[typed[-1]]))
            expect(page.locator("#path")).not_to_have_text(typed[-1])
        page.keyboard.press("u")
        expect(page.locator("#path")).to_have_text(typed[-1])
        shown(page)
        page.keyboard.type("1..2\n")
        expect(page.locator("#alert")).to_contain_text("'1..2' is not saved")

    result = label(use)
    rows = rows_of(table)
    assert rows[typed[0]]["label"] == f"{counts[typed[0]]}.25" and not rows.get(typed[1], {}).get("label")
    assert result.labelled == 26 and result.counts == {} and result.expected.error < result.expected.guessing / 2


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no Chromium on the PATH")
def test_grades_keep_the_order_of_their_keys_also_after_a_restart(label, dots, table):
    counts, ripeness = dots[1], ("green", "turning", "ripe", "over")
    write_table(table, "label", {name: ripeness[count // 10] for name, count in list(counts.items())[:30]})
    with pytest.raises(InputError, match="order of the grades"):
        label(shown, task="grade")

    def use(page):
        path = shown(page)
        page.keyboard.press(str(counts[path] // 10 + 1))
        expect(page.locator("#path")).not_to_have_text(path)
        expect(page.locator("#accuracy")).to_contain_text("grades")
        page.keyboard.press("v")
        page.wait_for_selector(".card")

    label(use, task="grade", classes=ripeness)
    result = label(use)
    assert tuple(result.expected.scale.grades) == ripeness and result.labelled == 32 and result.expected.kappa > 0.6


def test_label_studio_is_asked_for_grades_in_their_order(dots, table, tmp_path):
    write_table(table, "label", {name: GRADES[count // 10] for name, count in list(dots[1].items())[:30]})
    options = {"size": 16, "tasks": tmp_path / "tasks.json", "count": 10, "quiet": True}
    result = augwise.label(mean_colour, dots[0], table, task="grade", **options)
    assert tuple(result.counts) == GRADES and result.expected.kappa > 0.6


@pytest.mark.parametrize("task", ["grade", "grade=None,mild,moderate,severe"])
def test_a_grade_in_capitals_or_a_dash_is_no_further_grade(dots, table, tmp_path, task):
    words = ("none", "mild", "moderate", "severe")
    cells = {name: words[count // 10] for name, count in list(dots[1].items())[:30]}
    lowest = [name for name, word in cells.items() if word == "none"]
    unmeasured = list(dots[1])[30]
    write_table(table, "label", cells | dict.fromkeys(lowest[1::2], "NONE") | {unmeasured: "-"})
    result = augwise.label(mean_colour, dots[0], table, task=task, size=16, tasks=tmp_path / "t.json", quiet=True)
    counts = [(name.lower(), count) for name, count in result.counts.items()]
    assert counts == [(word, list(cells.values()).count(word)) for word in words]
    assert result.expected.kappa > 0.6
