import os
import shutil
import subprocess
import sys
import threading

import pytest
from selenium import webdriver

from loomgrad import Context
from loomgrad.extend import clear_caches
from loomgrad_viz.server import Server
from loomgrad_viz.trace import read_trace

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


@pytest.fixture(scope="session")
def mnist_trace(tmp_path_factory):
    """Recorded as a user would: by running a script with VIZ=1."""
    folder = tmp_path_factory.mktemp("mnist")
    (folder / "train.py").write_text(MNIST_STEP)
    variables = {"VIZ": "1", "LOOM_CACHE_DIR": str(folder), "LOOM_DEVICE": "CPU"}
    subprocess.run([sys.executable, "train.py"], cwd=folder, env=os.environ | variables, check=True)
    (trace,) = (folder / "traces").iterdir()
    return trace


@pytest.fixture
def record(tmp_path):
    """Runs a function under VIZ=1, and gives the trace's path."""

    def record(function):
        clear_caches()
        with Context(VIZ=1, VIZ_FILE=tmp_path / "run.trace"):
            function()
        return tmp_path / "run.trace"

    return record


@pytest.fixture
def serve():
    servers = []

    def serve(path):
        servers.append(server := Server(read_trace(path), 0))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return server

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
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
