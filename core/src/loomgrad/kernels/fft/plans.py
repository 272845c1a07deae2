"""How one line is transformed: the steps, and the table of constants that they read."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import cast

from loomgrad.codegen.builder import Builder, scratch
from loomgrad.dtype import DType, dtypes
from loomgrad.kernels.fft.butterflies import radices
from loomgrad.kernels.fft.workspaces import Workspace, scrambled
from loomgrad.kernels.workgroups import clamped
from loomgrad.ops import fourier
from loomgrad.ops.fourier import Complex, Kind
from loomgrad.plugin.programs import Draft
from loomgrad.uop.graph import UOp


class Plan:
    """An even number of floats is transformed as half as many complex numbers."""

    def __init__(self, n: int, kind: Kind, dtype: DType) -> None:
        self.n, self.kind, self.dtype, self.sign = n, kind, dtype, fourier.sign_of(kind)
        self.is_packed = kind.startswith("real") and n % 2 == 0
        self.points = points = n // 2 if self.is_packed else n
        self.convolves = radices(points) is None
        self.size = fourier.convolution_size(points) if self.convolves else points
        self.radices = cast("list[int]", radices(self.size))
        self.slots = self.size + 1
        counts = {"roots": self.size, "turns": (points + 1) * self.is_packed}
        counts |= (
            {"chirp": points, "filter": self.size} if self.convolves else {"slots": points + 1}
        )
        *starts, total = itertools.accumulate(counts.values(), initial=0)
        self._counts, self._starts = counts, dict(zip(counts, starts, strict=True))
        self._table = scratch(dtype, 2 * total, prepacked=True)

    def table_function(self, threads: int) -> Draft:
        """Fills the table, which the runtime then keeps."""
        b, dtype, sign = Builder("fft_table", threads=threads), self.dtype, self.sign
        space = Workspace(b, dtype, 1, self.size if self.convolves else 1)
        root = functools.partial(fourier.root, n=self.size, sign=1, dtype=dtype)
        if self.convolves:
            with space.each(self.size) as (at,):
                space.write(at, fourier.chirp_filter(at, self.points, self.size, sign, dtype))
            space.transform(self.radices, -1, root, scrambles=True)

        def slot(at: UOp) -> Complex:
            place = (at < self.points).where(scrambled(at, self.radices), at).cast(dtype)
            return Complex(place, place)

        entries: dict[str, Callable[[UOp], Complex]] = {
            "roots": root,
            "turns": lambda at: fourier.root(at, self.n, sign, dtype).turned(sign),
            "chirp": lambda at: fourier.chirp(at, self.points, sign, dtype),
            "filter": lambda at: space.read(at).scaled(1 / self.size),
            "slots": slot,
        }
        for name in filter(self._counts.get, self._counts):
            with space.each(self._counts[name]) as (at,):
                z = entries[name](at)
                for part, value in enumerate((z.real, z.imag)):
                    b.write(self._table, (at + self._starts[name]) * 2 + part, value)
        return b.finish()

    def _entry(self, space: Workspace, name: str, at: UOp) -> Complex:
        offset = (at + self._starts[name]) * 2
        return Complex(*[space.b.read(self._table, offset + part) for part in (0, 1)])

    def _slot(self, space: Workspace, at: UOp) -> UOp:
        """Where a point is before the passes. The one after the last has a spare slot."""
        if self.convolves:
            return at
        stored = space.b.read(self._table, (at + self._starts["slots"]) * 2)
        return clamped(stored.cast(dtypes.int32), self.slots)

    def put(self, space: Workspace, at: UOp, z: Complex) -> None:
        """Takes a point of the operand, which for a packed one is two of its floats."""
        if self.kind == "real inverse" and not self.is_packed:
            z = Complex(z.real, (at > 0).where(z.imag, 0))
            space.write(self._slot(space, self.n - at), z.conj())
        space.write(self._slot(space, at), z)

    def run(self, space: Workspace) -> None:
        points, entry = self.points, functools.partial(self._entry, space)
        root = functools.partial(entry, "roots")
        if self.kind == "real inverse" and self.is_packed:
            with space.each(points // 2 + 1) as (at,):
                slots = [self._slot(space, each) for each in (at, points - at)]
                a, b = (Complex(z.real, (at > 0).where(z.imag, 0)) for z in map(space.read, slots))
                even, odd = a + b.conj(), (a - b.conj()) * entry("turns", at)
                space.write(slots[1], (even - odd).conj())
                space.write(slots[0], even + odd)
        if not self.convolves:
            space.transform(self.radices, self.sign, root, scrambles=False)
            return

        def multiply(name: str) -> None:
            with space.each(self._counts[name]) as (at,):
                space.write(at, space.read(at) * entry(name, at))

        multiply("chirp")
        with space.each(self.size - points) as (at,):
            space.write(at + points, Complex(*[UOp.const(self.dtype, 0)] * 2))
        space.transform(self.radices, -1, root, scrambles=True)
        multiply("filter")
        space.transform(self.radices, 1, root, scrambles=False)
        multiply("chirp")

    def get(self, space: Workspace, at: UOp, scale: float) -> Complex:
        """A point of the result."""
        if not (self.kind == "real forward" and self.is_packed):
            return space.read(at).scaled(scale)
        points = self.points
        own, mirrored = (at < points).where(at, 0), (at > 0).where(points - at, 0)
        a, b = space.read(own), space.read(mirrored).conj()
        return (a + b + (a - b) * self._entry(space, "turns", at)).scaled(scale / 2)

    @property
    def work(self) -> int:
        """About how many operations a line takes."""
        return int(5 * self.size * math.log2(self.slots)) * (1 + self.convolves)
