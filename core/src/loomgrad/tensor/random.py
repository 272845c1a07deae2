"""Random tensors, from the Threefry-2x32 stream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

from loomgrad.device import Device
from loomgrad.dtype import DType, DTypeLike, dtypes, to_dtype, unsigned_of
from loomgrad.tensor.arguments import DeviceLike, checked_device
from loomgrad.tensor.creation import as_shape
from loomgrad.tensor.sorting import Sorting
from loomgrad.tensor.stream import stream
from loomgrad.tensor.tracing import call_on_host
from loomgrad.uop import tensors
from loomgrad.uop.args import Devices, Shape
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import capacity

_WORD = dtypes.uint32
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_STATE = [UOp.variable(name, 0, _WORD.max, _WORD) for name in ("device_key", "seed", "counter")]


def random_state() -> dict[str, Any]:
    """Where the random stream stands, as data for JSON. The default device is left unnamed."""
    default = Device.DEFAULT
    with stream.lock:
        devices = {"" if name == default else name: [*at] for name, at in stream.devices.items()}
        return {"seed": stream.seed, "devices": devices, "children": stream.children}


def set_random_state(state: dict[str, Any]) -> None:
    """Has the random stream go on from what `random_state` gave."""
    devices = {name or Device.DEFAULT: (*at,) for name, at in state["devices"].items()}
    with stream.lock:
        stream.restart(state["seed"])
        stream.devices, stream.children = devices, state.get("children", 0)


# Pickled recordings name these two functions.
def _seed_stream(seed: int) -> tuple[()]:
    stream.restart(seed)
    return ()


def _draw_words(device: str, words: int) -> tuple[int, int, int]:
    return stream.draw(device, words)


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
    (key, seed, counter), half = state, -(-words // 2)
    is_first = position < half
    offset = is_first.where(position, position - half)
    block = offset.cast(_WORD) + counter
    key = key + (block < counter).cast(_WORD)  # the counter carries into the key, as on the host
    if half > 1 << 32:
        key = key + offset.floordiv(1 << 32).cast(_WORD)
    return is_first.where(*threefry(block, block + half, key, seed))


def _random_bits(count: int, dtype: DType, device: Devices) -> UOp:
    """The stream's next `count` unsigned integers, as an expression that is on no device yet."""
    width = 8 * dtype.itemsize
    words = -(-count * width // 32)
    state = call_on_host(functools.partial(_draw_words, Device[device].name, words), _STATE)
    element = tensors.iota(count)
    if width == 64:
        low, high = (_word_at(element * 2 + at, words, state).cast(dtype) for at in (0, 1))
        return low | (high << 32)
    word = _word_at(element.floordiv(32 // width), words, state)
    return (word >> element.floormod(32 // width).cast(_WORD) * width).cast(dtype)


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
        wide = max(kind, dtypes.float32)

        def fraction(bits: UOp) -> UOp:
            top = bits >> 8 * kind.itemsize - kind.mantissa_bits
            return top.cast(wide) * 2.0**-kind.mantissa_bits

        return cls._from_bits(fraction, 1, unsigned_of(kind), sizes, kind, device, contiguous, **kw)

    @classmethod
    def _from_bits(
        cls,
        convert: Callable[..., UOp],
        draws: int,
        word: DType,
        sizes: Shape,
        kind: DType,
        device: DeviceLike = None,
        contiguous: bool = True,
        **kw: Any,
    ) -> Self:
        """A tensor of `kind`, each of whose elements is `convert` of `draws` random `word`s."""
        if not all(isinstance(size, int) for size in sizes):
            raise ValueError(f"rand needs a fixed shape, not {sizes}")
        device, count = checked_device(device, kind), capacity(sizes)
        if not count:
            return cls.zeros(sizes, device=device, dtype=kind, **kw)
        value = convert(*[_random_bits(count, word, device) for _ in range(draws)]).cast(kind)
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
