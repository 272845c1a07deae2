import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder of installed packages that only this test's child processes use."""
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture
def install(site):
    """Installs a module as a distribution with the given entry points."""

    def install(module, source, entry_points):
        (site / f"{module}.py").write_text(source)
        info = site / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)

    return install


@pytest.fixture
def broken(install):
    """Installs one of `broken_backends.py` as the device BROKEN."""

    def broken(fault):
        source = Path(__file__).with_name("broken_backends.py").read_text()
        install("faulty", source, f"[loomgrad.backends]\nBROKEN = faulty:{fault}\n")
        return "BROKEN"

    return broken


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder, outside the repository."""

    def python(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return python


@pytest.fixture
def loomgrad(python):
    return lambda *arguments: python("-m", "loomgrad", *arguments)
