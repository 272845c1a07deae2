import os
import subprocess
import sys
import textwrap

import pytest

from loomgrad.backend import DeviceError
from loomgrad_dsp.simulator.emulator import find_qemu

_PROLOGUE = """
import os, numpy as np, pytest
from loomgrad import Device, Tensor
from loomgrad.extend import Built, DeviceError, collect_events, simulate
simulate("DSP")
Device.DEFAULT = "DSP"
"""


@pytest.fixture(scope="session")
def qemu():
    try:
        find_qemu()
    except DeviceError as error:
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)(str(error))


@pytest.fixture
def simulated(qemu):
    """Runs a program on the device and gives its output. A process keeps a simulator for good."""

    def run(script, status=0, **environment):
        command = sys.executable, "-c", _PROLOGUE + textwrap.dedent(script)
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
        assert (done.returncode, done.stderr) == (status, ""), done.stderr
        return done.stdout

    return run
