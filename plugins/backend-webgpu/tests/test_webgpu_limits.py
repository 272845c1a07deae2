"""The renderer at the limits of an adapter, with no adapter."""

import re
from unittest import mock

import numpy as np
import pytest

from loomgrad.backend import Builder, DeviceError, Ops, UOp, dtypes, lanes, lower, scratch
from loomgrad_webgpu.loop_limit import ceilings_in, check_ceilings
from loomgrad_webgpu.renderer import WGSLRenderer, grid_of
from loomgrad_webgpu.target import target_for

LEAST_LIMITS = {  # what WebGPU promises of every adapter
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16384,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-buffer-size": 256 << 20,
}
OUTPUT = scratch(dtypes.int32, 1024)


def render(builder, **options):
    target = target_for("IntegratedGPU", LEAST_LIMITS, **options)
    return WGSLRenderer(target).render(lower(builder.finish(), target))


def test_the_target_keeps_to_the_limits():
    target = target_for("IntegratedGPU", LEAST_LIMITS)
    assert (target.max_buffers, target.max_buffer_bytes) == (8, 128 << 20)
    assert (target.max_threads, target.local_bytes, target.subgroup_size) == (256, 16384, 1)
    assert target.supports(dtypes.int64) and not target.supports(dtypes.float64)
    roomy = LEAST_LIMITS | {"max-storage-buffer-binding-size": 2**32, "max-buffer-size": 2**40}
    assert target_for("DiscreteGPU", roomy).max_buffer_bytes <= dtypes.int32.max


@pytest.mark.parametrize("groups", [1, 65535, 65536, 70001, 2**31, 65535**2])
def test_a_grid_holds_every_group(groups):
    columns, rows = grid_of(groups)
    assert max(columns, rows) <= 65535 and groups <= columns * rows < groups + rows


def test_too_many_buffers_are_refused():
    b = Builder("wide")
    b.write(OUTPUT, 0, sum(b.read(scratch(dtypes.int32, 1, n), 0) for n in range(1, 9)))
    with pytest.raises(DeviceError, match=r"needs 9 buffers.*limit of 8"):
        render(b)


def test_too_much_workgroup_memory_is_refused():
    b = Builder("roomy")
    b.write(OUTPUT, 0, b.read(b.local(dtypes.int32, 8192), 0))
    with pytest.raises(DeviceError, match=r"32,768 bytes of workgroup memory.*16,384"):
        render(b)


def test_indices_past_int32_need_64_bit_integers():
    b = Builder("far", 1024)
    b.write(OUTPUT, b.group, (b.group * 2**30 // 3001).cast(dtypes.int32))
    assert "i64" in render(b, int64=True)
    with pytest.raises(DeviceError, match="indices past 2,147,483,647"):
        render(b)


def test_all_of_a_threads_loops_count_towards_the_drivers_limit():
    def looping(times):
        b = Builder("looping")
        for _ in range(times):
            with b.loop(200) as i, b.loop(200) as j:
                b.write(OUTPUT, i, j.cast(dtypes.int32))
        return b

    assert "for" in render(looping(1), max_iterations=65535)
    assert "for" in render(looping(2))
    with pytest.raises(DeviceError, match=r"may loop 80,802 times.*newer Mesa"):
        render(looping(2), max_iterations=65535)


def test_a_symbolic_size_is_held_to_that_limit_by_its_value():
    def looping(hint):
        size, b = UOp.variable("n", 2, 4096), Builder("looping")
        with b.loop(size.replace(arg=size.arg._replace(hint=hint))) as i, b.loop(99) as j:
            b.write(OUTPUT, j, i.cast(dtypes.int32))
        return b

    ceilings = ceilings_in(render(looping(256), max_iterations=65535))
    assert 256 <= ceilings[0] <= 65535 // 101
    check_ceilings("looping", ceilings, [ceilings[0]])
    with pytest.raises(DeviceError, match=r"size of 700.*newer Mesa"):
        check_ceilings("looping", ceilings, [700])
    for hint in (1024, None):
        with pytest.raises(DeviceError, match="may loop"):
            render(looping(hint), max_iterations=65535)


@pytest.mark.parametrize(("width", "shares_words"), [(1, True), (2, True), (4, False), (8, False)])
def test_only_threads_that_share_a_word_use_atomics(width, shares_words):
    b = Builder("bytes", 1, 64)
    b.write(
        scratch(dtypes.uint8, 512), b.thread * width + lanes(width), b.thread.cast(dtypes.uint8)
    )
    assert ("atomic" in render(b)) == shares_words


@pytest.mark.parametrize(
    ("dtype", "width", "end", "cell"),
    [
        (dtypes.float32, 4, 1001, "vec4<f32>"),
        (dtypes.float32, 2, 1001, "vec2<f32>"),
        (dtypes.float32, 4, 999, "f32"),
        (dtypes.float16, 8, 1001, "vec4<u32>"),
        (dtypes.bfloat16, 4, 1001, "vec2<u32>"),
        (dtypes.float16, 8, 999, "atomic<u32>"),
        (dtypes.int8, 16, 1001, "vec4<u32>"),
    ],
)
def test_a_vector_is_stored_whole_unless_it_may_have_anothers_elements(dtype, width, end, cell):
    b = Builder("vectors", 2, 256)
    place = (b.group * 256 + b.thread) * width + lanes(width)
    b.write(scratch(dtype, 1001), place, b.thread.cast(dtype), place < end)
    assert f"array<{cell}>" in render(b)


@pytest.mark.parametrize(("api", "cell"), [("Vulkan", "vec4<i32>"), ("Metal", "i32")])
def test_only_vulkan_stores_part_of_a_vector(api, cell):
    b = Builder("parts", 1, 64)
    b.write(tile := b.local(dtypes.int32, 64), b.thread, b.thread.cast(dtypes.int32))
    b.barrier()
    b.write(OUTPUT, b.thread * 4 + lanes(4), b.read(tile, b.thread % 16 * 4 + lanes(4)))
    assert re.search(rf"var<workgroup> \w+: array<{cell},", render(b, api=api))


@pytest.mark.parametrize(("unpacks", "packs"), [(False, True), (True, False), (True, True)])
def test_float16_uses_only_the_instructions_that_are_exact(unpacks, packs):
    b, halves = Builder("halves", 64), scratch(dtypes.float16, 64)
    b.write(halves, b.group, b.read(halves, b.group) * 3)
    text = render(b, unpacks_halves=unpacks, packs_halves=packs)
    assert ("unpack2x16float" in text, " pack2x16float" in text) == (unpacks, unpacks and packs)


def test_a_kernels_name_stays_a_comment():
    b = Builder("two\nlines\u2028*/")
    b.write(OUTPUT, 0, OUTPUT.const_like(1))
    assert render(b).splitlines()[0] == "// two_lines___"


def test_the_compiler_never_sees_what_feeds_a_remainder():
    b = Builder("remainders", 1024)
    value = b.read(OUTPUT, b.group)
    index = (b.group * 100_003 // 65536 % 7).cast(dtypes.int32)
    b.write(OUTPUT, b.group, (value >> 16).alu(Ops.MOD, value.const_like(6)) + index)
    dividends = re.findall(r"(\S+) [%/] ", render(b))
    assert len(dividends) == 2 and all("(arguments.zeros.x))" in each for each in dividends)


@pytest.mark.parametrize(
    ("api", "vendor", "name", "buffers", "subgroup_size"),
    [
        ("Metal", 0, "Apple M2 Pro", 29, 32),
        ("Metal", 0, "Intel(R) UHD Graphics 630", 29, 1),
        ("Vulkan", 0x10DE, "NVIDIA T4", 31, 32),
        ("Vulkan", 0x8086, "Intel(R) Arc(TM) A770", 31, 1),
    ],
)
def test_the_target_of_a_mocked_adapter(monkeypatch, api, vendor, name, buffers, subgroup_size):
    from loomgrad_webgpu import probes

    context = mock.MagicMock()
    context.info = {"backend_type": api, "vendor_id": vendor, "device": name, "adapter_type": ""}
    context.device.limits = LEAST_LIMITS | {"max-storage-buffers-per-shader-stage": 31}
    context.device.features = {"subgroup"}
    monkeypatch.setattr(probes, "_run", lambda _, text, words, groups=1: np.full_like(words, 32))
    target = probes.target_of(context)
    assert (target.max_buffers, target.subgroup_size) == (buffers, subgroup_size)
