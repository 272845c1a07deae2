"""Scheduling takes linear time, counted in calls."""

import cProfile
import functools
import pstats

import pytest

from loomgrad import Context, Tensor


def given(*shape):
    return Tensor.empty(*shape, device="NULL").realize()


def chain(first, step):
    return lambda count: [functools.reduce(lambda x, _: step(x), range(count), first())]


def clipped(count):
    gradients = [given(16) for _ in range(count)]
    norm = sum(each.square().sum() for each in gradients).sqrt()
    return [each.assign(each / norm) for each in gradients]


GRAPHS = {
    "a norm of many tensors": clipped,
    "a sum of products": chain(lambda: given(9, 9), lambda x: x + given(9, 9) @ given(9, 9)),
    "a long epilogue": chain(lambda: given(4, 4, 16).sum(2), lambda x: x.T.sin()),
    "softmax after softmax": chain(lambda: given(4, 16), Tensor.softmax),
    "a stack of reductions": lambda count: [Tensor.stack(*[given(16).sum() for _ in range(count)])],
    "many outputs": lambda count: [given(4) + given(4) for _ in range(count)],
}


@pytest.mark.parametrize("graph", GRAPHS)
def test_calls_grow_as_the_graph_does(graph):
    def calls(count):
        outputs = GRAPHS[graph](count)
        with Context(SPEC=0), cProfile.Profile() as profile:
            Tensor.schedule(*outputs)
        return pstats.Stats(profile).total_calls

    calls(3)
    assert calls(200) < 4.6 * calls(50)
