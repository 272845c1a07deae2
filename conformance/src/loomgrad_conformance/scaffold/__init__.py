"""Writes the package of a new backend from the templates beside this file."""

from __future__ import annotations

import re
from importlib import resources
from pathlib import Path
from string import Template

from loomgrad.extend import LoomError

_RESERVED = ("DISK", "NV")  # the core gives these names meanings of its own
_DESTINATIONS = {
    "pyproject.toml": "pyproject.toml",
    "README.md": "README.md",
    "known-failures.toml": "known-failures.toml",
    "test_conformance.py": "tests/test_conformance.py",
    **{
        f"{name}.py": f"src/$module/{name}.py"
        for name in ("__init__", "renderer", "compiler", "allocator", "runtime")
    },
}


def write_backend(name: str, parent: Path) -> Path:
    """Makes the folder loomgrad-backend-NAME in `parent`, and returns it."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name):
        raise LoomError(f"{name!r} cannot name a device: use a letter, then letters, digits and _")
    if name.upper() in _RESERVED:
        raise LoomError(f"the device name {name.upper()} is reserved")
    folder = parent / f"loomgrad-backend-{name}"
    words = {
        "package": folder.name.lower(),
        "module": f"loomgrad_backend_{name.lower()}",
        "device": name.upper(),
        "Name": name.title().replace("_", ""),
    }
    try:
        folder.mkdir()
        for template, destination in _DESTINATIONS.items():
            text = (resources.files(__name__) / f"{template}.template").read_text(encoding="utf-8")
            path = folder / Template(destination).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(words), encoding="utf-8")
        (folder / "src" / words["module"] / "py.typed").touch()
    except OSError as error:
        raise LoomError(f"cannot make {folder}: {error.strerror}") from None
    return folder
