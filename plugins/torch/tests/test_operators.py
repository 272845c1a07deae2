"""PyTorch's `op_db` on loomgrad, and arguments that its samples lack.

The sweeps run in a process of their own, since importing `op_db` changes PyTorch's settings.
"""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

import loomgrad_torch  # noqa: F401

ROOT = Path(__file__).resolve().parents[3]
PAGE = (ROOT / "docs" / "pytorch-operators.md").read_text()
MISSING = re.findall(r"`([\w.]+)`", PAGE.partition("are missing:")[2])
# PyTorch makes these of factorisations that the sweep has, and each would compile those again.
REPEATS = """
    cholesky linalg.cholesky_ex linalg.cond linalg.eigvalsh linalg.inv_ex linalg.lstsq.*
    linalg.lu_factor* linalg.matrix_* linalg.norm* linalg.pinv* linalg.solve_ex linalg.svdvals
    linalg.tensor* logdet lu lu_solve norm.nuc pinverse qr svd
""".split()
ONE_OF_EACH_FILE = """
    cummax diagonal_scatter frexp index_reduce.amax masked_scatter median nn.functional.bilinear
    nn.functional.adaptive_max_pool2d nn.functional.ctc_loss nn.functional.embedding_bag
    nn.functional.grid_sample nn.functional.interpolate.bicubic nn.functional.pad.replicate
    nn.functional.pdist searchsorted special.legendre_polynomial_p unique_consecutive fft.rfft2
""".split()


def sweep(folder, *arguments):
    tool = [sys.executable, ROOT / "tools" / "torch_operators.py", "--results", folder]
    ended = subprocess.run([*tool, *arguments, "--skip", *MISSING, *REPEATS], capture_output=True)
    records = [json.loads(x) for path in folder.iterdir() for x in path.read_text().splitlines()]
    assert [x for x in records if x["outcome"][0] not in ("matches", "not counted")] == []
    assert ended.returncode == 0, ended.stderr.decode()
    return sum(each["outcome"][0] == "matches" for each in records)


def test_some_values_and_gradients(tmp_path):
    count = sweep(tmp_path, "values::1", "gradients::1", "--only", *ONE_OF_EACH_FILE)
    assert count == 2 * len(ONE_OF_EACH_FILE)


@pytest.mark.extended
def test_values_and_gradients_of_every_operator(tmp_path):
    assert sweep(tmp_path, "values::2", "gradients::1") >= 2 * 540


@pytest.mark.extended
def test_other_dtypes(tmp_path):
    checks = [f"values:{x}:1" for x in "int64 int32 uint8 bool bfloat16 float16 float64".split()]
    names = "add argmax cat clamp cum* div.* index_* m?? pow remainder scatter* sort sum var where"
    assert sweep(tmp_path, *checks, "--only", *names.split()) >= 15 * len(checks)


@pytest.mark.extended
def test_writes_edge_cases_and_compiled_graphs(tmp_path):
    names = "add amax as_strided_scatter clamp cummin div.* erfc hypot index_fill median pow put"
    checks = "writes::1", "extremes::1", "compiled::1", "dynamic::1"
    assert sweep(tmp_path, *checks, "--only", *names.split()) >= 50


@pytest.mark.extended
def test_a_scale_that_changes_between_calls():
    def resized(x, scale):
        return F.hardshrink(F.interpolate(x, scale_factor=scale, mode="linear"), scale / 4)

    compiled = torch.compile(resized, backend="loomgrad", dynamic=True)
    for length, scale in (7, 1.7), (12, 2.3):
        x = torch.randn(2, 3, length)
        assert_close(compiled(x, scale), resized(x, scale))


def on(device, expression):
    def t(values, dtype=None):
        return torch.tensor(values, dtype=dtype).to(device)

    def r(*shape):
        return torch.randn(shape).to(device)

    torch.manual_seed(0)
    return eval(expression, {"torch": torch, "F": F, "t": t, "r": r, "nan": math.nan}).cpu()


@pytest.mark.parametrize(
    "expression",
    [
        "r(2, 3).index_fill(0, t([-1]), 1.0)",
        "torch.ldexp(t([1e-30, 1e30]), t([150, -150]))",
        "torch.lcm(t([4, -6, 1134903170]), t([6, 0, 1836311903]))",
        "torch.bincount(t([1, 1, 3]), r(3), 6)",
        "t([1.0, 2.0]).scatter_reduce(0, t([0, 0]), t([nan, 3.0]), 'amax')",
        "t([3.0, nan, 1.0, nan]).cummin(0)[1]",
        "(r(3, 4, 5) > 0).unique(dim=2)",
        "F.interpolate(r(1, 2, 3, 20), scale_factor=1.2, mode='bilinear')",
        "F.interpolate(r(1, 2, 3, 6), scale_factor=2.2)",
        "F.fractional_max_pool2d(r(1, 9, 7), 2, (4, 5), _random_samples=r(1, 1, 2).sigmoid())",
        "torch.kaiser_window(5, device=r(1).device)",
    ],
)
def test_cases_beyond_the_samples(expression):
    assert_close(on("loom", expression), on("cpu", expression), equal_nan=True)


@pytest.mark.parametrize(
    "expression",
    [
        "t([1, 2]).softmax(0)",
        "t([1, 2]).var()",
        "F.gelu(t([1, 2]))",
        "t([1, 2]) % 0",
        "r(0).max()",
        "r(2, 3) @ r(3, 2).double()",
        "torch.addmm(r(3, 2, 2), r(2, 3), r(3, 2))",
        "F.conv2d(r(1, 2, 4, 4), r(2, 2, 3, 3).double())",
        "F.conv2d(r(1, 2, 4, 4), r(2, 2, 3, 3), r(1))",
        "F.conv3d(r(1, 1, 4, 4, 4), r(1, 1, 1, 1, 1), padding=-1)",
        "r(2, 3).index_select(1, t([[0, 1]]))",
        "r(3, 2).index_add(0, t([0]), r(1, 1))",
        "r(3).masked_scatter(t([True] * 3), r(2))",
        "t([1, 2]).repeat_interleave(t([1, -1]))",
        "F.binary_cross_entropy(t([0.5]), t([2.0]))",
        "F.pad(r(1, 1, 3), (3, 3), 'reflect')",
        "t([1], torch.int8).fill_(200)",
    ],
)
def test_bad_arguments_raise_as_on_the_cpu(expression):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        on("cpu", expression)
    with pytest.raises(expected.type):
        on("loom", expression)
