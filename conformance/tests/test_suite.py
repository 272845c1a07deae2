"""The suite's own parts: ids, tolerances, the reference, random programs and the command line."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as functional

from loomgrad.backend import dtypes
from loomgrad.extend import FileFormatError
from loomgrad_conformance.compare import TOLERANCES, WrongResultError, allowance, compare
from loomgrad_conformance.inputs import edges
from loomgrad_conformance.known_failures import read_known_failures
from loomgrad_conformance.programs.generate import generate
from loomgrad_conformance.programs.oracle import Oracle, is_well_conditioned
from loomgrad_conformance.python_device import TARGET
from loomgrad_conformance.reference import Array
from loomgrad_conformance.report import Outcome, Report, Subject
from loomgrad_conformance.tiers import all_cases


def test_ids_are_unique():
    ids = [case.id for case in all_cases(TARGET)]
    assert len(set(ids)) == len(ids)


def test_inputs_of_every_dtype_are_written_exactly(tmp_path):
    inputs = {dtype.name: edges()(None, dtype) for dtype in dtypes.all}
    failure = Outcome("a/case", "failed", inputs=inputs)
    subject = Subject("A", "", False, "", True, [], [], [])
    stored = np.load(Report(subject, False, [], [failure], 0).write(tmp_path / "report.json"))
    for name, values in inputs.items():
        assert stored[f"a/case/{name}"].astype(values.dtype).tobytes() == values.tobytes()


def test_documented_tolerances():
    text = (Path(__file__).parents[2] / "docs" / "conformance.md").read_text()
    rows = re.findall(r"^\| ((?:b?float|fp8)[\w, ]+) \| ([\d.e-]+) \|$", text, re.MULTILINE)
    documented = {name: float(value) for names, value in rows for name in names.split(", ")}
    assert documented == {dtype.name: value for dtype, value in TOLERANCES.items()}


@pytest.mark.parametrize(
    ("got", "expected"),
    [(1.0001, 1), (math.nan, 1), (1, math.nan), (math.inf, 1), (3e38, math.inf), (1e-9, 0)],
)
def test_compare_refuses(got, expected):
    got, expected = np.array([got], np.float32), np.array([expected], np.float64)
    with np.errstate(invalid="ignore"), pytest.raises(WrongResultError, match="wrong at 1 of 1"):
        compare("x", got, expected, dtypes.float32, allowance(expected, dtypes.float32))


def test_reference_agrees_with_pytorch():
    random = np.random.default_rng(0)
    arrays = [random.normal(size=shape) for shape in ((2, 4, 9, 11), (6, 2, 3, 2))]
    options = {"groups": 2, "stride": (1, 2), "dilation": (2, 1), "padding": 1}
    x, w = map(Array.of, arrays)
    ours = x.conv2d(w, **options).gelu().max_pool2d().layernorm().softmax(1).cumsum(2).var()
    tx, tw = (torch.tensor(each, requires_grad=True) for each in arrays)
    y = functional.gelu(functional.conv2d(tx, tw, **options), approximate="tanh")
    theirs = functional.layer_norm(functional.max_pool2d(y, 2), [3]).softmax(1).cumsum(2).var()
    expected = [theirs, *torch.autograd.grad(theirs, [tx, tw])]
    for got, want in zip([ours, *ours.gradient(x, w)], expected, strict=True):
        np.testing.assert_allclose(got.numpy(), want.detach(), rtol=1e-9, atol=1e-14)


def test_random_programs_are_varied_and_few_are_discarded():
    with np.errstate(all="ignore"):
        programs = [generate(seed, TARGET.supports) for seed in range(150)]
        kept = [each for each in programs if is_well_conditioned(each, Oracle(each).run())]
        assert generate(7, TARGET.supports).script([]) == programs[7].script([])
    assert len(kept) > 0.95 * len(programs)
    for feature in (
        ".assign(",
        " += ",
        ".sum(",
        ".cast(",
        ".gradient(",
        ".realize(",
        " @ ",
        "@TinyJit",
    ):
        assert sum(feature in each.function([]) for each in kept) >= 15, feature


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = ", "cannot read known failures"),
        ("[failures]", "needs `version = 1`"),
        ('version = 1\n[failures]\n"ops/gone" = "why"', "ops/gone, which is not a case"),
        ('version = 1\n[failures]\n"ops/exp" = ""', "gives no reason for ops/exp"),
    ],
)
def test_bad_known_failures(text, message, tmp_path):
    (path := tmp_path / "known.toml").write_text(text)
    with pytest.raises(FileFormatError, match=message):
        read_known_failures(path, ["ops/exp"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--device NOSUCH", "no backend for device NOSUCH is installed"),
        ("--device PYTHON --simulate", "the PYTHON backend has no simulator"),
        ("--device NULL -k nosuch", "no case matches 'nosuch'"),
        ("--device NULL --report no/such.json", "cannot write the report"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, loomgrad):
    done = loomgrad("conformance", *arguments.split())
    assert done.returncode == 1
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_fuzz_runs_the_seeds_asked_for(loomgrad):
    done = loomgrad("fuzz", "--device", "CPU", "--seed", "1000", "--count", "2")
    assert done.returncode == 0
    assert re.search("seeds 1000 to 1001 .* 2 passed, 0 failed, 0 discarded", done.stdout)


def test_fuzz_needs_values(loomgrad):
    done = loomgrad("fuzz", "--device", "NULL")
    assert (done.returncode, done.stderr) == (1, "loomgrad: NULL gives no values to check\n")


def test_commands_import_nothing_of_the_suite(python):
    code = "import sys, loomgrad_conformance.commands; print(*sys.modules)"
    loaded = {name for name in python("-c", code).stdout.split() if "conformance" in name}
    assert loaded == {"loomgrad_conformance", "loomgrad_conformance.commands"}
