"""Random tensors, from the Threefry-2x32 stream."""

from __future__ import annotations

import functools
import hashlib
import threading
import time
from typing import Any, Self

from loomgrad.device import Device
from loomgrad.dtype import DTypeLike, dtypes, to_dtype, unsigned_of
from loomgrad.tensor.arguments import DeviceLike, checked_device
from loomgrad.tensor.creation import as_shape
from loomgrad.tensor.sorting import Sorting
from loomgrad.tensor.tracing import call_on_host
from loomgrad.uop import tensors
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import capacity

_WORD = dtypes.uint32
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_STATE = [UOp.variable(name, 0, _WORD.max, _WORD) for name in ("device_key", "seed", "counter")]


class _Stream:
    """The state lives on the host, so that values follow the order of calls, not of evaluation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.seed(time.time_ns())

    def seed(self, seed: int) -> tuple[()]:
        self._seed = seed % 2**32
        self._devices: dict[str, tuple[int, int]] = {}
        return ()

    def draw(self, device: str, words: int) -> tuple[int, int, int]:
        with self._lock:
            if device not in self._devices:
                digest = hashlib.sha256(len(self._devices).to_bytes(4, "big")).digest()
                self._devices[device] = int.from_bytes(digest[-4:], "big"), 0
            key, counter = self._devices[device]
            self._devices[device] = key, (counter + words) % 2**32
        return key, self._seed, counter


_stream = _Stream()


def random_state() -> dict[str, Any]:
    """Where the random stream stands, as data for JSON. The default device is left unnamed."""
    default = Device.DEFAULT
    devices = {"" if name == default else name: [*at] for name, at in _stream._devices.items()}
    return {"seed": _stream._seed, "devices": devices}


def set_random_state(state: dict[str, Any]) -> None:
    """Has the random stream go on from what `random_state` gave."""
    _stream.seed(state["seed"])
    for name, (key, counter) in state["devices"].items():
        _stream._devices[name or Device.DEFAULT] = key, counter


def _seed_stream(seed: int) -> tuple[()]:
    return _stream.seed(seed)


def _draw_words(device: str, words: int) -> tuple[int, int, int]:
    return _stream.draw(device, words)


def threefry(x0: UOp, x1: UOp, key0: UOp, key1: UOp) -> tuple[UOp, UOp]:
    """The 20-round cipher, on 32-bit words."""
    keys = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << bits) | (x1 >> 32 - bits)) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + group)
    return x0, x1


def _word_at(position: UOp, words: int, state: list[UOp]) -> UOp:
    """The first words of all the blocks come before the second words."""
    half = -(-words // 2)
    is_first = position < half
    block = is_first.where(position, position - half).cast(_WORD) + state[2]
    return is_first.where(*threefry(block, block + half, state[0], state[1]))


class Random(Sorting):
    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Restarts the random stream of every device.

        >>> Tensor.manual_seed(42)
        >>> round(Tensor.rand(4)[0].item(), 4)
        0.3645
        """
        call_on_host(functools.partial(_seed_stream, int(seed)))

    @classmethod
    def rand(
        cls,
        *shape: Any,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        contiguous: bool = True,
        **kw: Any,
    ) -> Self:
        """Uniform on [0, 1).

        >>> Tensor.manual_seed(42)
        >>> [round(each, 2) for each in Tensor.rand(4).tolist()]
        [0.36, 0.85, 0.91, 0.88]
        """
        sizes, kind = as_shape(shape), to_dtype(dtype or dtypes.default_float)
        if not kind.is_float:
            raise ValueError(f"rand gives floats, not {kind.name}: use randint")
        if not all(isinstance(size, int) for size in sizes):
            raise ValueError(f"rand needs a fixed shape, not {sizes}")
        device, count, width = checked_device(device, kind), capacity(sizes), 8 * kind.itemsize
        if not count:
            return cls.zeros(sizes, device=device, dtype=kind, **kw)
        words = -(-count * width // 32)
        state = call_on_host(functools.partial(_draw_words, Device[device].name, words), _STATE)
        element = tensors.iota(count)
        if width == 64:
            low, high = (
                _word_at(element * 2 + at, words, state).cast(dtypes.uint64) for at in (0, 1)
            )
            bits = low | (high << 32)
        else:
            word = _word_at(element.floordiv(32 // width), words, state)
            bits = (word >> element.floormod(32 // width).cast(_WORD) * width).cast(
                unsigned_of(kind)
            )
        wide = max(kind, dtypes.float32)
        value = ((bits >> width - kind.mantissa_bits).cast(wide) * 2.0**-kind.mantissa_bits).cast(
            kind
        )
        node = tensors.reshape(tensors.to_device(value, device), sizes)
        return cls._create(tensors.contiguous(node) if contiguous else node, device, **kw)

    def rand_like(self, **kw: Any) -> Self:
        """`rand`, with this tensor's shape, dtype and device.

        >>> Tensor.zeros(2, 3).rand_like().shape
        (2, 3)
        """
        return self._split_alike(self.rand(self.shape, **self._like(kw)))

    def threefry(self, seed: Self) -> Self:
        """Enciphers uint64 counters under the uint64 key `seed`. Low halves are the first words.

        >>> zero = Tensor([0], dtype="uint64")
        >>> hex(zero.threefry(zero).item())
        '0x99ba4efe6b200159'
        """
        if self.dtype is not dtypes.uint64 or seed.dtype is not dtypes.uint64:
            raise RuntimeError(
                f"threefry needs uint64, not {self.dtype.name} and {seed.dtype.name}"
            )
        words = ((each._node >> shift).cast(_WORD) for each in (self, seed) for shift in (0, 32))
        low, high = (word.cast(dtypes.uint64) for word in threefry(*words))
        return self._derive(low | (high << 32), seed)
