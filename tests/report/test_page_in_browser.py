"""Pages in Chromium, with its network off. `make test-browser` runs these; else they skip."""

import os
import shutil

import pytest

import perfmodel as pm

if os.environ.get("PERFMODEL_BROWSER") != "required":
    pytest.skip("run by make test-browser", allow_module_level=True)

from playwright.sync_api import expect, sync_playwright

MARKUP = "</script><b id=pwned>x</b><a href='#'>y</a>"
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def table():
    over = {"system.name": [MARKUP, "plain"], "task.tp": [1, 2, 4, 5], "task.seq_len": [128, 512]}
    model = {**pm.load_model("gpt2").config, "name": MARKUP}
    return pm.sweep(model, "h100-8", {"global_batch": 16}, over)


@pytest.fixture(scope="module")
def visit(table, tmp_path_factory):
    pm.report.write_page(table, path := tmp_path_factory.mktemp("pages") / "sweep.html")
    chromium = shutil.which("chromium")
    assert chromium, "install Chromium, or put it on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)

        def opened(width, faults):
            tab = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
            tab.on("pageerror", faults.append)
            tab.on("console", lambda message: faults.append(message.text))
            tab.on("request", lambda x: x.url.startswith("http") and faults.append(x.url))
            tab.goto(path.as_uri())
            return tab

        yield opened


@pytest.fixture
def tab(visit, request):
    faults = []
    yield (opened := visit(getattr(request, "param", 1280), faults))
    opened.close()
    assert faults == []


def column(tab, label):
    place = tab.locator("#table thead th").all_inner_texts().index(label) + 1
    return tab.locator(f"#table tbody tr > :nth-child({place})").all_inner_texts()


@pytest.mark.parametrize("tab", [360, 1280], indirect=True)
def test_it_loads_offline_and_fits_the_screen(tab):
    expect(tab.locator("#scatter .scatterlayer .point")).to_have_count(12)  # tp 5 is illegal
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
    widths = tab.locator("img").evaluate_all("images => images.map(x => x.naturalWidth)")
    assert len(widths) >= 3 and min(widths) > 100
    expect(tab.locator(".tiles b").first).to_be_in_viewport()


def test_a_heading_sorts_both_ways_with_blanks_last(tab, table):
    for ascending in (True, False):
        tab.get_by_role("button", name="step time (s)").click()
        times = [float(text or "nan") for text in column(tab, "step time (s)")]
        expected = list(table["step_time_s"].sort_values(ascending=ascending))
        assert times == pytest.approx(expected, rel=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("text", "kept"), [("2", [2]), ("<4", [1, 2]), ("2..4", [2, 4]), ("<two", [1, 2, 4, 5])]
)
def test_a_filter_acts_on_the_table_and_the_scatter(tab, text, kept):
    tab.get_by_label("Filter TP").fill(text)
    assert sorted(map(int, column(tab, "TP"))) == sorted(4 * kept)
    expect(tab.locator("#scatter .scatterlayer .point")).to_have_count(4 * len(set(kept) - {5}))


def test_a_point_shows_its_row_and_a_row_its_point(tab, table):
    tab.get_by_label("Filter name").fill("plain")
    points = tab.locator("#scatter .scatterlayer .point")
    points.first.scroll_into_view_if_needed()
    lowest = max((point.bounding_box() for point in points.all()), key=lambda box: box["y"])
    tab.mouse.move(lowest["x"] + lowest["width"] / 2, lowest["y"] + lowest["height"] / 2)
    slowest = f"{table['tokens_per_s'].min():,.0f}"
    expect(tab.locator("#card")).to_contain_text(slowest)
    expect(tab.locator("#table .marked")).to_contain_text(slowest)
    tab.locator("#table tbody tr").nth(1).hover()
    expect(tab.locator("#scatter .hovertext")).to_have_text(f"row {column(tab, 'row')[1]}")


def test_markup_in_names_stays_text(tab):
    for axis in ("#x", "#colour"):
        tab.select_option(axis, label="name")
    expect(tab.locator("h1")).to_contain_text(MARKUP)
    assert MARKUP in column(tab, "name")
    expect(tab.locator("#scatter .xtick", has_text="pwned")).to_have_text(MARKUP)
    expect(tab.locator("#scatter .legendtext", has_text="pwned")).to_have_text(MARKUP[:40])
    expect(tab.locator("#pwned, a")).to_have_count(0)
