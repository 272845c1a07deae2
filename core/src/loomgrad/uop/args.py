"""The typed `arg` of each op that needs more than a number or a shape."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from loomgrad.dtype import DType, Scalar
from loomgrad.pickling import pickled_as
from loomgrad.uop.opcodes import Ops

if TYPE_CHECKING:
    from loomgrad.uop.graph import UOp

Size: TypeAlias = "int | UOp"
Shape: TypeAlias = "tuple[Size, ...]"
Devices: TypeAlias = "str | tuple[str, ...]"  # one device, or those of a sharded value


class SymbolicNumber:
    """Stands in for a Python number that depends on sizes which change."""

    __slots__ = ()
    node: UOp

    def as_node(self, dtype: DType) -> UOp:
        raise NotImplementedError

    def fixed(self) -> Scalar:
        """Its value, which is guarded to stay the same."""
        raise NotImplementedError


@pickled_as("variable")
class Var(NamedTuple):
    """A scalar's name and inclusive bounds. Code is tuned for its `hint`, or else for `high`."""

    name: str
    low: Scalar
    high: Scalar
    hint: int | None = None


class Param(NamedTuple):
    slot: int
    shape: Shape
    device: Devices
    axis: int | None = None


@pickled_as("slice")
class Slice(NamedTuple):
    """`size` elements from `start`, `step` apart. A negative step runs backwards."""

    start: Size
    size: Size
    step: int = 1


@pickled_as("padding")
class Padding(NamedTuple):
    """Zeros before, after and between the elements of an axis."""

    before: Size
    after: Size
    between: int = 0


@pickled_as("window")
class Window(NamedTuple):
    """Sliding windows over an axis."""

    axis: int
    size: int
    step: int = 1
    dilation: int = 1


class Along(NamedTuple):
    """How a reduction or scan combines elements, and over which axes."""

    op: Ops
    axes: tuple[int, ...]


@pickled_as("named")
class Named(NamedTuple):
    """A call of an `Operation`. `spelling` keeps attributes such as 1, 1.0 and True apart."""

    operation: Any
    attributes: tuple[tuple[str, Any], ...]
    spelling: str
    results: int

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(self.attributes)

    @property
    def body(self) -> UOp | None:
        """The graph that it holds, which is closed but for its variables."""
        for name, value in self.attributes:
            if name == "body":
                return value  # type: ignore[no-any-return]
        return None

    def with_body(self, body: UOp | None) -> Named:
        pairs = tuple((name, body if name == "body" else x) for name, x in self.attributes)
        return self._replace(attributes=pairs)

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(f'{k}={_shown(v)}' for k, v in self.attributes)})"

    def ask(self, rule: Any, *args: Any) -> Any:
        """Calls a rule of the operation, with those attributes that it takes by keyword only."""
        names = inspect.getfullargspec(rule).kwonlyargs
        return rule(*args, **{name: x for name, x in self.attributes if name in names})


def _shown(attribute: Any) -> str:
    return str(attribute.render()) if hasattr(attribute, "render") else repr(attribute)


@pickled_as("named reduction")
class NamedReduction(NamedTuple):
    """The `arg` of a REDUCE that is not a plain fold. Its value is a SINK of all that it reads."""

    name: str
    result: int = 0
    claim: Named | None = None

    def __repr__(self) -> str:
        return f"{self.name}[{self.result}]"


AVERAGE, ROW_MAX, ROW_SUM = (NamedReduction("online softmax", result) for result in range(3))
"""Of a score and a value, the value's average under the scores' softmax; and its statistics."""
WEIGHTED_SUM = NamedReduction("weighted sum")


class CustomKernel(NamedTuple):
    """A user's kernel over GLOBAL slots, and the slot whose new contents the node stands for."""

    body: UOp
    result: int


class PluginCall(NamedTuple):
    """A plugin's function and its result's shape. Sources past `operands` only come before it."""

    name: str
    function: Callable[..., None]
    shape: tuple[int, ...]
    operands: int
    stage: Literal["whole", "start", "finish"] = "whole"
    """An asynchronous call is two nodes. The finish takes over the start's buffer."""
    is_repeatable: bool = False


@pickled_as("value range")
class ValueRange(NamedTuple):
    """Inclusive bounds on integers. If they are `attained`, some element has each."""

    low: int
    high: int
    attained: bool = False


@pickled_as("index range")
class IndexRange(NamedTuple):
    """What an index or a class label may be. A symbolic `size` is None."""

    size: int | None
    counts_back: bool
    ignored: int | None = None
    is_label: bool = True
    """Whether an error calls it that, if it does not count back."""

    def error(self, flag: int) -> Exception:
        """The error for a flag: a negative value as it is, or any other plus one, in 32 bits."""
        clipped = " or beyond" if flag in (-(2**31), 2**31 - 1) else ""
        return self._error(f"{flag - (flag > 0)}{clipped}")

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value that is sure to be allowed."""
        size = self.size or 0
        return -size * self.counts_back, size - 1

    def includes(self, values: ValueRange | None) -> bool:
        low, high = self.bounds
        return values is not None and low <= values[0] and values[1] <= high

    def violation(self, values: ValueRange | None) -> int | None:
        """An element that is sure not to be allowed."""
        for value in values[:2] if values and values.attained and self.size is not None else ():
            if value != self.ignored and not self.includes(ValueRange(value, value)):
                return value
        return None

    def require(self, values: ValueRange | None) -> None:
        if (value := self.violation(values)) is not None:
            raise self._error(value)

    def _error(self, value: object) -> Exception:
        if self.counts_back or not self.is_label:
            axis = "its axis" if self.size is None else f"an axis of size {self.size}"
            return IndexError(f"index {value} is out of range for {axis}")
        return IndexError(f"label {value} is out of range for {self.size or 'the'} classes")


@pickled_as("bad value")
class BadValue(NamedTuple):
    message: str

    def error(self, flag: int) -> Exception:
        return ValueError(self.message)


@pickled_as("bad access")
class BadAccess(NamedTuple):
    """Of a tile kernel. Its flag counts from 1, and is odd for a bad index and even for a race."""

    messages: tuple[str, ...]

    def error(self, flag: int) -> Exception:
        return (IndexError if flag % 2 else RuntimeError)(self.messages[flag - 1])


Check: TypeAlias = IndexRange | BadValue | BadAccess
"""The `arg` of a CHECK: it makes the error for a flag that is not zero."""


@pickled_as("memory")
class Memory(NamedTuple):
    """A flat array of at most `size` elements. A `constant` one seldom changes between launches."""

    slot: int
    size: int
    constant: bool = False
    used: UOp | None = None
    """The size of scratch memory, if that is symbolic."""
    fewest: int | None = None
    """The elements that a kernel's own buffer is sure to have, if its size is symbolic."""
    kind: Literal["buffer", "image"] = "buffer"
    """How a function takes a GLOBAL. An image is the same bytes, only read, in texels of four."""


@pickled_as("axis")
class Axis(NamedTuple):
    """Tells ranges apart. In a program, an inner loop has a higher number than those around it."""

    number: int
    unroll: bool = False


class Recomputation(NamedTuple):
    """The tag of a no-op RESHAPE at which a checkpoint's values start to be computed again."""

    turn: int


APPROXIMATE = "approximate"
"""The `arg` of a float32 EXP2, LOG2, SQRT or FDIV that may be a GPU's fast instruction.

It may be off by 2 ulp, or a logarithm by 2⁻²². Subnormals may count as zero, and a divisor's
magnitude is within 2^±126.
"""


class Matrices(NamedTuple):
    """Threads 8i to 8i + 7 point at the rows of block i, which is 8×8 and of a 16-bit dtype.

    Of each block, or of its transpose, thread t gets elements 2t and 2t + 1.
    """

    blocks: int
    is_transposed: bool


class Span(NamedTuple):
    """A vector access at `offset + lane * stride`; `aligned` if offset is a multiple of `lanes`."""

    lanes: int
    stride: int = 1
    aligned: bool = False


class Shuffle(NamedTuple):
    """Lanes `picks` of two operands laid end to end, each `width` wide."""

    width: int
    picks: tuple[int, ...]


class Intrinsic(NamedTuple):
    """A backend's own operation, and the shape of its result."""

    name: str
    shape: tuple[int, ...] = ()


class KernelInfo(NamedTuple):
    """The `arg` of a custom kernel's SINK."""

    name: str = "custom"
