"""Sizes that change become symbolic by themselves, and every call still gives the eager answer."""

import functools
import gc
import itertools
import json
import math
import pickle
import time
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, UOp, Variable, nn, scan
from loomgrad.errors import JitWarning
from loomgrad.extend import Pure, Scheduled, call_plugin, clear_caches, collect_events, is_recording

pytestmark = pytest.mark.filterwarnings("error::loomgrad.errors.JitWarning")
LENGTHS = (13, 22, 7, 40, 9)
RNG = np.random.default_rng(0)
W, TABLE, FILTERS = (
    Tensor(RNG.standard_normal(s, np.float32)) for s in [(8, 8), (64, 8), (4, 8, 3)]
)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    clear_caches()


def batch(length, rows=3):
    return np.random.default_rng(length).standard_normal((rows, length, 8), np.float32)


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if not isinstance(value, Tensor):
        return value
    assert all(type(size) is int for size in value.shape)
    return value.numpy()


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_allclose(found, expected, rtol=2e-4, atol=2e-5)
    else:
        assert found == expected


def compare(function, calls, jit=True):
    """Calls it beside a reference that is compiled for each shape. Gives each call's compiles."""
    tried, compiles = TinyJit(function) if jit else function, []
    for make in calls:
        Tensor.manual_seed(1)
        with Context(DYNAMIC=0, NOOPT=1):
            expected = plain(function(*make()))
        Tensor.manual_seed(1)
        arguments = make()
        with collect_events() as events:
            found = tried(*arguments)
            found = found if jit else plain(found)
        compiles.append(sum(isinstance(event, Scheduled) for event in events))
        assert_same(plain(found) if jit else found, expected)
    return compiles


def of_lengths(lengths=LENGTHS):
    return [lambda length=length: [Tensor(batch(length))] for length in lengths]


def gradient_of(function):
    return lambda x: function(x).square().sum().gradient(x)[0]


def trained_dropout(x):
    with Tensor.train():
        return x.dropout(0.3)


def written(x):
    y = x.clone()
    y[:, -1] = 0
    y[:, : x.shape[1] // 2] *= 2
    return y


def by_hand(x):
    length = x.shape[1]
    mask = Tensor.ones(length, length).tril() == 0
    return (x @ x.transpose(1, 2) / 4).masked_fill(mask, -math.inf).softmax(-1) @ x


SYMBOLIC = {
    "mean": lambda x: (x @ W).relu().mean(1),
    "variance": lambda x: x.var(1) + x.std((0, 1)),
    "flattened": lambda x: (x.reshape(-1, 8) @ W).reshape(x.shape).flatten(1),
    "heads": lambda x: x.reshape(3, -1, 2, 4).transpose(1, 2).flatten(0, 1).contiguous() + 1,
    "slices": lambda x: x[:, 1:] - x[:, :-1] + x[:, -1:] + x[:, x.shape[1] // 2, None],
    "strides": lambda x: x[:, ::2].sum(1) + x[:, ::-3].cumsum(1)[:, -1],
    "positions": lambda x: x + TABLE[: x.shape[1]] + TABLE[Tensor.arange(x.shape[1])],
    "joined": lambda x: x.cat(x[:, :2], x.flip(1), dim=1).pad((0, 0, 1, 3)),
    "many joined": lambda x: x.cat(*[x * n for n in range(5)], dim=1),
    "rolled": lambda x: x.roll(3, 1) + x.repeat(1, 2, 1)[:, 1 : x.shape[1] + 1],
    "reflected": lambda x: x.pad((0, 0, 2, 2), "reflect"),
    "chunks": lambda x: x.chunk(2, 1)[0] * 2,
    "attention": gradient_of(lambda x: x.scaled_dot_product_attention(x, x, is_causal=True)),
    "attention by hand": gradient_of(by_hand),
    "softmax": gradient_of(lambda x: x.softmax(1) + x.layernorm(1)),
    "einsum": lambda x: Tensor.einsum("btc,bsc,bsd->btd", x, x, x),
    "convolution": gradient_of(lambda x: x.transpose(1, 2).conv2d(FILTERS, stride=2, padding=1)),
    "transposed": lambda x: x.transpose(1, 2)[:, :4].conv_transpose2d(FILTERS, stride=2),
    "pooling": gradient_of(lambda x: x[:, None].max_pool2d() + x[:, None].avg_pool2d()),
    "resizing": lambda x: x.transpose(1, 2).interpolate((x.shape[1] * 2,)),
    "sorting": lambda x: [*x.sort(1), *x.topk(3, 1), x.argmax(1)],
    "scans": lambda x: x.cumsum(1) + x.cummax(1) + x.logcumsumexp(1),
    "loop": gradient_of(lambda x: scan(lambda h, a: ((h @ W + a).tanh(), h), x[:, 0], x.T)[1]),
    "writes": written,
    "draws": lambda x: [x + x.rand_like(), Tensor.randn(x.shape[1]), Tensor.rand(3)],
    "dropout": trained_dropout,
    "identity": lambda x: Tensor.eye(x.shape[1]) @ x + Tensor.linspace(0, 1, x.shape[1])[:, None],
    "loss": lambda x: x.flatten(0, 1).cross_entropy(x.argmax(-1).flatten()),
    "scalars": lambda x: x.sum(1) / x.shape[1] * x.shape[1] ** -0.5 + (1 - 2 / x.numel()),
    "clamped": lambda x: (x * 9).int().clamp(-x.shape[1], x.shape[1] - 1),
    "len": lambda x: x.sum(1) / len(x[0]) * len([x, x]),
    "narrow": lambda x: (x.half() / x.shape[1]).float().sum(1).round(),
}


@pytest.mark.parametrize("jit", [True, False], ids=["jit", "plain"])
@pytest.mark.parametrize("name", SYMBOLIC)
def test_the_third_length_compiles_nothing(name, jit):
    # Without the JIT, these two have other stages, or another order, in other ranges of lengths.
    lengths = (23, 22, 27, 18, 31) if name in ("scans", "einsum") and not jit else LENGTHS
    assert compare(SYMBOLIC[name], of_lengths(lengths), jit)[2:] == [0, 0, 0]


@functools.cache
def cached_ramp(length):
    return Tensor.arange(length).float().realize()


class Sized:
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)


USES_THE_NUMBER = {
    "branch": lambda x, n: x * 2 if n > 12 else x - 1,
    "equality": lambda x, n: x * 2 if n == 9 or x.shape == (3, 7, 8) else x - 1,
    "parity": lambda x, n: x.reshape(3, -1, 16) if n % 2 == 0 else x[:, 1:].reshape(3, -1, 16),
    "range": lambda x, n: sum(x[:, at] * at for at in range(0, n, 8)),
    "iteration": lambda x, n: sum(row for row in x[0, ::5]) * len(Sized(x[0])),
    "math": lambda x, n: x * math.sqrt(n) + math.ceil(n / 4) + int(n * 0.3) + round(n / 3),
    "numpy": lambda x, n: x * np.float32(2) * np.sqrt(n) + Tensor(np.arange(n, dtype="f"))[:, None],
    "list": lambda x, n: x * Tensor([1.0] * n)[:, None] + Tensor([n, 1]).sum(),
    "lookup": lambda x, n: x * {9: 2.0, 22: 3.0}.get(n, 1.0) + cached_ramp(n)[:, None],
    "text": lambda x, n: x * len(f"{n}{x.shape}") + int(str(n)[0]),
    "extremes": lambda x, n: x[:, : min(n, 10)] * max(n, 20) + abs(12 - n),
    "clipped": lambda x, n: x[:, 5:20].sum(1) + x[:, -10:].mean(1) + x[:, 9:].sum(1),
    "types": lambda x, n: x * (isinstance(n, int) + isinstance(n / 2, float) + (type(n) in [int])),
    "type": lambda x, n: x * ((type(n) is int) + (type(n / 2) is float) + isinstance(int, type)),
    "bits": lambda x, n: x * (n.bit_length() + (n >> 1) + (n & 3) + (n | 8) + 2**n % 7 + -n // 3),
    "fraction": lambda x, n: x * float(n * Fraction(1, 3)),
    "squeezed": lambda x, n: x[:, 6:].squeeze(),
    "broadcast": lambda x, n: x[:, 6:8] + x[:, :2],
    "padded up": lambda x, n: x.pad((0, 0, 0, -n % 8)).reshape(3, -1, 8, 8).sum(2),
    "returned": lambda x, n: (x.shape, n * 2, n / 4, x[:, 1:], x),
}


@pytest.mark.filterwarnings("ignore::loomgrad.errors.JitWarning")
@pytest.mark.parametrize("name", USES_THE_NUMBER)
def test_python_that_needs_the_number_gets_it(name):
    function = USES_THE_NUMBER[name]
    compare(lambda x: function(x, x.shape[1]), of_lengths((13, 22, 7, 9, 16, 22, 7)))


def test_sizes_of_zero_and_one_are_their_own_case():
    compare(lambda x: x.squeeze().sum(-1) + x[:, :1].sum(), of_lengths((5, 8, 1, 0, 2, 1, 6)))


def test_each_outcome_of_a_branch_is_recorded_once():
    function = lambda x: x * 2 if x.shape[1] > 12 else x[:, 1:]  # noqa: E731
    compiles = compare(function, of_lengths((13, 22, 7, 40, 9, 12, 13, 100)))
    assert compiles == [1, 1, 1, 0, 0, 0, 0, 0]


def test_no_length_is_special_because_it_equals_another_size():
    function = gradient_of(lambda x: by_hand(x @ W).layernorm())
    compiles = compare(function, of_lengths((13, 22, 2, 3, 8, 24, 64)))
    assert compiles[2:] == [0] * 5


@pytest.mark.parametrize("jit", [True, False])
def test_axes_that_changed_together_may_part(jit):
    pairs = [(4, 4), (6, 6), (9, 9), (5, 11), (12, 7), (7, 10)]
    calls = [lambda a=a, b=b: [Tensor(batch(a)), Tensor(batch(b))] for a, b in pairs]
    function = lambda x, y: x.scaled_dot_product_attention(y, y).mean(1)  # noqa: E731
    assert list(map(bool, compare(function, calls, jit))) == [1, 1, 0, 1, 0, 0]


@pytest.mark.parametrize("jit", [True, False])
def test_bounds_grow(jit):
    compiles = compare(lambda x: x.softmax(1), of_lengths((3, 4, 500, 3000, 9000, 5)), jit)
    assert compiles[2:] == [0, 1, 0, 0]


@pytest.mark.parametrize("jit", [True, False])
def test_halving_and_doubling_give_the_size_back(jit):
    def u_net(x):
        small = x.transpose(1, 2).conv2d(FILTERS, stride=2, padding=1)
        return small.repeat_interleave(2, 2).cat(x.transpose(1, 2), dim=1)

    assert compare(u_net, of_lengths((12, 22, 8, 40)), jit)[2:] == [0, 0]


def test_an_equation_says_nothing_of_a_factor_that_both_sides_have():
    def swapped_halves(x):
        a, b = x.chunk(2, 0)
        return (a + b).cat(a - b).reshape(x.shape).contiguous()

    sizes = [(4, 5), (6, 9), (10, 7), (8, 3)]
    calls = [lambda rows=rows, n=n: [Tensor(batch(n, rows))] for rows, n in sizes]
    assert compare(swapped_halves, calls)[2:] == [0, 0]


def test_a_pure_function_is_neither_watched_nor_warned_of():
    calls = itertools.count()  # which would keep any other function from being replayed
    function = TinyJit(Pure(lambda x, scale: (next(calls), is_recording(), x * scale)))
    found = [function(Tensor(batch(length)), 2) for length in LENGTHS]
    assert [each[:2] for each in found] == [(0, False), *[(1, True)] * 4]
    assert_allclose(found[-1][2].numpy(), 2 * batch(LENGTHS[-1]))
    assert [function(Tensor(1.0), n / 2)[2].item() for n in range(20)][-1] == 9.5


@pytest.mark.parametrize("jit", [True, False])
def test_rows_stay_aligned_until_one_is_not(jit):
    sizes = (64, 96, 128, 70, 75, 80)
    calls = [lambda n=n: [Tensor(batch(n)[0].T.copy())] for n in sizes]
    assert compare(lambda x: x @ x.T, calls, jit)[2:] == [0, 1, 0, 0]


def test_shapes_that_do_not_fit_are_the_error_that_they_always_were():
    add = TinyJit(lambda x, y: x + y[:, 1:])
    for length in (5, 9, 12):
        assert add(Tensor(batch(length)), Tensor(batch(length + 1))).shape == (3, length, 8)
    with pytest.raises(ValueError, match=r"cannot broadcast shapes \(3, 7, 8\) and \(3, 8, 8\)"):
        add(Tensor(batch(7)), Tensor(batch(9)))
    lookup = TinyJit(lambda x: x + TABLE[: x.shape[1]])
    for length in (5, 9, 64):
        lookup(Tensor(batch(length)))
    with pytest.raises(ValueError, match="cannot broadcast"):
        lookup(Tensor(batch(65)))


def test_views_and_a_length_among_the_arguments():
    def arguments(length):
        data = Tensor(batch(length + 1))
        return data[:, :-1], data[:, 1:], TABLE[length : 2 * length], length

    calls = [functools.partial(arguments, length) for length in (13, 22, 7, 30)]
    assert compare(lambda x, y, z, n: (x * y + z).sum(1) / n, calls)[2:] == [0, 0]


def test_an_argument_is_written_in_place_and_gets_its_gradient():
    @TinyJit
    def step(x, y):
        (x * x).sum().backward()
        y[:, 1:] += x.detach()[:, :-1]

    for number, length in enumerate(LENGTHS):
        x, y = Tensor(batch(length), requires_grad=True), Tensor(np.zeros_like(batch(length)))
        with collect_events() as events:
            step(x, y)
        assert number < 2 or not any(isinstance(event, Scheduled) for event in events)
        assert_allclose(x.grad.numpy(), 2 * batch(length))
        assert_allclose(y.numpy()[:, 1:], batch(length)[:, :-1])


def test_an_argument_that_is_also_captured():
    inputs = {length: Tensor(batch(length)) for length in LENGTHS}
    function = TinyJit(lambda x: x.mean(1) + inputs[22].mean(1))
    for length in (*LENGTHS, 22):
        expected = batch(length).mean(1) + batch(22).mean(1)
        assert_allclose(function(inputs[length]).numpy(), expected, atol=1e-6)


def test_python_state_gets_plain_numbers():
    class Model:
        tokens, lengths = 0, []

        @TinyJit
        def __call__(self, x):
            self.tokens += x.shape[0] * x.shape[1]
            self.last = {"shape": x.shape, "scale": 1 / x.shape[1]}
            self.lengths.append(x.shape[1])
            return x.sum()

    model = Model()
    for at, length in enumerate(LENGTHS, 1):
        model(Tensor(batch(length)))
        state = [
            3 * sum(LENGTHS[:at]),
            {"shape": [3, length, 8], "scale": 1 / length},
            LENGTHS[:at],
        ]
        assert json.dumps([model.tokens, model.last, model.lengths]) == json.dumps(state)


class Decoder:
    def __init__(self, in_place):
        self.caches, self.in_place = [Tensor(batch(2)), Tensor(batch(4))], in_place

    def __call__(self, x):
        for at, cache in enumerate(self.caches):
            x = x + TABLE[cache.shape[1]]
            longer = cache.cat(x @ W, dim=1)
            self.caches[at] = cache.replace(longer, True) if self.in_place else longer
            x = x.scaled_dot_product_attention(longer, longer)
        return x


@pytest.mark.parametrize("in_place", [False, True])
def test_a_cache_that_grows_is_recorded_once_more(in_place):
    model, reference, compiles = Decoder(in_place), Decoder(in_place), []
    step = TinyJit(model)
    for at in range(9):
        if at == 7:  # a new sequence
            for each in (model, reference):
                each.caches = [Tensor(batch(6)), Tensor(batch(3))]
        x = Tensor(batch(9)[:, at : at + 1])
        with collect_events() as events:
            found = step(x)
        compiles.append(any(isinstance(event, Scheduled) for event in events))
        with Context(DYNAMIC=0, NOOPT=1):
            assert_same(plain([found, model.caches]), plain([reference(x), reference.caches]))
    assert not any(compiles[3:])


DEPENDS_ON_DATA = {
    "mask": lambda x: (x[x > 0.5] * 2).cumsum(),
    "rows": gradient_of(lambda x: x[x[..., 0] > 0] @ W),
    "nonzero": lambda x: [(x > 1).nonzero(), x.masked_select(x < -1).mean()],
    "twice": lambda x: (lambda y: y[y > y.mean()])(x[x > 0]),
    "unique": lambda x: (x * 2).int().unique(return_counts=True),
    "classes": lambda x: (x.abs() * 3).int().one_hot().sum((0, 1)),
}


@pytest.mark.parametrize("name", DEPENDS_ON_DATA)
def test_shapes_that_depend_on_data_are_replayed(name):
    assert compare(DEPENDS_ON_DATA[name], of_lengths())[2:] == [0, 0, 0]


def test_a_wide_index_does_not_wrap_into_a_symbolic_axis():
    index = Tensor(np.array([2**32 + 1, -(2**32), 2]))
    for length in (4, 5, 6):
        x = Tensor(np.arange(10, 10 + length, dtype=np.int32))
        assert x.gather(0, index, strict=False).tolist() == [0, 0, 12]
        assert x.scatter(0, index, 7, strict=False).tolist()[:3] == [10, 11, 7]


def test_a_count_of_zero_or_one_and_a_bad_index_under_a_mask():
    total = Tensor([0.0])

    @TinyJit
    def pick(x, at):
        total.assign(total + 1)
        return x[x[at + 0] > 0].flip(0) + 1

    x = Tensor([1.0, -2.0, 3.0])
    cases = [[0, 1, 2], [2, 2, 0], [0, 0, 1], [1, 1, 1], [1, 0, 1], [0, 1, 0], [1, 1, 1]]
    for at in cases:
        assert pick(x, Tensor(at)).tolist() == (x.numpy()[x.numpy()[at] > 0][::-1] + 1).tolist()
    assert total.item() == len(cases)
    with pytest.raises(IndexError, match="index 7"):
        pick(x, Tensor([0, 7, 1]))


def test_a_variable_takes_draws_and_can_be_read():
    data, n = Tensor(batch(9)), Variable("n", 1, 9)
    function = TinyJit(lambda n: trained_dropout(data[:, :n].roll(2, 1)))
    for length in (4, 9, 1, 6):
        Tensor.manual_seed(0)
        found = function(n.bind(length)).numpy(), Tensor.rand(2).numpy()
        Tensor.manual_seed(0)
        assert_allclose(found[0], trained_dropout(data[:, :length].roll(2, 1)).numpy())
        assert_allclose(found[1], Tensor.rand(2).numpy())


def test_a_size_changes_beside_a_variable():
    for width, rows in (3, 4), (5, 2), (7, 10), (9, 4):
        ones = Tensor(np.ones((10, width), np.float32))
        assert ones[: Variable("n", 1, 10).bind(rows)].sum().item() == rows * width


def test_a_recording_with_symbolic_sizes_can_be_pickled():
    function = TinyJit(lambda x: (x @ W)[x[..., 0] > 0] / x.shape[1])
    for length in LENGTHS[:2]:
        function(Tensor(batch(length)))
    copy, x = pickle.loads(pickle.dumps(function)), batch(31)
    assert_allclose(copy(Tensor(x)).numpy(), (x @ W.numpy())[x[..., 0] > 0] / 31, atol=1e-6)


@pytest.mark.parametrize("jit", [True, False])
def test_a_few_shapes_that_keep_coming_get_kernels_of_their_own(jit):
    function = TinyJit(lambda x: x @ W) if jit else lambda x: (x @ W).realize()
    with collect_events() as events:
        for length in [5, 9] * 40:
            function(Tensor(batch(length)))
    sizes = [bool(each.schedule.variables) for each in events if isinstance(each, Scheduled)]
    assert sizes.count(True) == 1 and sizes[-1] is False


def test_counters_follow_the_size():
    function = TinyJit(lambda x: x @ W)
    for length in LENGTHS:
        x = Tensor(batch(length))
        GlobalCounters.reset()
        function(x)
        assert GlobalCounters.global_ops == 2 * 3 * length * 8 * 8
        assert GlobalCounters.global_mem == 2 * x.nbytes() + W.nbytes()


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.extended
def test_memory_stays_flat_over_many_lengths(jit):
    layer = nn.Linear(8, 8)
    optimizer = nn.optim.Adam(nn.state.get_parameters(layer))

    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        loss = layer(x).softmax(1).square().mean().backward()
        optimizer.step()
        return loss

    def in_use(lengths):
        for length in lengths:
            function(Tensor(batch(length))).item()
        gc.collect()
        return GlobalCounters.mem_used, len(gc.get_objects())

    function = TinyJit(step) if jit else step
    with Context(SPEC=0):
        in_use([3100, *range(100, 2000)][:: 20 if jit else 1])  # which fills the bounded caches
        before, after = in_use([3100]), in_use([*range(2000, 3000), 3100])
    assert after[0] == before[0] and after[1] < before[1] + 20_000


def scaled_by_a_plugin(x):
    count = x.shape[0]

    def divide(result, given):
        array = np.zeros(x.shape[1], np.float32)
        given.device.allocator.copy_out(memoryview(array).cast("B"), given.handle)
        result.device.allocator.copy_in(result.handle, memoryview(array / count).cast("B"))

    return call_plugin("divide", divide, [x.sum(0)], x.shape[1:], x.dtype)


def scaled_by_a_kernel(x):
    def kernel(result, total):
        at = UOp.range(4, 0)
        return result[at].store(total[at] * (1 / x.shape[0])).end(at).sink()

    return Tensor.empty(4).custom_kernel(x.sum(0), fxn=kernel)[0]


def read_once_for_each_length(x, totals={}):  # noqa: B006
    if (length := x.shape[0]) not in totals:
        totals[length] = Tensor.arange(length).sum().item()
    return x * totals[length]


USES_OF_A_SIZE = {
    "a plugin's function": scaled_by_a_plugin,
    "a custom kernel": scaled_by_a_kernel,
    "a read at a new length": read_once_for_each_length,
    "numpy's division": lambda x: x + Tensor(np.ones(4, np.float32) / x.shape[0]),
    "numpy's where": lambda x: x + Tensor(np.where(np.eye(4)[0], np.float32(1), x.shape[0])),
    "a variable": lambda x: x[: Variable("rows", 1, 99).bind(x.shape[0] - 1)].sum(0),
    "linspace": lambda x: x * Tensor.linspace(1 / x.shape[0], x.shape[0] - 1, 4),
    "a huge product": lambda x: x * (x.shape[0] ** 8 * x.shape[0] ** 8),
    "a modular power": lambda x: x * pow(x.shape[0], 2, 5),
    "the width of a head": lambda x: x.T.scaled_dot_product_attention(x.T / 999, x.T),
    "a symbolic stride": lambda x: x.T[:, 2:].contiguous()[1:].T + 1,
}


@pytest.mark.parametrize("use", USES_OF_A_SIZE)
def test_a_size_acts_as_its_number_in(use):
    function = USES_OF_A_SIZE[use]
    recorded = TinyJit(function)
    for length in (5, 7, 7, 14, 21, 21, 30):
        x = Tensor(np.arange(length * 4, dtype=np.float32).reshape(length, 4))
        found, expected = recorded(x), function(x)
        assert found.dtype is expected.dtype
        assert_allclose(found.numpy(), expected.numpy(), rtol=1e-6)


def test_a_refused_recording_gives_plain_numbers():
    timed = TinyJit(lambda x: (x + 1, {"time": time.time() * 0, "rows": x.shape[0]}))
    with pytest.warns(JitWarning, match="time"):
        notes = [timed(Tensor.ones(rows).contiguous())[1] for rows in (3, 5, 8)]
    assert json.loads(json.dumps(notes)) == [{"time": 0, "rows": rows} for rows in (3, 5, 8)]
