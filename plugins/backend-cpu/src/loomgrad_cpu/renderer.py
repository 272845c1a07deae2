"""Renders programs as LLVM IR."""

from __future__ import annotations

from loomgrad.backend import (
    ELEMENTWISE,
    TRUE,
    CompileError,
    DType,
    Ops,
    Program,
    Renderer,
    UOp,
    aligned_bytes,
    dtypes,
    upper,
)
from loomgrad_cpu.access import Access
from loomgrad_cpu.arithmetic import elementwise
from loomgrad_cpu.intrinsics import configure_amx_tiles, intrinsic, release_amx_tiles
from loomgrad_cpu.ir import Function, Type, Value, constant, element_type, vector
from loomgrad_cpu.target import LOCAL_BYTES, Processor

_POINTER, _WORD = Type("ptr"), Type("i64")


class LLVMRenderer(Renderer):
    def __init__(self, processor: Processor) -> None:
        self.simd = processor.simd

    def render(self, program: Program) -> str:
        if (needed := program.signature.local_bytes) > LOCAL_BYTES:
            raise CompileError(
                f"{program.signature.name} needs {needed:,} bytes of local memory,"
                f" and a CPU thread has {LOCAL_BYTES:,}"
            )
        return _Writer(program, self.simd).text


def _lanes(node: UOp) -> int:
    return upper(node.shape[0]) if node.shape else 0


def _stored_type(memory: UOp) -> str:
    return "i8" if memory.dtype is dtypes.bool else element_type(memory.dtype)


def _is_amx_instruction(node: UOp) -> bool:
    return node.op is Ops.INTRINSIC and node.dtype is dtypes.void


def _divides_by_size(node: UOp) -> bool:
    """Such a result is frozen, or LLVM's strength reduction divides again before inner loops."""
    divides = node.op in (Ops.QUOTIENT, Ops.REMAINDER) and node.dtype is dtypes.index
    return divides and node.src[1].op is not Ops.CONST


def _is_evenly_spaced(offset: UOp) -> bool:
    """Whether it is `start + lane * stride`. With a constant stride, it would be a Span by now."""
    if not offset.shape or offset.op is Ops.IOTA:
        return True
    is_scaled = offset.op is Ops.MUL and not all(each.shape for each in offset.src)
    return (is_scaled or offset.op is Ops.ADD) and all(map(_is_evenly_spaced, offset.src))


def _vector_index_dtype(program: Program) -> DType:
    """32 bits if the vectors fit, even where a scalar's bound does not, as a symbolic size's."""
    vectors = (node for node in program.instructions if node.op in ELEMENTWISE and node.shape)
    indices = {each for node in vectors for each in (node, *node.src) if each.dtype is dtypes.index}
    fits = all(dtypes.int32.min <= node.vmin and node.vmax <= dtypes.int32.max for node in indices)
    return dtypes.int32 if fits else program.index_dtype


class _Writer:
    """Writes one function. Scalar indices have 64 bits, and vectors 32 where that is enough."""

    def __init__(self, program: Program, simd: str) -> None:
        self.simd = simd
        self.f = f = Function()
        self.vector_index = element_type(_vector_index_dtype(program))
        self.values: dict[UOp, Value] = {}
        self.open_blocks: list[str] = []
        self._arguments((*program.signature.buffers, *program.signature.variables))
        self._memories(program.instructions)
        given = set(self.values)
        if uses_amx := any(map(_is_amx_instruction, program.instructions)):
            configure_amx_tiles(f)
        for node in program.instructions:
            if node not in given and (value := self._instruction(node)) is not None:
                self.values[node] = value
        if uses_amx:
            release_amx_tiles(f)
        attributes = 'nounwind "min-legal-vector-width"="512"'
        parameters = "ptr %arguments, i64 %group, ptr %local"
        header = f"define void @{program.signature.name}({parameters}) {attributes}"
        self.text = "\n".join(
            [f"{header} {{", "entry:", *f.lines, "  ret void", "}", *f.declarations, ""]
        )

    def _arguments(self, arguments: tuple[UOp, ...]) -> None:
        f = self.f
        for word, node in enumerate(arguments):
            address = f.let(_POINTER, f"getelementptr i64, ptr %arguments, i64 {word}")
            passed = "ptr" if node.op is Ops.GLOBAL else "double" if node.dtype.is_float else "i64"
            value = f.let(Type(passed), f"load {passed}, {address}")
            if node.op is not Ops.GLOBAL:
                value = f.convert(
                    "fptrunc" if node.dtype.is_float else "trunc", value, element_type(node.dtype)
                )
            self.values[node] = value

    def _memories(self, instructions: tuple[UOp, ...]) -> None:
        used = 0
        for node in instructions:
            if node.op is Ops.PRIVATE:
                array = f"[{node.arg.size} x {_stored_type(node)}]"
                self.values[node] = self.f.let(_POINTER, f"alloca {array}, align 64")
            elif node.op is Ops.LOCAL:
                self.values[node] = self.f.let(
                    _POINTER, f"getelementptr i8, ptr %local, i64 {used}"
                )
                used += aligned_bytes(node)

    def _type(self, node: UOp) -> Type:
        if node.dtype is dtypes.index and node.shape:
            return Type(self.vector_index, _lanes(node))
        return Type(element_type(node.dtype), _lanes(node))

    def _operand(self, node: UOp, lanes: int) -> Value:
        value = self.values[node]
        if lanes and node.dtype is dtypes.index and not node.shape:
            value = self.f.convert("trunc", value, self.vector_index)
        return self.f.splat(value, lanes)

    def _instruction(self, node: UOp) -> Value | None:
        f, op = self.f, node.op
        if op in ELEMENTWISE:
            operands = [self._operand(source, _lanes(node)) for source in node.src]
            value = elementwise(f, node, self._type(node), operands)
            return f.let(value.type, f"freeze {value}") if _divides_by_size(node) else value
        if op is Ops.CONST:
            return constant(node.arg, node.dtype)
        if op in (Ops.LOAD, Ops.STORE):
            return self._access(node)
        if op is Ops.SHUFFLE:
            a, b = (self._operand(source, node.arg.width) for source in node.src)
            picked = f.shuffle(a, b, node.arg.picks)
            return picked if node.shape else f.lane(picked, 0)
        if op is Ops.IOTA:
            return vector(self.vector_index, range(_lanes(node)))
        if op is Ops.GROUP_ID:
            return Value(_WORD, "%group")
        if op in (Ops.RANGE, Ops.IF):
            return self._open(node)
        if _is_amx_instruction(node):
            f.call(None, f"llvm.{node.arg.name}", *self._call_arguments(node))
        elif op is Ops.INTRINSIC:
            return intrinsic(f, node.arg.name, self._type(node), self._call_arguments(node))
        elif op is Ops.END:
            self._close(node.src[0])
        elif op is Ops.PREFETCH:
            hints = (constant(n, dtypes.int32) for n in (0, 3, 1))
            f.call(None, "llvm.prefetch.p0", *self._call_arguments(node), *hints)
        elif op is not Ops.BARRIER:  # a workgroup is one thread
            raise NotImplementedError(f"the CPU backend cannot render {op.name}")
        return None

    def _call_arguments(self, node: UOp) -> list[Value]:
        """The node's sources, with each memory and the offset after it joined into one address."""
        found, sources = [], iter(node.src)
        for source in sources:
            value = self.values[source]
            if value.type == _POINTER:
                operands = f"{_stored_type(source)}, {value}, {self.values[next(sources)]}"
                value = self.f.let(_POINTER, f"getelementptr {operands}")
            found.append(value)
        return found

    def _open(self, node: UOp) -> Value:
        f, block, before = self.f, self.f.fresh(node.op.name.lower()), self.f.block
        enters = self.values[node.src[0]]
        if node.op is Ops.RANGE and node.src[0].vmin > 0:
            f.do(f"br label %{block}")
        else:
            if node.op is Ops.RANGE:
                enters = f.let(Type("i1"), f"icmp sgt {enters}, 0")
            f.do(f"br {enters}, label %{block}, label %{block}.end")
        f.start(block)
        self.open_blocks.append(block)
        if node.op is Ops.IF:
            return enters
        return f.let(_WORD, f"phi i64 [ 0, %{before} ], [ %{block}.next, %{block}.latch ]")

    def _close(self, node: UOp) -> None:
        f, block = self.f, self.open_blocks.pop()
        if node.op is Ops.RANGE:
            f.do(f"br label %{block}.latch")
            f.start(f"{block}.latch")
            f.do(f"%{block}.next = add nuw nsw {self.values[node]}, 1")
            over = f.let(Type("i1"), f"icmp eq i64 %{block}.next, {self.values[node.src[0]].name}")
            # Real trip counts make the register allocator favour the hottest loop.
            repeats = min(max(int(node.vmax), 1), 1 << 20)
            weights = f'!prof !{{!"branch_weights", i32 1, i32 {repeats}}}'
            f.do(f"br {over}, label %{block}.end, label %{block}, {weights}")
        else:
            f.do(f"br label %{block}.end")
        f.start(f"{block}.end")

    def _spacing(self, offset: UOp) -> tuple[Value, Value]:
        """The first of some evenly spaced indices, and the step from each to the next."""
        if not offset.shape:
            return self.values[offset], Value(_WORD, "0")
        if offset.op is Ops.IOTA:
            return Value(_WORD, "0"), Value(_WORD, "1")
        lanes_first = sorted(offset.src, key=lambda each: not each.shape)
        (first, step), (other, other_step) = map(self._spacing, lanes_first)
        name, change = ("add", other_step) if offset.op is Ops.ADD else ("mul", other)
        first = self.f.let(_WORD, f"{name} {first}, {other.name}")
        return first, self.f.let(_WORD, f"{name} {step}, {change.name}")

    def _access(self, node: UOp) -> Value | None:
        f, (memory, offset, gate) = self.f, node.src[:3]
        kind = Type(_stored_type(memory), node.arg.lanes if node.arg else _lanes(offset))
        condition = None if gate is TRUE else self.values[gate]
        address = self.values[memory], self.values[offset]
        access = Access(f, self.simd, *address, condition, kind, node.arg)
        if offset.shape and _is_evenly_spaced(offset):
            access.spacing = self._spacing(offset)
        if node.op is Ops.STORE:
            access.store(f.convert("zext", self._operand(node.src[3], kind.lanes), kind.element))
            return None
        return f.convert("trunc", access.load(), element_type(node.dtype))
