"""What an adapter does not say about itself, found by running small shaders on it."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loomgrad.backend import CompileError
from loomgrad_webgpu.driver import STORAGE, Context
from loomgrad_webgpu.native import Dispatch
from loomgrad_webgpu.target import WebGPUTarget, target_for

Words: TypeAlias = NDArray[np.uint32]

_WORDS = "@group(0) @binding(0) var<storage, read_write> words: array<u32>;"

# The first word is zero, which the compiler cannot know.
_ROUNDS = 1 << 18
_COUNT_ITERATIONS = f"""{_WORDS}
@compute @workgroup_size(1) fn main() {{
  let rounds = words[0] + {_ROUNDS}u;
  for (var done = 1u; done <= rounds; done++) {{ words[0] = done; }}
}}"""
_DRIVERS_OWN_ITERATIONS = 4096  # it may clear workgroup memory in a loop

_THREADS = 128
_SUBGROUP_SIZES = f"""{_WORDS}
@compute @workgroup_size({_THREADS})
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) size: u32) {{
  var in_order = true;
  for (var bit = 1u; bit < size; bit *= 2u) {{
    in_order &= subgroupShuffleXor(thread, bit) == (thread ^ bit);
  }}
  words[thread] = select(1u, size, in_order);
}}"""
# Others, Intel among them, choose a width for each shader. AMD's is 32 or 64.
_FIXED_WIDTH_VENDORS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x106B: "Apple", 0x10005: "Mesa"}

# A thread widens one word and narrows the next three.
_CONVERT_HALVES = f"""{_WORDS}
@compute @workgroup_size({_THREADS}) fn main(@builtin(global_invocation_id) thread: vec3<u32>) {{
  let first = thread.x * 4u;
  words[first] = bitcast<u32>(unpack2x16float(words[first]).x);
  for (var at = first + 1u; at < first + 4u; at++) {{
    words[at] = pack2x16float(vec2(bitcast<f32>(words[at]), 0.0));
  }}
}}"""
_EXTREMES = (  # the bits of floats
    (0x477FEFFF, 0x477FF000, 0x477FF001),  # 65520, the least that overflows, and its neighbours
    (0x47800000, 0x7F7FFFFF, 0x7F800000),  # 2^16, the largest float32, and infinity
    (0x7F800001, 0x7FC00000, 0x7FFFFFFF),  # NaNs
    (0x00000000, 0x00000001, 0x00800000),  # zero, and the least subnormal and normal float32
)


def target_of(context: Context) -> WebGPUTarget:
    with context:
        unpacks_halves, packs_halves = _exact_conversions(context)
        return target_for(
            context.info["adapter_type"],
            context.device.limits,
            api=context.info["backend_type"],
            int64="shader-int64" in context.device.features,
            unpacks_halves=unpacks_halves,
            packs_halves=packs_halves,
            subgroup_size=_subgroup_size(context),
            max_iterations=_max_iterations(context),
        )


def _run(context: Context, text: str, words: Words, groups: int = 1) -> Words:
    """What the shader makes of `words`."""
    pipeline, layout = context.pipeline(text, ["storage"])
    buffer = context.device.create_buffer_with_data(data=words, usage=STORAGE)
    context.submit([Dispatch(pipeline, context.bind(layout, buffer), (groups, 1))])
    found = np.frombuffer(context.queue.read_buffer(buffer), np.uint32).reshape(words.shape)
    buffer.destroy()
    return found


def _exact_conversions(context: Context) -> tuple[bool, bool]:
    """Whether every float16 widens exactly, and whether floats at and beside each tie narrow."""
    codes = np.arange(1 << 16, dtype=np.uint32)
    with np.errstate(all="ignore"):
        values = codes.astype(np.uint16).view(np.float16).astype(np.float32)
        ties = (values + np.roll(values, -1)) / 2
        words = np.stack([codes, *(ties.view(np.uint32) + by - 1 for by in range(3))], axis=1)
        # The codes from the largest on have no ties, so their places go to the extremes.
        for first, sign in ((0x7BFF, 0), (0xFBFF, 1 << 31)):
            words[first : first + len(_EXTREMES), 1:] = np.array(_EXTREMES, np.uint32) | sign
        narrowed = words[:, 1:].view(np.float32).astype(np.float16)
    try:
        found = _run(context, _CONVERT_HALVES, words, len(words) // _THREADS)
    except CompileError:  # the adapter has no such instructions
        return False, False
    return (
        _are_same(found[:, 0].view(np.float32), values),
        _are_same(found[:, 1:].astype(np.uint16).view(np.float16), narrowed),
    )


def _are_same(found: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Bit for bit, except that any NaN may stand for another."""
    bits = f"u{expected.itemsize}"
    differs = found.view(bits) != expected.view(bits)
    return bool(np.isnan(found[differs]).all() and np.isnan(expected[differs]).all())


def _max_iterations(context: Context) -> int | None:
    """Older releases of Mesa's software driver silently end a thread's loops after a while."""
    if context.info["adapter_type"] != "CPU":
        return None
    (done,) = _run(context, _COUNT_ITERATIONS, np.zeros(1, np.uint32)).tolist()
    return None if done == _ROUNDS else done - _DRIVERS_OWN_ITERATIONS


def _has_fixed_width(info: dict[str, Any]) -> bool:
    if info["backend_type"] == "Metal":  # where wgpu gives every vendor as 0
        return bool(info["device"].startswith("Apple "))
    return info["vendor_id"] in _FIXED_WIDTH_VENDORS


def _subgroup_size(context: Context) -> int:
    """WebGPU promises neither a width nor that a subgroup's threads are neighbours."""
    if "subgroup" in context.device.features and _has_fixed_width(context.info):
        return min(32, int(_run(context, _SUBGROUP_SIZES, np.zeros(_THREADS, np.uint32)).min()))
    return 1
