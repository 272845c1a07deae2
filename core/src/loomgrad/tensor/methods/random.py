"""Random tensors, from the Threefry-2x32 stream."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from loomgrad.dtype import DType, DTypeLike, check_fits, dtypes, to_dtype, unsigned_of
from loomgrad.errors import MismatchError
from loomgrad.ops.randomness import WORD, random_bits, random_normals, threefry, words_for
from loomgrad.runtime.device import Device
from loomgrad.tensor.arguments import DeviceLike, checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import require
from loomgrad.tensor.methods.creation import as_shape
from loomgrad.tensor.stream import StreamCall, stream
from loomgrad.tensor.tracing import active_trace, call_on_host, exceeds
from loomgrad.uop import tensors
from loomgrad.uop.args import Devices, Shape, Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import capacity, product, tidy, with_nodes

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


_STATE = [UOp.variable(name, 0, WORD.max, WORD) for name in ("device_key", "seed", "counter")]


def random_state() -> dict[str, Any]:
    """Where the random stream stands, as data for JSON. The default device is left unnamed."""
    default = Device.DEFAULT
    with stream.lock:
        devices = {"" if name == default else name: [*at] for name, at in stream.devices.items()}
        return {"seed": stream.seed, "devices": devices, "children": stream.children}


def is_random_state(state: object) -> bool:
    """Whether `random_state` could have given it."""
    match state:
        case {"seed": int(), "devices": dict(devices), **others}:
            pairs = [*devices.values(), [others.get("children", 0), 0]]
            if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
                return all(type(x) is int and 0 <= x <= WORD.max for pair in pairs for x in pair)
    return False


def set_random_state(state: dict[str, Any]) -> None:
    """Has the random stream go on from what `random_state` gave."""
    devices = {name or Device.DEFAULT: (*at,) for name, at in state["devices"].items()}
    with stream.lock:
        stream.restart(state["seed"])
        stream.devices, stream.children = devices, state.get("children", 0)


def draw_state(device: str, words: Size) -> list[UOp]:
    """The key, seed and counter of the stream's next `words`."""
    if (trace := active_trace.get()) is not None and (state := trace.draw(device, words)):
        return state
    fixed, sizes = ((words,), ()) if isinstance(words, int) else ((), (words,))
    return call_on_host(StreamCall("draw", (device, *fixed)), _STATE, sizes)


def _random_bits(count: Size, dtype: DType, device: Devices) -> UOp:
    """The stream's next `count` unsigned integers, as an expression that is on no device yet."""
    like = tensors.empty((count,), dtype)
    bits: UOp = random_bits(like, *draw_state(Device[device].name, words_for(like)))
    return bits


_MOST_FROM_A_FLOAT = 1 << 16  # values to choose among, so that each has 128 of a float's 2²³


class Random(TensorBase):
    @staticmethod
    def manual_seed(seed: int = 0) -> None:
        """Restarts the random stream of every device.

        >>> Tensor.manual_seed(42)
        >>> round(Tensor.rand(4)[0].item(), 4)
        0.3645
        """
        call_on_host(StreamCall("restart", (int(seed),)))

    @classmethod
    def rand(
        cls: type[Tensor],
        *shape: Any,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
        contiguous: bool = True,
        **kw: Any,
    ) -> Tensor:
        """Uniform on [0, 1).

        >>> Tensor.manual_seed(42)
        >>> [round(each, 2) for each in Tensor.rand(4).tolist()]
        [0.36, 0.85, 0.91, 0.88]
        """
        sizes, kind = as_shape(shape), to_dtype(dtype or dtypes.default_float)
        if kind.is_complex:
            pairs = cls.rand(*sizes, 2, device=device, dtype=kind.part, contiguous=contiguous, **kw)
            return pairs._into_complex()
        if not kind.is_float:
            raise ValueError(f"rand gives floats, not {kind.name}: use randint")
        wide = max(kind, dtypes.float32)

        def fraction(bits: UOp) -> UOp:
            top = bits >> 8 * kind.itemsize - kind.mantissa_bits
            return top.cast(wide) * 2.0**-kind.mantissa_bits

        return cls._from_bits(fraction, 1, unsigned_of(kind), sizes, kind, device, contiguous, **kw)

    @classmethod
    def _from_bits(
        cls: type[Tensor],
        convert: Callable[..., UOp],
        draws: int,
        word: DType,
        sizes: Shape,
        kind: DType,
        device: DeviceLike = None,
        contiguous: bool = True,
        **kw: Any,
    ) -> Tensor:
        """A tensor of `kind`, each of whose elements is `convert` of `draws` random `word`s."""

        def draw(count: Size, device: Devices) -> UOp:
            return convert(*[_random_bits(count, word, device) for _ in range(draws)])

        return cls._drawn(draw, sizes, kind, device, contiguous, **kw)

    @classmethod
    def _drawn(
        cls: type[Tensor],
        draw: Callable[[Size, Devices], UOp],
        sizes: Shape,
        kind: DType,
        device: DeviceLike = None,
        contiguous: bool = True,
        **kw: Any,
    ) -> Tensor:
        device, count = checked_device(device, kind), product(with_nodes(sizes))
        if count == 0:
            return cls.zeros(sizes, device=device, dtype=kind, **kw)
        node = tensors.reshape(tensors.to_device(draw(count, device).cast(kind), device), sizes)
        return cls._create(tensors.contiguous(node) if contiguous else node, device, **kw)

    def rand_like(self: Tensor, **kw: Any) -> Tensor:
        """`rand`, with this tensor's shape, dtype and device.

        >>> Tensor.zeros(2, 3).rand_like().shape
        (2, 3)
        """
        return self._split_alike(self.rand(self.shape, **self._like(kw)))

    def threefry(self: Tensor, seed: Tensor) -> Tensor:
        """Enciphers uint64 counters under the uint64 key `seed`. Low halves are the first words.

        >>> zero = Tensor([0], dtype="uint64")
        >>> hex(zero.threefry(zero).item())
        '0x99ba4efe6b200159'
        """
        if self.dtype is not dtypes.uint64 or seed.dtype is not dtypes.uint64:
            raise RuntimeError(
                f"threefry needs uint64, not {self.dtype.name} and {seed.dtype.name}"
            )
        words = ((each._node >> shift).cast(WORD) for each in (self, seed) for shift in (0, 32))
        low, high = (word.cast(dtypes.uint64) for word in threefry(*words))
        return self._derive(low | (high << 32), seed)

    @classmethod
    def _draws(cls: type[Tensor], *shape: Any, **kw: Any) -> Tensor:
        """`rand` for making choices, of which a narrow default float would allow too few."""
        return cls.rand(*shape, dtype=max(dtypes.default_float, dtypes.float32), **kw)

    @classmethod
    def uniform(
        cls: type[Tensor],
        *shape: Any,
        low: float = 0.0,
        high: float = 1.0,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        **kw: Any,
    ) -> Tensor:
        """Uniform from `low` to `high`. With an integer dtype it is `randint`.

        >>> Tensor.manual_seed(42)
        >>> round(Tensor.uniform(4, low=10, high=20)[0].item(), 3)
        13.645
        """
        kind = to_dtype(dtype or dtypes.default_float)
        if kind.is_complex:
            raise TypeError(f"uniform gives real tensors, not {kind.name}: use rand")
        if kind.is_int:
            value = cls._integers(shape, math.ceil(low), math.ceil(high), kind, **kw)
        else:
            draw = cls.rand if kind.is_narrow_float else cls._draws
            scaled = draw(*shape, **kw)._as_float() * (high - low)
            value = (scaled.cast(kind) + low).cast(kind)
        return value.requires_grad_(requires_grad)

    @classmethod
    def _integers(
        cls: type[Tensor], shape: tuple[Any, ...], low: int, high: int, kind: DType, **kw: Any
    ) -> Tensor:
        if low >= high:
            raise ValueError(f"there are no integers from {low} up to {high}")
        for end in (low, high - 1):
            check_fits(end, kind)
        span = high - low  # which may not fit a signed dtype
        if span <= _MOST_FROM_A_FLOAT:
            return (cls._draws(*shape, **kw) * span).cast(unsigned_of(kind)).cast(kind) + low
        word = dtypes.uint32 if span <= 1 << 32 else dtypes.uint64
        below, draws = functools.partial(_below, span), 1 if span > word.max else 2
        return cls._from_bits(below, draws, word, as_shape(shape), kind, **kw) + low

    @classmethod
    def randint(
        cls: type[Tensor],
        *shape: Any,
        low: int = 0,
        high: int = 10,
        dtype: DTypeLike = dtypes.int32,
        **kw: Any,
    ) -> Tensor:
        """Integers from `low` up to `high`, which is left out.

        >>> Tensor.manual_seed(42)
        >>> Tensor.randint(5).tolist()
        [9, 5, 2, 7, 9]
        """
        kind = to_dtype(dtype)
        if not (kind.is_int and hasattr(low, "__index__") and hasattr(high, "__index__")):
            raise TypeError(f"randint needs integers, not {kind.name} from {low!r} to {high!r}")
        return cls.uniform(*shape, low=int(low), high=int(high), dtype=kind, **kw)

    @classmethod
    def randperm(
        cls: type[Tensor],
        n: int,
        device: DeviceLike = None,
        dtype: DTypeLike = dtypes.int32,
        **kw: Any,
    ) -> Tensor:
        """The integers below `n`, shuffled.

        >>> Tensor.manual_seed(42)
        >>> Tensor.randperm(4).tolist()
        [0, 1, 3, 2]
        """
        check_fits(max(n - 1, 0), to_dtype(dtype))
        order = cls._draws(n, device=device, **kw).argsort()
        if n > _MOST_FROM_A_FLOAT:  # equal draws are common, and a sort leaves those in order
            order = order._gather(0, cls._draws(n, device=device, **kw).argsort())
        return order.cast(dtype)

    @classmethod
    def randn(
        cls: type[Tensor],
        *shape: Any,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
        **kw: Any,
    ) -> Tensor:
        """Standard normal.

        >>> Tensor.manual_seed(42)
        >>> [round(each, 3) for each in Tensor.randn(3).tolist()]
        [1.677, -1.835, 0.343]
        """
        sizes, kind = as_shape(shape), to_dtype(dtype or dtypes.default_float)
        if kind.is_complex:
            pairs = cls.randn(*sizes, 2, dtype=kind.part, **kw) * math.sqrt(0.5)
            return pairs._into_complex().requires_grad_(requires_grad)

        def draw(count: Size, device: Devices) -> UOp:
            state = draw_state(Device[device].name, tidy(2 * count))
            return cast(UOp, random_normals(tensors.empty((count,), dtypes.float32), *state))

        return cls._drawn(draw, sizes, kind, **kw).requires_grad_(requires_grad)

    def randn_like(
        self: Tensor, dtype: DTypeLike | None = None, requires_grad: bool | None = None, **kw: Any
    ) -> Tensor:
        """`randn`, with this tensor's shape, dtype and device.

        >>> Tensor.zeros(2, 3).randn_like().shape
        (2, 3)
        """
        options = self._like({"dtype": dtype, **kw})
        return self._split_alike(self.randn(self.shape, requires_grad=requires_grad, **options))

    @classmethod
    def normal(
        cls: type[Tensor],
        *shape: Any,
        mean: float = 0.0,
        std: float = 1.0,
        requires_grad: bool | None = None,
        **kw: Any,
    ) -> Tensor:
        """Normal, with this mean and standard deviation.

        >>> Tensor.manual_seed(42)
        >>> round(Tensor.normal(3, mean=10, std=2)[0].item(), 3)
        13.354
        """
        kind = kw.pop("dtype", None) or dtypes.default_float
        value = cls.randn(*shape, dtype=max(to_dtype(kind), dtypes.float32), **kw) * std + mean
        return value.cast(kind).requires_grad_(requires_grad)

    @classmethod
    def _within(
        cls: type[Tensor], shape: tuple[Any, ...], squared_bound: float, **kw: Any
    ) -> Tensor:
        bound = math.sqrt(squared_bound)
        return cls.uniform(*shape, low=-bound, high=bound, **kw)

    @classmethod
    def scaled_uniform(cls: type[Tensor], *shape: Any, **kw: Any) -> Tensor:
        """Uniform within 1 / sqrt(the number of elements).

        >>> Tensor.scaled_uniform(10, 10).abs().max().item() < 0.1001
        True
        """
        return cls._within(shape, 1 / max(capacity(as_shape(shape)), 1), **kw)

    @classmethod
    def glorot_uniform(cls: type[Tensor], *shape: Any, **kw: Any) -> Tensor:
        """Uniform within sqrt(6 / (fan out + fan in)), for weights of shape (out, in, ...).

        >>> Tensor.glorot_uniform(4, 20).abs().max().item() <= 0.5
        True
        """
        return cls._within(shape, 6 / (capacity(as_shape(shape)[:1]) + _fan_in(shape)), **kw)

    @classmethod
    def kaiming_uniform(cls: type[Tensor], *shape: Any, a: float = 0.01, **kw: Any) -> Tensor:
        """Uniform within sqrt(6 / ((1 + a²) fan in)), where `a` is the slope of a leaky ReLU.

        >>> Tensor.kaiming_uniform(4, 24).abs().max().item() <= 0.5
        True
        """
        return cls._within(shape, 6 / ((1 + a * a) * _fan_in(shape)), **kw)

    @classmethod
    def kaiming_normal(cls: type[Tensor], *shape: Any, a: float = 0.01, **kw: Any) -> Tensor:
        """Normal, with the variance of `kaiming_uniform`.

        >>> round(Tensor.kaiming_normal(1000, 8).std().item(), 1)
        0.5
        """
        return cls.normal(*shape, std=math.sqrt(2 / ((1 + a * a) * _fan_in(shape))), **kw)

    def multinomial(self: Tensor, num_samples: int = 1, replacement: bool = False) -> Tensor:
        """Positions drawn in proportion to these weights: a vector, or each row of a matrix.

        Weights that are negative, not finite or all zero are a `ValueError`. So are fewer positive
        ones than `num_samples`, without replacement.

        >>> Tensor([0.0, 3.0, 0.0]).multinomial(2, replacement=True).tolist()
        [1, 1]
        """
        if self.ndim not in (1, 2) or self.shape[-1] == 0 or num_samples < 1:
            raise MismatchError(f"cannot draw {num_samples} samples from shape {self.shape}")
        weights = self.detach()._as_float()
        if num_samples > 1 and not replacement:
            return weights._drawn_once_each(num_samples)
        # A blocked sum may not be monotonic, and a weight of 0 must never own an interval.
        sums = (weights >= 0).where(weights, math.inf).cumsum(-1)
        ends = weights.ne(0).where(sums, 0).cummax(-1).contiguous()
        is_valid = (ends[..., -1] > 0) & (ends[..., -1] < math.inf)
        draws = self._draws(num_samples, *self.shape[:-1], device=self.device).transpose(0, -1)
        drawn = ends.searchsorted(draws * ends[..., -1:], right=True).clamp(0, self.shape[-1] - 1)
        problem = "cannot draw from weights that are negative, NaN, infinite or all zero"
        return require(drawn, is_valid, problem)

    def _drawn_once_each(self: Tensor, count: int) -> Tensor:
        """The Gumbel top-k trick: the first to arrive, in a race of exponential waits."""
        if exceeds(count, self.shape[-1]):
            raise MismatchError(f"drawing {count} samples from {self.shape} needs replacement=True")
        # Half a step of the draws is added, or a wait of 0 would win whatever its weight.
        waits = 2.0**-25 - (-self._draws(*self.shape, device=self.device)).log1p()
        is_valid = ((self >= 0) & (self < math.inf)).all(-1) & ((self > 0).sum(-1) >= count)
        problem = f"cannot draw from weights that are negative, not finite or under {count} nonzero"
        return require((self.log() - waits.log()).topk(count)[1], is_valid, problem)


def _below(span: int, major: UOp, minor: UOp | None = None) -> UOp:
    """floor(span * f), where two words are the bits of the fraction f. Its bias is under 2⁻³².

    A span of all of a word's values needs no second word.
    """
    if minor is None:
        return major
    middle = major * span
    carry = middle + _high_product(minor, span) < middle
    return _high_product(major, span) + carry.cast(major.dtype)


def _high_product(x: UOp, factor: int) -> UOp:
    """The upper word of `x * factor`, by half words, since a device may have no wider integer."""
    half = 4 * x.dtype.itemsize
    mask = (1 << half) - 1
    x0, x1, y0, y1 = x & mask, x >> half, factor & mask, factor >> half
    first = x1 * y0 + (x0 * y0 >> half)
    second = x0 * y1 + (first & mask)
    return x1 * y1 + (first >> half) + (second >> half)


def _fan_in(shape: tuple[Any, ...]) -> int:
    return max(capacity(as_shape(shape)[1:]), 1)
