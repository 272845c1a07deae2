"""`scan` gives what a Python loop gives."""

import collections
import pickle

import numpy as np
import pytest

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, function, nn, scan
from loomgrad.extend import Built, ForLoop, clear_caches, collect_events
from loomgrad.tensor.methods.random import random_state, set_random_state


def randn(*shape, seed=0, **options):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return Tensor(values.astype(np.float32), **options)


def python_loop(f, init, xs, reverse=False):
    carry, ys = init, {}
    for step in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[step] = f(carry, xs[step])
    return carry, Tensor.stack([ys[step] for step in sorted(ys)])


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-5)


def loops_in(*tensors):
    return [step for step in Tensor.schedule(*tensors) if isinstance(step, ForLoop)]


def attend(h, x, w):
    weights = ((h @ w) @ x.T * 0.3).softmax()
    return (weights @ x).tanh(), h.max(-1)


def overwrite(h, x, w):
    h = h.clone()
    h[1] = (x[0] @ w).sin() * h[2]
    return h, h[1]


@function(grad_fxn=lambda g, call: (g * 3,))
def rounded(x):
    return x.round()


STEPS = {
    "recurrent": lambda h, x, w: ((h @ w.T + x).tanh(), h * x),
    "weight used twice": lambda h, x, w: (((h @ w).tanh() @ w.T + x @ w).tanh(), h.T),
    "one row": lambda h, x, w: (h * (h[0] @ w).sigmoid() + x, h[0]),
    "elementwise": lambda h, x, w: (h * w[0].sigmoid() + x * w.sum(), x),
    "unchanged carry": lambda h, x, w: (h, (h * x) @ w),
    "forgotten carry": lambda h, x, w: (x, h @ w),
    "invariant results": lambda h, x, w: (w[:3] * 2, w.exp()),
    "lookup": lambda h, x, w: (h.tanh() + w[x.argmax(-1)], w[x[0].argmin()]),
    "detached": lambda h, x, w: ((h.detach() @ w + h * x).tanh(), rounded(h * 4) * x),
    "inner gradient": lambda h, x, w: (h - 0.1 * ((h @ w - x) ** 2).mean().gradient(h)[0], h),
    "attention": attend,
    "stages": lambda h, x, w: ((h + x).qr()[1], (h @ w).sort()[0]),
    "write": overwrite,
}


@pytest.mark.parametrize("name", STEPS)
def test_values_and_gradients(name):
    h, xs, w = randn(3, 6), randn(3, 3, 6), randn(6, 6) * 0.4

    def run(loop):
        last, ys = loop(lambda h, x: STEPS[name](h, x, w), h, xs)
        found = [last, ys, *((last * last).sum() + ys.sin().sum()).gradient(h, xs, w)]
        Tensor.realize(*found)
        return found

    assert_close(run(scan), run(python_loop))


@pytest.mark.parametrize(("length", "reverse"), [(1, False), (1, True), (3, True)])
def test_second_gradients(length, reverse):
    h, xs, w = randn(2, 5), randn(length, 2, 5), randn(5, 5) * 0.4

    def run(loop):
        last, ys = loop(lambda h, x: ((h @ w + x).tanh(), h * x), h, xs, reverse=reverse)
        first = (last.sum() + (ys * ys).sum()).gradient(h, xs, w)
        found = [last, ys, *first, *sum((each * each).sum() for each in first).gradient(h, xs, w)]
        Tensor.realize(*found)
        return found

    assert_close(run(scan), run(python_loop))


def test_nested():
    h, xs, w = randn(5), randn(2, 3, 5), randn(5, 5) * 0.4

    def run(loop):
        def outer(h, rows):
            return loop(lambda c, x: ((c @ w + x * h).tanh(), c.sum()), h * 2, rows, reverse=True)

        last, ys = loop(outer, h, xs)
        return [last, ys, *(last.sum() + (ys * ys).sum()).gradient(h, xs, w)]

    assert_close(run(scan), run(python_loop))


def test_containers():
    pair = collections.namedtuple("pair", "a b")

    def step(carry, x):
        a, b = carry["pair"]
        y = {"sum": [a + x[0], None], "step": carry["count"]}
        return {"pair": pair(b, a + b * x[1]["scale"]), "count": carry["count"] + 1}, y

    xs = Tensor([10.0, 20.0, 30.0]), {"scale": Tensor([1, 2, 3]), "absent": None}
    last, ys = scan(step, {"count": 0, "pair": pair(0.0, Tensor(1.0))}, xs)
    assert (last["count"].item(), last["pair"].a.item(), last["pair"].b.item()) == (3, 3, 10)
    assert (ys["step"].tolist(), ys["sum"][0].tolist()) == ([0, 1, 2], [10, 21, 31])
    assert ys["sum"][1] is None


def test_no_carry_or_no_xs():
    last, ys = scan(lambda _, x: (None, x * x), None, Tensor([1, 2, 3]))
    assert (last, ys.tolist()) == (None, [1, 4, 9])
    last, ys = scan(lambda c, _: (c * 2, None), 1, length=10)
    assert (last.item(), ys) == (1024, None)
    assert scan(lambda c, _: (c, 7), (), length=2)[1].tolist() == [7, 7]


def test_no_steps():
    h, xs, w = randn(3), Tensor.zeros(0, 3), randn(3)
    last, ys = scan(lambda h, x: (h * w + x + Tensor.rand(3), h.sum()), h, xs)
    gradients = (last.sum() + ys.sum()).gradient(h, xs, w)
    assert (last.tolist(), ys.shape, ys.tolist()) == (h.tolist(), (0,), [])
    assert [each.tolist() for each in gradients] == [[1, 1, 1], [], [0, 0, 0]]


def test_empty_values():
    def step(carry, x):
        return (carry[0] + x, carry[1] + x.sum() + 1), carry[0].sum() + 2

    last, ys = scan(step, (Tensor.zeros(0), 0.0), Tensor.zeros(2, 0))
    assert (last[0].tolist(), last[1].item(), ys.tolist()) == ([], 2, [2, 2])
    assert scan(lambda _, x: (None, x.sum() + 1), None, Tensor.zeros(2, 0))[1].tolist() == [1, 1]


def test_an_unused_carry_spoils_no_gradient():
    x = Tensor([0.0, 0.0])
    (used, _), _ = scan(lambda c, x: ((c[0] + x, (c[1] + x).sqrt()), None), (0.0, 0.0), x)
    assert used.gradient(x)[0].tolist() == [1, 1]


def test_a_gradient_of_narrow_floats_is_summed_in_float32():
    w = Tensor(1.0, dtype="bfloat16")
    _, ys = scan(lambda _, x: (None, x * w), None, Tensor.ones(1024, dtype="bfloat16"))
    assert ys.sum().gradient(w)[0].item() == 1024


def test_the_function_writes_to_copies():
    def step(total, x):
        total += x
        x *= 2
        return total, x

    init, xs = Tensor([0]), Tensor([[1], [2]])
    last, ys = scan(step, init, xs)
    assert [each.tolist() for each in (last, ys, init, xs)] == [[3], [[2], [4]], [0], [[1], [2]]]


def test_a_step_on_another_device():
    w = Tensor([2.0], device="CPU:1")
    xs = Tensor([[1.0], [3.0]], device="CPU")

    def step(c, x):
        y = (c + x).to("CPU:1") * w
        return y.to("CPU:2").abs().to("CPU"), y

    last, ys = scan(step, xs[0] * 0, xs)
    assert (last.tolist(), ys.tolist(), ys.device) == ([10], [[2], [10]], "CPU:1")
    assert ys.sum().gradient(w)[0].tolist() == [8]


def test_sharded():
    def run(loop, place):
        h, xs, w = place(randn(4, 6), 0), place(randn(3, 4, 6), 1), place(randn(6, 6), None)
        last, ys = loop(lambda h, x: ((h @ w + x).tanh(), h * x), h, xs)
        return [last, ys, *(last.sum() + ys.sum()).gradient(h, xs, w)]

    sharded = run(scan, lambda x, axis: x.shard(("CPU", "CPU:1"), axis))
    assert_close(sharded, run(python_loop, lambda x, _: x))


def test_backward_runs_each_direction_once_and_weights_gradients_after_the_loop():
    layer, h, xs = nn.Linear(16, 16), randn(8, 16), randn(50, 8, 16)
    Tensor.realize(layer.weight.requires_grad_(), layer.bias.requires_grad_())
    _, ys = scan(lambda h, x: ((layer(h) + x).tanh(),) * 2, h, xs)
    (ys * ys).sum().backward()
    forward, backward = loops_in(layer.weight.grad, layer.bias.grad)
    assert (forward.reverse, backward.reverse) == (False, True)
    assert [each.nbytes for each in backward.body.buffers].count(layer.weight.nbytes()) == 1
    GlobalCounters.reset()
    Tensor.realize(layer.weight.grad, layer.bias.grad)
    assert 3 <= GlobalCounters.global_ops / (2 * 50 * 8 * 16 * 16) < 4


def test_results_are_computed_together():
    last, ys = scan(lambda c, x: (c + x, c), 0.0, randn(20))
    last.realize()
    assert not loops_in(ys)


def test_a_sequence_is_not_taken_for_a_captured_tensor():
    xs, zero = Tensor([1, 2]), Tensor(0)
    _, by_row = scan(lambda c, x: (c + 1, c * x), zero, xs)
    _, whole = scan(lambda c, _: (c + 1, c * xs), zero, length=2)
    assert (by_row + whole).tolist() == [[0, 2], [1, 4]]


def test_another_length_builds_no_kernel():
    h, w = randn(8, 16), randn(16, 16)

    def built(length):
        with collect_events() as events:
            Tensor.realize(*scan(lambda h, x: ((h @ w + x).tanh(), h), h, randn(length, 8, 16)))
        return sum(isinstance(event, Built) for event in events)

    clear_caches()
    assert built(5) > 0
    assert built(300) == 0


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("counter", [0, 2**32 - 20])
def test_random_draws_are_those_of_a_python_loop(reverse, counter):
    h, xs = randn(5), randn(3, 5)

    def run(loop):
        def step(h, x):
            _, noise = loop(lambda c, x: (c, x + Tensor.rand(())), h, x[:2])
            return (h * x).dropout(0.4) + Tensor.randn(5), noise

        set_random_state({"seed": 5, "devices": {"": [17, counter]}})
        with Tensor.train():
            last, ys = loop(step, h, xs, reverse=reverse)
        return [last, ys, *last.sum().gradient(h, xs)], random_state()

    (ours, our_state), (theirs, their_state) = run(scan), run(python_loop)
    assert_close(ours, theirs)
    assert our_state == their_state


def lookup(table, tokens):
    return scan(lambda c, token: (c + table[token + 0], c), 0.0, tokens)


def test_an_index_out_of_range():
    table = Tensor([1.0, 2.0, 3.0])
    last, ys = lookup(table, Tensor([0, 7, 9, 1]))
    for result in last.gradient(table)[0], last, ys:
        with pytest.raises(IndexError, match="index 7 is out of range"):
            result.tolist()
    assert lookup(table, Tensor([0, -1]))[0].item() == 4
    last, _ = scan(lambda c, row: (c + lookup(table, row)[0], None), 0.0, Tensor([[0, 1], [5, 1]]))
    with pytest.raises(IndexError, match="index 5 is out of range"):
        last.item()


def test_an_index_out_of_range_in_a_replay():
    table = Tensor([1.0, 2.0, 3.0])
    total = TinyJit(lambda tokens: lookup(table, tokens)[0])
    assert [total(Tensor([0, last])).item() for last in range(3)] == [2, 3, 4]
    with pytest.raises(IndexError, match="index 3 is out of range"):
        total(Tensor([3, 0])).item()


def test_training_under_the_jit():
    def losses(loop, wrap):
        Tensor.manual_seed(1)
        layer = nn.Linear(16, 16)
        optimizer = nn.optim.SGD(nn.state.get_parameters(layer), 0.3)

        @wrap
        @Tensor.train()
        def step(xs):
            optimizer.zero_grad()
            _, ys = loop(lambda h, x: ((layer(h) + x.dropout()).tanh(),) * 2, xs[0], xs)
            loss = (ys * ys).mean().backward()
            optimizer.step()
            return loss

        found = [step(randn(3, 20, 16, seed=seed)).item() for seed in range(5)]
        assert wrap is not TinyJit or step.jit_cache
        return found

    np.testing.assert_allclose(losses(scan, TinyJit), losses(python_loop, lambda f: f), rtol=1e-5)


@pytest.mark.parametrize("derive", [lambda w: w, lambda w: w.tanh()], ids=["input", "temporary"])
def test_a_replay_sees_new_weights(derive):
    w, h = randn(32, 32) * 0.2, randn(24, 32)

    def run(xs, loop=scan):
        return loop(lambda h, x: ((h @ derive(w) + x).tanh(), h), h, xs)

    jitted, xs = TinyJit(run), randn(3, 24, 32)
    for _ in range(4):
        assert_close(jitted(xs), run(xs, python_loop))
        w.assign(w * -0.9).realize()


def test_a_result_is_written_in_place_under_the_jit():
    state = Tensor([1.0]).realize()

    @TinyJit
    def step(xs):
        state.assign(scan(lambda c, x: (c + x * state, None), state, xs)[0])

    for _ in range(4):
        step(Tensor([1.0, 1.0]))
    assert state.tolist() == [81]


def test_a_pickled_jit():
    w = randn(4, 4)
    run = TinyJit(lambda xs: scan(lambda h, x: ((h @ w + x).tanh(), h), xs[0], xs))
    for seed in range(2):
        run(randn(5, 4, seed=seed))
    xs = randn(5, 4, seed=2)
    assert_close(pickle.loads(pickle.dumps(run))(xs), run.fxn(xs))


def test_a_symbolic_length():
    xs, w = randn(9, 4), randn(4)

    def run(length):
        last, ys = scan(lambda h, x: ((h * w + x).tanh(), h), w, xs[:length], reverse=True)
        return [last, *(last.sum() + ys.sum()).gradient(w, xs)]

    jitted = TinyJit(run)
    for length in 3, 9, 1, 0, 5:
        assert_close(jitted(Variable("length", 0, 9).bind(length)), run(length))


def test_a_symbolic_size_and_a_variable_in_the_step():
    xs, w = randn(3, 7, 6), randn(6, 6) * 0.4

    def run(rows, loop=scan):
        part = xs[:, :rows]
        last, ys = loop(lambda h, x: ((h @ w + x).tanh() * rows, h.mean(0)), part[0], part)
        return [ys, *(last.sum() + ys.sum()).gradient(w, xs)]

    jitted = TinyJit(run)
    for rows in 2, 5, 1, 7:
        assert_close(jitted(Variable("rows", 1, 7).bind(rows)), run(rows, python_loop))


def joined(xs, h, loop):
    """Its sizes are sums and products of each other, inside the step and outside it."""

    def step(h, x):
        both = (h.flatten() * x.dropout().flatten()).reshape(h.shape).sort(0)[0]
        return both.roll(1, 0) + h.mean() * h.shape[0], both.cat(x).tanh()

    h = h.pad(((0, 1), None), value=0.5)
    last, ys = loop(step, h, xs.cat(xs[:, :1], dim=1))
    return [last, ys, *(last.sum() + (ys * ys).sum()).gradient(xs, h)]


@pytest.mark.parametrize("wrap", [TinyJit, lambda f: f], ids=["recorded", "plain"])
@pytest.mark.parametrize("axis", [0, 1])
def test_sizes_that_change(wrap, axis):
    run = wrap(Tensor.train()(lambda xs, h: joined(xs, h, scan)))
    for size in 2, 3, 5, 4, 1:
        length, rows = (2, size) if axis else (size, 2)
        xs, h = randn(length, rows, 7), randn(rows, 7) * 0.1
        Tensor.manual_seed(size)
        Tensor.realize(*(actual := run(xs, h)))
        Tensor.manual_seed(size)
        with Tensor.train():
            Tensor.realize(*(expected := joined(xs, h, python_loop)))
        assert_close(actual, expected)


def test_outer_effects_are_refused():
    outer = Tensor([1.0, 2.0], requires_grad=True)
    effects = {
        "write to an outer tensor": lambda x: outer[:1].assign(x),
        "read a tensor's value": lambda x: x.item(),
        "replace or move an outer tensor": lambda x: outer.replace(outer * x),
        "set the `grad`": lambda x: (outer * x).sum().backward(),
        "manual_seed": lambda x: Tensor.manual_seed(0),
        "shape depends on data": lambda x: outer.masked_select(outer > x),
    }
    for message, effect in effects.items():
        with pytest.raises(RuntimeError, match=f"{message}.* in the function of a scan"):
            scan(lambda c, x: (c, effect(x)), None, Tensor([5.0]))  # noqa: B023
    assert (outer.tolist(), outer.grad) == ([1, 2], None)


def test_a_leaked_tensor_has_no_value():
    leaked = []

    def step(c, x):
        leaked.extend([c, x * 2, Tensor.rand(2)])
        return c + x, None

    assert scan(step, 0.0, Tensor([1.0, 2.0]))[0].item() == 3
    for each in leaked:
        with pytest.raises(RuntimeError, match="from inside the function of a scan"):
            (each + 1).tolist()
    with pytest.raises(RuntimeError, match="from inside the function of a scan"):
        scan(lambda c, x: (c + leaked[1], None), 0.0, Tensor([1.0, 2.0]))[0].item()


@pytest.mark.parametrize(
    ("step", "arguments", "error", "message"),
    [
        (lambda c, x: (c + x, x), (0, [[1.0]]), TypeError, r"shape.* carry from \(\) to \(1,\)"),
        (lambda c, x: ([c[0] + x], x), ([0], [1.0]), TypeError, r"carry\[0\] from int32 to f"),
        (lambda c, x: ((c, c), x), (0, [1]), TypeError, "must keep its structure"),
        (lambda c, x: c, (0, [1]), TypeError, r"must return \(carry, y\)"),
        (lambda c, x: (c, "text"), (0, [1]), TypeError, "y is a str"),
        (lambda c, x: (c, x), (0, 1), ValueError, "xs is a scalar"),
        (lambda c, x: (c, x), (0, None), ValueError, "needs a length"),
        (lambda c, x: (c, x), (0, [1], 2), ValueError, r"length is 2 and len\(xs\) 1"),
        (lambda c, x: (c, x), (0, None, -1), ValueError, "negative"),
    ],
)
def test_bad_arguments(step, arguments, error, message):
    init, xs, *length = arguments
    with pytest.raises(error, match=message):
        scan(step, init, None if xs is None else Tensor(xs), *length)


@pytest.mark.parametrize("settings", [{"NOOPT": 1}, {"SPEC": 2}, {"DEBUG": 2}], ids=str)
def test_settings(settings):
    with Context(**settings):
        test_values_and_gradients("recurrent")
