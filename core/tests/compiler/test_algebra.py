import itertools
import random

import pytest

from loomgrad import UOp, dtypes
from loomgrad.codegen.decompose.integers import integer_rules
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import ravel, unravel
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.simplify import evaluate

a, b, c = UOp.variable("a", 0, 3), UOp.variable("b", -4, 5), UOp.variable("c", 0, 11)


def random_index(rng, depth):
    if depth == 0:
        return rng.choice([a, b, c, a.const_like(rng.randint(-8, 8))])
    x, y = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    k = rng.choice([2, 3, 4, 6, 8, 12])
    return rng.choice(
        [
            x + y, x - y, x * k + y, x * -k + y, x * y, -x, x.floordiv(k), x.floormod(k), x // k,
            x % k, x.floordiv(k) * k + x.floormod(k), x.floordiv(a + 1), x.maximum(y), x.minimum(y),
            x // y, (x < y).where(x, y + 1), (x <= y * k).where(y, x),
        ]
    )  # fmt: skip


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_lowering_and_bounds_are_exact(seed):
    rng = random.Random(seed)
    points = list(itertools.product(range(4), range(-4, 6), range(12)))
    for _ in range(40):
        node = random_index(rng, 3)
        simple = node.simplify()
        lowered = graph_rewrite(simple, integer_rules)
        for point in rng.sample(points, 12):
            values = dict(zip((a, b, c), point, strict=True))
            value = evaluate(node, values)
            assert evaluate(simple, values) == evaluate(lowered, values) == value, (node, values)
            assert max(node.vmin, simple.vmin) <= value <= min(node.vmax, simple.vmax)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ((c * 4 + a).floordiv(4), c),
        ((c * 4 + a).floormod(4), a),
        ((c * 4 + a).floordiv(8), c.floordiv(2)),
        (c.floordiv(2).floordiv(3), c.floordiv(6)),
        (c.floordiv(5) * 5 + c.floormod(5), c),
        (a + b - a, b),
        (c.floormod(12), c),
        (c // 3, c.floordiv(3)),
        ((a < 4).where(b, c), b),
    ],
)
def test_simplifies_to(node, expected):
    assert node.simplify() is expected


def test_a_reshape_and_its_inverse_cancel():
    position = UOp.range(360, 0)
    assert ravel(unravel(position, (3, 4, 5, 6)), (3, 4, 5, 6)) is position


def test_equal_symbolic_sizes_are_one_node():
    assert ((a + 1) * (c + 2)).simplify() is (2 + c * a + c + a * 2).simplify()


def test_float_rules_keep_ieee_results():
    x = UOp.variable("x", -float("inf"), float("inf"), dtypes.float32)
    for node in (x * 0, x + 0, x - x, x / 3, x.cast(dtypes.float16).cast(dtypes.float32)):
        assert node.simplify() is node
    assert (x / 4).simplify() is x * 0.25


def test_bounds_allow_for_wrapping():
    x = UOp.variable("x", 200, 255, dtypes.uint8)
    assert ((x + 100).vmin, (x + 100).vmax) == (0, 255)
    assert (x + 100 < 100).simplify().op is Ops.CMPLT
