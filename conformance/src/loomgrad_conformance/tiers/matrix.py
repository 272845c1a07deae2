"""Each declared matrix unit: its layouts are whole, and the instruction agrees with them."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from loomgrad import Context, Device
from loomgrad.backend import Builder, MatrixUnit, Ops, Target, lanes, scratch
from loomgrad_conformance.cases import Case, agree
from loomgrad_conformance.compare import require
from loomgrad_conformance.direct import check_function
from loomgrad_conformance.inputs import Random, feed, whole
from loomgrad_conformance.reference import Array


def cases(target: Target) -> Iterator[Case]:
    for unit in target.matrix_units:
        for check in (layouts, instruction, matmul):
            yield Case(f"matrix/{unit.name}/{check.__name__}", functools.partial(check, unit))


def layouts(unit: MatrixUnit, _: Random) -> None:
    target = Device.default.target
    for dtype in (unit.operand, unit.accumulator):
        require(dtype in target.native_dtypes, f"{dtype.name} is not a native dtype")
    for name, layout, shape in (
        ("a", unit.a_layout, (unit.m, unit.k)),
        ("b", unit.b_layout, (unit.k, unit.n)),
        ("c", unit.c_layout, (unit.m, unit.n)),
    ):
        require(len(layout) == target.subgroup_size, f"{name}_layout is not of one subgroup")
        require(len(set(map(len, layout))) == 1, f"{name}_layout gives threads unequal shares")
        held = {element for share in layout for element in share}
        require(held == set(np.ndindex(shape)), f"{name}_layout does not cover a {shape} matrix")


def instruction(unit: MatrixUnit, random: Random) -> None:
    """The host deals out the operands as the layouts say, and two subgroups multiply them."""
    size = Device.default.target.subgroup_size
    subgroups = min(2, Device.default.target.max_threads // size)
    shapes = (unit.m, unit.k), (unit.k, unit.n), (unit.m, unit.n)
    a, b, c = (random.integers(-4, 5, (subgroups, *shape)) for shape in shapes)
    builder = Builder("multiply", 1, subgroups * size)
    inputs, fragments = {}, []
    for number, (matrix, layout, dtype) in enumerate(
        [
            (a, unit.a_layout, unit.operand),
            (b, unit.b_layout, unit.operand),
            (c, unit.c_layout, unit.accumulator),
        ]
    ):
        rows, columns = np.moveaxis(np.array(layout), -1, 0)
        dealt, share = matrix[:, rows, columns], len(layout[0])
        inputs[memory := scratch(dtype, dealt.size, number)] = dealt.copy()
        fragments.append(builder.read(memory, mine := builder.thread * share + lanes(share)))
    output = scratch(unit.accumulator, dealt.size, 3)
    builder.write(output, mine, builder.effect(Ops.MMA, unit.accumulator, *fragments, arg=unit))
    check_function(builder, inputs, output, (a @ b + c)[:, rows, columns].copy())


def matmul(unit: MatrixUnit, random: Random) -> None:
    """Small whole numbers, on which even a unit of reduced precision is exact."""
    for m, n, k in ((4 * unit.m, 8 * unit.n, 4 * unit.k), (67, 45, 59)):
        a, b = (whole(*shape, low=-1, high=2)(random, unit.operand) for shape in ((m, k), (k, n)))
        with Context(ALLOW_TF32=1):
            agree(feed(a) @ feed(b), Array.of(a) @ Array.of(b), exact=unit.operand.itemsize > 1)
