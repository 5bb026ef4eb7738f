import shutil

import pytest
from made_up import NAMES, awkward_split, make_comparison, make_run

from fedco.report import write

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on PATH")
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", *QUIET])


def a_run(folder):
    equal = dict.fromkeys(map(str, range(10)), 0.1)
    return make_run(folder, [0.3, 0.5], awkward_split(), weights=lambda _: equal, data=NAMES[0], method=NAMES[0])


def a_comparison(folder):
    outcomes = {(name, alpha, seed): 0.5 + seed / 50 for name in NAMES[:5] for alpha in (0.1, 1.0) for seed in (0, 1)}
    return make_comparison(folder, outcomes | {(NAMES[0], 0.1, 1): "diverged"}, awkward_split())


@pytest.fixture(scope="module", params=[a_run, a_comparison])
def opened(request, browser, tmp_path_factory):
    address = write(request.param(tmp_path_factory.mktemp("page") / "out")).as_uri()
    page = browser.new_page(offline=True, viewport={"width": 360, "height": 700})
    requests, messages = [], []
    page.on("request", lambda sent: requests.append(sent.url))
    page.on("console", lambda message: messages.append(message.text))
    page.goto(address)
    yield page, [url for url in requests if not url.startswith("data:")], messages
    page.close()


def test_the_page_needs_no_other_file_and_no_script(opened):
    page, requests, messages = opened
    assert requests == [page.url] and messages == []
    assert page.locator("script").count() == 0


def test_figures_have_a_size_and_the_page_fits_a_phone(opened):
    page = opened[0]
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    boxes = page.evaluate("[...document.querySelectorAll('figure svg')].map(svg => svg.getBoundingClientRect())")
    assert len(boxes) >= 12 and all(box["width"] >= 300 and box["height"] >= 100 for box in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_no_label_is_cut_off_by_its_figures_edge(opened):
    outside = """[...document.querySelectorAll('svg text')].filter(text => {
        const a = text.getBoundingClientRect(), b = text.ownerSVGElement.getBoundingClientRect();
        return Math.max(b.left - a.left, a.right - b.right, b.top - a.top, a.bottom - b.bottom) > 2
    }).map(text => text.textContent)"""
    assert opened[0].evaluate(outside) == []


def test_names_are_text(opened):
    page = opened[0]
    assert page.locator("b:text-is('x'), i").count() == 0
    assert set(NAMES[:8]) <= set(page.locator("figure[id$=heatmap] text").all_text_contents())
    assert set(NAMES[:5]) <= set(page.locator("td").all_text_contents())
