"""Kernels, run by QEMU. Nothing here is a result from a Hexagon."""

import re
from collections import Counter

import pytest

from loomgrad_conformance.runner import assert_conforms

# Each template, each kind of vector statement and each support routine, and what once failed.
SAMPLE = """
    runtime/ dtypes/arithmetic/float32 dtypes/*/int8 dtypes/*/uint16 dtypes/*/int64
    ops/unfold ops/cosh ops/sin ops/pow ops/round ops/floor fused/max-nan/ fused/pool/max-ragged
    fused/pool/avg-overlapping fused/conv/stem
    fused/matmul/*int fused/conv/block/int32 fused/conv/1x1-strided fused/attention/causal
    fused/scan/ fused/scatter/ fused/fft/prime sizes/transpose-back sizes/linear
    models/transformer/forward models/scanned/training
""".split()


def executed(trace):
    """QEMU's blocks of instructions, each with how often it ran."""
    listings = re.findall(r"^IN:.*\n((?:0x.*\n)+)", trace, re.MULTILINE)
    blocks = {int(each.partition(":")[0], 16): each for each in listings}
    runs = Counter(re.findall(r"^Trace .*\[\w+/(\w+)/", trace, re.MULTILINE))
    return [(blocks[int(address, 16)], count) for address, count in runs.most_common()]


def test_an_int8_product_runs_on_hvx_from_tiles_in_the_scratchpad(simulated, tmp_path):
    script = """
        a, b = (np.random.default_rng(n).integers(-128, 128, (96, n), np.int8) for n in (96, 64))
        with collect_events() as events:
            product = Tensor(a).dot(Tensor(b), dtype="int32").numpy()
        assert np.array_equal(product, a.astype(int) @ b)
        assert [each.template for each in events if isinstance(each, Built)] == ["simd GEMM"]

        device, scratchpad = Device.default, bytearray(Device.default.target.local_bytes)
        device.allocator.copy_out(memoryview(scratchpad), device.runtime.scratchpad)
        for tile in (a[-1], b, product[-1]):  # what the last program left there
            assert tile.astype(np.int32).tobytes() in scratchpad
    """
    trace = tmp_path / "trace"
    simulated(script, QEMU_LOG="in_asm,exec,nochain", QEMU_LOG_FILENAME=str(trace))
    blocks = executed(trace.read_text())

    def multiply_adds(block):
        return 32 * len(re.findall(r"V\d+\.w \+= vmpyi\(", block))

    assert sum(multiply_adds(block) * count for block, count in blocks) >= 96 * 96 * 64
    inner, _ = max(blocks, key=lambda pair: multiply_adds(pair[0]) * pair[1])
    assert inner.count("\n") + inner.count(";") <= multiply_adds(inner) / 12


def test_what_hexagon_or_llvm_would_get_wrong_unaided(simulated):
    simulated("""
        same = np.testing.assert_array_equal
        random = np.random.default_rng(0)

        words = np.arange(300, dtype=np.int32)  # an aligned access drops an address's low bits
        same((Tensor(words)[3:] + 1).numpy(), words[3:] + 1)

        a, b = np.float32([[np.nan, 1, 2], [1, np.nan, 3]])  # its maximum drops a NaN
        x, y = Tensor(a), Tensor(b)
        same((x > y).where(x, y).numpy(), np.where(a > b, a, b))
        same(x.minimum(y).numpy(), np.minimum(a, b))

        np.testing.assert_allclose((2**y).numpy(), 2**b, rtol=1e-6)  # there is no exp2f to call

        a, b = random.integers(1 << 15, 1 << 16, (2, 12, 12), np.uint16)  # too wide for vmpyi's .h
        same(Tensor(a).dot(Tensor(b), dtype="int32").numpy(), a.astype(np.int32) @ b)
    """)


@pytest.mark.extended
def test_integer_vectors_agree_with_numpy(simulated):
    simulated("""
        def results(a, b, where, maximum, cast):
            n = b & 7
            found = [a + b, a - b, a * b, a ^ b, a << n, a >> n, a // 7, a % 10, maximum(a, b)]
            found += [where(a < b, a, 3), where(a == b, 1, b), cast(cast(a, "bool"), a.dtype)]
            return found + [cast(cast(a, other) >> 1, a.dtype) for other in ("int8", "uint32")]

        for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32"):
            limits = np.iinfo(dtype)
            a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 203), dtype, True)
            a[3:7] = b[6:2:-1] = limits.min, limits.max, 0, 0
            x, y = Tensor(a)[1:], Tensor(b)[1:]
            found = results(x, y, Tensor.where, Tensor.maximum, Tensor.cast)
            Tensor.realize(*found)
            expected = results(a[1:], b[1:], np.where, np.maximum, np.ndarray.astype)
            np.testing.assert_array_equal([each.numpy() for each in found], expected, dtype)
    """)


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_a_sample_of_the_quick_suite_passes(qemu):
    report = assert_conforms("DSP", simulate=True, quick=True, patterns=SAMPLE)
    used = {template for outcome in report.outcomes for template in outcome.templates}
    kinds = "GEMM", "flash attention", "map", "row reduction", "column reduction", "scan"
    assert used >= {f"simd {kind}" for kind in kinds}
