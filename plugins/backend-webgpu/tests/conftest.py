import os

import pytest

from loomgrad import Context, Device
from loomgrad.backend import DeviceError


@pytest.fixture
def webgpu():
    """The device, which is the default during the test."""
    try:
        device = Device["WEBGPU"]
    except DeviceError as error:
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)(str(error))
    with Context(DEVICE="WEBGPU"):
        yield device
