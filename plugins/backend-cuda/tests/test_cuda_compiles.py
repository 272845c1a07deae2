"""Real NVRTC, which needs no GPU, on kernels built for each architecture."""

import dataclasses
import functools
import re
import runpy
from pathlib import Path

import pytest
from cuda.bindings import nvrtc

from loomgrad import Device, Tensor, Variable, dtypes
from loomgrad.backend import CompileError, DeviceError
from loomgrad.helpers import Context
from loomgrad.kernels.pipeline import candidates
from loomgrad.plugin import host
from loomgrad.runtime import kernel_cache
from loomgrad.runtime.plain_data import Encoder, decode
from loomgrad_cuda.compiler import NVRTCCompiler
from loomgrad_cuda.hopper.extras import formulas_for
from loomgrad_cuda.renderer import CUDARenderer
from loomgrad_cuda.target import as_older, target_for

TARGETS = {
    target.arch: target
    for target in (
        target_for((7, 5), 40, 64 << 10),
        target_for((8, 0), 108, 163 << 10),
        target_for((9, 0), 132, 227 << 10),
        target_for((10, 0), 148, 227 << 10),
    )
}


def empty(*shape, dtype=dtypes.float32):
    return Tensor.empty(*shape, dtype=dtype, device="NULL").realize()


@pytest.fixture
def sources_of(monkeypatch):
    """The CUDA functions for the kernels that some work on the NULL device runs."""

    def sources(arch, work):
        kernels = {}

        def load_kernels(wanted):
            wanted = list(wanted)
            kernels.update(wanted)
            return kernel_cache.load_kernels(wanted)

        monkeypatch.setattr("loomgrad.runtime.executable.load_kernels", load_kernels)
        # A setting that is new each time keeps the schedule out of the caches.
        key = object()
        monkeypatch.setattr("loomgrad.tensor.storage.executables._options", lambda: (key, False))
        fusing = dataclasses.replace(Device["NULL"].target, attention_width=256)
        monkeypatch.setattr(Device["NULL"], "target", fusing)
        work()
        hooks, target = host.backend("CUDA").hook, TARGETS[arch]
        assert kernels
        built = [next(candidates(each, "CUDA", target, hooks, CUDARenderer())) for each in kernels]
        found = [source for each in built for source in each.sources]
        assert decode(Encoder().text(found).encode()) == found  # so they are kept on disk
        return found

    return sources


def _functions(x):
    return (x.exp() + x.log() * x.sin() - x.tanh() / x.sigmoid()).maximum(x.sqrt() ** x.erf())


SAMPLES = {
    "functions": lambda: _functions(empty(4096)),
    "float64 functions": lambda: _functions(empty(100, dtype=dtypes.float64)),
    "narrow floats": lambda: (empty(1 << 20, dtype=dtypes.half).cast(dtypes.bfloat16) * 3).cast(
        dtypes.fp8e4m3
    ),
    "integers": lambda: (empty(999, dtype=dtypes.int8) // empty(999, dtype=dtypes.int64)) > 2,
    "transpose": lambda: empty(300, 500, dtype=dtypes.half).T.contiguous(),
    "softmax": lambda: empty(512, 1024, dtype=dtypes.bfloat16).softmax(),
    "column sum": lambda: empty(4096, 512).sum(0),
    "scan": lambda: empty(5000, dtype=dtypes.int32).cumsum(0),
    "float32 product": lambda: empty(200, 100) @ empty(100, 300),
    "awkward strides": lambda: empty(99, 77, dtype=dtypes.half) @ empty(77, 55, dtype=dtypes.half),
    "linear and gelu": lambda: (
        empty(512, 256, dtype=dtypes.bfloat16) @ empty(384, 256, dtype=dtypes.bfloat16).T
        + empty(384, dtype=dtypes.bfloat16)
    ).gelu(),
}


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_kernels_compile(sources_of, sample, arch):
    for source in sources_of(arch, SAMPLES[sample]().realize):
        assert source.signature.local_bytes <= TARGETS[arch].local_bytes
        assert NVRTCCompiler(arch).compile(source.text).startswith(b"\x7fELF")


def test_tf32_compiles_when_allowed(sources_of):
    with Context(ALLOW_TF32=1):
        (source,) = sources_of("sm_80", (empty(512, 64) @ empty(64, 512)).realize)
    assert "mma_m16n8k8_tf32" in source.text
    assert NVRTCCompiler("sm_80").compile(source.text)


def test_hopper_takes_every_product(check_hopper, product):
    check_hopper(*product)


def test_hopper_takes_every_attention(check_hopper, attention):
    check_hopper(*attention)


@pytest.fixture
def check_hopper(sources_of, pipelined):
    return functools.partial(_check_hopper, sources_of)


@pytest.fixture
def pipelined(monkeypatch):
    """Fails if the compiler says that it could not keep several wgmmas in flight."""
    destroy = nvrtc.nvrtcDestroyProgram

    def read_log(program):
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        destroy(program)
        assert not re.findall(r".*\(C75\d\d\).*", log.decode())

    monkeypatch.setattr(nvrtc, "nvrtcDestroyProgram", read_log)


def _check_hopper(sources_of, shapes, compute):
    operands = [empty(*shape, dtype=dtypes.bfloat16) for shape in shapes]
    sources = sources_of("sm_90a", lambda: compute(*operands))
    products = [each for each in sources if re.match("contraction|attention", each.signature.name)]
    assert products and all(re.search(r"(wgmma|pack\d)$", each.signature.name) for each in products)
    for source in products:
        assert source.signature.local_bytes <= TARGETS["sm_90a"].local_bytes
        for view in source.signature.extra.maps if source.signature.extra else ():
            strides = zip(view.sizes, (2, *view.strides), strict=True)
            assert (
                view.start + sum((n - 1) * step for n, step in strides) < 2 * view.buffer.arg.size
            )
            assert all(nbytes % 16 == 0 for nbytes in (view.start, *view.strides))
    for text in {products[0].text, products[-1].text}:  # those between are much like them
        assert NVRTCCompiler("sm_90a").compile(text)


@pytest.mark.parametrize(
    ("settings", "view"),
    [
        ({"TC": 0}, lambda x: x[:, :64]),
        ({}, lambda x: x[:, 1:65]),
        ({}, lambda x: x[:, ::2]),
        ({}, lambda x: x[:, :64].flip(0)),
    ],
    ids=["TC=0", "odd start", "no contiguous axis", "backwards"],
)
def test_hopper_leaves_other_products_to_the_core(sources_of, settings, view):
    a, b = empty(256, 128, dtype=dtypes.half), empty(64, 256, dtype=dtypes.half)
    with Context(**settings):
        sources = sources_of("sm_90a", (view(a) @ b).realize)
    assert not any("wgmma" in source.text for source in sources)


def test_a_failed_compile_gives_the_compilers_words():
    with pytest.raises(CompileError, match=r'sm_80.*"missing" is undefined'):
        NVRTCCompiler("sm_80").compile("__global__ void f() { missing(); }")
    with pytest.raises(CompileError, match="gpu-architecture"):
        NVRTCCompiler("sm_35").compile("")


@pytest.mark.parametrize(
    ("m", "k", "n", "choice"),
    [
        (4096, 4096, 4096, "TILE_N = 256, .* CLUSTER = 1"),
        (1024, 1024, 1024, "TILE_N = 64, .* CLUSTER = 1"),
        (1400, 128, 1408, "TILE_N = 128, .* CLUSTER = 1"),
        (1400, 128, 2112, "TILE_N = 192, .* CLUSTER = 1"),
        (2810, 328, 3064, "CLUSTER = 2"),
        (4096, 1024, 4096, "OVERLAPS_EPILOGUE = 1"),
        (65536, 1024, 136, "m64n144k16"),
        (512, 16384, 512, "split_k = [2-9]"),
    ],
)
def test_hopper_tiles_follow_the_size_and_the_alignment(sources_of, m, k, n, choice):
    product = empty(m, k, dtype=dtypes.half) @ empty(k, n, dtype=dtypes.half)
    source, *_ = sources_of("sm_90a", product.realize)
    assert re.search(choice, source.text)


def ragged(*shape):
    """A tensor whose second axis is symbolic, and whose size there is both its hint and value."""
    batch, hint, *rest = shape
    variable = Variable("n", 2, 16 * hint)
    n = variable.replace(arg=variable.arg._replace(hint=hint)).bind(hint)
    return empty(batch, 16 * hint, *rest, dtype=dtypes.bfloat16)[:, :n].contiguous().realize()


@pytest.mark.usefixtures("pipelined")
def test_a_symbolic_layer_and_its_gradients_compile_with_32_bit_indices(sources_of):
    x, g = ragged(16, 256, 768), ragged(16, 256, 768)
    w = empty(768, 768, dtype=dtypes.bfloat16)
    heads = (x @ w).reshape(16, -1, 12, 64).transpose(1, 2)
    attended = heads.scaled_dot_product_attention(heads, heads, is_causal=True)
    y = attended.transpose(1, 2).reshape(16, -1, 768)
    sources = sources_of("sm_90a", lambda: Tensor.realize(y, *y.gradient(x, w, gradient=g)))
    products = [each for each in sources if re.match("contraction|attention", each.signature.name)]
    assert [each.signature.name.endswith("wgmma") for each in products] == [True] * 7
    assert not any("long long t" in each.text for each in sources)
    for source in products:
        assert NVRTCCompiler("sm_90a").compile(source.text)


def test_a_launch_fits_its_tiles_to_its_sizes(sources_of):
    product = ragged(8, 256, 768) @ empty(768, 768, dtype=dtypes.bfloat16)
    (source,) = sources_of("sm_90a", product.realize)
    signature, boxes = source.signature, re.search(r"arguments\.size(\d) < boxes", source.text)
    widths = [64 * formulas_for(signature)([length])[int(boxes[1])] for length in (64, 300, 512)]
    assert widths == [64, 128, 192]
    assert [signature.groups_for([length]) for length in (2, 64, 4096)] == [12, 48, 132]


def test_an_older_architecture_keeps_the_gpus_own_machine_code():
    hopper = TARGETS["sm_90a"]
    assert as_older(hopper, (9, 0), "") is hopper
    ampere, turing = (as_older(hopper, (9, 0), each) for each in ("SM_86 ", "sm_75"))
    assert (ampere.arch, ampere.local_bytes, ampere.cores) == ("sm_90", 99 << 10, 132)
    assert ampere.matrix_units and not turing.matrix_units
    for bad in "sm_89", "80":
        with pytest.raises(DeviceError, match=f"LOOM_CUDA_ARCH={bad} is not valid"):
            as_older(TARGETS["sm_80"], (8, 0), bad)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16])
def test_tile_kernels_keep_their_tiles_in_registers(sources_of, dtype):
    examples = runpy.run_path(Path(__file__).parents[3] / "examples" / "tile_kernels.py")

    def work():
        q, x = empty(2, 100, 32, dtype=dtype), empty(100, 100, dtype=dtype)
        examples["causal_attention"](q, q, q).realize(examples["linear_relu"](x, x, x[0]))

    for source in sources_of("sm_80", work):
        assembly = NVRTCCompiler("sm_80").assembly(source.text)
        assert ".local" not in assembly
        assert ("mma.sync" in assembly) == (dtype is dtypes.bfloat16)
