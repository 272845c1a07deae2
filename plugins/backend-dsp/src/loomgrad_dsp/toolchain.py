"""Runs the clang and the lld that are in the `ziglang` package."""

from __future__ import annotations

import subprocess
from pathlib import Path

import ziglang  # type: ignore[import-untyped]

from loomgrad.backend import CompileError
from loomgrad_dsp.target import TARGET

ZIG_FOLDER = Path(ziglang.__file__).parent
CLANG = (
    "clang", "--target=hexagon-unknown-linux-musl", f"-mcpu={TARGET.arch}", "-nostdinc",
    "-fPIE", "-fvisibility=hidden", "-ffunction-sections", "-fno-asynchronous-unwind-tables",
    "-fno-stack-protector", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing",
)  # fmt: skip


def zig(*arguments: str | Path, folder: str | None = None, text: str = "") -> bytes:
    """Gives `text` to one of Zig's commands, and returns what it prints."""
    command = ZIG_FOLDER / "zig", *arguments
    done = subprocess.run(command, input=text.encode(), capture_output=True, cwd=folder)
    if done.returncode:
        complaint = done.stderr.decode(errors="replace") or f"exit status {done.returncode}"
        raise CompileError(f"could not build for Hexagon: {complaint}")
    return done.stdout
