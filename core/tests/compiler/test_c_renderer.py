from dataclasses import replace

from loomgrad.backend import Builder, CUDAFamilyRenderer, Ops, Target, dtypes, lower, scratch


def test_local_memory_is_declared_once_and_first():
    b = Builder("staged", 1, 4)
    with b.loop(3) as turn:
        for memory in (b.local(dtypes.int32, 20), b.local(dtypes.int32, 4)):
            b.write(memory, b.thread, turn.cast(dtypes.int32))
            b.write(scratch(dtypes.int32, 4), b.thread, b.read(memory, b.thread))
    program = lower(b.finish(), Target("any", max_threads=4, local_bytes=1024))
    memories = [node for node in program.instructions if node.op is Ops.LOCAL]
    others = [node for node in program.instructions if node.op is not Ops.LOCAL]
    inside = [node.op for node in others].index(Ops.RANGE) + 1
    moved = (*others[:inside], *memories, *memories, *others[inside:])
    lines = CUDAFamilyRenderer().body(replace(program, instructions=moved))
    declarations = [line for line in lines if "shared_memory" in line]
    assert declarations == lines[:2]
    assert [line.split("shared_memory + ")[1] for line in declarations] == ["0);", "128);"]
