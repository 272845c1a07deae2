"""A broken plugin gets a clear message, and harms no other."""

import pytest

SOUND = "from loomgrad_conformance.python_device import *\n"
MISSPELT = "@hookimpl\ndef loomgrad_rendrer(): pass\n"
COMPUTE = "from loomgrad import Tensor; print((Tensor([1], device='{}') + 1).item())"


@pytest.mark.parametrize(
    ("device", "source", "message"),
    [
        ("BAD", "raise OSError('no driver')", "failed to import (OSError: no driver)"),
        ("BAD", SOUND + MISSPELT, "unknown hook 'loomgrad_rendrer'"),
        ("BAD", SOUND + "del loomgrad_runtime", "does not implement loomgrad_runtime"),
        ("BAD", SOUND + "API_VERSION = 99", "has API_VERSION 99, but this loomgrad accepts 1 to 2"),
        ("PYTHON", SOUND, "both claim device PYTHON"),
    ],
    ids=["import error", "misspelt hook", "missing hook", "wrong version", "taken name"],
)
def test_backend(device, source, message, install, loomgrad, python, monkeypatch):
    install("bad_plugin", source, f"[loomgrad.backends]\n{device} = bad_plugin\n")
    listing = loomgrad("devices")
    rows = {row.split()[0]: row for row in listing.stdout.splitlines()}
    assert listing.returncode == 0
    assert message in rows[device]
    assert "bad_plugin 1.0" in rows[device]
    assert "unusable" not in rows["CPU"]
    assert message in python("-c", COMPUTE.format(device)).stderr
    monkeypatch.delenv("LOOM_DEVICE", raising=False)
    done = python("-c", COMPUTE.format("CPU") + "; Tensor([1])")
    assert (done.returncode, done.stdout, done.stderr) == (0, "2\n", "")


def test_tool(install, loomgrad):
    install("bad_tool", "raise OSError('no library')", "[loomgrad.tools]\nbad = bad_tool\n")
    done = loomgrad("--help")
    assert done.returncode == 0
    assert "conformance" in done.stdout
    assert "bad_tool 1.0 failed to import (OSError: no library)" in done.stderr
