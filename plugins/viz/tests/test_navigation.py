"""The filter, the history, and what the page says when something is amiss."""

import os
import re
import subprocess
import sys

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from loomgrad import Context, Tensor
from loomgrad_viz.files import newest_trace

LISTED = "#units a:not([hidden]) > span:first-child"


def scroll(page, selector):
    before = page.browser.current_url
    origin = ScrollOrigin.from_element(page.all(selector)[0])
    ActionChains(page.browser).scroll_from_origin(origin, 0, -300).perform()
    page.until(lambda: page.browser.current_url != before)


def test_the_filter_takes_typing_and_outlasts_a_reload(open_page, tour_trace):
    page = open_page(tour_trace)
    everything = page.texts(LISTED)
    page.click("aside input")
    page.press("contr")  # most of which are also shortcuts
    listed = page.texts(LISTED)
    assert listed == [name for name in everything if name.startswith("contraction")] != []
    page.press([Keys.TAB])
    assert page.browser.switch_to.active_element.tag_name != "input"
    page.press("jj")
    page.reload()
    assert (page.texts(LISTED), page.texts("h1")) == (listed, listed[1:2])
    assert page.all("aside input")[0].get_property("value") == "contr"
    page.back()
    assert page.texts("h1") == listed[:1]
    page.back()
    page.back()
    assert page.texts(LISTED) == everything


def test_zooms_outlast_a_reload_and_are_undone_by_going_back(open_page, tour_trace, tmp_path):
    evenly_timed = re.sub(
        r'"seconds":[^,]+,"device"', '"seconds":1e-5,"device"', tour_trace.read_text()
    )
    (path := tmp_path / "even.trace").write_text(evenly_timed)
    page = open_page(path)
    page.press("t")
    whole = page.texts(".fact, td")
    page.press([Keys.ARROW_UP])
    half = page.texts(".fact, td")
    scroll(page, "canvas")
    page.press([Keys.ARROW_LEFT])
    near = page.texts(".fact, td")
    assert whole != half != near
    page.reload()
    assert page.texts(".fact, td") == near
    page.click("td a")
    page.click("#views a", "timeline")
    assert page.texts(".fact, td") == near
    for expected in None, near, None, half, whole:
        page.back()
        assert expected in (None, page.texts(".fact, td"))

    def scale():
        return float(page.all(".graph svg > g")[0].get_attribute("transform").split("(")[-1][:-1])

    page.press("cj")
    fitted = scale()
    scroll(page, ".graph svg")
    zoomed = scale()
    page.reload()
    assert fitted < scale() == pytest.approx(zoomed, rel=1e-3)
    page.back()
    assert scale() == fitted


def test_a_bad_address_gets_a_notice_with_a_way_out(open_page, tour_trace):
    page = open_page(tour_trace)
    for address in (
        "#unit=9999",
        "#unit=x",
        "#view=nothing",
        "#place=9999",
        "#tab=passes&stage=99",
        "#tab=passes&nodes=0",
        "#view=timeline&from=5&to=1",
    ):
        page.open(address)
        assert page.texts(".problem")[0].startswith("This address names nothing"), address
    page.click(".problem button")
    page.until(lambda: page.texts("h1") == ["schedule 1"])
    page.browser.get(page.browser.current_url + "nothing")
    page.click(".problem a", "Open the trace")
    assert page.texts("h1") == ["schedule 1"]


def test_a_stopped_server_and_another_trace_get_notices(open_page, serve, tour_trace, mnist_trace):
    page = open_page(tour_trace)
    page.stop_server()
    page.press("j")
    assert page.texts(".problem")[0].startswith("The server has stopped")
    page.server = serve(tour_trace, page.server.server_port)
    page.click(".problem button", "Try again")
    assert page.texts("h1") == ["contraction_64_64_64"]

    page.stop_server()
    page.server = serve(mnist_trace, page.server.server_port)
    page.press("j")
    assert page.texts(".problem")[0].startswith("The server now has another trace")
    page.reload()
    assert page.texts(".problem")[0].startswith("The server now has another trace")
    page.click(".problem button", "Open it")
    page.until(lambda: page.texts("#program") == ["train.py"])


def run_traced(code, folder):
    variables = os.environ | {"VIZ": "1", "LOOM_CACHE_DIR": str(folder), "CACHELEVEL": "0"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True
    )
    with Context(CACHE_DIR=folder):
        return done, newest_trace()


def test_a_crash_before_the_first_kernel_is_the_newest_trace(open_page, tmp_path):
    with Context(VIZ=1, VIZ_FILE=tmp_path / "traces" / "1-earlier.trace"):
        (tmp_path / "traces").mkdir()
        (Tensor([1.0]) + 1).realize()
    _, trace = run_traced("import loomgrad; raise ValueError('<b>no data</b>')", tmp_path)
    page = open_page(trace)
    assert page.texts(".notice summary")[0].endswith("ValueError: <b>no data</b>")
    assert page.texts(".empty") == ["Nothing was compiled in this trace."]
    assert page.texts("#started")[0].startswith("started ")


def test_a_full_disk_cuts_the_trace_and_spares_the_program(open_page, tmp_path):
    code = """if True:
        import os, resource
        from loomgrad import Tensor
        from loomgrad_viz.files import newest_trace
        print((Tensor([1.0] * 3) * 2).tolist())
        resource.setrlimit(resource.RLIMIT_FSIZE, (newest_trace().stat().st_size + 50,) * 2)
        print((Tensor([1.0] * 2) + 2).tolist())
    """
    done, trace = run_traced(code, tmp_path)
    assert (done.returncode, done.stdout) == (0, "[2.0, 2.0, 2.0]\n[3.0, 3.0]\n")
    assert done.stderr.count("the trace ends here") == 1
    page = open_page(trace)
    assert page.texts(".notice")[0].startswith("This trace is cut short")
    assert page.texts(LISTED) == ["schedule 1", "map_3"]
