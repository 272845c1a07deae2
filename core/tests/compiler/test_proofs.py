"""z3 checks the integer rules, and `LOOM_SPEC=2` catches what would leave its buffer."""

import random
import sys
from contextlib import contextmanager

import pytest
from loomgrad.uop.ops import Ops, PatternMatcher, UPat

from loomgrad import Context, GlobalCounters, Tensor, UOp, Variable, dtypes
from loomgrad.backend import TRUE, Builder, Target, hookimpl, lanes, lower, scratch
from loomgrad.codegen.decompose.integers import integer_rules
from loomgrad.codegen.proofs import prove_in_bounds
from loomgrad.errors import SettingError, SpecError
from loomgrad.extend import clear_caches
from loomgrad.plugin.host import backend
from loomgrad.uop.simplify import evaluate, simplifying_rules
from loomgrad.uop.solver import Solver

a, b, c = UOp.variable("a", 0, 7), UOp.variable("b", -50, 60), UOp.variable("c", 0, 1000)
n, far = UOp.variable("n", 1, 9), UOp.variable("far", -(2**40), 2**40)
r = UOp.range(n, 0)
i, j = UOp.variable("i", -128, 127, dtypes.int8), UOp.variable("j", -3, 3, dtypes.int8)
u, v = UOp.variable("u", 0, 255, dtypes.uint8), UOp.variable("v", 0, 9, dtypes.uint8)
p, q = i < j, u.eq(v)

BY_HAND = [
    (c * n + r).floordiv(n), (c * n + r).floormod(n), r < n, (c * 8 + lanes(8)) < 64,
    (c * 8 + lanes(8)) < n * 8,
    (c * 8 + a).floordiv(32), (c * 8 + a).floormod(32), c.floormod(24).floordiv(6),
    c.floormod(24).floormod(6), b.floordiv(3).floordiv(5), far.floordiv(7), far.floormod(7),
    b.floordiv(4).floormod(3) * 4 + b.floormod(4), far.floordiv(8), b.floormod(n), b.floordiv(n),
    (a + 1) * (b - n), i // j, i % j, u // v, u % v, i // -2, i * 1, i + 0, i - 0, i // 1, i * 0,
    i | 0, i ^ 0, i & 0, i & i, i | i, u << 0, u >> 0, u & 15, u >> 3, i >> 2, v << 2,
    p & True, p | True, p.ne(True).ne(True), p + q, p * q, p - q, p.maximum(q), p < q, p <= q,
    TRUE.where(i, j), p.where(i, i), i.alu(Ops.ABS), v.alu(Ops.ABS), i.cast(dtypes.bool),
    i.const_like(100) + 100, u.const_like(3) - 5, i.const_like(-128) // -1, v.maximum(9), v < 10,
    j.cast(dtypes.int16).cast(dtypes.uint8), i.cast(dtypes.uint8).cast(dtypes.int16),
    UOp(Ops.CAST, i.dtype, (i,)), a.const_like(63) < c * 8 + lanes(8),
]  # fmt: skip
NOT_ON_INTEGERS = {"multiply_by_exact_reciprocal", "skip_closed_load", "trust_gate", "bool_as_byte"}


def random_expression(rng, leaves, depth):
    if depth == 0:
        return rng.choice([*leaves, leaves[0].const_like(rng.randint(0, 8))])
    x, y = (random_expression(rng, leaves, each) for each in (depth - 1, rng.randrange(depth)))
    k = rng.choice([2, 3, 4, 6, 8, 12])
    forms = [x + y, x - y, x * k + y, -x, x // k, x % k, x.maximum(y), x.minimum(y)]
    forms += [(x < y).where(x, y + 1), (x <= y * k).where(y, x)]
    if x.dtype is dtypes.index:
        forms += [x.floordiv(k), x.floormod(k), x.floordiv(k) * k + x.floormod(k), x * -k + y]
    return rng.choice(forms)


def corpus():
    rng = random.Random(0)
    kinds = [(a, b, c, far)] * 3 + [(i, j), (u, v)]
    drawn = [random_expression(rng, leaves, 3) for leaves in kinds * 12]
    return UOp.sink(*BY_HAND, *drawn, *[node.simplify() for node in drawn]).toposort()[:-1]


def test_each_integer_rule_keeps_the_value_wherever_it_applies():
    solver, rules, proved = Solver(), (simplifying_rules + integer_rules).rules, set()
    for node in corpus():
        for rule in rules:
            if (replacement := rule.apply(node, None)) is not None:
                wrong = solver.example([r < n, node.ne(replacement)], node)
                assert wrong is None, f"{rule.name}: {node.render()} is not {replacement.render()}"
                proved.add(rule.name)
    assert proved == {rule.name for rule in rules} - NOT_ON_INTEGERS, "add a case to BY_HAND"


def test_bounds_hold_for_every_value():
    solver = Solver()
    for node in corpus():
        if node.src and node.op is not Ops.RANGE:
            assert not solver.example([(node < node.vmin) | (node > node.vmax)], node), node


def test_the_solver_computes_as_the_compiler_does():
    rng, solver = random.Random(1), Solver()
    scalars = [node for node in BY_HAND if not node.ranges]
    for node in scalars + [i * j, i + i, u - v, i ^ j, u | v, b & 5, b // -3, b % -3]:
        variables = [each for each in node.toposort() if each.op is Ops.DEFINE_VAR]
        for _ in range(3):
            values = {each: rng.randint(each.vmin, each.vmax) for each in variables}
            fixed = [each.eq(value) for each, value in values.items()]
            assert solver.example(fixed, node)[node] == evaluate(node, values), node.render()


def test_the_solver_refutes_a_wrong_identity():
    found = Solver().example([(i + 1 > i).logical_not()], i + 1)
    assert found == {i: 127, i + 1: -128}


@contextmanager
def planted(rule):
    class Plugin:
        @hookimpl
        def loomgrad_rewrites(self, stage):
            return PatternMatcher([(UPat(name="node"), rule)]) if stage == "program" else None

    clear_caches()
    backend("CPU").register(plugin := Plugin())
    try:
        with Context(SPEC=2, DEVICE="CPU"):
            yield
    finally:
        backend("CPU").unregister(plugin)
        clear_caches()


def without_gates(op):
    return lambda node: node.with_src(*node.src[:2], TRUE, *node.src[3:]) if node.op is op else None


@pytest.mark.parametrize(
    ("op", "compute", "message"),
    [
        (
            Ops.LOAD,
            lambda x: x.pad((0, 3)),
            r"can read element \d+ of global\d, which has 37",
        ),
        (
            Ops.LOAD,
            lambda x: x[Tensor([1, 2] * 32)],
            r"can read element .* a value from global\d = ",
        ),
        (
            Ops.STORE,
            lambda x: x[:3].exp(),
            r"can write element \d+ of global\d, which has 3, .*lane = ",
        ),
    ],
)
def test_a_planted_rule_is_caught_before_its_kernel_runs(op, compute, message):
    x = Tensor(list(range(37)))
    with planted(lambda node: None):
        assert compute(x).tolist()
    GlobalCounters.reset()
    with planted(without_gates(op)), pytest.raises(SpecError, match=message) as caught:
        compute(x).realize()
    assert caught.value.node.op is op
    assert GlobalCounters.kernel_count == 0


def test_proofs_know_that_the_host_checks_symbolic_slices():
    x, start, size = Tensor(list(range(10))), Variable("s", 0, 9), Variable("n", 1, 10)
    part = x[start.bind(2) : start.bind(2) + size.bind(3)]
    with planted(lambda node: None):
        assert part.sum().item() == 2 + 3 + 4
    with planted(without_gates(Ops.LOAD)), pytest.raises(SpecError, match="can read element 1"):
        part.sum().item()


def prove(write):
    builder = Builder("trial")
    write(builder, scratch(dtypes.int32, 10))
    prove_in_bounds(lower(builder.finish(), Target("trial")))


def in_a_branch(limit):
    def write(builder, memory):
        with builder.loop(50) as at, builder.when(at * 3 < limit):
            builder.write(memory, at, memory.const_like(1))

    return write


def in_a_triangle(size):
    def write(builder, memory):
        with builder.loop(size) as row, builder.loop(size - row) as column:
            builder.write(memory, row + column, memory.const_like(1))

    return write


@pytest.mark.parametrize(("make", "largest"), [(in_a_branch, 30), (in_a_triangle, 10)])
def test_proofs_use_what_loops_and_branches_know(make, largest):
    prove(make(largest))
    with pytest.raises(SpecError, match="trial can write element 10 of global1000, which has 10"):
        prove(make(largest + 1))


def in_a_square(side):
    def write(builder, memory):
        size = UOp.variable("size", 1, side)
        with builder.loop(size) as row, builder.loop(size) as column:
            builder.write(memory, row * size + column, memory.const_like(1))

    return write


def test_symbolic_strides_are_checked_at_their_bounds():
    prove(in_a_square(3))
    with pytest.raises(SpecError, match=r"can write element 1\d .* when size = 4"):
        prove(in_a_square(4))
    x, size = Tensor.ones(300, 300).contiguous(), Variable("size", 1, 300).bind(50)
    square = x[:size, :size].contiguous()
    with planted(lambda node: None):
        assert (square @ square).contiguous().sum().item() == 50**3


def test_what_a_branch_knows_ends_with_it():
    def write(builder, memory):
        with builder.loop(50) as at:
            with builder.when(at < 10):
                builder.write(memory, at, memory.const_like(1))
            builder.write(memory, at, memory.const_like(2))

    with pytest.raises(SpecError, match="can write"):
        prove(write)


def test_proofs_say_how_to_get_z3(monkeypatch):
    monkeypatch.delitem(sys.modules, "loomgrad.uop.solver")
    monkeypatch.setitem(sys.modules, "z3", None)
    with pytest.raises(SettingError, match="pip install z3-solver"):
        prove(in_a_branch(30))
