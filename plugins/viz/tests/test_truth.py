"""What the page says of a program is what that program did."""

import re
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys

from loomgrad_viz.trace import read_trace


@pytest.fixture(scope="module")
def loaded(open_page, tour_trace):
    return open_page(tour_trace)


@pytest.fixture
def page(loaded):
    """At its start. Only the address changes, since loading takes longer than most tests."""
    loaded.open("#view=compiler")
    return loaded


def counted_lines(page):
    """The text of each of the kernel's lines, whether it is a gradient's, and its runs."""
    remarks = zip(page.texts(".notes .line"), page.texts(".notes .line + small"), strict=True)
    return {
        (text, remark.startswith("gradient of"), int(re.search(r"(\d+) runs?$", remark)[1]))
        for text, remark in remarks
    }


def column(page, number):
    return page.texts(f"tbody td:nth-child({number})")


def test_a_cached_kernel_has_each_line_that_ran_it(page):
    page.press("t")
    page.click("td a", "contraction_64_64_64")
    assert counted_lines(page) == {
        ("(a @ b).realize()", False, 1),
        ("(x @ w).realize()", False, 50),
    }
    assert "tour.py:10" in page.texts(".node text")
    page.click(".notes a", "step 1 of schedule 1", skip=1)
    assert counted_lines(page) == {("(a @ b).realize()", False, 1)}
    assert {"tour.py:8", "tour.py:10"} & set(page.texts(".node text")) == {"tour.py:8"}


def test_a_gradient_is_not_put_down_to_an_equal_forward_kernel(page):
    page.click("#units a", "map_2304")
    assert counted_lines(page) == {
        ("scores = (left * right).realize()", False, 1),  # and not the line of `unused`
        ("grown = scores * left", True, 1),
    }


def test_shared_constants_bring_no_lines_of_other_kernels(page):
    lines = []
    for number in range(2):
        page.click("#units a", "reduction_33", skip=number)
        lines += page.texts(".notes .line")
    assert sorted(line.split()[0] for line in lines) == ["first", "second"]
    page.click("#units a", "map_35")
    line = "loss = weight.exp().sum()"
    assert counted_lines(page) == {(line, False, 1), (line, True, 1)}


def test_a_mere_copy_has_its_line(page):
    page.click("#units a", "map_19")
    assert counted_lines(page) == {("Tensor([1.0] * 19).clone().realize()", False, 1)}


def test_each_step_of_a_shared_kernel_has_its_own_reason(page):
    page.click("#units a", "map_7")
    seen = []
    for step in range(2):
        page.click("h2 a", "schedule")
        page.click("td a", "map_7", skip=step)
        seen.append((*page.texts(".notes .line"), page.texts(".why")[0], *page.texts("h1")))
    (line, reason, name), (other_line, other_reason, same_name) = sorted(seen)
    assert name == same_name
    assert (line.split()[0], other_line.split()[0]) == ("marked", "result")
    assert reason.startswith("contiguous() asks for it")
    assert "the program realizes" in other_reason


def test_every_stored_value_of_a_training_step_has_a_reason(open_page, mnist_trace):
    page = open_page(mnist_trace)
    page.click("#units a", "schedule", skip=-1)
    reasons = page.texts(".why")
    assert all(reasons)
    assert sum("written in place" in each for each in reasons) == 4  # the parameters
    assert sum("is a gradient" in each for each in reasons) == 4
    assert sum("realizes, reads or returns" in each for each in reasons) == 1  # the loss


def test_the_timeline_sums_what_is_in_view(page):
    page.press("t")
    assert "6 replays" in page.texts(".fact")
    names = column(page, 1)
    assert len(set(names)) == len(names)
    assert {"map_12", "map_12 #2"} <= set(names)
    page.press("n")
    launches, replays, *_ = page.texts(".fact")
    assert (launches.split(" of ")[0], replays) == ("2", "1 replay")
    assert column(page, 3) == ["1", "1"]

    (canvas,) = page.all("canvas")
    on_the_replays = 57 - canvas.size["height"] // 2
    page.press("nn")
    ActionChains(page.browser).move_to_element_with_offset(canvas, 0, on_the_replays).perform()
    assert page.texts("#tooltip div")[0].startswith("token, replay 3")
    zoomed = page.browser.current_url
    page.press([Keys.ARROW_LEFT])
    assert page.browser.current_url != zoomed
    ActionChains(page.browser).move_to_element_with_offset(
        canvas, 47, on_the_replays
    ).click().perform()
    page.wait()
    assert page.texts(".fact")[:2] == [launches, replays]
    page.click("button", "Show compiling")
    assert page.texts(".fact")[:2] == [launches, replays]


def test_it_says_why_a_function_was_recorded_again(page):
    page.press("t")
    page.click(".tabs a", "recordings")
    assert column(page, 2) == [
        "this is its first recording",
        "`scale` has changed",
        "argument 1 is float64[12] on CPU, and was float32[12] on CPU",
    ]
    assert page.texts(".line")[1].startswith("return (state * scale)")


def test_rates_go_by_the_values_of_symbolic_sizes(page):
    page.press("t")
    row = column(page, 1).index("reduction_n_64")
    time, unit = column(page, 5)[row].split()
    nanoseconds = float(time) * {"µs": 1e3, "ms": 1e6, "s": 1e9}[unit]
    rate = float(column(page, 8)[row])
    moved = (8 + 64) * (64 + 1) * 4
    assert rate == pytest.approx(moved / nanoseconds, rel=0.02, abs=0.006)  # as they are rounded


def test_the_autotuners_winner_is_marked(page, tour_trace):
    (search,) = (phase for phase in read_trace(tour_trace).phases if phase.candidates)
    page.click("#units a", "contraction_40_56_32")
    candidates = page.texts(".notes div:nth-last-child(2) p")
    assert ["(chosen)" in each for each in candidates] == [search.winner == 0, search.winner == 1]


def test_named_operations_and_tile_kernels_have_their_names(page):
    page.press(["/", "softmax", Keys.ENTER, "j"])
    assert page.texts(".fact")[0] == "softmax"
    page.open("#view=compiler")
    page.click("#units a", "tile_double")
    assert "tile kernel double" in page.texts(".node .op")
    assert page.texts(".notes .line") == ["double(ones).realize()"]
    page.press("6")
    assert re.search(r"loop\(.*# grid.*load\(.*store\(.*end\(", page.texts(".code")[0])


def test_it_says_why_attention_was_declined(page):
    page.click("#units a", "schedule", skip=-3)
    assert "not run as flash attention, since something else" in page.texts(".refusal .why")[0]
    assert page.texts(".refusal .line") == ["Tensor.schedule(weights @ right, weights)"]


def test_a_loops_body_is_listed_in_it(page):
    page.press("t")
    page.click("td a", "map_64")
    assert ("after = (state + row).tanh()", False, 2 * 64) in counted_lines(page)
    page.click("h2 a", "schedule")
    assert column(page, 2).index("loop") < column(page, 2).index("map_64")


def test_a_partial_backends_claims_and_copies_are_shown(page):
    page.click("#units a", "schedule", skip=-1)
    assert page.texts(".partition h2")[:2] == ["NPU claims 1 subgraph", "CPU runs the rest"]
    assert page.texts(".partition code")[:2] == ["dot", "1 permute, 1 cos"]
    assert page.texts(".partition .why") == ["from NPU to CPU", "from CPU to NPU"] * 2
    assert column(page, 2)[3:] == ["dot", "copy from NPU to CPU", "map_25", "copy from CPU to NPU"]
    assert all("tour.py" in each for each in column(page, 4)[4::2])


def test_pytorchs_kernels_have_the_lines_of_its_program(open_page, pytorch_trace):
    page, found = open_page(pytorch_trace), {}
    for name in "map_11", "map_11 #2", "map_13", "map_17":
        page.click("#units a", name)
        found[name] = counted_lines(page)
    forward = {(text, False, 1) for text in ("hidden = self.activation(x)", "return hidden * x")}
    assert found["map_11"] == found["map_13"] == found["map_17"] == forward
    assert {(text, True, 1) for text, *_ in forward} <= found["map_11 #2"]


def test_a_trace_of_the_first_release_opens_whole(open_page):
    page = open_page(Path(__file__).parents[3] / "core/tests/stored/0.1.0/trace.jsonl")
    page.click("td a")
    assert re.fullmatch(r"<string>:\d+ in <module>", *page.texts(".notes .line + small"))
    assert page.texts(".why") == ["it is a result, or needs a buffer", "it is an input"]
    assert page.all(".node.stored")
    for key, selector in ("2", ".node"), ("4", ".code"), ("t", "td a"), ("r", "td"):
        page.press(key)
        assert page.all(selector)
