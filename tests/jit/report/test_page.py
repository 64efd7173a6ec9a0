"""The report's page, in a real browser."""

import re
import shutil

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

import anyshape

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a function's report. Afterwards, nothing may have failed, popped up or been fetched."""
    page, events = browser.new_page(viewport={"width": 1200, "height": 900}), []
    for event in "pageerror", "console", "request":
        page.on(event, events.append)
    page.on("dialog", lambda dialog: (events.append(dialog), dialog.dismiss()))

    def show(fast):
        page.goto(anyshape.explain(fast).to_html(tmp_path / "report.html").as_uri())
        assert events.pop(0).url == page.url
        return page

    yield show
    page.close()
    assert events == []


def pool(x, weights):
    if x.shape[0] > 64:
        x = x * 2
    return (x @ weights).exp() @ weights.T


def test_the_page_says_why_a_function_compiled_again(show):
    fast = anyshape.compile(pool)
    with fast.profiling():
        for rows in 5, 64, 65:
            fast(torch.ones(rows, 3), torch.ones(3, 2))
    page = show(fast)
    assert page.locator("h1").inner_text() == "pool"
    assert page.locator(".figures b").all_inner_texts()[:3] == ["2", "3", "0"]
    reason = page.locator("#p2 .reason").inner_text()
    assert re.fullmatch(r"program 1: the guard x.shape\[0\] <= 64 from \S+ failed: x.shape\[0\] is 65", reason)
    assert [page.locator(f".timeline rect.{kind}").count() for kind in ("compiling", "colour0", "colour1")] == [2, 2, 1]
    longest, other = (bar.bounding_box()["width"] for bar in page.locator("#p1 .bar").all())
    assert longest >= other > 0


def test_a_click_on_a_line_marks_its_nodes(show):
    fast = anyshape.compile(pool)
    fast(torch.ones(65, 3), torch.ones(3, 2))
    source, graph = show(fast).locator(".pane").all()
    source.get_by_text("x = x * 2").click()
    (marked,) = graph.locator(".marked").all_inner_texts()
    assert "mul(" in marked


def test_names_stay_text(show):
    attack = "</title></style><script>alert(1)</script><img src=x onerror=alert(2)>\"'&amp;"

    def function(**named):
        return named["<script>"] + named[attack]  # </div><script>alert(3)</script>

    function.__name__ = function.__qualname__ = attack
    fast = anyshape.compile(function)
    for dtype in np.float32, np.float64:
        fast(**{"<script>": np.ones(2, dtype), attack: np.ones(2, dtype)})
    page = show(fast)
    assert (page.locator("h1").inner_text(), page.title()) == (attack, f"{attack} - anyshape")
    assert (page.locator("script").count(), page.locator("img").count()) == (1, 0)
    assert "<script>" in page.locator("#p1 .facts").inner_text()
    assert "# </div><script>alert(3)</script>" in page.locator("#p1 .pane").first.inner_text()


def test_a_graph_of_5000_nodes_lays_out_only_what_is_in_view(show):
    def long(x):
        for _ in range(2500):
            x = (x * x).abs()
        return x

    fast = anyshape.compile(long)
    fast(anyshape.ones(3))
    page = show(fast)
    lines = page.locator(".pane").last.locator("[data-line]")
    assert lines.count() >= 5000
    is_laid_out = "line => line.checkVisibility({contentVisibilityAuto: true})"
    assert not lines.last.evaluate(is_laid_out)
    lines.last.click()
    assert lines.last.evaluate(is_laid_out) and page.locator(".marked").count() >= 2


def test_the_page_holds_no_weight_and_no_input(tmp_path):
    weight, value = int("7351") + 0.25, int("8462") + 0.5  # Spelled so that this source, on the page, has neither.
    model = nn.Linear(2, 2).requires_grad_(False)
    nn.init.constant_(model.weight, weight)
    offset, fast = torch.tensor(weight), anyshape.compile(lambda x, scale, text: model(x) * scale + offset)
    for rank in 1, 2:
        fast(torch.full([2] * rank, value), value, "sesame"[::-1] * rank)
    text = fast.explain().to_html(tmp_path / "report.html").read_text()
    assert "Program 2" in text
    assert not any(secret in text for secret in (str(weight), str(value), "sesame"[::-1], str(tmp_path)))
