"""Times a workload as a recording, checks its result, and finds the ceiling that bounds it."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Mapping

import numpy as np

from loomgrad import Context, Device, GlobalCounters, Tensor, TinyJit
from loomgrad.backend import DType, dtypes
from loomgrad.extend import Built, LoomError, OutOfMemoryError, Pure, clear_caches, collect_events
from loomgrad_conformance.bench.results import Ceiling, Measurement
from loomgrad_conformance.bench.timing import Timer
from loomgrad_conformance.bench.workloads import Problem, Workload
from loomgrad_conformance.compare import WrongResultError, allowance, compare
from loomgrad_conformance.inputs import draw
from loomgrad_conformance.reference.tape import Values

_SMALLEST = 1 << 10
_FEARED_SHARE = 0.01  # for which the first size is chosen
_SIZES_TRIED = 3
_CHECKED = 24  # random positions along one axis, besides its two ends


def least_seconds(
    work: Mapping[str, int], dtype: DType, ceilings: Mapping[str, Ceiling]
) -> tuple[float, str]:
    """The roofline: the longest time that any ceiling needs for its part, and that ceiling."""
    units = Device.default.target.matrix_units
    able = [unit.name for unit in units if unit.operand is dtype and not unit.reduced_precision]
    able += [each.name for each in (dtype, dtypes.float32) if each.name in ceilings]
    fastest = max(able, key=lambda name: ceilings[name].rate)
    names = {kind: fastest if kind == "FLOP" else kind for kind in work}
    return max((work[kind] / ceilings[name].rate, name) for kind, name in names.items())


def measure(
    workload: Workload, ceilings: Mapping[str, Ceiling], buffer_bytes: int, timer: Timer
) -> Measurement:
    """At the largest size that is quick enough, up to that at which bandwidth was measured."""
    dtype = workload.dtype

    def size_for(share: float, most: int) -> int:
        size = _SMALLEST
        while 2 * size <= most:
            least, _ = least_seconds(workload.make(2 * size, dtype).work, dtype, ceilings)
            if least / share > 2 * timer.launch_seconds:
                break
            size *= 2
        return size

    most = min(workload.most, buffer_bytes // 4)
    size, tried = size_for(_FEARED_SHARE, most), 0
    while True:
        trial = _Trial(workload, size, ceilings)
        try:
            share = trial.prepare(timer)
            tried += 1
            if tried == _SIZES_TRIED or (larger := size_for(share, most)) <= size:
                return trial.finish(timer)
            size = larger
        except (LoomError, MemoryError, WrongResultError) as error:
            # A temporary may not fit, as attention's scores do not where they are stored.
            if size == _SMALLEST or not isinstance(error, OutOfMemoryError | MemoryError):
                return dataclasses.replace(trial.measurement, error=str(error) or repr(error))
            size = most = size // 2


class _Trial:
    """A workload at one size."""

    def __init__(self, workload: Workload, size: int, ceilings: Mapping[str, Ceiling]) -> None:
        self._dtype, self._problem = workload.dtype, workload.make(size, workload.dtype)
        self._least, self._ceiling = least_seconds(self._problem.work, self._dtype, ceilings)
        random = np.random.default_rng(zlib.crc32(workload.kind.encode()))
        self._arrays = [draw(each, random, self._dtype) for each in self._problem.inputs]
        shapes = ", ".join(f"{each.dtype}{list(each.shape)}" for each in self._arrays)
        self.measurement = Measurement(workload.kind, shapes)
        self._recorded = TinyJit(Pure(self._problem.function))

    def prepare(self, timer: Timer) -> float:
        """Gives a rough share. It records on zeros, so that a replay that does nothing is wrong."""
        dtype = self._dtype.numpy  # any others are indices
        zeros = [Tensor(np.zeros(x.shape, dtype) if x.dtype == dtype else x) for x in self._arrays]
        clear_caches()  # only a kernel that is built names its template
        with collect_events() as events, Context(DYNAMIC=0):
            for _ in range(2):
                self._recorded(*zeros)
        templates = dict.fromkeys(each.template for each in events if isinstance(each, Built))
        self.measurement = dataclasses.replace(self.measurement, templates=list(templates))
        del zeros
        self._inputs = [Tensor(each).realize() for each in self._arrays]
        if self._ceiling == "launch":
            before = GlobalCounters.kernel_count
            self._run()
            self._least *= GlobalCounters.kernel_count - before
        return self._least / timer.rough(self._run)

    def _run(self) -> None:
        self._result = None  # so that its memory can be used again
        with Context(DYNAMIC=0):
            self._result = self._recorded(*self._inputs)

    def finish(self, timer: Timer) -> Measurement:
        seconds = timer.best(self._run, on_host=self._ceiling == "launch")
        assert self._result is not None
        _check(self._problem, self._result.numpy(), self._arrays, self._dtype)
        share = self._least / seconds
        return dataclasses.replace(
            self.measurement, seconds=seconds, ceiling=self._ceiling, share=share
        )


def _check(problem: Problem, result: Values, inputs: list[Values], dtype: DType) -> None:
    length = result.shape[problem.axis]
    at = np.unique([0, length - 1, *np.random.default_rng(0).integers(length, size=_CHECKED)])
    expected = np.asarray(problem.reference(at, *inputs), np.float64)
    got = result.take(at, problem.axis)
    allowed = allowance(expected, dtype) if dtype.is_float else 0.0
    compare("a sample of the result", got, expected, dtype, allowed)
