"""A backend that claims some subgraphs, and leaves the rest to a fallback device."""

import importlib
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from loomgrad import Context, Device, Tensor, TinyJit, Variable, nn, scan
from loomgrad.backend import hookimpl
from loomgrad.errors import DeviceError, PluginError
from loomgrad.extend import Built, Delegated, clear_caches, collect_events
from loomgrad.plugin import host
from loomgrad.runtime import subgraphs
from loomgrad_conformance.runner import assert_conforms

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Folders in which the example is installed."""
    info = tmp_path_factory.mktemp("site") / "npu-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: npu\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[loomgrad.backends]\nNPU = partial_backend\n")
    return [str(info.parent), str(EXAMPLES)]


@pytest.fixture
def npu(site, monkeypatch):
    """The example's module. A test may register further hooks before its own."""
    for folder in site:
        monkeypatch.syspath_prepend(folder)
    host._entry_points.cache_clear()
    manager = host.backend("NPU")
    own = manager.get_plugins()
    yield importlib.import_module("partial_backend")
    for added in manager.get_plugins() - own:
        manager.unregister(added)
    for cache in host._entry_points, subgraphs._compile_once:
        cache.cache_clear()
    Device._open.pop("NPU:1", None)
    clear_caches()


def override(**hooks):
    methods = {name: staticmethod(hookimpl(hook)) for name, hook in hooks.items()}
    host.backend("NPU").register(type("Override", (), methods))


def decline_all(monkeypatch):
    (own,) = host.backend("NPU").hook.loomgrad_compile.get_hookimpls()
    monkeypatch.setattr(own, "function", lambda subgraph: None)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def agree(program):
    """Gives the events on the NPU."""
    with Context(DEVICE="CPU"):
        expected = [each.numpy() for each in program()]
    with Context(DEVICE="NPU"), collect_events() as events:
        found = program()
        Tensor.realize(*found)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.device == "NPU"
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-4, atol=1e-4)
    assert all(each.device == "CPU" for each in events if isinstance(each, Built))
    return [each for each in events if isinstance(each, Delegated)]


def names(partitions):
    return [[node.name for node in x.nodes] for each in partitions for x in each.claimed]


def test_it_claims_what_it_has_and_copies_each_value_once(npu, capsys):
    def program():
        x, w = Tensor(random(2, 3, 8, 8)).realize(), Tensor(random(4, 3, 3, 3)).realize()
        y = x.conv2d(w).conv2d(Tensor(random(5, 4, 1, 1)).realize())
        return [y.tanh() + y.reshape(10, 36).sum()]

    with Context(DEBUG=2):
        (found,) = agree(program)
    assert names([found]) == [["convolution", "convolution"]]
    assert {"tanh", "sum", "add"} == set(found.declined)
    assert [(each.device, each.shape) for each in found.copies] == [
        ("CPU", (2, 5, 6, 6)),
        ("NPU", (2, 5, 6, 6)),
    ]
    report = capsys.readouterr().err
    assert "NPU claims 1 subgraphs: 2 convolution" in report
    assert "2 copies, of 2,880 bytes" in report


def test_a_subgraph_takes_primitives_and_constants(npu, monkeypatch):
    more = {"mul": np.multiply, "add": np.add, "permute": lambda x, order: x.transpose(order)}
    monkeypatch.setattr(npu, "LIBRARY", npu.LIBRARY | more | {"reshape": lambda x: x})
    override(loomgrad_supports=lambda node: node.name in npu.LIBRARY)

    def program():
        a, b = Tensor(random(5, 7)).realize(), Tensor(random(7, 3)).realize()
        return [(product := a @ b) * 2 + product]

    (found,) = agree(program)
    assert len(found.claimed) == 1
    assert (found.declined, found.copies) == ((), ())


def test_a_whole_subgraph_may_be_declined(npu, monkeypatch):
    decline_all(monkeypatch)
    (found,) = agree(lambda: [Tensor(random(5, 7)).realize() @ Tensor(random(7, 3)).realize()])
    assert (found.claimed, "dot" in found.declined) == ((), True)


def test_results_that_are_inputs_or_each_other(npu):
    def program():
        x = Tensor(random(2, 2, 4, 4)).realize()
        w = Tensor(random(2, 2, 1, 1)).realize()
        y = x.conv2d(w)
        return [
            y,
            y.clone(),
            y.flatten().contiguous(),
            x.clone(),
            x + 0,
            Tensor.ones(3).contiguous(),
        ]

    assert names(agree(program)) == [["convolution"]]


def test_a_claimed_result_may_replace_its_own_operand(npu, monkeypatch):
    def compile_in_place(subgraph):
        run = npu.loomgrad_compile(subgraph)
        return lambda result, *inputs: (result.fill(0), run(result, *inputs))

    override(loomgrad_compile=compile_in_place)

    def program():
        x, w = Tensor(random(2, 2, 4, 4)).realize(), Tensor(random(2, 2, 1, 1)).realize()
        return [x.assign(x.conv2d(w))]

    assert names(agree(program)) == [["convolution"]]


def test_loops_writes_and_named_operations_fall_back(npu):
    def program():
        w, xs = Tensor(random(6, 6) / 3), Tensor(random(4, 2, 6))
        last, states = scan(lambda h, x: (new := (h @ w + x).tanh(), new), xs[0], xs)
        attended = states.scaled_dot_product_attention(states, xs, is_causal=True)
        written = Tensor.zeros(4, 6).contiguous()
        written[1:3] = last
        window = xs[Variable("at", 0, 3).bind(2)] @ w
        return [written, attended, *attended.sum().gradient(w), xs.sort()[1], window, xs[:0] @ w]

    assert ["dot"] in names(agree(program))


def test_changing_sizes_stay_claimed(npu, monkeypatch):
    rows, real = [], npu.dot
    monkeypatch.setitem(
        npu.LIBRARY, "dot", lambda a, b, **rest: (rows.append(len(a)), real(a, b, **rest))[1]
    )
    w = Tensor(random(4, 3), "NPU")
    for product in (lambda x: x @ w), TinyJit(lambda x: x @ w):
        for count in range(5, 12):
            found = product(Tensor(random(count, 4), "NPU")).numpy()
            np.testing.assert_allclose(found, random(count, 4) @ random(4, 3), atol=1e-5)
    assert rows == [*range(5, 12)] * 2


def test_a_recording_is_pickled_as_its_subgraphs(npu, monkeypatch):
    layer = nn.Conv2d(2, 2, 1)
    weight, x = layer.weight.to("NPU").realize(), Tensor(random(1, 2, 3, 3), "NPU").realize()
    recorded = TinyJit(lambda x: x.conv2d(weight))
    expected = [recorded(x).numpy() for _ in range(3)][-1]
    stored = pickle.dumps(recorded)
    subgraphs._compile_once.cache_clear()
    np.testing.assert_array_equal(pickle.loads(stored)(x).numpy(), expected)
    subgraphs._compile_once.cache_clear()
    decline_all(monkeypatch)
    with pytest.raises(DeviceError, match="claimed convolution, which it now declines"):
        pickle.loads(stored)


def test_a_whole_backend_runs_what_it_does_not_claim(npu):
    class Library:
        loomgrad_supports = staticmethod(npu.loomgrad_supports)

        @hookimpl
        def loomgrad_compile(self, subgraph):
            run, memory = npu.loomgrad_compile(subgraph), Device["CPU:59"].allocator

            def on_copies(*handles):
                values = subgraph.result, *subgraph.inputs
                arrays = [np.empty(4 * np.prod(each.shape), np.uint8) for each in values]
                for array, handle in zip(arrays, handles, strict=True):
                    memory.copy_out(array.data, handle)
                run(*arrays)
                memory.copy_in(handles[0], arrays[0].data)

            return on_copies

    host.backend("CPU").register(library := Library())
    try:
        x = Tensor(random(6, 6), "CPU:59").realize()
        with collect_events() as events:
            found = x.assign((x.tanh() @ x).relu()).numpy()
    finally:
        host.backend("CPU").unregister(library)
        Device._open.pop("CPU:59", None)
    expected = np.maximum(np.tanh(random(6, 6)) @ random(6, 6), 0)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    (cut,) = [each for each in events if isinstance(each, Delegated)]
    assert (names([cut]), cut.copies) == ([["dot"]], ())


def test_a_fallback_must_be_a_whole_backend(npu):
    override(loomgrad_fallback=lambda: "npu", loomgrad_devices=lambda: npu.loomgrad_devices() * 2)
    with pytest.raises(PluginError, match="NPU:1 falls back on NPU, which is a partial backend"):
        Device["NPU:1"]


@pytest.mark.extended
def test_it_trains_mnist(site):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(site), "LOOM_DEVICE": "NPU"}
    command = [sys.executable, EXAMPLES / "mnist.py", "--steps", "40"]
    done = subprocess.run(command, env=environment | {"DEBUG": "2"}, capture_output=True, text=True)
    assert float(re.search(r"accuracy: ([\d.]+)%", done.stdout)[1]) > 80, done.stderr[-2000:]
    assert re.search(r"NPU claims \d+ subgraphs: \d+ dot, 3 convolution", done.stderr)


@pytest.mark.extended
def test_it_conforms(site, monkeypatch):
    for folder in site:
        monkeypatch.syspath_prepend(folder)
    assert_conforms("NPU", quick=True, patterns=["runtime/", "counters/", "writes/", "fused/conv"])
