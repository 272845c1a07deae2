"""What an adapter does not say about itself, found by running small shaders on it."""

from __future__ import annotations

from typing import Any

from loomgrad_webgpu.driver import STORAGE, Context, Dispatch
from loomgrad_webgpu.target import WebGPUTarget, target_for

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


def target_of(context: Context) -> WebGPUTarget:
    with context:
        return target_for(
            context.info["adapter_type"],
            context.device.limits,
            on_metal=context.info["backend_type"] == "Metal",
            int64="shader-int64" in context.device.features,
            subgroup_size=_subgroup_size(context),
            max_iterations=_max_iterations(context),
        )


def _run(context: Context, text: str, words: int) -> list[int]:
    pipeline, layout = context.pipeline(text, ["storage"])
    buffer = context.device.create_buffer(size=4 * words, usage=STORAGE)
    context.submit([Dispatch(pipeline, context.bind(layout, buffer))])
    return list(context.queue.read_buffer(buffer).cast("I"))


def _max_iterations(context: Context) -> int | None:
    """Older releases of Mesa's software driver silently end a thread's loops after a while."""
    if context.info["adapter_type"] != "CPU":
        return None
    (done,) = _run(context, _COUNT_ITERATIONS, 1)
    return None if done == _ROUNDS else done - _DRIVERS_OWN_ITERATIONS


def _has_fixed_width(info: dict[str, Any]) -> bool:
    if info["backend_type"] == "Metal":  # where wgpu gives every vendor as 0
        return bool(info["device"].startswith("Apple "))
    return info["vendor_id"] in _FIXED_WIDTH_VENDORS


def _subgroup_size(context: Context) -> int:
    """WebGPU promises neither a width nor that a subgroup's threads are neighbours."""
    if "subgroup" in context.device.features and _has_fixed_width(context.info):
        return min(32, *_run(context, _SUBGROUP_SIZES, _THREADS))
    return 1
