"""The suite catches faults, shows them well, and cannot be talked into passing."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from loomgrad.backend import dtypes
from loomgrad.extend import FileFormatError, PluginError
from loomgrad_conformance.inputs import edges
from loomgrad_conformance.runner import assert_conforms, run_suite

# Each fault, and the cases of a quick run that are meant to catch it.
FAULTS = {
    "dropped_barrier": "runtime/barrier",
    "flooring_division": "dtypes/division/int32",
    "truncating_float_division": "ops/div/",
    "ignored_load_mask": "runtime/gated_accesses",
    "ignored_store_mask": "runtime/gated_accesses",
    "max_drops_nan": "dtypes/arithmetic/float32",
    "logical_shift": "dtypes/bits/int32",
    "rounds_ties_up": "ops/round/edges",
    "coarse_exp": "ops/exp/range",
    "truncating_bfloat16": "dtypes/rounding/bfloat16",
    "false_float64": "dtypes/last-bit/float64",
    "subgroup_keeps_own_value": "runtime/subgroup_exchange",
    "wrong_matrix_layout": "matrix/*/instruction",
    "false_local_memory": "runtime/all_local_memory",
    "short_scalars": "runtime/scalar_arguments",
    "few_groups": "runtime/many_groups",
    "late_copy": "runtime/copy_in_takes_a_snapshot",
    "stale_graph": "writes/jit/new_inputs/graph",
}
# In one process, since starting one takes far longer than these cases do.
FIRST_FAILURES = """
import json, pathlib, sys
from loomgrad_conformance.runner import select
from loomgrad_conformance.session import Session

details = {}
for fault, pattern in json.loads(sys.argv[1]).items():
    session = Session(fault, simulated=False, blocking=False)
    for case_id in select(session.case_ids(quick=True), [pattern]):
        outcome, _ = session.run(case_id, pathlib.Path("journal"), 300)
        if outcome.status == "failed":
            details.setdefault(fault, outcome.detail)
print(json.dumps(details))
"""
ROUND, FLOOR = "ops/round/edges/float32", "ops/floor/edges/float32"


@pytest.fixture
def known(tmp_path):
    def known(*case_ids):
        entries = "".join(f'"{each}" = "a reason"\n' for each in case_ids)
        (path := tmp_path / "known.toml").write_text(f"version = 1\n[failures]\n{entries}")
        return path

    return known


def test_each_fault_is_caught(install, python):
    entries = "".join(f"{fault.upper()} = faulty:{fault}\n" for fault in FAULTS)
    source = Path(__file__).with_name("broken_backends.py").read_text()
    install("faulty", source, f"[loomgrad.backends]\n{entries}")
    done = python("-c", FIRST_FAILURES, json.dumps(FAULTS))
    assert done.returncode == 0, done.stderr
    details = json.loads(done.stdout)
    caught = [x for x in details if re.search(" is wrong at |UndefinedBehaviourError", details[x])]
    assert caught == list(FAULTS)


def test_failure_shows_case_values_and_source(broken, loomgrad, tmp_path):
    device = broken("rounds_ties_up")
    done = loomgrad(
        "conformance", "--device", device, "-k", ROUND, "-k", FLOOR, "--report", "r.json"
    )
    assert done.returncode == 1
    for part in (f"FAILED {ROUND}", "got 3.0, expected 2.0", " ROUND ", "not simulated"):
        assert part in done.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["version"], report["passed"]) == (2, False)
    assert report["subject"]["simulated"] is False
    assert {each["id"]: each["status"] for each in report["outcomes"]} == {
        ROUND: "failed",
        FLOOR: "passed",
    }
    assert sum(report["templates"].values()) == 2
    assert re.search(r"^1 of 2 cases, . failed, \d+ s: ops/", done.stdout, re.MULTILINE)

    (failure,) = (each for each in report["outcomes"] if each["id"] == ROUND)
    (given,) = failure["inputs"]
    values = np.load(tmp_path / report["inputs_file"])[given["key"]]
    np.testing.assert_array_equal(values, edges()(None, dtypes.float32))
    assert "input0: float32 of shape (19,): [0.0, 1.0, -0.0, -1.0, 0.5, -0.5, ...]" in done.stdout
    assert f"to run it again: {failure['rerun']}" in done.stdout
    assert "got 3.0, expected 2.0" in loomgrad(*shlex.split(failure["rerun"])[1:]).stdout


@pytest.mark.parametrize(
    ("fault", "case", "access"),
    [
        ("narrow_load", "load/global/int8", "an aligned vector load of 2 GLOBAL int8 under a sca"),
        ("strided_store", "store/global/int64", "a store of stride -2 of 2 GLOBAL int64"),
        ("local_scatter", "store/local/float16", "a scatter of 2 LOCAL float16 under a gate for"),
    ],
)
def test_ignored_gate_is_named(fault, case, access, broken):
    report = run_suite(broken(f"{fault}_ignores_gate"), quick=True, patterns=[f"gates/{case}/near"])
    (failure,) = report.having("failed")
    assert re.match("where .*gate is .* is wrong at ", failure.detail)
    assert f"while trying {access}" in failure.detail


def test_store_past_an_output_meets_a_canary(broken):
    (failure,) = run_suite(broken("stores_past_the_end"), patterns=["runtime/vectors"]).outcomes
    assert "a store is past the output's end, at bytes [0]" in failure.detail


def test_late_crash_is_traced_to_its_kernel(broken):
    """One of two kernels is at fault, and the device runs neither until it is read."""
    (failure,) = run_suite(broken("faults_later"), patterns=["runtime/scalar_arguments"]).outcomes
    assert "crashed: it was ended by signal SIGBUS" in failure.detail
    (source,) = failure.sources
    assert re.search("MUL +float32", source)
    assert [each.dtype for each in failure.inputs.values()] == [np.int32, np.float32]


@pytest.mark.extended
def test_random_program_is_shrunk_to_a_script_that_runs(broken, python):
    device = broken("subgroup_keeps_own_value")
    failures = run_suite(device, quick=True, patterns=["programs/"]).having("failed")
    shrunk = [each.detail.partition("shrunk to:\n")[2] for each in failures]
    # A program at changing sizes is not shrunk.
    script = min(filter(None, shrunk), key=lambda each: each.count("\n    "))
    assert 2 <= script.count("\n    ") <= 3
    assert python("-c", script).returncode == 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("crashing", "the process crashed: it exited with status 1"), ("hanging", "timed out")],
)
def test_dead_process_fails_only_its_case(fault, cause, broken):
    report = run_suite(
        broken(fault),
        patterns=["runtime/copy_on_device", "runtime/timing", "matrix/*.float16/layouts"],
        timeout=3 if fault == "hanging" else 300,
    )
    assert [each.status for each in report.outcomes] == ["passed", "failed", "passed"]
    assert report.outcomes[1].detail.startswith(cause)
    assert "it was running map_1000" in report.outcomes[1].detail
    assert " STORE " in report.outcomes[1].sources[0]


def test_declaring_nothing_does_not_pass(broken):
    with pytest.raises(PluginError, match="lacks required dtypes"):
        run_suite(broken("declares_nothing"))


def test_undeclared_is_unsupported_and_not_passed(broken):
    report = run_suite(broken("no_float64"), patterns=["dtypes/*/float64"], jobs=2)
    assert {each.status for each in report.outcomes} == {"unsupported"}
    assert not report.passed


def test_declared_buffer_limit_is_tested(broken):
    assert_conforms(broken("small_buffers"), patterns=["counters/buffer_limit"])


def test_known_failures_are_strict(broken, known):
    device = broken("rounds_ties_up")
    report = assert_conforms(device, patterns=[ROUND, FLOOR], known_failures=known(ROUND))
    assert [each.id for each in report.having("known failure")] == [ROUND]
    with pytest.raises(AssertionError, match="but it is passed: remove the entry"):
        assert_conforms(device, patterns=[ROUND, FLOOR], known_failures=known(ROUND, FLOOR))
    with pytest.raises(FileFormatError, match="runtime/barrier, which every backend must pass"):
        run_suite(device, known_failures=known("runtime/barrier"))


def test_pytest_plugin(broken, known, python):
    device = broken("rounds_ties_up")
    chosen = "ops/round/edges or ops/floor/edges"
    command = "-m", "pytest", "--conformance", device, "-k", chosen
    done = python(*command)
    assert "1 failed, 1 passed" in done.stdout
    assert "got 3.0, expected 2.0" in done.stdout
    assert "not simulated" in done.stdout
    done = python(*command, f"--conformance-known-failures={known(ROUND)}")
    assert done.returncode == 0
    assert "1 xfailed" in done.stdout
