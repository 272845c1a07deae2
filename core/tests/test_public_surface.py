"""What is public changes only on purpose, and plugins use nothing else."""

import ast
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOL = ROOT / "tools" / "public_surface.py"


def test_names_signatures_hooks_settings_and_commands_are_as_pinned():
    done = subprocess.run([sys.executable, TOOL], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("found", "is_break"),
    [
        (["C(a)", "f(x, y=1)", "g()"], False),
        (["C(a, b=2)", "f(x, y=1, *, z=(1, 2))", "C.added(self)"], False),
        (["C(a)"], True),
        (["C(a, b)", "f(x, y=1)"], True),
        (["C(ab=1)", "f(x, y=1)"], True),
        (["C(a)", "f(x, y=10)"], True),
        (["C(a)", "f(x, z=0, y=1)"], True),
        (["C(a)", "f(x, y=1)", "abstract C.added(self)"], True),
    ],
)
def test_what_counts_as_a_break(found, is_break):
    assert bool(runpy.run_path(str(TOOL))["breaks"](["C(a)", "f(x, y=1)"], found)) is is_break


def test_plugins_import_only_what_is_pinned():
    lines = (ROOT / "public-surface.txt").read_text("utf-8").splitlines()
    public = {line.partition("(")[0] for line in lines}
    public |= {name.rpartition(".")[0] for name in public}  # their modules
    files = [*ROOT.glob("plugins/*/src/**/*.py"), *ROOT.glob("conformance/src/**/*.py")]
    imported = {
        (f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name): file
        for file in files
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {name: file for name, file in imported.items() if name.split(".")[0] == "loomgrad"}
    assert {name: file for name, file in ours.items() if name not in public} == {}
