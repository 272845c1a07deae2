"""`torch.loom`, which has for this device what `torch.cuda` has for a GPU."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from loomgrad import Device, GlobalCounters, Tensor, dtypes
from loomgrad.extend import random_state, set_random_state
from loomgrad_torch.storage import compute_pending

_initialized = True  # or checkpointing would not save the random state


def is_available() -> bool:
    return True


is_initialized = is_available


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(index: Any) -> None:
    """There is one device."""


@contextlib.contextmanager
def device(index: Any) -> Iterator[None]:
    yield


def get_device_name(index: Any = None) -> str:
    """The loomgrad device that it runs on."""
    return str(Device.DEFAULT)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(index: Any = None) -> None:
    """Computes every live tensor, and waits for that."""
    compute_pending()
    Device[Device.DEFAULT].synchronize()


def memory_allocated(index: Any = None) -> int:
    compute_pending()
    return int(GlobalCounters.mem_used)


def max_memory_allocated(index: Any = None) -> int:
    compute_pending()
    return GlobalCounters.mem_peak


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def memory_stats(index: Any = None) -> dict[str, int]:
    sizes = {"current": memory_allocated(), "peak": max_memory_allocated()}
    kinds = "allocated", "reserved"
    return {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in sizes.items()}


def reset_peak_memory_stats(index: Any = None) -> None:
    GlobalCounters.mem_peak = memory_allocated()


def mem_get_info(index: Any = None) -> tuple[int, int]:
    raise NotImplementedError("the loom device does not know how much memory is free")


def empty_cache() -> None:
    """loomgrad gives cached memory back by itself, before it would raise the peak."""


def is_bf16_supported() -> bool:
    return Device[Device.DEFAULT].target.supports(dtypes.bfloat16)


def current_stream(index: Any = None) -> torch.Stream:
    return torch.accelerator.current_stream()


def manual_seed(seed: int) -> None:
    Tensor.manual_seed((seed ^ seed >> 32) % 2**32)


manual_seed_all = manual_seed


def get_rng_state(index: Any = None) -> torch.Tensor:
    text = json.dumps({"version": 1, **random_state()})
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def set_rng_state(state: torch.Tensor, index: Any = None) -> None:
    set_random_state(json.loads(bytes(state.tolist())))
