"""`pytest --conformance NAME` adds a test for each case of the suite on that device.

Every pytest run imports this, so loomgrad is imported only if the option is given.
"""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("loomgrad conformance").addoption
    add("--conformance", metavar="NAME", help="run loomgrad's conformance suite on this device")
    add("--conformance-simulate", action="store_true", help="use the backend's simulator")
    add("--conformance-quick", action="store_true", help="run a sample of the cases")
    add("--conformance-known-failures", metavar="FILE.toml", help="cases that are expected to fail")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("conformance"):
        config.pluginmanager.import_plugin("loomgrad_conformance.pytest_items")
