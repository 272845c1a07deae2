"""Programs in OpenCL C."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from loomgrad.backend import (
    CFamilyRenderer,
    DType,
    Ops,
    Program,
    UOp,
    dtypes,
    entry_name,
    unsigned_of,
    upper,
)
from loomgrad_opencl.shuffles import SHUFFLES, Shuffle

if TYPE_CHECKING:
    from loomgrad_opencl.target import OpenCLTarget

# float16 is kept as its bits, since a `half` value needs cl_khr_fp16.
_TYPES = {
    dtypes.bool: "bool", dtypes.float16: "ushort", dtypes.float32: "float",
    dtypes.float64: "double", dtypes.int8: "char", dtypes.uint8: "uchar", dtypes.int16: "short",
    dtypes.uint16: "ushort", dtypes.int32: "int", dtypes.uint32: "uint", dtypes.int64: "long",
    dtypes.uint64: "ulong",
}  # fmt: skip
# In memory and as arguments. The size of a `bool` is the compiler's choice.
_STORED = {**_TYPES, dtypes.bool: "uchar", dtypes.index: "long"}

_HALF_TYPE = """\
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
float from_half(ushort bits) { return convert_float(as_half(bits)); }
ushort to_half(float x) { return as_ushort(convert_half_rte(x)); }"""
_HALF_STORAGE = """\
float from_half(ushort bits) { return vload_half(0, (const __private half*)&bits); }
ushort to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (__private half*)&bits);
  return bits;
}"""
# OpenCL allows these an error of 3 ulp. After a Newton step, 49 / 49 is 1.
_REFINED = """\
float refined(float rough, float residual, float slope) {
  float better = fma(residual, 1.0f / slope, rough);
  return isnormal(rough) && isnormal(better) ? better : rough;
}
float divide(float a, float b) { float q = a / b; return refined(q, fma(-q, b, a), b); }
float root(float x) { float r = sqrt(x); return refined(r, fma(-r, r, x), 2.0f * r); }"""
_ELEMENT = """\
uint element(__read_only image1d_buffer_t image, int offset) {
  uint4 texel = read_imageui(image, offset >> 2);
  uint2 pair = offset & 2 ? texel.hi : texel.lo;
  return offset & 1 ? pair.y : pair.x;
}"""
# Which threads form a subgroup is the driver's choice, so threads are numbered by their subgroups.
_BY_SUBGROUP = "(get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id())"


class OpenCLRenderer(CFamilyRenderer):
    type_names = _TYPES
    int64_suffix = "l"  # there is no long long
    group_id = "get_group_id(0)"
    thread_id = "THREAD"
    barrier = "barrier(FENCE);"

    def __init__(self, target: OpenCLTarget) -> None:
        self.target = target

    def prelude(self, program: Program) -> str:
        return "".join(f"{each}\n" for each in self._definitions(program))

    def _definitions(self, program: Program) -> Iterator[str]:
        """Only what the program uses, since a driver compiles all that it is given."""
        ops = {node.op for node in program.instructions}
        types = {node.dtype for node in program.instructions}
        yield "#pragma OPENCL FP_CONTRACT OFF"
        if dtypes.float64 in types:
            yield "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
        if dtypes.float16 in types:
            yield _HALF_TYPE if self.target.has_half else _HALF_STORAGE
        if ops & {Ops.FDIV, Ops.SQRT} and not self.target.exact_division:
            yield _REFINED
        if any(map(_is_image, program.signature.buffers)):
            yield _ELEMENT
        if Ops.BARRIER in ops:
            globals_too = " | CLK_GLOBAL_MEM_FENCE" * _barriers_order_globals(program)
            yield f"#define FENCE (CLK_LOCAL_MEM_FENCE{globals_too})"
        shuffle = self._shuffle_of(program)
        yield f"#define THREAD {_BY_SUBGROUP if shuffle and shuffle.pragmas else 'get_local_id(0)'}"
        if shuffle:
            yield from (f"#pragma OPENCL EXTENSION {each} : enable" for each in shuffle.pragmas)
            yield f"uint exchange(uint x, uint mask) {{\n  {shuffle.body}\n}}"

    def _shuffle_of(self, program: Program) -> Shuffle | None:
        is_used = any(node.op is Ops.SUBGROUP_XOR for node in program.instructions)
        return SHUFFLES[self.target.shuffle] if is_used and self.target.shuffle else None

    def header(self, program: Program) -> str:
        signature, parameters = program.signature, ", ".join(self.parameters(program))
        attributes = f"__attribute__((reqd_work_group_size({signature.threads}, 1, 1)))"
        if (shuffle := self._shuffle_of(program)) and shuffle.attribute:
            attributes += f" {shuffle.attribute}"
        return f"__kernel {attributes}\nvoid {entry_name(signature.name)}({parameters})"

    def buffer(self, memory: UOp, written: bool) -> str:
        """A compiler may move the accesses of a restricted pointer across a barrier."""
        name, element = self.name_of(memory), _STORED[memory.dtype]
        if _is_image(memory):
            return f"__read_only image1d_buffer_t {name}"
        pointer = f"{element}*" if written else f"const {element}* restrict"
        return f"__global {pointer} {name}"

    def variable(self, variable: UOp, name: str) -> str:
        return f"{_STORED[variable.dtype]} {name}"

    def local(self, memory: UOp, start: int) -> str:
        array = f"{_STORED[memory.dtype]} {self.name_of(memory)}[{memory.arg.size}]"
        return f"__local {array} __attribute__((aligned(16)));"

    def cast(self, x: str, source: DType, target: DType) -> str:
        if source is not target and dtypes.float16 in (source, target):
            return f"{'from' if source is dtypes.float16 else 'to'}_half({x})"
        return super().cast(x, source, target)

    def bitcast(self, x: str, source: DType, target: DType) -> str:
        return f"as_{_STORED[target]}(({_STORED[source]})({x}))"

    def function(self, op: Ops, dtype: DType, operands: Sequence[str]) -> str:
        """Functions are overloaded, so the name of C's double one serves."""
        return super().function(op, dtypes.float64, operands).removeprefix("__builtin_")

    def arithmetic(self, op: Ops, dtype: DType, operands: Sequence[str], wraps: bool) -> str:
        if dtype is dtypes.float32:
            if op is Ops.MULACC and not self.target.has_fma:
                return "{} * {} + {}".format(*operands)
            if op in (Ops.FDIV, Ops.SQRT) and not self.target.exact_division:
                return f"{'divide' if op is Ops.FDIV else 'root'}({', '.join(operands)})"
        return super().arithmetic(op, dtype, operands, wraps)

    def read(self, memory: UOp, offset: str) -> str:
        if _is_image(memory):
            return self._from_bits(f"element({self.name_of(memory)}, {offset})", memory.dtype)
        return super().read(memory, offset)

    def _from_bits(self, bits: str, dtype: DType) -> str:
        return self.bitcast(
            bits, dtypes.uint8 if dtype is dtypes.bool else unsigned_of(dtype), dtype
        )

    def move_vector(self, access: UOp, offset: str, array: str, gate: str) -> str | None:
        memory, count = access.src[0], access.arg.lanes
        if _is_image(memory):
            return None if count % 4 else self._read_texels(memory, offset, array, gate, count)
        width = min(count & -count, 16 // memory.dtype.itemsize)
        if width == 1:
            return None
        space = "__global" if memory.op is Ops.GLOBAL else "__local"
        vector, moves = f"{_STORED[memory.dtype]}{width}", []
        for start in range(0, count, width):
            address = f"({self.name_of(memory)} + {offset} + {start})"
            lanes = [f"{array}[{start + lane}]" for lane in range(width)]
            if access.op is Ops.STORE:
                values = ", ".join(f"({_STORED[memory.dtype]}){lane}" for lane in lanes)
                moves.append(f"if ({gate}) *({space} {vector}*){address} = ({vector})({values});")
            else:
                source = f"*(const {space} {vector}*){address}"
                copies = " ".join(f"{lane} = v.s{at:x};" for at, lane in enumerate(lanes))
                moves.append(f"{{ {vector} v = 0; if ({gate}) v = {source}; {copies} }}")
        return " ".join(moves)

    def _read_texels(self, image: UOp, offset: str, array: str, gate: str, count: int) -> str:
        moves = []
        for texel in range(count // 4):
            source = f"read_imageui({self.name_of(image)}, (int)({offset} >> 2) + {texel})"
            copies = " ".join(
                f"{array}[{4 * texel + lane}] = {self._from_bits(f'v.s{lane}', image.dtype)};"
                for lane in range(4)
            )
            moves.append(f"{{ uint4 v = 0; if ({gate}) v = {source}; {copies} }}")
        return " ".join(moves)

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        if node.op is not Ops.SUBGROUP_XOR:
            return super().special(node, name, operands)
        lanes = [f"[{lane}]" for lane in range(upper(node.shape[0]))] if node.shape else [""]
        return " ".join(
            f"{name}{lane} = {_exchanged(operands[0] + lane, node.dtype, node.arg)};"
            for lane in lanes
        )


def _exchanged(x: str, dtype: DType, mask: int) -> str:
    """Every vendor's shuffle takes a word, and not all of them take other types."""
    kind = _STORED[dtype]
    if dtype.itemsize == 8:
        words = (f"exchange(as_uint2(({kind})({x})).{half}, {mask})" for half in "xy")
        return f"as_{kind}((uint2)({', '.join(words)}))"
    if dtype is dtypes.float32:
        return f"as_float(exchange(as_uint({x}), {mask}))"
    return f"({kind})exchange((uint)({x}), {mask})"


def _is_image(memory: UOp) -> bool:
    return bool(memory.arg.kind == "image")


def _barriers_order_globals(program: Program) -> bool:
    """Whether a barrier can follow an access to a written buffer. Only then is that fence paid."""
    depth, has_accessed, has_barrier = 0, False, False
    for node in program.instructions:
        has_accessed |= (
            node.op in (Ops.LOAD, Ops.STORE) and node.src[0] in program.signature.written
        )
        has_barrier |= node.op is Ops.BARRIER
        if has_accessed and has_barrier:
            return True
        depth += (node.op in (Ops.RANGE, Ops.IF)) - (node.op is Ops.END)
        has_barrier &= depth > 0  # in a loop, a barrier also follows what comes after it
    return False
