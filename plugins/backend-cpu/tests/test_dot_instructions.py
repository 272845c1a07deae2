"""Low-precision GEMMs with each dot instruction.

The host runs its own instructions. For other processors', a model stands in for the instruction, so
that all around it runs here: that tests the packing, but not what the instruction really does.
"""

import ctypes
import dataclasses
import itertools
import re
import threading
from collections import defaultdict
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch
from torch.nn import functional

import loomgrad_cpu
from loomgrad import Context, Tensor, Variable, dtypes
from loomgrad.backend import Contraction, lower
from loomgrad.extend import Built, collect_events
from loomgrad_cpu.compiler import LLVMCompiler
from loomgrad_cpu.dot_instructions import INSTRUCTIONS, instructions_of
from loomgrad_cpu.ir import Function, Type, Value
from loomgrad_cpu.kernels.gemm import propose_gemm
from loomgrad_cpu.renderer import LLVMRenderer
from loomgrad_cpu.target import Processor, host_processor, target_for

X86, AVX2, AVX512 = "x86_64-unknown-linux-gnu", "+avx2,+fma", "+avx512bw,+avx512vl"
PROCESSORS = {
    each.cpu: each
    for each in [
        Processor(X86, "sapphirerapids", f"{AVX512},+avx512bf16,+amx-bf16,+amx-int8"),
        Processor(X86, "znver4", f"{AVX512},+avx512bf16,+avx512vnni"),
        Processor(X86, "skylake-avx512", AVX512),
        Processor(X86, "alderlake", f"{AVX2},+avxvnni"),
        Processor(X86, "haswell", AVX2),
        Processor(X86, "x86-64", "+sse2"),
        Processor("arm64-apple-darwin", "apple-m1", "+neon,+dotprod"),
    ]
}
TARGETS = {name: target_for(each, threads=3) for name, each in PROCESSORS.items()}
HOST = target_for(host_processor(), threads=3)
devices = {name: f"CPU:{number}" for number, name in enumerate(["host", *PROCESSORS], 30)}

registers = defaultdict(dict)  # AMX's, for each thread
BY_NAME = {
    f"llvm.{instruction.intrinsic}": instruction
    for instruction in INSTRUCTIONS
    if not instruction.shifts_a
}


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 3)
def amx(name, first, second, third):
    name, held = name.decode(), registers[threading.get_ident()]
    if name.endswith("tilezero"):
        held[first] = np.zeros((16, 64), np.uint8)
    elif instruction := BY_NAME.get(name):
        total = held[first].view(np.float32 if instruction.a.is_float else np.int32)
        a, b = held[second].view(instruction.a.numpy), held[third].view(instruction.b.numpy)
        b = b.reshape(16, 16, instruction.vnni_factor).transpose(0, 2, 1).reshape(-1, 16)
        with np.errstate(all="ignore"):
            total += a.astype(total.dtype) @ b.astype(total.dtype)
    else:
        memory = (ctypes.c_uint8 * (15 * third + 64)).from_address(second)
        tile = np.ndarray((16, 64), np.uint8, memory, strides=(third, 1))
        if "store" in name:
            tile[:] = held[first]
        else:
            held[first] = tile.copy()


def call_amx(f, name, arguments):
    f.declarations[f'@of.{name} = private constant [{len(name) + 1} x i8] c"{name}\\00"'] = None
    words = [
        f.convert("ptrtoint" if x.type.element == "ptr" else "zext", x, "i64") for x in arguments
    ]
    words += [Value(Type("i64"), "0")] * (3 - len(words))
    address = ctypes.cast(amx, ctypes.c_void_p).value
    f.do(f"call void inttoptr (i64 {address} to ptr)(ptr @of.{name}, {', '.join(map(str, words))})")


def vector_dot(f, instruction, kind, arguments):
    def widened(x, dtype):
        if not dtype.is_float:
            return f.convert("sext" if dtype.min else "zext", x, "i32")
        bits = f.convert("zext", f.convert("bitcast", x, "i16"), "i32")
        return f.convert("bitcast", f.let(bits.type, f"shl {bits}, splat (i32 16)"), "float")

    *terms, a, b = arguments
    a, b, prefix = (
        widened(a, instruction.a),
        widened(b, instruction.b),
        "f" * instruction.a.is_float,
    )
    products = f.let(a.type, f"{prefix}mul {a}, {b.name}")
    for part in range(count := a.type.lanes // kind.lanes):
        summed = f.shuffle(products, products, range(part, a.type.lanes, count))
        terms.append(f.convert("trunc", summed, kind.element))
    total = terms.pop()
    for term in terms:
        total = f.let(kind, f"{prefix}add {total}, {term.name}")
    return total


class Machine:
    """Runs contractions as a processor would, with tiny caches, and notes the instructions used."""

    def __init__(self, name, monkeypatch):
        self.device, self.used, self.choice = devices[name], set(), 0
        target = TARGETS.get(name, HOST)
        target = dataclasses.replace(target, cache_bytes=1 << 16, local_bytes=1 << 21)
        real_call, real_propose = Function.call, loomgrad_cpu.propose

        def call(f, kind, intrinsic, *arguments):
            if instruction := BY_NAME.get(intrinsic):
                self.used.add(instruction.intrinsic)
            if name == "host" or not intrinsic.startswith(("llvm.x86", "llvm.aarch64")):
                return real_call(f, kind, intrinsic, *arguments)
            if kind is not None:
                return vector_dot(f, instruction, kind, arguments)
            if not intrinsic.endswith(("ldtilecfg", "tilerelease")):
                call_amx(f, intrinsic, arguments)
            return None

        def propose(kernel, host):
            if not isinstance(kernel, Contraction):
                return real_propose(kernel, host)
            proposals = propose_gemm(kernel, target)
            return list(itertools.islice(proposals, self.choice + 1))[-1:]

        monkeypatch.setattr(Function, "call", call)
        monkeypatch.setattr(loomgrad_cpu, "propose", propose)

    def check(self, kinds, ours, theirs, *shapes):
        """`ours` is also given the sums' dtype. Integers take their extremes often."""
        random, tensors = np.random.default_rng(0), []
        for dtype, shape in zip(kinds, shapes, strict=True):
            values = random.standard_normal(shape)
            if not dtype.is_float:
                values = np.clip(values * dtype.max, dtype.min, dtype.max)
            tensors.append(Tensor(values.astype(dtype.numpy), self.device))
        exact = [torch.tensor(each.numpy().astype(np.float64)) for each in tensors]
        wanted = theirs(*exact).numpy()
        if kinds[0].is_float:
            found = ours(*tensors, dtypes.float32).numpy()
            assert np.abs(found - wanted).max() <= 1e-6 * np.abs(wanted).max()
        else:
            found = ours(*tensors, dtypes.int32).numpy()
            np.testing.assert_array_equal(found, wanted.astype(np.int64).astype(np.int32))


def product(a, b, dtype):
    return a.cast(dtype) @ b.cast(dtype)


def product_for(instruction):
    """Ours and theirs. An instruction whose sums have 16 bits takes only a `b` of 7."""

    def ours(a, b, dtype):
        return product(a, b.maximum(-64).minimum(64), dtype)

    narrow = ours, lambda a, b: a @ b.clamp(-64, 64)
    return narrow if instruction.widened_by else (product, torch.matmul)


def intrinsics_of(instruction):
    return {instruction.intrinsic, instruction.widened_by} - {""}


def name_of(instruction):
    return f"{instruction.intrinsic}-{instruction.a.name}"


def processor_with(instruction):
    """The oldest, which has nothing better."""
    return next(name for name in reversed(TARGETS) if instruction in instructions_of(TARGETS[name]))


@pytest.mark.parametrize("instruction", INSTRUCTIONS, ids=name_of)
def test_each_instruction_is_chosen_and_compiles_for_its_processor(instruction, monkeypatch):
    name = processor_with(instruction)
    with collect_events() as events, monkeypatch.context() as patch:
        machine = Machine(name, patch)
        machine.check(
            (instruction.a, instruction.b), *product_for(instruction), (37, 131), (131, 45)
        )
    assert machine.used == intrinsics_of(instruction)
    [kernel] = [event.kernel for event in events if isinstance(event, Built)]
    draft = next(propose_gemm(kernel, TARGETS[name])).functions[0]
    text = LLVMRenderer(PROCESSORS[name]).render(lower(draft, TARGETS[name]))
    mnemonic = r"\t(tdpb|vdpbf16ps|vpdp|v?pmaddwd|[su]dot)"
    assert re.search(mnemonic, LLVMCompiler(PROCESSORS[name]).assembly(text))


@pytest.mark.parametrize("instruction", instructions_of(HOST), ids=name_of)
def test_the_hosts_instructions_do_what_their_models_do(instruction, monkeypatch):
    monkeypatch.setattr("loomgrad_cpu.dot_instructions.INSTRUCTIONS", [instruction])
    machine, depth = Machine("host", monkeypatch), 131 + INSTRUCTIONS.index(instruction)
    machine.check(
        (instruction.a, instruction.b), *product_for(instruction), (37, depth), (depth, 45)
    )
    assert machine.used == intrinsics_of(instruction)


@pytest.fixture(
    params=[("host", "int8"), ("sapphirerapids", "bfloat16"), ("alderlake", "int8")], ids=str
)
def check(request, monkeypatch):
    name, dtype = request.param
    machine = Machine(name, monkeypatch)

    def run(ours, theirs, *shapes, choice=0):
        machine.choice = choice
        machine.used.clear()
        machine.check([getattr(dtypes, dtype)] * 2, ours, theirs, *shapes)
        assert machine.used or not instructions_of(TARGETS.get(name, HOST))

    return run


def test_layouts_and_blocks(check):
    shapes = (2, 45, 3403), (2, 70, 3403)
    check(lambda a, b, t: a.dot(b.transpose(1, 2), t), lambda a, b: a @ b.mT, *shapes)
    check(lambda a, b, t: a.T.dot(b, t), lambda a, b: a.T @ b, (1701, 75), (1701, 99), choice=1)
    check(lambda a, b, t: a.T.dot(b, t), lambda a, b: a.T @ b, (4201, 29), (4201, 50))


def test_the_last_word_is_filled_with_zeros_after_the_operands_arithmetic(check):
    def ours(a, b, dtype):
        return (a < 0).where(a, 3).dot((b < 0).where(b, 5), dtype)

    check(ours, lambda a, b: a.where(a < 0, 3) @ b.where(b < 0, 5), (33, 41), (41, 35))


@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (22, 1)])
def test_convolutions(check, channels, stride):
    check(
        lambda x, w, dtype: x.conv2d(w, stride=stride, padding=1, dtype=dtype),
        lambda x, w: functional.conv2d(x, w, stride=stride, padding=1),
        (2, channels, 9, 19),
        (20, channels, 3, 3),
    )


def test_a_symbolic_depth(check):
    def ours(a, b, dtype):  # the second call finds what the first left in the packed blocks
        depths = [Variable("k", 0, 150).bind(size) for size in (149, 37, 0)]
        return sum(a[:, :k].dot(b[:k], dtype).realize() for k in depths)

    check(ours, lambda a, b: sum(a[:, :k] @ b[:k] for k in (149, 37)), (40, 150), (150, 33))


def test_integers_go_by_their_bounds(monkeypatch):
    machine, shapes = Machine("haswell", monkeypatch), [(20, 50), (50, 30)]

    def check(zero):
        def ours(a, b, dtype):
            return (a.cast(dtype) - zero) @ b.cast(dtype)

        machine.check([dtypes.uint8] * 2, ours, lambda a, b: (a - zero) @ b, *shapes)

    check(32769)
    assert not machine.used
    check(32768)
    assert machine.used


@pytest.mark.parametrize(
    ("platform", "answer", "used"), [("linux", 0, True), ("linux", -1, False), ("win32", 0, False)]
)
def test_amx_needs_the_systems_permission(monkeypatch, platform, answer, used):
    features = llvm.FeatureMap({"amx-tile": True, "amx-int8": True})
    with monkeypatch.context() as patch:
        patch.delenv("LOOM_CPU_SIMD", raising=False)
        patch.setattr(llvm, "get_host_cpu_features", lambda: features)
        patch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(syscall=lambda *_: answer))
        patch.setattr("sys.platform", platform)
        assert host_processor.__wrapped__().has("amx-int8") is used


def test_tc_0_turns_the_instructions_off(monkeypatch):
    machine = Machine("sapphirerapids", monkeypatch)
    with Context(TC=0):
        machine.check([dtypes.bfloat16] * 2, product, torch.matmul, (33, 40), (40, 33))
    assert not machine.used
