"""The page, used in headless Chromium."""

import contextlib
import re

from loomgrad.uop.ops import PatternMatcher, UPat, graph_rewrite
from selenium.webdriver import ActionChains, Keys

from loomgrad import Tensor, UOp, Variable


def test_an_mnist_step_from_its_rewrites_to_its_timeline(open_page, mnist_trace):
    page = open_page(mnist_trace)
    assert page.texts("#program") == ["train.py"]
    page.click("#units a", "contraction_32_24_24")
    (convolution,) = page.texts("h1")
    assert page.texts(".fact")[:2] == ["convolution, dot", "Contraction on CPU, by cpu gemm"]
    assert page.texts(".notes .line") == ["features = convolution(images).relu().max_pool2d()"]
    assert "dot" in page.texts(".node .op")

    page.click(".tabs a", "passes")
    assert {"LOAD", "REDUCE", "STORE"} <= set(page.texts(".node .op"))
    page.click(".stages a", "lower")
    seen = []
    for number in range(1, 4):
        assert re.fullmatch(rf"rule {number} of \d+", *page.texts("#position"))
        assert re.fullmatch(r"\w+\.py:\d+", *page.texts(".rule summary code"))
        assert f"def {page.texts('#rule')[0]}(" in page.texts(".rule .code")[0]
        assert page.all(".before .node.removed")
        assert page.all(".after .node.added")
        seen.append(page.texts("figcaption code"))
        page.press(Keys.ARROW_RIGHT)
    assert all(before != after for before, after in seen)
    page.press(Keys.ARROW_LEFT)
    assert page.texts("figcaption code") == seen[-1]

    page.press("4")
    assert page.texts(".code")[0].startswith("define void @")
    assert any(f"@{convolution}(" in text for text in page.texts(".code"))
    page.press("5")
    assert ".globl" in page.texts(".code")[0]

    page.press("t")
    names, runs, rates = (page.texts(f"tbody td:nth-child({column})") for column in (1, 3, 7))
    rows = [row for row, name in enumerate(names) if name == convolution]
    assert sum(int(runs[row]) for row in rows) == 4  # a plain call, a recording and two replays
    assert all(float(rates[row]) > 0 for row in rows)
    (canvas,) = page.all("canvas")
    on_the_device = 95 - canvas.size["height"] // 2
    ActionChains(page.browser).move_to_element_with_offset(canvas, 0, on_the_device).perform()
    name, *_, memory = page.texts("#tooltip div")
    assert re.fullmatch(r"[\d.]+ [KM]iB in use", memory)
    ActionChains(page.browser).click().perform()
    page.wait()
    assert name.split("  ")[0] in page.texts(".notes code")

    page.press("r")
    page.click("td a", "find_span")
    assert page.texts("#rule") == ["find_span"]


def test_a_large_graph_is_shown_in_parts(open_page, record):
    def deep():
        x = Tensor([1.0])
        for _ in range(300):
            x = x.abs()
        x.schedule()

    page = open_page(record(deep))
    page.click(".tabs a", "passes")
    assert re.match(r"60 of 30\d nodes", *page.texts(".controls"))
    page.press("-")
    assert len(page.all(".node")) == 25
    assert "SINK" in page.texts(".node .op")
    page.press("f")
    page.click(".node.cut", "ABS")
    assert "SINK" not in page.texts(".node .op")


MARKUP = "<img src=x onerror=\"document.title='run'\"></script>"


def test_a_failed_rule_is_shown_at_its_node_and_all_text_stays_text(open_page, record):
    def refuse(x):
        """<img src=x onerror="document.title='run'"></script>"""
        raise ValueError(MARKUP)

    def program():
        size = Variable(MARKUP, 1, 4).bind(2)
        (Tensor([1, 2, 3, 4])[:size] * 2).sum().item()  # <img src=x onerror="document.title='run'">
        refuse.__name__ = MARKUP
        rules = PatternMatcher([(UPat.var("x") * 2, refuse)])
        with contextlib.suppress(ValueError):
            graph_rewrite(UOp.variable(MARKUP, 0, 9) * 2 + 1, rules, name=MARKUP)

    page = open_page(record(program))
    assert page.texts("pre.error") == [f"ValueError: {MARKUP}"]
    assert page.texts(".node.error .op") == ["MUL"]
    assert page.texts("#rule") == page.texts(".rule summary span") == [MARKUP]
    assert page.texts("figcaption code") == [f"({MARKUP}*2)"]
    assert not page.all("main img")
    page.click("#units a", "schedule")
    assert "<img src=x onerror=" in page.texts(".line")[0]
    assert not page.all("main img")
    page.press("r")
    assert MARKUP in page.texts("td a")
    assert not page.all("main img")
    assert page.browser.title == "loomgrad viz"
