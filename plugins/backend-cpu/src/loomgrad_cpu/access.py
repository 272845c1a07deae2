"""Loads and stores: plain, masked, strided by shuffles, or gathered."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from loomgrad.backend import Span
from loomgrad_cpu.ir import Function, Type, Value, vector, zeros

_POINTER = Type("ptr")
_UNALIGNED = Value(Type("i32"), "1")
_WIDEST_SHUFFLED_STRIDE = 4
_ZERO_BYTES = 4096


@dataclass
class Access:
    """`gate` is None if it is always open. `kind` is the type as it is in memory.

    Where a processor lacks masks or is slow with them, a vector with all its lanes open takes a
    branch that needs none.
    """

    f: Function
    simd: str
    memory: Value
    offset: Value
    gate: Value | None
    kind: Type
    span: Span | None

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
        places = self._places_in_window()
        is_word = kind.element in ("float", "double", "i32", "i64")
        if gate is None or self.simd == "AVX-512" or (self.simd == "AVX2" and is_word and places):
            return self._load_lanes(places)
        shut = partial(self._load_lanes, places) if gate.type.lanes else partial(zeros, kind)
        return f.either(self._all_open(gate), replace(self, gate=None).load, shut)

    def _load_lanes(self, places: list[int] | None) -> Value:
        f, kind = self.f, self.kind
        if places is None and self.span is not None and self.gate is None:
            value, scalar = zeros(kind), Type(kind.element)
            for lane, address in enumerate(self._lane_addresses(self.span)):
                element = f.let(scalar, f"load {scalar}, {address}, align 1")
                value = f.let(kind, f"insertelement {value}, {element}, i32 {lane}")
            return value
        if places is None:
            addresses = self._addresses()
            name = f"llvm.masked.gather.{kind.mangled}.{addresses.type.mangled}"
            return f.call(kind, name, addresses, _UNALIGNED, self._mask(), zeros(kind))
        address = self._start_of_window(places)
        if self.gate is None:
            return self._load_window(address, places)
        mask = self._spread(self._mask(), places)
        window = mask.type.of(kind.element)
        name = f"llvm.masked.load.{window.mangled}.p0"
        loaded = f.call(window, name, address, _UNALIGNED, mask, zeros(window))
        return loaded if self.span and self.span.stride == 1 else f.shuffle(loaded, loaded, places)

    def _load_window(self, address: Value, places: list[int]) -> Value:
        """Two loads, which overlap so as to read nothing past the last lane."""
        f, length = self.f, max(places) + 1
        half = Type(self.kind.element, 1 << (length - 1).bit_length() - 1)
        later = self._address(Value(Type("i64"), str(length - half.lanes)), address)
        low, high = (f.let(half, f"load {half}, {at}, align 1") for at in (address, later))
        overlap = 2 * half.lanes - length
        return f.shuffle(low, high, [at + overlap * (at >= half.lanes) for at in places])

    def store(self, value: Value) -> None:
        gate, opened = self.gate, partial(replace(self, gate=None).store, value)
        if gate is None and self._is_plain:
            self.f.do(f"store {value}, {self._address(self.offset)}, align 1")
        elif gate is not None and not gate.type.lanes:
            self.f.branch(gate, opened)
        elif gate is not None and self.simd != "AVX-512":
            self.f.branch(self._all_open(gate), opened, partial(self._store_lanes, value))
        else:
            self._store_lanes(value)

    def _store_lanes(self, value: Value) -> None:
        f, places = self.f, self._places_in_window()
        if self.span is not None and self.gate is None and not (places and self.simd == "AVX-512"):
            for lane, address in enumerate(self._lane_addresses(self.span)):
                f.do(f"store {f.lane(value, lane)}, {address}, align 1")
            return
        if places is None:
            addresses = self._addresses()
            name = f"llvm.masked.scatter.{value.type.mangled}.{addresses.type.mangled}"
            f.call(None, name, value, addresses, _UNALIGNED, self._mask())
            return
        address, mask = self._start_of_window(places), self._spread(self._mask(), places)
        value = self._spread(value, places)
        if value.type.element.startswith("i"):
            mask = self._hidden(mask)
        name = f"llvm.masked.store.{value.type.mangled}.p0"
        f.call(None, name, value, address, _UNALIGNED, mask)

    def _all_open(self, gate: Value) -> Value:
        if not gate.type.lanes:
            return gate
        return self.f.call(Type("i1"), f"llvm.vector.reduce.and.{gate.type.mangled}", gate)

    @property
    def _is_plain(self) -> bool:
        contiguous = not self.kind.lanes or (self.span is not None and self.span.stride == 1)
        return contiguous and not (self.gate and self.gate.type.lanes)

    def _address(self, offset: Value, base: Value | None = None) -> Value:
        instruction = f"getelementptr {self.kind.element}, {base or self.memory}, {offset}"
        return self.f.let(offset.type.of("ptr"), instruction)

    def _lane_addresses(self, span: Span) -> list[Value]:
        """Evenly spaced lanes are moved one by one, which beats gather and scatter instructions."""
        first = self._address(self.offset)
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

    def _hidden(self, mask: Value) -> Value:
        """The same mask, but never a constant.

        LLVM 22 turns a truncating store under a constant one-lane mask into a scalar store of the
        untruncated width, which overwrites the next element.
        """
        true = self.f.let(Type("i1"), f"icmp ne {self.memory}, null")
        return self.f.let(mask.type, f"and {mask}, {self.f.splat(true, mask.type.lanes).name}")

    def _places_in_window(self) -> list[int] | None:
        """Where each lane lies in a short run of memory, if the stride is small."""
        if self.span is None or not 0 < abs(self.span.stride) <= _WIDEST_SHUFFLED_STRIDE:
            return None
        places = range(0, self.span.lanes * abs(self.span.stride), abs(self.span.stride))
        return list(places if self.span.stride > 0 else reversed(places))

    def _start_of_window(self, places: list[int]) -> Value:
        address = self._address(self.offset)
        if places[0]:
            address = self._address(Value(Type("i64"), str(-places[0])), address)
        return address

    def _spread(self, value: Value, places: list[int]) -> Value:
        """Moves each lane to its place in the window, with zeros between."""
        lane_at = {place: lane for lane, place in enumerate(places)}
        picks = [
            lane_at.get(place, len(places))
            for place in range(len(places) * abs(places[1] - places[0]))
        ]
        return (
            value
            if picks == list(range(len(places)))
            else self.f.shuffle(value, zeros(value.type), picks)
        )
