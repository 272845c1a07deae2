"""`loomgrad new-backend` writes a package that installs elsewhere and passes as it stands."""

import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from loomgrad.backend import Ops, Target
from loomgrad.extend import LoomError
from loomgrad.plugin.hooks import BackendHooks, ToolHooks
from loomgrad_conformance.runner import assert_conforms, run_suite, select
from loomgrad_conformance.scaffold import write_backend
from loomgrad_conformance.worker import Worker

GUIDE = Path(__file__).parents[2] / "docs" / "backend-guide.md"
WRONG_OP = """
    def arithmetic(self, op, dtype, operands, wraps):
        return super().arithmetic(type(op).OR if op.name == "XOR" else op, dtype, operands, wraps)
"""


@pytest.fixture
def new_backend(tmp_path, site, loomgrad, python):
    def new_backend(*arguments):
        assert loomgrad("new-backend", "acme", *arguments).returncode == 0
        options = "--no-build-isolation", "--no-deps", "--no-index", "--target", site
        done = python("-m", "pip", "install", *options, tmp_path / "loomgrad-backend-acme")
        assert done.returncode == 0, done.stderr

    return new_backend


@pytest.mark.extended
def test_workgroups_run_the_shared_templates(new_backend):
    new_backend("--workgroups")
    kinds = "matmul", "softmax", "attention", "scan"
    with Worker("ACME") as worker:
        ids = worker.case_ids(quick=True)
        chosen = select(ids, ["runtime/barrier", "subgroup", "vectors", "gates/*/local/float16"])
        chosen += [select(ids, [f"fused/{kind}/*/float32"])[0] for kind in kinds]
        outcomes = [worker.run(each) for each in chosen]
    assert [each.explain() for each in outcomes if each.status != "passed"] == []
    templates = {name for each in outcomes for name in each.templates}
    assert {"tiled GEMM", "row reduction", "flash attention"} <= templates
    assert_conforms("ACME", simulate=True, patterns=["runtime/barrier"])


@pytest.mark.long
@pytest.mark.extended
@pytest.mark.skipif(shutil.which("c++") is None, reason="the new backend needs a C++ compiler")
def test_passes_until_an_op_is_wrong(new_backend, site):
    new_backend()
    report = assert_conforms("ACME", quick=True)
    assert all(" is not declared" in each.detail for each in report.having("unsupported"))

    with (site / "loomgrad_backend_acme" / "renderer.py").open("a") as renderer:
        renderer.write(WRONG_OP)
    report = run_suite("ACME", patterns=["dtypes/bits/int32", "dtypes/arithmetic/int32"])
    assert [each.id for each in report.having("failed")] == ["dtypes/bits/int32"]


@pytest.mark.parametrize("name", ["", "../up", "2fast", "my-chip", "a$b", "x_", "disk"])
def test_bad_name(name, tmp_path):
    with pytest.raises(LoomError, match=r"cannot name a device|is reserved"):
        write_backend(name, tmp_path)
    assert not list(tmp_path.iterdir())


def test_never_overwrites(tmp_path):
    readme = write_backend("acme", tmp_path) / "README.md"
    readme.write_text("mine")
    with pytest.raises(LoomError, match="File exists"):
        write_backend("acme", tmp_path)
    assert readme.read_text() == "mine"


def test_guide_specifies_every_hook_field_and_op():
    hooks = [name for name in (*vars(BackendHooks), *vars(ToolHooks)) if "loomgrad_" in name]
    lowered = Ops.IDIV, Ops.MOD, Ops.FLOORDIV, Ops.FLOORMOD
    ops = [op for op in Ops if Ops.CONST <= op <= Ops.MULACC or op >= Ops.LOCAL]
    names = [*hooks, *(each.name for each in (*fields(Target), *ops) if each not in lowered)]
    assert [name for name in names if not re.search(rf"`{name}\b", GUIDE.read_text())] == []


def test_proposal_in_the_guide_works(install):
    example = re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    source = f"from loomgrad_conformance.python_device import *\n{example}"
    install("guided", source, "[loomgrad.backends]\nGUIDED = guided\n")
    report = assert_conforms("GUIDED", quick=True, patterns=["fused/map/"])
    assert report.templates.most_common(1)[0][0] == "eight at a time"
