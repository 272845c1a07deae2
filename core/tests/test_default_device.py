"""The choice of a default device, among mocked backends."""

import math

import pytest

from loomgrad import Context
from loomgrad.backend import DeviceInfo
from loomgrad.runtime import device


@pytest.fixture
def devices_with(monkeypatch):
    def install(**backends):
        monkeypatch.setattr(device.host, "backend_entries", lambda: backends)
        monkeypatch.setattr(device, "hardware_of", backends.__getitem__)
        monkeypatch.setattr(device, "_ceilings", lambda: [(math.inf, name) for name in backends])
        return device._Devices()

    with Context(DEVICE=""):
        yield install


def hardware(*priorities, partitions=1):
    return [DeviceInfo("mock", each, partitions=partitions) for each in priorities]


@pytest.mark.parametrize(
    ("gpus", "peers"),
    [
        (hardware(None, 90), ["GPU:1"]),
        (hardware(40, 50, 1, 50), ["GPU:1", "GPU:3"]),
        (hardware(90, 90), ["GPU", "GPU:1"]),
        (hardware(None, 90, 90, partitions=4), ["GPU:4", "GPU:8"]),
        (hardware(None, 1), ["HOST"]),
    ],
)
def test_every_device_of_a_backend_is_ranked(devices_with, gpus, peers):
    devices = devices_with(GPU=gpus, HOST=hardware(10))
    assert (devices.DEFAULT, devices.default_peers()) == (peers[0], peers)
    assert next(devices.get_available_devices()) == peers[0].partition(":")[0]


@pytest.mark.parametrize(("asked", "peers"), [("GPU", ["GPU", "GPU:3"]), ("GPU:1", ["GPU:1"])])
def test_a_device_that_is_asked_for_is_kept(devices_with, asked, peers):
    devices = devices_with(GPU=hardware(None, 90, 90, None))
    with Context(DEVICE=asked):
        assert (devices.DEFAULT, devices.default_peers()) == (asked, peers)
