"""The report page, in real Chromium."""

import contextlib
import dataclasses
import importlib.util
import os
import re
import shutil

import numpy as np
import pytest

from optax_gradguard.__main__ import main
from optax_gradguard._signals import SIGNALS, Shape, Signal
from tests.support import ROOT
from tests.writers.runs import HOSTILE, history_of, statistics_of, write

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
PATHS = [".blocks[0].weight", ".blocks[0].bias", HOSTILE, ".head.weight", "<!--<script>&amp;"]
PLOTS = ["timeline", "heatmap", "leaf"]


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    chromium = next(found, None)
    if not chromium or not all(map(importlib.util.find_spec, ["playwright", "plotly", "jinja2"])):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs Chromium on PATH, playwright and the `plots` extra")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


def wait_until(page, condition):
    """Playwright's own wait evaluates text within the page, which the page's policy forbids."""
    for _ in range(1200):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(100)
    pytest.fail(f"Never true: {condition}")


@contextlib.contextmanager
def stopped_clock(page):
    """Makes two clicks count as a double one, however far apart a busy machine sends them."""
    stop = """() => {
        const [getTime, date, now] = [Date.prototype.getTime, Date.now() + 1000, performance.now()];
        [Date.prototype.getTime, performance.now] = [() => date, () => now];
        return () => { Date.prototype.getTime = getTime; delete performance.now; };
    }"""
    restart = page.evaluate_handle(stop)
    try:
        yield
    finally:
        restart.evaluate("restart => restart()")


def visit(browser, log):
    """Opens a log's page. At the end, it must have asked for nothing and raised nothing."""
    assert main(["report", str(log)]) == 0
    address, requests, errors = log.with_suffix(".html").as_uri(), [], []
    page = browser.new_page(viewport={"width": 1280, "height": 1500}, offline=True)
    page.set_default_timeout(120_000)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    # A request that the page's own policy blocks shows up here.
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto(address)
    page.wait_for_selector("body[data-ready]")
    yield page
    page.close()
    assert {url for url in requests if not url.startswith(("data:", "blob:"))} == {address}
    assert not errors


@pytest.fixture(scope="module")
def opened(browser, tmp_path_factory):
    norms = np.tile([1.0, 2, 3, 4, 5], (100, 1))
    norms[2, 2], norms[59, 3], norms[80:, 1] = 500, np.nan, 0
    log = tmp_path_factory.mktemp("page") / "&lt;run.jsonl"
    yield from visit(
        browser,
        write(
            log, history_of(norms, PATHS, actions=np.uint8(norms > 10)), loss=np.linspace(3, 1, 100)
        ),
    )


@pytest.fixture
def page(opened):
    opened.set_viewport_size({"width": 1280, "height": 1500})
    opened.emulate_media(color_scheme="light")
    opened.evaluate("zoomOut().then(() => scrollTo(0, 0))")
    opened.fill("#search", "")
    return opened


@pytest.fixture(scope="module")
def long_page(browser, tmp_path_factory):
    log = tmp_path_factory.mktemp("page") / "long.jsonl"
    norms = np.random.default_rng(0).uniform(1, 2, (20_000, 2))
    norms[[7_776, 7_778], 0], norms[12_344, 1], norms[14_999, 1] = [9, 8], 900, np.inf
    start = "['params']['transformer']['encoder']"
    paths = [f"{start}['layers_{i}']['attention']['kernel']" for i in range(2)]
    yield from visit(browser, write(log, history_of(norms, paths)))


@pytest.fixture(scope="module")
def show_source(browser, tmp_path_factory):
    """Shows one of a page's several sources. Each page takes seconds to open, so they share one."""
    norms, bounds = np.ones((40, 1)), np.full((40, 1), 10.0)
    norms[9], bounds[9], norms[30:] = 1e4, 2, 0
    declared = history_of(
        np.ones((2, 2)),
        scalars={"layer/heat": np.array([7.0, 8])},
        signals={"layer/tilt": np.array([[-1.0, 0], [2, 300]])},
        events={"layer/burnt": np.array([np.nan, 1])},
        source="declared",
    )
    statistics = dataclasses.replace(statistics_of([[0.25, 0.5], [0.29, 1]]), source="statistics")
    log = tmp_path_factory.mktemp("page") / "sources.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        for signal in (
            Signal("layer/tilt", "tilt", Shape.ROW_NUMBERS, "layers", look="linear"),
            Signal("layer/heat", "heat", Shape.NUMBER, "layers", look="curve"),
            Signal("layer/burnt", "burnt out", Shape.EVENT, "layers", look="fault"),
        ):
            patch.setitem(SIGNALS, signal.name, signal)
        write(log, history_of(norms, bounds=bounds, source="dip"), declared, statistics)
        pages = visit(browser, log)
        page = next(pages)
    yield lambda name: page.select_option("#source", label=name) and page
    next(pages, None)


def step_ranges(page):
    return page.evaluate("ids => ids.map((id) => byId(id).layout.xaxis.range)", PLOTS)


def shown_paths(page):
    return page.locator("#leaves tbody tr:visible td:first-child").all_text_contents()


def heatmap_labels(page):
    return [text.strip() for text in page.locator("#heatmap .ytick text").all_text_contents()]


def heatmap_point(page, across, down):
    box = page.locator("#heatmap .nsewdrag").bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def test_what_went_wrong_comes_first(page):
    assert page.locator("section").first.get_attribute("id") == "findings"
    steps = page.locator("#findings .step").all_text_contents()
    assert steps == ["step 81", "step 3", "step 60"]
    assert page.text_content("#verdict") == "Failing: No gradient, step 81."
    traces = page.evaluate("Object.fromEntries(byId('timeline').data.map((t) => [t.name, t]))")
    assert traces["loss"]["y"] == np.linspace(3, 1, 100).tolist()
    assert traces["global norm"]["y"][0] == pytest.approx(55**0.5)
    assert [traces[kind]["x"] for kind in ("exploding", "nonfinite", "skipped")] == [
        [3],
        [60],
        [60],
    ]


def test_names_stay_text_everywhere(page):
    assert page.text_content("h1") == "&lt;run.jsonl"
    assert f"{HOSTILE} had norm 500" in page.text_content("#findings")
    assert sorted(shown_paths(page)) == sorted(PATHS)
    assert heatmap_labels(page) == PATHS
    page.mouse.move(*heatmap_point(page, 0.03, 0.5))
    tooltip = page.wait_for_selector("#tooltip").text_content()
    assert tooltip == f"{HOSTILE}\nstep 3\nnorm 500\nbound 10\nexploding\nclipped"
    assert page.locator("b").count() == 0


def test_dragging_zooms_every_plot_and_a_double_click_zooms_out(page):
    whole = step_ranges(page)
    page.mouse.move(*heatmap_point(page, 0.5, 0.2))
    page.mouse.down()
    page.mouse.move(*heatmap_point(page, 0.7, 0.8), steps=3)
    page.mouse.up()
    page.locator("#heatmap .ytick text", has_text=PATHS[0]).wait_for(state="detached")
    np.testing.assert_allclose(step_ranges(page), [[50.5, 70.7]] * 3, atol=1)
    assert heatmap_labels(page) == PATHS[1:4]
    page.evaluate("showLeaf(4)")
    # A click chooses a leaf only once the pointer is known to be over it.
    page.mouse.move(*heatmap_point(page, 0.5, 0.5), steps=3)
    page.wait_for_selector("#tooltip")
    with stopped_clock(page):
        page.mouse.dblclick(*heatmap_point(page, 0.5, 0.5))
    page.locator("#heatmap .ytick text", has_text=PATHS[0]).wait_for()
    assert step_ranges(page) == whole
    assert page.text_content("#leaf-name") == PATHS[4]


def test_a_finding_brings_its_step_and_leaf_into_view(page):
    page.set_viewport_size({"width": 1280, "height": 500})
    page.evaluate("Plotly.relayout('heatmap', {'yaxis.range[0]': 4.5, 'yaxis.range[1]': 3.5})")
    assert "It was clipped." in page.text_content("#findings li:has-text('step 3')")
    page.click("#findings button >> text='step 3'")
    wait_until(page, "document.activeElement.id === 'leaf-section'")
    assert step_ranges(page) == [[0, 20]] * 3
    assert (page.text_content("#leaf-name"), heatmap_labels(page)) == (HOSTILE, PATHS)
    box = page.locator("#leaf").bounding_box()
    assert 0 <= box["y"] < 500 - box["height"]


@pytest.mark.parametrize("keys", [["Escape"], ["Tab", "Enter"]])
def test_the_keyboard_alone_zooms_in_and_out(page, keys):
    whole = step_ranges(page)
    page.focus("#findings button >> text='step 60'")
    page.keyboard.press("Enter")
    wait_until(page, "document.activeElement.id === 'leaf-section'")
    assert step_ranges(page) != whole
    for key in keys:
        page.keyboard.press(key)
    assert step_ranges(page) == whole


def test_at_phone_width_the_plots_are_readable_and_keep_the_layers_number(long_page):
    long_page.set_viewport_size({"width": 420, "height": 800})
    wait_until(long_page, "byId('leaf').layout.width < 420")
    for plot in PLOTS:
        assert long_page.locator(f"#{plot} .nsewdrag").first.bounding_box()["width"] > 190
    assert [re.sub(r"\D", "", label) for label in heatmap_labels(long_page)] == ["0", "1"]
    assert long_page.evaluate("document.documentElement.scrollWidth") <= 420
    long_page.set_viewport_size({"width": 1280, "height": 1500})
    wait_until(long_page, "byId('leaf').layout.width > 420")


def test_a_leaf_that_is_zero_after_a_spike_keeps_a_log_axis_and_its_dip_is_explained(show_source):
    page = show_source("dip")
    assert page.evaluate("byId('leaf').layout.yaxis.type") == "log"
    assert "dips at a spike" in page.locator("#bound-note:visible").text_content()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_colours_follow_the_system_and_text_has_contrast(page, scheme):
    page.emulate_media(color_scheme=scheme)
    wait_until(page, "byId('leaf').layout.paper_bgcolor === colour('paper')")

    def luminance(name):
        channels = np.frombuffer(bytes.fromhex(page.evaluate("colour", name)[1:]), np.uint8) / 255
        linear = np.where(channels < 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
        return linear @ [0.2126, 0.7152, 0.0722] + 0.05

    assert (luminance("paper") < 0.1) == (scheme == "dark")
    for text in ("ink", "faint", "nonfinite", "exploding", "vanishing", "skipped", "clear"):
        for ground in ("paper", "chosen"):
            low, high = sorted([luminance(text), luminance(ground)])
            assert high / low >= 4.5, (text, ground)


def test_after_going_away_and_back_the_controls_agree_with_the_plots(page):
    page.fill("#search", "bias")
    page.select_option("#scale", "relative")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector("body[data-ready]")
    assert len(shown_paths(page)) == (1 if page.input_value("#search") else 5)
    cell = page.evaluate("byId('heatmap').data[0].z[1][0]")
    assert 10**cell == pytest.approx(1 if page.input_value("#scale") == "relative" else 2)
    page.select_option("#scale", "absolute")


def test_each_source_and_branch_can_be_chosen_with_its_weights_and_events(browser, log):
    log.write_bytes((ROOT / "tests/fixtures/log_v2.jsonl").read_bytes().replace(b"seeds", b"<b>"))
    for page in visit(browser, log):
        assert page.locator("#source option").all_text_contents() == [
            *("['opt'], abandoned branch 0", "['opt']"),
            *("['<b>'], member 0", "['<b>'], member 1"),
        ]
        assert page.locator(".sweep tbody td:nth-child(2)").all_text_contents() == [
            "unknown",
            "failing",
        ]
        page.select_option("#source", label="['opt']")
        page.select_option("#scale", "weight/norm")
        assert 10 ** np.array(page.evaluate("byId('heatmap').data[0].z"))[:, 0] == pytest.approx(
            [3, 4]
        )
        assert {"weight norm", "update ratio"} <= set(
            page.evaluate("byId('leaf').data.map((t) => t.name)")
        )
        assert "return" in page.evaluate("byId('timeline').data.map((t) => t.name)")
        page.click("#findings button >> text=abandoned branch 0, step 3")
        assert page.input_value("#source") == "0"
        assert "clipped" in page.evaluate("byId('timeline').data.map((t) => t.name)")


def test_a_declared_signal_is_drawn_as_it_says(show_source):
    page = show_source("declared")
    page.select_option("#scale", label="Colour by tilt")
    assert page.evaluate("byId('heatmap').data[0].z") == [[-1, 2], [0, 300]]
    assert page.evaluate("byId('leaf').data.find((t) => t.name === 'tilt').y") == [-1, 2]
    assert page.evaluate("byId('timeline').data.find((t) => t.name === 'heat').y") == [7, 8]
    assert "burnt out" in page.text_content("#timeline")


def test_the_table_is_searched_sorted_and_plotted(page):
    page.fill("#search", "WEIGHT blocks[0]")
    assert shown_paths(page) == [".blocks[0].weight"]
    page.fill("#search", "<b>$x")
    assert shown_paths(page) == [HOSTILE]
    assert page.text_content("#shown").startswith("1 of 5")
    for spelling in ("blocks.0.bias", "grad/norm/blocks.0.bias", "blocks[0]['bias']"):
        page.fill("#search", spelling)
        assert shown_paths(page) == [".blocks[0].bias"]
    page.fill("#search", "")
    page.click("#leaves th >> text=peak")
    assert shown_paths(page) == [PATHS[i] for i in (2, 4, 3, 1, 0)]
    page.click("#leaves td >> text=.head.weight")
    norms = page.evaluate("byId('leaf').data[0].y")
    assert norms[58:61] == [pytest.approx(4), None, pytest.approx(4)]


def test_colours_can_follow_each_leafs_median(page):
    page.select_option("#scale", "relative")
    cells = page.evaluate("byId('heatmap').data[0].z[2]")
    page.select_option("#scale", "absolute")
    assert cells[1:3] == pytest.approx([0, np.log10(500 / 3)], abs=1e-5)


def test_a_long_run_is_drawn_thinner_with_all_of_its_spikes(long_page):
    traces = long_page.evaluate("Object.fromEntries(byId('timeline').data.map((t) => [t.name, t]))")
    curve = dict(zip(traces["global norm"]["x"], traces["global norm"]["y"], strict=True))
    assert len(curve) < 5000
    assert [step for step, norm in curve.items() if norm > 5] == [7_777, 7_779, 12_345]
    assert traces["nonfinite"]["x"] == [15_000]
    cells = np.array(long_page.evaluate("byId('heatmap').data[0].z"))
    assert 10 ** cells.max(axis=1) == pytest.approx([9, 900])
    curve = long_page.evaluate("showLeaf(1).then(() => byId('leaf').data[0])")
    assert curve["x"][np.argmax(curve["y"])] == 12_345
    assert heatmap_labels(long_page) == [f"layers_{i}.attention.kernel" for i in range(2)]


def test_a_log_of_statistics_shows_its_vanishing_fractions(show_source):
    page = show_source("statistics")
    assert "elements were under the threshold" in page.text_content("#findings")
    assert not page.is_visible("#timeline")
    assert page.evaluate("byId('heatmap').data[0].z") == [[25, 29], [50, 100]]
    assert [len(x) for x in page.evaluate("byId('leaf').data.map((t) => t.y)")] == [2]
