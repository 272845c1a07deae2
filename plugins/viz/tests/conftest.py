import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import WebDriverWait

from loomgrad import Context
from loomgrad.extend import clear_caches
from loomgrad_viz.server import Server
from loomgrad_viz.trace import read_trace

TESTS = Path(__file__).parent
MNIST_STEP = """\
import numpy as np
from loomgrad import Tensor, TinyJit, nn

convolution, linear = nn.Conv2d(1, 8, 5), nn.Linear(8 * 12 * 12, 10)
optimizer = nn.optim.SGD(nn.state.get_parameters([convolution, linear]), lr=0.01)
Tensor.realize(*optimizer.params)

@TinyJit
@Tensor.train()
def step(images, labels):
    optimizer.zero_grad()
    features = convolution(images).relu().max_pool2d()
    loss = linear(features.flatten(1)).sparse_categorical_crossentropy(labels)
    loss.backward()
    optimizer.step()
    return loss

for _ in range(4):
    step(Tensor(np.ones((32, 1, 28, 28), "float32")), Tensor(np.arange(32, dtype="int32") % 10))
"""
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --window-size=1440,1000"
)


def recorded(folder, script, **variables):
    """As a user would: by running a script with VIZ=1."""
    variables |= {"VIZ": "1", "LOOM_CACHE_DIR": str(folder), "LOOM_DEVICE": "CPU"}
    subprocess.run([sys.executable, script], cwd=folder, env=os.environ | variables, check=True)
    (trace,) = (folder / "traces").iterdir()
    return trace


@pytest.fixture(scope="session")
def mnist_trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mnist")
    (folder / "train.py").write_text(MNIST_STEP)
    return recorded(folder, "train.py")


@pytest.fixture(scope="session")
def tour_trace(tmp_path_factory):
    """The example of a partial backend is installed for it."""
    folder = tmp_path_factory.mktemp("tour")
    (info := folder / "npu-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: npu\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[loomgrad.backends]\nNPU = partial_backend\n")
    path = os.pathsep.join(map(str, [folder, TESTS.parents[2] / "examples"]))
    return recorded(folder, TESTS / "programs" / "tour.py", PYTHONPATH=path)


@pytest.fixture
def pytorch_trace(tmp_path):
    return recorded(tmp_path, TESTS / "programs" / "in_pytorch.py")


@pytest.fixture
def record(tmp_path):
    """Runs a function under VIZ=1, and gives the trace's path."""

    def record(function):
        clear_caches()
        with Context(VIZ=1, VIZ_FILE=tmp_path / "run.trace"):
            function()
        return tmp_path / "run.trace"

    return record


@pytest.fixture(scope="session")
def serve():
    servers = []

    def serve(path, port=0):
        servers.append(server := Server(read_trace(path), port))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return server

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="session")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)("the page needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium has no sandbox for root
    for flag in FLAGS.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    """Each deed waits until its view is drawn, and checks that no script has failed."""

    def __init__(self, browser, server):
        self.browser, self.server = browser, server
        self.open("")

    def open(self, address):
        self.browser.get(f"http://127.0.0.1:{self.server.server_port}/{address}")
        self.wait()

    def until(self, condition):
        WebDriverWait(self.browser, 60, 0.02).until(lambda _: condition())

    def wait(self):
        is_drawn = "return document.getElementById('main').dataset.shown === location.hash"
        self.until(lambda: self.browser.execute_script(is_drawn))
        assert [x for x in self.browser.get_log("browser") if x["source"] != "network"] == []

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def click(self, selector, text="", skip=0):
        found = [at for at, each in enumerate(self.texts(selector)) if text in each]
        self.all(selector)[found[skip]].click()
        self.wait()

    def press(self, keys):
        for key in keys:
            ActionChains(self.browser).send_keys(key).perform()
            self.wait()

    def back(self):
        self.browser.back()
        self.wait()

    def reload(self):
        self.browser.refresh()
        self.wait()

    def stop_server(self):
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture(scope="session")
def open_page(browser, serve):
    return lambda trace: Page(browser, serve(trace))
