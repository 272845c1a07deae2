"""A replay treats each value of a bound Variable as a plain call does, errors included."""

import pytest

from loomgrad import Tensor, TinyJit, Variable


def bound(value):
    return Variable("v", 0, 9).bind(value)


def outcome(function, value):
    try:
        return function(Tensor([1, 5, 2, 6, 3, 4]), bound(value)).tolist()
    except (IndexError, ValueError, RuntimeError, AssertionError) as error:
        return type(error), str(error)


def rows(x, count):
    return x.reshape(6, 1)[:count]


def unused_slice(x, v):
    x[v : v + 2]
    return x[0] + 1


@pytest.mark.parametrize(
    ("use", "at_four", "refused"),
    [
        (lambda x, v: x[v : v + 2] + 1, [4, 5], 5),
        (lambda x, v: x[3:v:3].sum(), 6, 2),
        (unused_slice, 2, 5),
        (lambda x, v: x[:v].topk(3)[0], [6, 5, 2], 2),
        (lambda x, v: x.topk(v)[0].sum(), 18, 7),
        (lambda x, v: rows(x, v).gather(1, Tensor([[0]] * 3)), [[1], [5], [2]], 2),
        (lambda x, v: rows(x, v).scatter(1, Tensor([[0]] * 3), 9).sum(), 33, 2),
        (lambda x, v: x[None, None, :v].max_pool2d((3,)).sum(), 5, 2),
        (lambda x, v: x[None, None, :v].conv2d(Tensor([[[1, 1, 1]]])).sum(), 21, 2),
        (lambda x, v: x[:v].unfold(0, 3, 2).sum(), 8, 2),
        (lambda x, v: x[:v].pad((2, 0), mode="reflect").sum(), 21, 2),
        (lambda x, v: x[:v].pad((2, 0), mode="circular").sum(), 22, 1),
        (lambda x, v: x[:v].pad((2, 0), mode="replicate").sum(), 16, 0),
        (lambda x, v: x.repeat(v - 2).sum(), 42, 1),
        (lambda x, v: Tensor.ones(v - 2).sum(), 2, 1),
    ],
)
def test_a_replay_refuses_what_a_plain_call_refuses(use, at_four, refused):
    jitted = TinyJit(use)
    assert [outcome(jitted, 4) for _ in range(3)] == [at_four] * 3
    assert isinstance(outcome(jitted, refused), tuple)
    assert [outcome(jitted, v) for v in range(10)] == [outcome(use, v) for v in range(10)]


def test_an_unbound_variable_can_be_a_size():
    size = Variable("size", 1, 9)
    assert Tensor.ones(size, 2).reshape(2, size).shape == (2, size)


def test_roll_by_a_variable():
    roll = TinyJit(lambda x, v: x.roll(v - 3, 0))
    for v in range(10):
        assert outcome(roll, v) == outcome(lambda x, _, v=v: x.roll(v - 3, 0), 0)


def test_a_captured_variable_does_not_follow_an_equal_argument():
    digits, captured = Tensor(list(range(10))), bound(1)
    jitted = TinyJit(lambda v: digits[v] * 10 + digits[captured])
    assert [jitted(bound(v)).item() for v in range(4)] == [1, 11, 21, 31]


def test_a_symbolic_result_has_the_callers_variable():
    digits = Tensor(list(range(10)))
    alone = TinyJit(lambda v: digits[:v] + 1)
    beside = TinyJit(lambda x, v: digits[:v] + x)
    for v in map(bound, range(1, 5)):
        assert alone(v).shape == beside(digits[:v], v).shape == (v,)


def test_a_variable_may_stand_on_the_left_of_a_tensor():
    v, t = Variable("v", 0, 9).bind(3), Tensor([1, 6])
    assert ((v + t).tolist(), (v - t).tolist(), (v * t).tolist()) == ([4, 9], [2, -3], [3, 18])
    assert ((v < t).tolist(), (v >= t).tolist()) == ([False, True], [True, False])
