"""Writes the package of a new backend from the templates beside this file."""

from __future__ import annotations

import re
from importlib import resources
from pathlib import Path
from string import Template

from loomgrad.extend import LoomError

_RESERVED = ("DISK", "NV")  # the core gives these names meanings of its own
_SHARED = {
    "known-failures.toml": "known-failures.toml",
    "test_conformance.py": "tests/test_conformance.py",
}
_HOST_SOURCES = "__init__.py", "renderer.py", "compiler.py", "allocator.py", "runtime.py"
_WORKGROUP_SOURCES = "__init__.py", "renderer.py", "kernel.h", "builtins.h"


def _destinations(workgroups: bool) -> dict[str, str]:
    """Where each template goes."""
    folder, sources = ("workgroups/", _WORKGROUP_SOURCES) if workgroups else ("", _HOST_SOURCES)
    own = {name: name for name in ("pyproject.toml", "README.md")}
    own |= {name: f"src/$module/{name}" for name in sources}
    return _SHARED | {folder + name: path for name, path in own.items()}


def write_backend(name: str, parent: Path, workgroups: bool = False) -> Path:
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
        for template, destination in _destinations(workgroups).items():
            text = (resources.files(__name__) / f"{template}.template").read_text(encoding="utf-8")
            path = folder / Template(destination).substitute(words)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(words), encoding="utf-8")
        (folder / "src" / words["module"] / "py.typed").touch()
    except OSError as error:
        raise LoomError(f"cannot make {folder}: {error.strerror}") from None
    return folder
