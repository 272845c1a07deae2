"""onnx's own node tests: each passes, or is refused with an error."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from loomgrad_onnx import backend
from loomgrad_onnx.folding import FOLDS

LEAST_PASSING = 2048

# Their expected values are one run's random draws.
RANDOM = {f"test_bernoulli{kind}{form}" for kind in ("", "_double") for form in ("", "_expanded")}

# These do not count as passed, and must be right to within the rounding of their dtype.
ROUNDED = {
    # One unit in the last place of float16 is more than their tolerance.
    "test_attention_4d_causal_fp16",
    "test_attention_4d_causal_fp16_expanded",
    # They expect a rounding error of 2e-7 where the true value is 0.
    "test_dft_inverse",
    "test_dft_inverse_opset19",
    # Their graphs take Log(1 + tiny), where the sum rounds to 1, and they expect tiny.
    *(
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}"
        for bits in (16, 32, 64)
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    ),
}


@pytest.fixture(scope="module")
def cases():
    with np.errstate(all="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def compare(expected, actual, case):
    for want, got in zip(expected, actual, strict=True):
        if isinstance(want, list):
            compare(want, got, case)
        else:
            Runner.assert_similar_outputs([want], [got], case.rtol, case.atol)


def results(case):
    model = backend.prepare(case.model)
    return [(arrays(outputs), model.run(arrays(inputs))) for inputs, outputs in case.data_sets]


@pytest.mark.extended
def test_each_case_passes_or_is_refused(cases):
    passed, failures = 0, {}
    for name in sorted(cases.keys() - RANDOM - ROUNDED):
        try:
            for expected, actual in results(cases[name]):
                compare(expected, actual, cases[name])
            passed += 1
        except NotImplementedError:
            pass
        except Exception as error:
            failures[name] = error
    assert not failures
    assert passed >= LEAST_PASSING


@pytest.mark.parametrize("name", sorted(ROUNDED))
def test_cases_that_ask_for_more_than_their_dtype_holds(cases, name):
    [([expected], [actual])] = results(cases[name])
    bound = np.finfo(expected.dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, strict=True)


@pytest.mark.parametrize("name", sorted(RANDOM))
def test_random_cases_give_zeros_and_ones(cases, name):
    [([expected], [actual])] = results(cases[name])
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert set(actual.tolist()) <= {0, 1}


def test_folding_on_the_host_gives_the_same_results(cases):
    """With its inputs as initializers, a small case runs on the host."""
    covered = set()
    for case in cases.values():
        nodes, (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        if len(nodes) > 1 or nodes[0].op_type not in FOLDS or "expanded" in case.name:
            continue
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        for declared, value in zip(model.graph.input, arrays(inputs), strict=True):
            model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
        if backend.is_compatible(model):
            compare(arrays(outputs), backend.run_model(model, []), case)
            covered.add(nodes[0].op_type)
    assert covered == set(FOLDS)
