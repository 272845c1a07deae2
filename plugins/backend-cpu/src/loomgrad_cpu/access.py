"""Loads and stores: plain, masked, strided by shuffles, or gathered."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from loomgrad.backend import Span
from loomgrad_cpu.ir import Function, Type, Value, vector, zeros

_POINTER = Type("ptr")
_UNALIGNED = Value(Type("i32"), "1")
_MAX_SHUFFLED_STRIDE = 4
_ZERO_BYTES = 4096


@dataclass
class Access:
    """One load or store. `gate` is its mask, or None for no mask. `kind` is the type in memory.

    Where a processor lacks masked instructions or is slow with them, a vector whose lanes are all
    active takes an unmasked branch.
    """

    f: Function
    simd: str
    memory: Value
    offset: Value
    gate: Value | None
    kind: Type
    span: Span | None
    spacing: tuple[Value, Value] | None = None
    """The first lane's offset and the stride, if that is symbolic."""

    def load(self) -> Value:
        f, kind, gate = self.f, self.kind, self.gate
        if self._is_plain:
            address = self._address(self.offset)
            if gate is not None:  # reading zeros instead needs no branch
                f.declarations[
                    f"@zeros = private constant [{_ZERO_BYTES} x i8] zeroinitializer"
                ] = None
                address = f.select(gate, address, Value(_POINTER, "@zeros"))
            return f.let(kind, f"load {kind}, {address}, align 1")
        offsets = self._offsets_in_window()
        is_word = kind.element in ("float", "double", "i32", "i64")
        if gate is None or self.simd == "AVX-512" or (self.simd == "AVX2" and is_word and offsets):
            return self._load_lanes(offsets)
        masked = partial(self._load_lanes, offsets) if gate.type.lanes else partial(zeros, kind)
        return f.either(self._all_active(gate), replace(self, gate=None).load, masked)

    def _load_lanes(self, offsets: list[int] | None) -> Value:
        f, kind = self.f, self.kind
        if offsets is None and self._is_strided and self.gate is None:
            value, scalar = zeros(kind), Type(kind.element)
            for lane, address in enumerate(self._lane_addresses()):
                element = f.let(scalar, f"load {scalar}, {address}, align 1")
                value = f.let(kind, f"insertelement {value}, {element}, i32 {lane}")
            return value
        if offsets is None:
            addresses = self._addresses()
            name = f"llvm.masked.gather.{kind.mangled}.{addresses.type.mangled}"
            return f.call(kind, name, addresses, _UNALIGNED, self._mask(), zeros(kind))
        address = self._start_of_window(offsets)
        if self.gate is None:
            return self._load_window(address, offsets)
        mask = self._spread(self._mask(), offsets)
        window = mask.type.of(kind.element)
        name = f"llvm.masked.load.{window.mangled}.p0"
        loaded = f.call(window, name, address, _UNALIGNED, mask, zeros(window))
        return loaded if self.span and self.span.stride == 1 else f.shuffle(loaded, loaded, offsets)

    def _load_window(self, address: Value, offsets: list[int]) -> Value:
        """Two overlapping loads, so that nothing past the last lane is read."""
        f, length = self.f, max(offsets) + 1
        half = Type(self.kind.element, 1 << (length - 1).bit_length() - 1)
        later = self._address(Value(Type("i64"), str(length - half.lanes)), address)
        low, high = (f.let(half, f"load {half}, {at}, align 1") for at in (address, later))
        overlap = 2 * half.lanes - length
        return f.shuffle(low, high, [at + overlap * (at >= half.lanes) for at in offsets])

    def store(self, value: Value) -> None:
        gate, unmasked = self.gate, partial(replace(self, gate=None).store, value)
        if gate is None and self._is_plain:
            self.f.do(f"store {value}, {self._address(self.offset)}, align 1")
        elif gate is not None and not gate.type.lanes:
            self.f.branch(gate, unmasked)
        elif gate is not None and self.simd != "AVX-512":
            self.f.branch(self._all_active(gate), unmasked, partial(self._store_lanes, value))
        else:
            self._store_lanes(value)

    def _store_lanes(self, value: Value) -> None:
        f, offsets = self.f, self._offsets_in_window()
        if self._is_strided and self.gate is None and not (offsets and self.simd == "AVX-512"):
            for lane, address in enumerate(self._lane_addresses()):
                f.do(f"store {f.lane(value, lane)}, {address}, align 1")
            return
        if offsets is None:
            addresses = self._addresses()
            name = f"llvm.masked.scatter.{value.type.mangled}.{addresses.type.mangled}"
            f.call(None, name, value, addresses, _UNALIGNED, self._mask())
            return
        address, mask = self._start_of_window(offsets), self._spread(self._mask(), offsets)
        value = self._spread(value, offsets)
        if value.type.element.startswith("i"):
            mask = self._opaque(mask)
        name = f"llvm.masked.store.{value.type.mangled}.p0"
        f.call(None, name, value, address, _UNALIGNED, mask)

    def _all_active(self, gate: Value) -> Value:
        if not gate.type.lanes:
            return gate
        return self.f.call(Type("i1"), f"llvm.vector.reduce.and.{gate.type.mangled}", gate)

    @property
    def _is_plain(self) -> bool:
        contiguous = not self.kind.lanes or (self.span is not None and self.span.stride == 1)
        return contiguous and not (self.gate and self.gate.type.lanes)

    @property
    def _is_strided(self) -> bool:
        return self.span is not None or self.spacing is not None

    def _address(self, offset: Value, base: Value | None = None) -> Value:
        instruction = f"getelementptr {self.kind.element}, {base or self.memory}, {offset}"
        return self.f.let(offset.type.of("ptr"), instruction)

    def _lane_addresses(
        self,
    ) -> list[Value]:
        """Evenly spaced lanes are moved one by one, which beats gather and scatter instructions."""
        if self.spacing is not None:
            addresses = [self._address(self.spacing[0])]
            while len(addresses) < self.kind.lanes:
                addresses.append(self._address(self.spacing[1], addresses[-1]))
            return addresses
        assert self.span is not None
        first, span = self._address(self.offset), self.span
        steps = (Value(Type("i64"), str(lane * span.stride)) for lane in range(span.lanes))
        return [self._address(step, first) for step in steps]

    def _addresses(self) -> Value:
        if self.span is None:
            return self._address(self.offset)
        steps = [lane * self.span.stride for lane in range(self.span.lanes)]
        element = "i32" if abs(steps[-1]) < 1 << 31 else "i64"
        return self._address(vector(element, steps), self._address(self.offset))

    def _mask(self) -> Value:
        return self.f.splat(self.gate or Value(Type("i1"), "true"), self.kind.lanes)

    def _opaque(self, mask: Value) -> Value:
        """The same mask, but never a constant.

        LLVM 22 turns a truncating store under a constant one-lane mask into a scalar store of the
        untruncated width, which overwrites the next element.
        """
        true = self.f.let(Type("i1"), f"icmp ne {self.memory}, null")
        return self.f.let(mask.type, f"and {mask}, {self.f.splat(true, mask.type.lanes).name}")

    def _offsets_in_window(self) -> list[int] | None:
        """Each lane's offset in a short contiguous window of memory, if the stride is small."""
        if self.span is None or not 0 < abs(self.span.stride) <= _MAX_SHUFFLED_STRIDE:
            return None
        offsets = range(0, self.span.lanes * abs(self.span.stride), abs(self.span.stride))
        return list(offsets if self.span.stride > 0 else reversed(offsets))

    def _start_of_window(self, offsets: list[int]) -> Value:
        address = self._address(self.offset)
        if offsets[0]:
            address = self._address(Value(Type("i64"), str(-offsets[0])), address)
        return address

    def _spread(self, value: Value, offsets: list[int]) -> Value:
        """Moves each lane to its offset in the window, with zeros between."""
        lane_at = {offset: lane for lane, offset in enumerate(offsets)}
        picks = [
            lane_at.get(offset, len(offsets))
            for offset in range(len(offsets) * abs(offsets[1] - offsets[0]))
        ]
        return (
            value
            if picks == list(range(len(offsets)))
            else self.f.shuffle(value, zeros(value.type), picks)
        )
