"""`torch.loom`, which has for this device what `torch.cuda` has for a GPU."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from loomgrad import Device, GlobalCounters, Tensor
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


def manual_seed(seed: int) -> None:
    Tensor.manual_seed((seed ^ seed >> 32) % 2**32)


manual_seed_all = manual_seed


def get_rng_state(index: Any = None) -> torch.Tensor:
    text = json.dumps({"version": 1, **random_state()})
    return torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)


def set_rng_state(state: torch.Tensor, index: Any = None) -> None:
    set_random_state(json.loads(bytes(state.tolist())))
