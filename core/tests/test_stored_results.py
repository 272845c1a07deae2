"""Schedules and sources on disk: when they are found, and that none is ever stale."""

import dataclasses
import json
import os
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import loomgrad
from loomgrad import Context, Device, Tensor, TinyJit, UOp, Variable, dtypes, nn, ops
from loomgrad.backend import Builder, Ops, Proposal, hookimpl
from loomgrad.extend import Built, Scheduled, call_operation, clear_caches, collect_events
from loomgrad.plugin import host
from loomgrad.runtime import Buffer, compile, compiler, disk_cache, kernel_cache, packages
from loomgrad.runtime.plain_data import Encoder, NotPlainError, decode
from loomgrad.schedule import scheduler
from loomgrad.uop.args import PluginCall

A = np.arange(6, dtype=np.float32).reshape(2, 3)
FACTOR = 2.0


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a function as a new process would. Gives its result, and the work that was done."""
    work = Counter()

    def counted(name, function):
        return lambda *args: work.update([name]) or function(*args)

    monkeypatch.setattr(scheduler, "PASSES", (counted("schedules", id), *scheduler.PASSES))
    monkeypatch.setattr(kernel_cache, "_build", counted("kernels", kernel_cache._build))
    # Someone may be editing this checkout, which would rightly turn the cache off.
    monkeypatch.setattr(packages, "STARTED_NS", 2**63)
    packages.code_of.cache_clear()
    registered = dict(ops.OPERATIONS)

    def run(function, **settings):
        clear_caches()
        work.clear()
        with Context(**{"SPEC": 0, "CACHE_DIR": tmp_path, "CACHELEVEL": 1, **settings}):
            return function(), dict(work)

    yield run
    clear_caches()
    ops.OPERATIONS.clear()
    ops.OPERATIONS.update(registered)


ALL_AGAIN = {"schedules": 1, "kernels": 1}


def doubled():
    return (Tensor(A) * 2).tolist()


def trained():
    Tensor.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.LayerNorm(4), nn.Embedding(5, 4)
    optimizer = nn.optim.Adam(nn.state.get_parameters(layers))

    @TinyJit
    @Tensor.train()
    def step(x, tokens):
        h = layers[1](layers[0](x).flatten(2).transpose(1, 2) + layers[2](tokens)).dropout(0.1)
        loss = h.scaled_dot_product_attention(h, h, is_causal=True).cumsum(1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return [step(Tensor.randn(1, 2, 4, 4), Tensor([[0, 4, 2, 2]])).item() for _ in range(3)]


def custom():
    def kernel(out, x):
        i = UOp.range(6, 0)
        return out[i].store(x[i] + 1).end(i).sink()

    return Tensor.empty(6).custom_kernel(Tensor(A.ravel()), fxn=kernel)[0].tolist()


PROGRAMS = {
    "training": trained,
    "sorting": lambda: Tensor([3, 1, 2, 9, 0]).sort()[0].tolist(),
    "symbolic": lambda: Tensor(A)[:, : Variable("n", 1, 3).bind(2)].sum(1).tolist(),
    "sharded": lambda: Tensor(A).shard(("CPU", "CPU:1"), 0).sum(0).tolist(),
    "odd numbers": lambda: str((Tensor(A) * -0.0).pad((1, 0), value=np.nan).tolist()),
    "custom": custom,
    "loop": lambda: Tensor.manual_seed(0) or nn.GRU(3, 2)(Tensor(A)[:, None])[0].tolist(),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_second_start_schedules_and_builds_nothing(start, name):
    first, work = start(PROGRAMS[name])
    assert work["schedules"] > 0 < work["kernels"]
    assert start(PROGRAMS[name]) == (first, {})


def test_a_call_of_a_plugin_is_that_of_this_process(start):
    def run(value):
        def fill(result, _):
            data = np.float32([value] * 6).view(np.uint8).data
            Device["CPU"].allocator.copy_in(result.handle, data)

        x = ops.parameter(0, (6,), dtypes.float32, "CPU")
        call = UOp(Ops.CALL, x.dtype, (x,), PluginCall("fill", fill, (6,), 1))
        executable, work = start(lambda: compile(call + x, [x]))
        (result,) = executable.run([Buffer.from_array("CPU", A)])
        return result.to_array((6,), A.dtype)[1], work

    assert [run(10), run(20)] == [(11, ALL_AGAIN), (21, {})]


def test_a_new_graph_of_known_kernels_builds_none(start):
    assert start(doubled)[1] == ALL_AGAIN
    first, second = Tensor(A) * 2, Tensor(-A) * 2
    assert start(lambda: first.realize(second))[1] == {"schedules": 1}
    assert_array_equal([first.numpy(), second.numpy()], [A * 2, A * -2])


def test_graphs_that_differ_in_anything_have_entries_of_their_own(start):
    x, y = (ops.parameter(slot, (2, 2), dtypes.float32, "CPU") for slot in range(2))
    a, b = np.float32([[1, 2], [3, 4]]), np.float32([[5, 6], [7, 9]])
    cases = [
        (x - y, [x, y], {}, a - b),
        (y - x, [x, y], {}, b - a),
        (x - y, [y, x], {}, b - a),
        (x - y, [x, y], {"donated": {0: 0}}, a - b),
        (x - y, [x, y], {"donated": {0: 1}}, a - b),
        (x - y, [x, y], {"constants": [1]}, a - b),
        (x * 0.0, [x, y], {}, a * 0.0),
        (x * -0.0, [x, y], {}, a * -0.0),
        (ops.flip(x, [0]), [x, y], {}, a[::-1]),
        (ops.flip(x, [1]), [x, y], {}, a[:, ::-1]),
    ]
    for is_known in False, True:
        for graph, inputs, options, wanted in cases:
            executable, work = start(lambda: compile(graph, inputs, **options))  # noqa: B023
            buffers = [Buffer.from_array("CPU", each) for each in (a, b)]
            (result,) = executable.run(buffers)
            assert result.to_array((2, 2), a.dtype).tobytes() == wanted.tobytes()
            assert [*options.get("donated", {}).values()] == [
                at for at, each in enumerate(buffers) if each is result
            ]
            assert ("schedules" in work) != is_known


@pytest.mark.parametrize(
    "setting", ["NOOPT=1", "TC=0", "ALLOW_TF32=1", "PACK_LIMIT=5", "MAX_BUFFER_SIZE=9999", "BEAM=2"]
)
def test_other_settings_miss(start, setting):
    start(doubled)
    assert start(doubled, **dict([setting.split("=")])) == ((A * 2).tolist(), ALL_AGAIN)
    assert start(doubled, TRAINING=1, JIT=0)[1] == {}


def test_another_target_or_toolchain_misses(start, monkeypatch):
    start(doubled)
    device = Device["CPU"]
    monkeypatch.setattr(device, "target", dataclasses.replace(device.target, cache_bytes=12345))
    assert start(doubled)[1] == ALL_AGAIN
    monkeypatch.setattr(device, "toolchain", "another")
    assert start(doubled)[1] == ALL_AGAIN


@pytest.mark.parametrize("setting", ["CACHELEVEL=0", "SPEC=1", "DEBUG=3"])
def test_work_that_is_to_be_checked_or_shown_is_done(start, monkeypatch, setting):
    monkeypatch.setattr("loomgrad.plugin.debug._print_rules_at_exit", lambda: None)
    start(doubled)
    assert start(doubled, **dict([setting.split("=")]))[1] == ALL_AGAIN


def test_events_are_those_of_a_first_start(start):
    start(doubled)
    with collect_events() as events:
        start(doubled)
    assert [type(each) for each in events if type(each) in (Scheduled, Built)] == [Scheduled, Built]


def test_an_operation_is_known_by_its_code_and_all_that_it_names(start, monkeypatch):
    def apply(decomposition):
        operation = ops.operation("scaled")(decomposition)
        result, work = start(lambda: call_operation(operation, Tensor([1.0])).item())
        return result, "schedules" in work

    def by(factor):
        return lambda x: x * factor

    def through_a_global(x):
        return x * FACTOR

    assert [apply(lambda x: x * 3), apply(lambda x: x * 3)] == [(3, True), (3, False)]
    assert apply(lambda x: x + 3) == (4, True)
    assert [apply(by(5)), apply(by(6)), apply(by(5))] == [(5, True), (6, True), (5, False)]
    assert apply(lambda x: through_a_global(x)) == (2, True)
    monkeypatch.setitem(globals(), "FACTOR", 7.0)
    assert apply(lambda x: through_a_global(x)) == (7, True)
    assert apply(lambda x: through_a_global(x)) == (7, False)


def test_an_operation_that_cannot_be_identified_is_scheduled_each_time(start, monkeypatch):
    operation = ops.operation("scaled")(lambda x: x * float(os.environ["SCALE"]))
    for scale in 2, 3, 3:
        monkeypatch.setenv("SCALE", str(scale))
        result, work = start(lambda: call_operation(operation, Tensor([1.0])).item())
        assert (result, work["schedules"]) == (scale, 1)


def filling_with(value):
    def rule(kernel, target):
        b = Builder("fill")
        with b.loop(kernel.results[0].size) as at:
            b.store_all(kernel.store(0, at, UOp.const(dtypes.float32, value)))
        return Proposal("fill", (b.finish(),))

    return rule


def test_a_claim_counts_even_if_only_a_decomposition_has_its_operation(start, monkeypatch):
    operation = ops.operation("square")(lambda x: ops.matmul(x, x))

    def run():
        return call_operation(operation, Tensor(np.ones((16, 16), np.float32))).numpy()

    assert_array_equal(start(run)[0], 16)
    for value, work in (1.0, ALL_AGAIN), (2.0, ALL_AGAIN), (1.0, {}):
        monkeypatch.setitem(ops.OPERATIONS["dot"].kernels, "CPU", filling_with(value))
        result, done = start(run)
        assert_array_equal(result, value)
        assert done == work


def test_a_hook_that_is_added_to_a_backend_is_always_asked(start):
    class Claiming:
        value = 1.0

        @hookimpl
        def loomgrad_claim(self, kernel, target):
            return filling_with(self.value)(kernel, target)

    def run():
        return Tensor(A).softmax().numpy()

    start(run)
    host.backend("CPU").register(plugin := Claiming())
    try:
        for plugin.value in 1.0, 2.0:
            assert_array_equal(start(run)[0], plugin.value)
    finally:
        host.backend("CPU").unregister(plugin)
    result, work = start(run)
    assert_allclose(result.sum(1), 1, 1e-6)
    assert work == {}


COUNT_BUILDS = """
import loomgrad.runtime.kernel_cache as cache
from loomgrad import Tensor
build, built = cache._build, []
cache._build = lambda *args: built.append(1) or build(*args)
Tensor.empty(3).realize().exp().realize()
{between}
Tensor.empty(3).realize().sin().realize()
print(len(built))
"""


def test_edited_code_misses(run_fresh, tmp_path):
    import loomgrad_null

    code = tmp_path / "code"
    for package in loomgrad, loomgrad_null:
        shutil.copytree(Path(package.__file__).parent, code / package.__name__)
    backend, core = code / "loomgrad_null/__init__.py", code / "loomgrad/kernels/loops.py"
    helper = code / "helper.py"
    helper.write_text("import os\nTILE = os.environ.get('HELPERS_TILE')\n")
    backend.write_text(backend.read_text() + "import helper\n")
    settings = {"LOOM_SPEC": "0", "LOOM_DEVICE": "NULL", "LOOM_CACHE_DIR": str(tmp_path / "cache")}

    def builds(between="", **variables):
        script = f"import sys; sys.path.insert(0, {str(code)!r})" + COUNT_BUILDS
        done = run_fresh(script.format(between=between), **settings, **variables)
        assert done.stderr == ""
        return int(done.stdout)

    # What is built after an edit may be the work of either version, and is not kept.
    assert builds(f"open({str(core)!r}, 'a').close(); import os; os.utime({str(core)!r})") == 2
    assert [builds(), builds()] == [1, 0]
    assert builds(HELPERS_TILE="8") == 2
    for path in core, backend, helper:
        path.write_text(path.read_text() + "EDITED = True\n")
        assert builds() == 2


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda own, other: b"", id="empty"),
        pytest.param(lambda own, other: own[:-7], id="cut off"),
        pytest.param(lambda own, other: own[::-1], id="scrambled"),
        pytest.param(lambda own, other: own[:-9] + bytes([own[-9] ^ 1]) + own[-8:], id="a bit"),
        pytest.param(lambda own, other: other, id="another's"),
    ],
)
def test_a_damaged_entry_is_made_again(start, tmp_path, damage):
    start(doubled)
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    contents = [path.read_bytes() for path in paths]
    assert len(paths) == 3
    for at, path in enumerate(paths):
        path.write_bytes(damage(contents[at], contents[at - 1]))
    assert start(doubled) == ((A * 2).tolist(), ALL_AGAIN)
    assert start(doubled)[1] == {}


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_entry_with_a_right_digest_runs_no_code(start, tmp_path):
    start(doubled)
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    results = [path for path in paths if b'["whole"' in path.read_bytes()]
    mark = tmp_path / "mark"
    rows = [["record", "os.mkdir", str(mark)], ["eval", "1"], ["record", "jit"], ["whole", 3]]
    assert len(results) == 2
    for text in pickle.dumps(MakesAFolder(mark)), *[json.dumps([row]).encode() for row in rows]:
        for path in results:
            path.write_bytes(disk_cache._digest(path, text) + text)
        assert start(doubled) == ((A * 2).tolist(), ALL_AGAIN)
    assert not mark.exists()


def test_entries_share_the_bound_of_the_binaries(start, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES_IN_A_FOLDER", 5000)
    x = ops.parameter(0, (2,), dtypes.float32, "CPU")
    start(lambda: [compiler.schedule([x + n], [x], (), {}) for n in range(400)])
    sizes = [len(list(folder.iterdir())) for folder in tmp_path.glob("*/*")]
    assert sum(sizes) > 100
    assert max(sizes) <= 2


def test_plain_data_keeps_kinds_apart():
    values = (
        1,
        1.0,
        True,
        "1",
        -0.0,
        0.0,
        2**70,
        float("inf"),
        None,
        [()],
        frozenset({dtypes.int8}),
    )
    assert repr(decode(Encoder().text(values).encode())) == repr(values)
    with pytest.raises(NotPlainError):
        Encoder().text((print,))
    assert decode(Encoder([print]).text((print,)).encode(), [len]) == (len,)


def test_a_deep_graph_is_written_and_read_without_recursion():
    node = x = ops.parameter(0, (2,), dtypes.float32, "CPU").const_like(1)
    for _ in range(5000):
        node = node + x
    assert decode(Encoder().text(node).encode()) is node
