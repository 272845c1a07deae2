import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from loomgrad.uop.ops import Ops, PatternMatcher, RetryLater, StopDescent, UPat, graph_rewrite

from loomgrad import Context, UOp, dtypes
from loomgrad.errors import RewriteCycleError, SpecError
from loomgrad.uop import tensors
from loomgrad.uop.spec import verify

x, y = UOp.variable("x", 0, 9), UOp.variable("y", -5, 5)


def test_equal_contents_are_one_node():
    assert x * 2 + y is x * 2 + y
    assert pickle.loads(pickle.dumps(x * 2 + y)) is x * 2 + y
    assert UOp.const(dtypes.float32, float("nan")) is UOp.const(dtypes.float32, float("nan"))


def test_values_that_compare_equal_stay_apart():
    assert UOp.const(dtypes.float32, 0.0) is not UOp.const(dtypes.float32, -0.0)
    assert len({UOp.sink(arg=value) for value in (1, 1.0, True)}) == 3


def test_nodes_are_freed_without_the_collector():
    gc.disable()
    try:
        node = UOp.range(7, 12345) * 3 + 1
        assert len(node.ranges) == 1
        reference = weakref.ref(node)
        del node
        assert reference() is None
    finally:
        gc.enable()


def test_threads_agree_on_nodes():
    def build(_):
        return [x * factor + 17 for factor in range(3000)]

    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(build, range(4))
    assert all(other == first for other in others)


def test_no_walk_recurses_on_depth():
    node = start = UOp.variable("n", 0, 3, dtypes.int32)
    for _ in range(10_000):
        node = (node ^ 5) + 0
    assert node.vmax == 7
    assert len(node.simplify().toposort()) == 10_002
    assert node.substitute({start: start.const_like(2)}).simplify().arg == 2


def test_patterns_bind_names_in_any_order_for_commutative_ops():
    rules = PatternMatcher([(UPat.var("a") * UPat.cvar("c"), lambda a, c: a + c)])
    assert rules.rewrite(3 * x) is x + 3
    assert rules.rewrite(x * y) is None


def test_a_repeated_name_is_one_node():
    rules = PatternMatcher([(UPat.var("a") - UPat.var("a"), lambda a: a.const_like(0))])
    assert rules.rewrite(x - x).arg == 0
    assert rules.rewrite(x - y) is None


def test_alternatives_context_and_joined_tables():
    either = UPat.any(UPat(Ops.MAX), UPat(Ops.MIN)).named("found")
    rules = PatternMatcher() + PatternMatcher([(either, lambda ctx, found: ctx.append(found))])
    graph_rewrite(x.maximum(y) + x.minimum(y), rules, seen := [])
    assert seen == [x.maximum(y), x.minimum(y)]


def test_rewriting_reaches_a_fixed_point():
    def halve(a, c):
        return (a + a) * (c.arg // 2) if c.arg > 1 else a

    rules = PatternMatcher([(UPat.var("a") * UPat.cvar("c"), halve)])
    assert graph_rewrite(x * 4, rules) is (x + x) + (x + x)


def test_a_rule_can_stop_the_descent():
    def stop():
        raise StopDescent

    rules = PatternMatcher(
        [(UPat(Ops.MAX), stop), (UPat(Ops.DEFINE_VAR, arg=x.arg), lambda: y)],
    )
    assert graph_rewrite(x.maximum(3) + x, rules, bottom_up=True) is x.maximum(3) + y


def test_a_rule_can_wait_for_its_sources():
    def once_constant(a):
        if a.op is not Ops.CONST:
            raise RetryLater
        return a.const_like(-a.arg)

    rules = PatternMatcher(
        [(-UPat.var("a"), once_constant), (UPat(Ops.DEFINE_VAR), lambda: x.const_like(4))],
    )
    assert graph_rewrite(-x, rules, bottom_up=True).arg == -4


def test_a_cycle_names_its_rules():
    def to_min(node):
        return node.replace(op=Ops.MIN)

    def to_max(node):
        return node.replace(op=Ops.MAX)

    rules = PatternMatcher(
        [(UPat(Ops.MAX, name="node"), to_min), (UPat(Ops.MIN, name="node"), to_max)]
    )
    with pytest.raises(RewriteCycleError, match="to_min, to_max"):
        graph_rewrite(x.maximum(y), rules)


def test_endless_growth_names_its_rule():
    def count_up(c):
        return c.const_like(c.arg + 1)

    with pytest.raises(RewriteCycleError, match="count_up"):
        graph_rewrite(x.const_like(0), PatternMatcher([(UPat.cvar("c"), count_up)]))


matrix = tensors.empty((2, 3), dtypes.float32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: matrix.alu(Ops.ADD, UOp.const(dtypes.int32, 1)), "one fitting dtype"),
        (lambda: matrix.alu(Ops.XOR, matrix), "one fitting dtype"),
        (lambda: tensors.reshape(matrix, (7,)), "reshape keeps the count"),
        (lambda: matrix.bitcast(dtypes.int8), "bitcast keeps width"),
        (lambda: UOp(Ops.CONST, dtypes.float32, (), 1), "constant has its dtype"),
        (lambda: UOp(Ops.WHERE, x.dtype, (x, x, y)), "no such node"),
    ],
)
def test_a_bad_node_is_refused_as_it_is_made(make, message):
    with Context(SPEC=1), pytest.raises(SpecError, match=message):
        make()
    with Context(SPEC=0):
        node = make()
    with pytest.raises(SpecError, match=message):
        verify(node.toposort(), "tensor")


@pytest.mark.parametrize(
    ("node", "stage", "message"),
    [(matrix, "kernel", "no such node"), (x.floordiv(3), "program", "division is lowered")],
)
def test_a_node_is_refused_outside_its_stage(node, stage, message):
    with pytest.raises(SpecError, match=message) as caught:
        verify(node.toposort(), stage)
    assert caught.value.node is node
