"""A jitted function does what the plain one does."""

import copy
import gc
import pickle
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from loomgrad import Context, Device, GlobalCounters, Tensor, TinyJit, Variable, dtypes, nn
from loomgrad.extend import DeviceError, JitError, Scheduled, collect_events
from loomgrad.tensor.jit import tiny_jit


def counted(function):
    """A TinyJit, and the list that grows each time its Python runs, as a replay's would not."""
    runs = []
    jitted = TinyJit(function)
    body = jitted._body
    jitted._body = lambda: (runs.append(None), body())[1]
    return jitted, runs


def test_replays_skip_python_and_results_stay_valid():
    square, runs = counted(lambda x: x * x)
    kept = [square(Tensor([n])) for n in range(6)]
    assert [each.item() for each in kept] == [0, 1, 4, 9, 16, 25]
    assert (len(runs), square.cnt, len(square.jit_cache)) == (2, 6, 1)
    square.reset()
    assert (square.cnt, square.jit_cache) == (0, [])


def test_arguments_key_recordings():
    scale, runs = counted(lambda x, by: x * by)
    calls = [([1], 2), ([1], 3), ([1, 2], 2), ([1.5], 2), ([1], 2.0), ([1], True)]
    for _ in range(3):
        for values, by in calls:
            assert repr(scale(Tensor(values), by=by).tolist()) == repr([v * by for v in values])
    assert len(runs) == 2 * len(calls)


def test_the_sign_of_zero_keys_recordings():
    divide = TinyJit(lambda x, by: x / by)
    for zero in (0.0, -0.0, np.float32(0.0), np.float32(-0.0)):
        for _ in range(3):
            assert divide(Tensor([1.0]), zero).item() == np.copysign(np.inf, zero)


def test_recordings_are_bounded():
    add = TinyJit(lambda x, unused: x + 1)
    for n in range(3 * tiny_jit._MOST_KEYS):
        assert add(Tensor([n]), n // 2).item() == n + 1
    assert len(add._entries.entries) == tiny_jit._MOST_KEYS


def test_modes_key_recordings():
    probe = TinyJit(lambda x: x + Tensor.ones(1) * Tensor.training)
    for _ in range(3):
        assert probe(Tensor([0])).item() == 0
        with Tensor.train():
            assert probe(Tensor([0])).item() == 1
        with Context(DEFAULT_FLOAT="HALF"):
            assert probe(Tensor([0])).dtype is dtypes.float16


def test_aliasing_keys_recordings():
    @TinyJit
    def bump(a, b):
        a += 1
        return b * 1

    for _ in range(3):
        same, base = Tensor([0]), Tensor([0])
        assert bump(Tensor([0]), Tensor([0])).item() == 0
        assert bump(same, same).item() == 1
        assert bump(base, base.detach()).item() == 1


def test_an_argument_may_also_be_captured():
    captured = Tensor([10])
    subtract = TinyJit(lambda x: x - captured)
    assert [subtract(captured).item() for _ in range(3)] == [0, 0, 0]
    assert [subtract(Tensor([n])).item() for n in range(3)] == [-10, -9, -8]


def test_captured_tensors_are_read_at_their_current_value():
    model = {"w": Tensor([1.0, 2.0])}
    weight = model["w"]
    total, runs = counted(lambda: weight.sum())
    assert [total().item() for _ in range(3)] == [3, 3, 3]
    weight[0] = 5
    assert total().item() == 7
    weight.replace(Tensor([1.0, 1.0]) * 4)
    assert total().item() == 8
    nn.state.load_state_dict(model, {"w": Tensor([0.0, 9.0])})
    assert (total().item(), len(runs)) == (9, 2)
    weight.replace(Tensor([1, 2, 3]), allow_shape_mismatch=True)
    assert total().item() == 6


def test_readers_from_before_a_replay_keep_their_values():
    counter = Tensor([0])
    bump = TinyJit(lambda: counter.assign(counter + 1))
    readers = []
    for _ in range(5):
        readers.append(counter * 10)
        bump()
    assert [each.item() for each in readers] == [0, 10, 20, 30, 40]


def test_writes_that_nothing_returns_or_realizes_happen():
    log = Tensor.zeros(2, dtype="int32")

    @TinyJit
    def note(x):
        log[1:] += x

    for n in range(5):
        note(Tensor([n]))
    assert log.tolist() == [0, 10]


def test_replace_inside_the_function_happens_again():
    state = Tensor([1])
    double = TinyJit(lambda: state.replace(state * 2) + 0)
    assert [double().item() for _ in range(5)] == [2, 4, 8, 16, 32]
    assert state.item() == 32


def test_results_alias_as_they_would():
    split = TinyJit(lambda x: (x[:1], (y := x + 1), y[1:]))
    for _ in range(3):
        x = Tensor([1, 2])
        head, y, tail = split(x)
        head += 10
        tail += 10
        assert (x.tolist(), y.tolist()) == ([11, 2], [2, 13])


def test_constants_made_inside_start_afresh():
    @TinyJit
    def fill(x):
        made = Tensor([0, 0])
        made[:1] += x
        return made

    assert [fill(Tensor([n])).tolist() for n in range(4)] == [[n, 0] for n in range(4)]


def test_nested_calls():
    inner = TinyJit(lambda x: x + 1)
    outer = TinyJit(lambda x: inner(inner(x)) * 2)
    assert [(outer(Tensor([n])) + inner(Tensor([n]))).item() for n in range(4)] == [5, 8, 11, 14]


def test_slices_at_any_offset_share_a_recording():
    data = Tensor(np.arange(20, dtype=np.int32))
    total, runs = counted(lambda x: x.sum())
    assert [total(data[n : n + 2]).item() for n in range(8)] == [2 * n + 1 for n in range(8)]
    assert len(runs) == 2


@dataclass(frozen=True)
class Pair:
    first: Tensor
    rest: object


def test_containers_in_and_out():
    turn, runs = counted(lambda pair: Pair(pair.rest["k"][0] + 1, OrderedDict(k=[pair.first, 7])))
    for n in range(4):
        result = turn(Pair(Tensor([n]), {"k": [Tensor([10 * n])]}))
        assert (result.first.item(), result.rest["k"][0].item()) == (10 * n + 1, n)
        assert type(result.rest) is OrderedDict
    assert len(runs) == 2


@pytest.mark.parametrize("read", [Tensor.item, Tensor.numpy, pickle.dumps, np.from_dlpack])
def test_reading_while_recording_is_an_error(read):
    total = Tensor([0])

    @TinyJit
    def step():
        total.assign(total + 1)
        read(total * 2)

    step()
    with pytest.raises(JitError, match="recording"):
        step()
    assert total.item() == 2


def test_random_draws_advance_and_follow_the_seed():
    def draws(function):
        found = []
        for seed in (1, 2, 1):
            Tensor.manual_seed(seed)
            found += [function().tolist(), Tensor.rand(3).tolist(), function().tolist()]
        return found

    plain = draws(lambda: Tensor.rand(3))
    assert draws(TinyJit(lambda: Tensor.rand(3))) == plain
    assert len(set(map(tuple, plain))) == 6


def test_variables_need_no_new_recording():
    cache, want = Tensor.zeros(6, 2), np.zeros((6, 2), np.float32)

    def append(row, position):
        cache[position : position + 1] = row
        return cache[: position + 1].mean(0) * position, cache[: position + 1] + 1

    step, runs = counted(append)
    for at in range(6):
        want[at] = [at, at * at]
        mean, seen = step(Tensor(want[at]), Variable("at", 0, 5).bind(at))
        assert_allclose(mean.numpy(), want[: at + 1].mean(0) * at, rtol=1e-6)
        assert seen.sum().item() == (want[: at + 1] + 1).sum()
    assert len(runs) == 2


def test_symbolic_shapes_in_arguments():
    values = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    data = Tensor(values)
    gram, runs = counted(lambda x: x.softmax(0).T @ x)
    for count in (2, 5, 1, 4):
        rows = np.exp(values[:count])
        lazy = data[: Variable("n", 1, 5).bind(count)] * 1
        assert_allclose(gram(lazy).numpy(), (rows / rows.sum(0)).T @ values[:count], atol=1e-5)
    assert len(runs) == 2


def test_variables_that_were_equal_while_recording_may_differ_later():
    data, variable = Tensor([1, 2, 4, 8]), Variable("i", 0, 3)
    pick = TinyJit(lambda i, j: data[i] * 10 + data[j])
    for i, j in [(0, 0), (1, 1), (2, 2), (1, 3), (3, 0), (2, 1)]:
        assert pick(variable.bind(i), variable.bind(j)).item() == 10 * 2**i + 2**j


def test_symbolic_shapes_are_scheduled_once_without_the_jit():
    data, size = Tensor(np.arange(9, dtype=np.int32)), Variable("n", 1, 9)
    (data[: size.bind(1)] * 3).sum().item()
    with collect_events() as events:
        totals = [(data[: size.bind(n)] * 3).sum().item() for n in range(2, 10)]
    assert totals == [3 * sum(range(n)) for n in range(2, 10)]
    assert not [event for event in events if isinstance(event, Scheduled)]
    assert data[: size.bind(2)].tolist() == [0, 1]


class Counter:
    def __init__(self, start):
        self.value = Tensor([start])

    @TinyJit
    def add(self, x):
        return self.value.assign(self.value + x) * 1


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_each_object_has_its_own_method(twin_of):
    a, b = Counter(0), Counter(100)
    for n in range(1, 4):
        assert (a.add(Tensor([1])).item(), b.add(Tensor([1])).item()) == (n, 100 + n)
    twin = twin_of(a)
    assert [twin.add(Tensor([2])).item() for _ in range(3)] == [5, 7, 9]
    assert (a.value.item(), twin.value.item()) == (3, 9)
    assert list(nn.state.get_state_dict(a)) == ["value"]


def test_a_shallow_copy_has_its_own_method():
    a = Counter(0)
    for _ in range(3):
        a.add(Tensor([1]))
    twin = copy.copy(a)
    twin.value = Tensor([50])
    assert (twin.add(Tensor([1])).item(), a.value.item()) == (51, 3)


def test_options_and_the_off_switch():
    negate = TinyJit(prune=True)(lambda x: -x)
    with Context(JIT=0):
        assert [negate(Tensor([n])).item() for n in range(3)] == [0, -1, -2]
    assert not negate.jit_cache
    assert [negate(Tensor([n])).item() for n in range(3)] == [0, -1, -2]
    assert negate.jit_cache


def test_dropping_the_function_frees_its_memory():
    gc.collect()
    before = GlobalCounters.mem_used

    def make():
        weight = Tensor(np.ones((64, 64), np.float32))
        return TinyJit(lambda x: (x @ weight).relu() @ weight)

    function = make()
    for _ in range(3):
        function(Tensor(np.ones((64, 64), np.float32)))
    assert GlobalCounters.mem_used > before
    del function
    assert GlobalCounters.mem_used == before


def test_threads_share_one_function():
    affine = TinyJit(lambda x: x * 3 + 1)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: affine(Tensor([n])).item(), range(200)))
    assert found == [3 * n + 1 for n in range(200)]


def test_a_pickled_recording_replays_in_another_process(tmp_path, run_fresh):
    total = Tensor([0.0, 0.0])
    tail = total[1:]

    @TinyJit
    def step(x, at):
        tail.assign(tail + x[at] * Tensor([2.0]))
        return total + Tensor.rand(2)

    with pytest.raises(JitError, match="recorded"):
        pickle.dumps(step)
    x = Tensor([1.0, 10.0, 100.0])
    for at in (0, 1):
        step(x, Variable("at", 0, 2).bind(at))
    (path := tmp_path / "step.pickle").write_bytes(pickle.dumps(step))
    Tensor.manual_seed(5)
    want = step(x, Variable("at", 0, 2).bind(2)).tolist()
    done = run_fresh(f"""
        import pickle
        from loomgrad import Tensor, Variable
        step = pickle.load(open({str(path)!r}, "rb"))
        Tensor.manual_seed(5)
        print(step(Tensor([1.0, 10.0, 100.0]), Variable("at", 0, 2).bind(2)).tolist())
    """)
    assert done.stdout.strip() == str(want)
    assert int(want[1]) == 222
    with pytest.raises(JitError, match="only replay"):
        pickle.loads(path.read_bytes())(Tensor([1]), 0)


def test_a_pickle_of_another_format_is_refused(monkeypatch):
    double = TinyJit(lambda x: x * 2)
    for _ in range(2):
        assert_array_equal(double(Tensor([1])).numpy(), [2])
    pickled = pickle.dumps(double)
    monkeypatch.setattr("loomgrad.pickling.FORMAT_VERSION", 1)
    with pytest.raises(pickle.UnpicklingError, match="format"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    "use",
    [
        lambda t, at: t[at] * 1,
        lambda t, at: t[at],
        lambda t, at: t[at - 1 : at + 1].sum(),
        lambda t, at: t[at].assign(0),
        lambda t, at: t[at:].sum(),
    ],
)
def test_a_replay_checks_its_variables_as_python_would(use):
    data, variable = Tensor([1, 2, 3, 4]), Variable("at", 1, 100)
    jitted, runs = counted(lambda at: use(data, at))
    for at in (1, 2, 3):
        assert jitted(variable.bind(at)).item() == use(data, at).item()
    assert len(runs) == 2
    with pytest.raises((IndexError, ValueError, AssertionError)) as plain:
        use(data, variable.bind(50))
    with pytest.raises(plain.type):
        jitted(variable.bind(50))


@pytest.mark.parametrize("error", [KeyboardInterrupt, DeviceError])
def test_an_interrupt_keeps_the_weights_and_a_failure_never_gives_wrong_ones(monkeypatch, error):
    weight = Tensor([0])
    step = TinyJit(lambda: weight.assign(weight + 1))
    step(), step()

    def fail(*args):
        raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Device["CPU"].runtime, "launch", fail)
        step()
    if error is KeyboardInterrupt:
        assert step().item() == 3
    else:
        with pytest.raises(DeviceError, match="lost"):
            weight.item()


def test_no_room_to_keep_an_old_value_spares_the_new_one():
    weight = Tensor([0] * 100)
    step = TinyJit(lambda: weight.assign(weight + 1))
    step(), step()
    reader = weight.sum()
    with Context(MAX_BUFFER_SIZE=100), pytest.raises(MemoryError):
        step()
    assert weight[0].item() == 3
    with pytest.raises(DeviceError, match="lost"):
        reader.item()


def test_a_run_of_equal_calls_still_notices_each_change():
    def body(a, b):
        return (a * b).dropout(1.0).sum() + (a * a * b).sum().gradient(a)[0], a + Tensor.arange(2)

    def outcome(function, *args):
        return [(each.tolist(), each.dtype) for each in function(*args)]

    step, a, b = TinyJit(body), Tensor([1.0, 2.0]), Tensor([3.0, 5.0])
    changes = [(b, a), (a, a), (a, b * 2), (a.half(), b.half()), (a.flip(0), b), (a, b[:1])]
    for args in changes:
        for _ in range(4):
            assert outcome(step, a, b) == outcome(body, a, b)
        assert outcome(step, *args) == outcome(body, *args)
    for _ in range(4):
        step(a, b)
    with Tensor.train():
        assert outcome(step, a, b) == outcome(body, a, b)
    for _ in range(4):
        first, _ = step(a, b)
    with pytest.raises(RuntimeError, match="history that is gone"):
        first.sum().gradient(a)


@pytest.mark.parametrize(
    "function",
    [lambda a, b: a * b, lambda a, b: ((a @ b).relu() @ a, b.sum(0)), lambda a, b: [a[:0] + 1]],
)
def test_a_run_of_like_calls_does_not_hide_an_unlike_one(function):
    def described(results):
        found = [results] if isinstance(results, Tensor) else results
        return type(results), [(each.tolist(), each.dtype, each.requires_grad) for each in found]

    a, b, jitted = (
        Tensor([[1.0, 2.0], [3.0, 4.0]]),
        Tensor([[5.0, 6.0], [7.0, 8.0]]),
        TinyJit(function),
    )
    frozen, wide = Tensor(a.numpy(), requires_grad=False), Tensor.ones(3, 3).contiguous().realize()
    others = [(b, a), (a, a), (a.T, b), (a + 1, b), (a.int().realize(), b), (wide, wide.clone())]
    for arguments in [*others, (frozen, frozen.clone().realize()), (a.to("CPU:1"), b.to("CPU:1"))]:
        for _ in range(4):
            jitted(a, b)
        GlobalCounters.reset()
        assert described(jitted(a, b)) == described(function(a, b))
        assert GlobalCounters.kernel_count == 2 * len(jitted.jit_cache)
        assert described(jitted(*arguments)) == described(function(*arguments))


def test_a_call_that_is_expected_to_repeat_is_recorded_at_once():
    double = TinyJit(lambda x: x * 2)
    double.expect(Tensor([0.0]))
    assert double(Tensor([1.0])).item() == 2
    assert len(double.jit_cache) == 1
    double.expect(Tensor([0.0]))
    assert [double(Tensor([float(n)])).item() for n in range(3)] == [0, 2, 4]
