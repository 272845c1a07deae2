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


def test_only_what_the_manual_shows_is_pinned(tmp_path):
    (tmp_path / "README.md").write_text(
        "`Ops` has `ADD`, but MUL is prose.\n```python\nvocabulary.encode(text)\n```\n"
        "`loomgrad_target`, `loomgrad_claim`, `loomgrad.runtime.Executable`, `viz --port`, `BEAM`"
    )
    surface = runpy.run_path(str(TOOL))["surface"]
    surface.__globals__["ROOT"] = tmp_path
    assert {line.partition("(")[0] for line in surface()} >= {
        "loomgrad.uop.ops.Ops.ADD",
        "loomgrad_models.language.Vocabulary.encode",
        "hook loomgrad_target",
        "command viz --port",
        "setting LOOM_BEAM",
    }
    hidden = "MUL", "encode_chat", "loomgrad_claim", "Executable", "--perfetto", "DEBUG", "Tensor"
    assert [line for line in surface() if any(name in line for name in hidden)] == []


def test_plugins_import_only_what_is_exported():
    tool = runpy.run_path(str(TOOL))
    modules = [*tool["MODULES"], *tool["EXPERIMENTAL_MODULES"]]
    public = {path for module in modules for path in tool["exported"](module)}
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
