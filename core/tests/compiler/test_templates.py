"""What makes the shared templates fast, as far as a program's form shows it."""

import dataclasses

import pytest

from loomgrad import Context, Device, Tensor, Variable, dtypes
from loomgrad.backend import Ops
from loomgrad.extend import Built, Compiled, Lowered, clear_caches, collect_events


@pytest.fixture
def programs_of(monkeypatch):
    """The programs for some work, on a device that is like a GPU but runs nothing."""
    monkeypatch.setattr(Device["NULL"], "renderer", Device["PYTHON"].renderer)

    def programs(work, **limits):
        like_a_gpu = dataclasses.replace(Device["PYTHON"].target, computes=False, **limits)
        monkeypatch.setattr(Device["NULL"], "target", like_a_gpu)
        clear_caches()
        with Context(DEVICE="NULL"), collect_events() as events:
            work().realize()
        return [event.program for event in events if isinstance(event, Lowered)]

    yield programs
    clear_caches()


def empty(*shape, dtype=dtypes.bfloat16):
    return Tensor.empty(*shape, dtype=dtype).realize()


def global_accesses(program):
    accesses = (node for node in program.instructions if node.op in (Ops.LOAD, Ops.STORE))
    return [node for node in accesses if node.src[0].op is Ops.GLOBAL]


def _swapped_halves():
    x = empty(32, 64)
    return x[:, 32:].cat(-x[:, :32], dim=1)


@pytest.mark.parametrize(
    "work",
    [
        lambda: empty(300, 5003).softmax(),
        lambda: empty(300, 5003)[:, 3:].sum(1),
        lambda: (empty(4096, 64) * empty(64, dtype=dtypes.float32)).cast(dtypes.bfloat16),
        _swapped_halves,
    ],
    ids=["odd rows", "sliced rows", "wider scales", "padded halves"],
)
def test_vectors_are_whole_and_aligned(programs_of, work):
    (program,) = programs_of(work)
    vectors = [each for each in global_accesses(program) if each.arg]
    assert vectors
    assert all(each.arg == (8, 1, True) and not each.src[2].shape for each in vectors)


def _decoding():
    keys = empty(1, 2, 8192, 64)[:, :, : Variable("n", 1, 8192).bind(5)]
    return empty(1, 8, 1, 64).scaled_dot_product_attention(keys, keys, enable_gqa=True)


@pytest.mark.parametrize(
    "work",
    [
        lambda: empty(100_000, 64).layernorm(0),
        lambda: empty(1 << 22).argmax(),
        lambda: empty(32, 1 << 14) @ empty(1 << 14, 32),
        _decoding,
    ],
    ids=["statistics of columns", "argmax", "long product", "decoding"],
)
def test_few_results_of_many_terms_use_every_core(programs_of, work):
    for program in programs_of(work):
        if any(buffer.arg.size >= 1 << 19 for buffer in program.signature.buffers):
            assert program.signature.groups >= Device["NULL"].target.cores


def test_neighbouring_windows_share_their_loads(programs_of):
    (program,) = programs_of(lambda: empty(8, 16, 66, 66).conv2d(empty(16, 1, 3, 3), groups=16))
    kinds = [each.op for each in global_accesses(program)]
    assert (kinds.count(Ops.STORE), kinds.count(Ops.LOAD)) == (4, 6 * 3 + 9)


@pytest.mark.parametrize(("local_bytes", "head"), [(16 << 10, 64), (32 << 10, 128)])
def test_attention_and_its_gradients_fit_small_local_memory(programs_of, local_bytes, head):
    def work():
        operands = [empty(1, 2, 100, head, dtype=dtypes.float32) for _ in "qkv"]
        loss = Tensor.scaled_dot_product_attention(*operands).square().sum()
        return Tensor.stack(*loss.gradient(*operands))

    programs = programs_of(work, local_bytes=local_bytes, subgroup_size=1, matrix_units=())
    streams = [p.signature for p in programs if p.signature.name.startswith(("attention", "chain"))]
    assert len(streams) == 4
    assert all(0 < each.local_bytes <= local_bytes for each in streams)


def test_devices_with_one_target_share_the_building_of_a_kernel():
    parts = [Tensor.empty(1237, device=f"NULL:{index}").realize() for index in (1, 2, 3)]
    clear_caches()
    with collect_events() as events:
        Tensor.realize(*[part.sin() for part in parts])
    assert [type(each) for each in events if isinstance(each, Built | Compiled)] == [
        Built,
        Compiled,
    ]
