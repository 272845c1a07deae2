"""Loads and stores: plain, masked, strided by shuffles, or gathered."""

from __future__ import annotations

from dataclasses import dataclass

from loomgrad.backend import Span
from loomgrad_cpu.ir import Function, Type, Value, vector, zeros

_POINTER = Type("ptr")
_UNALIGNED = Value(Type("i32"), "1")
_WIDEST_SHUFFLED_STRIDE = 4
_ZERO_BYTES = 4096


@dataclass
class Access:
    """`gate` is None if it is always open. `kind` is the type as it is in memory."""

    f: Function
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
        if (places := self._places_in_window()) is None:
            addresses = self._addresses()
            name = f"llvm.masked.gather.{kind.mangled}.{addresses.type.mangled}"
            return f.call(kind, name, addresses, _UNALIGNED, self._mask(), zeros(kind))
        address, mask = self._window(places)
        window = mask.type.of(kind.element)
        name = f"llvm.masked.load.{window.mangled}.p0"
        loaded = f.call(window, name, address, _UNALIGNED, mask, zeros(window))
        return loaded if self.span and self.span.stride == 1 else f.shuffle(loaded, loaded, places)

    def store(self, value: Value) -> None:
        f = self.f
        if self._is_plain:
            instruction = f"store {value}, {self._address(self.offset)}, align 1"
            if self.gate is None:
                f.do(instruction)
                return
            block = f.fresh("store")
            f.do(f"br {self.gate}, label %{block}, label %{block}.end")
            f.start(block)
            f.do(instruction)
            f.do(f"br label %{block}.end")
            f.start(f"{block}.end")
        elif (places := self._places_in_window()) is None:
            addresses = self._addresses()
            name = f"llvm.masked.scatter.{value.type.mangled}.{addresses.type.mangled}"
            f.call(None, name, value, addresses, _UNALIGNED, self._mask())
        else:
            address, mask = self._window(places)
            value = self._spread(value, places)
            if value.type.element.startswith("i"):
                mask = self._hidden(mask)
            f.call(
                None, f"llvm.masked.store.{value.type.mangled}.p0", value, address, _UNALIGNED, mask
            )

    @property
    def _is_plain(self) -> bool:
        contiguous = not self.kind.lanes or (self.span is not None and self.span.stride == 1)
        return contiguous and not (self.gate and self.gate.type.lanes)

    def _address(self, offset: Value, base: Value | None = None) -> Value:
        instruction = f"getelementptr {self.kind.element}, {base or self.memory}, {offset}"
        return self.f.let(offset.type.of("ptr"), instruction)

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

    def _window(self, places: list[int]) -> tuple[Value, Value]:
        address = self._address(self.offset)
        if places[0]:
            address = self._address(Value(Type("i64"), str(-places[0])), address)
        return address, self._spread(self._mask(), places)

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
