import os

import pytest

from loomgrad.backend import DeviceError
from loomgrad_conformance.simulator import find_clang


def _needs(find):
    try:
        find()
    except (DeviceError, ModuleNotFoundError) as error:
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)(str(error))


@pytest.fixture
def bindings():
    _needs(lambda: __import__("rocm.bindings.hip"))


@pytest.fixture
def clang(bindings):
    _needs(find_clang)


@pytest.fixture
def hiprtc(bindings):
    from loomgrad_amd.compiler import hiprtc_release

    _needs(hiprtc_release)
