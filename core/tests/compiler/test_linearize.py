from loomgrad import UOp, dtypes
from loomgrad.backend import Builder, Ops, scratch
from loomgrad.codegen.linearize import linearize


def test_a_value_used_in_a_branch_and_after_it_is_listed_once_before_both():
    b, memory = Builder("example", groups=4), scratch(dtypes.int32, 64)
    start, one = b.group * 16, UOp.const(dtypes.int32, 1)
    with b.loop(8) as step:
        with b.when(step < 3):
            b.write(memory, start + 8, one)
        b.write(memory, start + step, one)
    instructions = linearize(b.finish().statements)
    assert instructions.count(start) == 1
    assert instructions.index(start) < [node.op for node in instructions].index(Ops.RANGE)
