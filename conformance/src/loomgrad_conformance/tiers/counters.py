"""What needs no values: work is scheduled, built, launched and counted. NULL is held to these."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from loomgrad import Device, GlobalCounters, Tensor, TinyJit
from loomgrad.backend import DType, Target, dtypes
from loomgrad.extend import DeviceError
from loomgrad_conformance.cases import Case, plain
from loomgrad_conformance.compare import WrongResultError, require
from loomgrad_conformance.direct import require_own_kernels
from loomgrad_conformance.inputs import Random, feed, normal


def cases(target: Target) -> Iterator[Case]:
    checks = matmul_flops, map_bytes, fusion, views_are_free, replay_counts, memory_in_use
    yield from plain("counters", *checks, training_step, undeclared_dtypes, reads_values=False)
    if target.max_buffer_bytes is not None:
        yield from plain("counters", buffer_limit, reads_values=False)
    for dtype in dtypes.all:
        yield Case(f"counters/builds/{dtype.name}", _builds(dtype), (dtype,), reads_values=False)


def _given(random: Random, *shapes: tuple[int, ...], dtype: DType = dtypes.float32) -> list[Tensor]:
    """Tensors that are on the device already, and counters at zero."""
    tensors = [feed(normal(*shape)(random, dtype)).realize() for shape in shapes]
    GlobalCounters.reset()
    return tensors


def _kernels(expected: int, what: str) -> None:
    count = GlobalCounters.kernel_count
    require(count == expected, f"{what} took {count} kernels, not {expected}")


def matmul_flops(random: Random) -> None:
    require_own_kernels()
    m, n, k = 48, 40, 56
    a, b = _given(random, (m, k), (k, n))
    (a @ b).realize()
    flops = GlobalCounters.global_ops
    require(abs(flops / (2 * m * n * k) - 1) < 0.05, f"{flops} FLOPs, not about {2 * m * n * k}")


def map_bytes(random: Random) -> None:
    require_own_kernels()
    a, b = _given(random, (1000,), (1000,))
    (a + b).realize()
    require(GlobalCounters.global_mem == 12000, f"{GlobalCounters.global_mem} bytes, not 12000")


def fusion(random: Random) -> None:
    require_own_kernels()
    x, w, b = _given(random, (24, 40), (40, 40), (40,))
    for number, result in enumerate([(x * b + 1).relu(), x.softmax(), (x @ w + b).relu()], 1):
        result.realize()
        _kernels(number, "a map, a softmax and a layer")


def views_are_free(random: Random) -> None:
    (x,) = _given(random, (6, 10))
    (x.reshape(3, 20).T.flip(0)[2:] + 1).realize()
    _kernels(1, "an addition to a view")


def replay_counts(random: Random) -> None:
    step = TinyJit(lambda x: (x @ x).softmax() @ x)
    counts = []
    for _ in range(4):
        step(*_given(random, (16, 16))).realize()
        counts.append(GlobalCounters.kernel_count)
    require(len(set(counts)) == 1 and counts[0], f"four calls launched {counts} kernels")


def memory_in_use(random: Random) -> None:
    (x,) = _given(random, (1 << 14,))
    before = GlobalCounters.mem_used
    y = (x + 1).realize()
    require(GlobalCounters.mem_used > before, "a new buffer was not counted")
    del y
    require(GlobalCounters.mem_used <= before, "a dropped buffer is still counted")


def training_step(random: Random) -> None:
    x, kernel, w = _given(random, (2, 3, 8, 8), (4, 3, 3, 3), (36, 5))
    loss = (x.conv2d(kernel).relu().max_pool2d().flatten(1) @ w).log_softmax().mean()
    gradients = loss.gradient(kernel, w)
    Tensor.realize(*gradients)
    shapes = [each.numpy().shape for each in gradients]
    require(shapes == [kernel.shape, w.shape], f"the gradients have shapes {shapes}")
    require(GlobalCounters.kernel_count, "nothing was launched")


def undeclared_dtypes(random: Random) -> None:
    """They are refused by name."""
    (x,) = _given(random, (4,))
    for dtype in dtypes.all:
        try:
            x.cast(dtype).realize()
        except DeviceError as error:
            require(not Device.default.target.supports(dtype), f"{dtype.name} failed: {error}")
            require(dtype.name in str(error), f"the refusal does not name {dtype.name}: {error}")
        else:
            if not Device.default.target.supports(dtype):
                raise WrongResultError(f"{dtype.name} is not declared, and was not refused")


def buffer_limit(random: Random) -> None:
    """A buffer past the declared size is refused by an error that names the limit."""
    limit = Device.default.target.max_buffer_bytes or 0
    try:
        Tensor.ones(limit // 4 + 1).contiguous().realize()
    except DeviceError as error:
        require(f"{limit:,}" in str(error), f"the refusal does not name the limit: {error}")
    else:
        raise WrongResultError(f"a buffer of over {limit:,} bytes was not refused")


def _builds(dtype: DType) -> Callable[[Random], None]:
    def run(random: Random) -> None:
        (x,) = _given(random, (5, 9), dtype=dtype)
        result = (x * x).maximum(x).max(1).realize()
        require(result.dtype is dtype and result.numpy().shape == (5,), f"the result is {result}")
        _kernels(1, "a fused maximum")

    return run
