"""Finds by trial what a device does not tell: its subgroups, and its images of sub-buffers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl as cl

from loomgrad.backend import Builder, CompileError, DeviceError, Ops, dtypes, lower, scratch
from loomgrad_opencl.allocator import OpenCLAllocator
from loomgrad_opencl.queue import Queue
from loomgrad_opencl.renderer import OpenCLRenderer
from loomgrad_opencl.runtime import OpenCLRuntime
from loomgrad_opencl.shuffles import SHUFFLES
from loomgrad_opencl.target import OpenCLTarget, shuffles_of, target_for


def target_of(queue: Queue) -> OpenCLTarget:
    target = target_for(queue.device)
    for candidate in targets_with_subgroups(queue.device):
        if (size := _subgroup_size(queue, candidate)) > 1:
            queries = 1 if size >= 16 else 2
            target = replace(candidate, subgroup_size=size, attention_queries=queries)
            break
    if target.divisible_memory and target.image_dtypes:
        return replace(target, divisible_memory=_has_images_of_parts(queue))
    return target


def _has_images_of_parts(queue: Queue) -> bool:
    """OpenCL allows an image of a sub-buffer, but PoCL refuses to make one."""
    allocator, words = OpenCLAllocator(queue), np.arange(512, dtype=np.uint32)
    whole, is_right = allocator.allocate(words.nbytes), False
    allocator.copy_in(whole, words.data.cast("B"))
    with suppress(DeviceError), queue:
        image, first = whole.part(1024, 1024).image(queue, 4), ((0,), (1,), (4,), words.dtype)
        texel, *_ = cl.enqueue_map_image(queue.commands, image, cl.map_flags.READ, *first)
        is_right = np.array_equal(texel, words[256:260])
        texel.base.release().wait()
    allocator.free(whole)
    return is_right


def targets_with_subgroups(device: Any) -> Iterator[OpenCLTarget]:
    """One for each of its shuffles, with the widest subgroups that it may have."""
    plain = target_for(device)
    for name in shuffles_of(device):
        size = min(SHUFFLES[name].most_threads, 1 << plain.max_threads.bit_length() - 1)
        yield replace(plain, shuffle=name, subgroup_size=size)


def _subgroup_size(queue: Queue, target: OpenCLTarget) -> int:
    """The first mask with which a thread does not get its partner's number."""
    size = target.subgroup_size
    threads = 2 * size if 2 * size <= target.max_threads else size
    masks = [1 << bit for bit in range(size.bit_length() - 1)]
    output, b = scratch(dtypes.int32, len(masks) * threads), Builder("probe", 1, threads)
    for row, mask in enumerate(masks):
        partner = b.effect(Ops.SUBGROUP_XOR, dtypes.int32, b.thread.cast(dtypes.int32), arg=mask)
        b.write(output, row * threads + b.thread, partner)
    program = lower(b.finish(), target)
    allocator, runtime = OpenCLAllocator(queue), OpenCLRuntime(queue)
    try:
        binary = queue.compile(OpenCLRenderer(target).render(program))
        function = runtime.load(binary, program.signature)
    except CompileError:
        return 1
    partners = np.empty((len(masks), threads), np.int32)
    handle = allocator.allocate(partners.nbytes)
    runtime.launch(function, [handle], [])
    allocator.copy_out(partners.data.cast("B"), handle)
    allocator.free(handle)
    rows = zip(masks, partners, strict=True)
    return next((mask for mask, row in rows if (row != np.arange(threads) ^ mask).any()), size)
