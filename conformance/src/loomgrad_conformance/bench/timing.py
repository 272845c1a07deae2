"""Best-of-N timing, and sizes that suit the device's speed."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from loomgrad import Device
from loomgrad.backend import Runtime

_LARGEST_BUFFER = 256 << 20  # several times the last cache of most devices
_MOST_REPEATS, _MOST_GROWTH = 256, 64
_TICK = 1e-9


@dataclass(frozen=True)
class Timer:
    """`seconds` is about the time for one measurement."""

    seconds: float
    round_trip: float = 0.0

    @property
    def launch_seconds(self) -> float:
        """How long a launch should take: far longer than waiting for a distant device does."""
        return min(max(self.seconds / 10, 10 * self.round_trip), self.seconds)

    @property
    def spare_factor(self) -> int:
        """How many times briefer than that a launch can be, and still be timed well."""
        return power_of_two_below(min(self.launch_seconds / max(50 * self.round_trip, _TICK), 16))

    def once(self, work: Callable[[], object], repeats: int = 1, on_host: bool = False) -> float:
        """By the device's clock, unless `on_host`."""

        def repeated() -> None:
            for _ in range(repeats):
                work()

        runtime = Device.default.runtime
        seconds = Runtime.time(runtime, repeated) if on_host else runtime.time(repeated)
        return max(seconds / repeats, _TICK)

    def rough(self, work: Callable[[], object]) -> float:
        """For choosing sizes, which one interruption must not keep small."""
        samples = [self.once(work)]
        while len(samples) < 3 and sum(samples) < self.seconds:
            samples.append(self.once(work))
        return min(samples)

    def best(self, work: Callable[[], object], on_host: bool = False) -> float:
        """Brief work is repeated, so that the clock's own cost is lost in it."""
        end = time.perf_counter() + self.seconds
        sample_seconds = self.launch_seconds / self.spare_factor / 2
        samples = [self.once(work, 1, on_host)]
        while len(samples) < 2 or time.perf_counter() < end:
            repeats = min(math.ceil(sample_seconds / min(samples)), _MOST_REPEATS)
            samples.append(self.once(work, repeats, on_host))
        return min(samples)

    def grown(self, size: int, most: int, seconds_at: Callable[[int], float]) -> int:
        """`size` times a power of two, up to `most`, at which a launch takes about long enough."""
        with suppress(MemoryError):  # it is large enough, then
            while 2 * size <= most and (room := self.launch_seconds / seconds_at(size)) >= 2:
                size *= power_of_two_below(min(room, _MOST_GROWTH, most // size))
        return size


def power_of_two_below(limit: float) -> int:
    """The largest that is at most `limit`, and at least 1."""
    return 1 << max(int(limit), 1).bit_length() - 1


def largest_buffer() -> int:
    limit = Device.default.target.max_buffer_bytes or _LARGEST_BUFFER
    return power_of_two_below(min(limit, _LARGEST_BUFFER))
