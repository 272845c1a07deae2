"""Checks of the values in a tensor: at once if the host knows them, and otherwise by a kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar, cast

from loomgrad.dtype import accumulator_of, dtypes
from loomgrad.runtime.buffer import Buffer
from loomgrad.runtime.lru import LruCache
from loomgrad.runtime.shards import AnyBuffer
from loomgrad.tensor.storage.checks import any_flag
from loomgrad.tensor.storage.value_ranges import range_of
from loomgrad.tensor.storage.versions import StorageVersion
from loomgrad.tensor.tracing import Trace, active_trace
from loomgrad.uop import tensors
from loomgrad.uop.args import BadValue, Check, IndexRange, Size, Var
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import capacity, lower, with_nodes

if TYPE_CHECKING:
    from loomgrad.runtime.executable import Executable
    from loomgrad.tensor.base import TensorBase

T = TypeVar("T", bound="TensorBase")

_KEEPS_ELEMENTS = (Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND)

_input_checks: LruCache[object, Executable] = LruCache(256)


def checked(value: UOp, flags: UOp, check: Check) -> UOp:
    """`value`, of which every result fails when it is read if any of the `flags` is not zero."""
    return UOp(Ops.CHECK, value.dtype, (value, any_flag(flags)), check)


def require(value: T, condition: TensorBase, message: str) -> T:
    """`value`. Reading what depends on it is a `ValueError` unless all of `condition` is true.

    The condition is computed on the device, and nothing waits for it until then.
    """
    return value._derive(checked(value._node, condition._node.eq(0), BadValue(message)))


def index_into(index: TensorBase, size: Size, strict: bool = True) -> UOp:
    """`index` counted from the start of an axis. If `strict`, it is an error to be outside."""
    if not index.dtype.is_int:
        raise IndexError(f"an index tensor must hold integers, not {index.dtype.name}")
    node = _in_range(index, size, counts_back=True) if strict else index._node
    if node.dtype.kind == "unsigned":
        return node
    fits = not isinstance(size, int) or size <= dtypes.int32.max
    node = node.cast(max(node.dtype, dtypes.int32 if fits else dtypes.int64))
    return (node < 0).where(node + (size if isinstance(size, int) else size.cast(node.dtype)), node)


def class_labels(labels: TensorBase, classes: Size, ignored: int | None = None) -> UOp:
    """`labels`, each of which must name one of the `classes` or be the `ignored` one."""
    return _in_range(labels, classes, False, ignored)


def require_index(index: T, size: Size, ignored: int | None = None) -> T:
    """`index`. Reading what depends on it is an `IndexError` unless it is in `range(size)`."""
    return index._derive(_in_range(index, size, False, ignored, False))


def _in_range(index: TensorBase, size: Size, counts_back: bool, *rest: Any) -> UOp:
    node, impl, size = index._node, index._impl, with_nodes(size)
    if 0 in node.shape:
        return node
    allowed = IndexRange(size if isinstance(size, int) else None, counts_back, *rest)
    region = impl.region
    while region.op in _KEEPS_ELEMENTS:
        region = region.src[0]
    # Views of one tensor then share a flag, and a broadcast index is checked only once.
    elements = (
        impl.storage.version
        if region is impl.storage.region and not impl.storage.exported
        else node
    )
    trace = active_trace.get()
    known = range_of(elements, () if trace is None else trace.versions)
    if allowed._replace(size=lower(size)).includes(known):
        return node
    allowed.require(range_of(elements))
    is_input = trace is not None and trace.versions.get(impl.storage) is elements
    if is_input and type(elements.device) is str and UOp not in map(type, (size, *elements.shape)):
        cast("Trace", trace).index_ranges[impl.storage, allowed] = None  # see `check_input`
        return node
    return checked(node, _flags(elements, size, allowed), allowed)


def check_input(index: StorageVersion, allowed: IndexRange) -> list[tuple[AnyBuffer, Check]]:
    """Checks a replay's input, by a kernel only if the host cannot. Gives that kernel's flag."""
    if allowed.includes(index.value_range):
        return []
    allowed.require(index.value_range)
    count = capacity(index.shape)
    bound = 1 << max(-(-count.bit_length() // 5) * 5, 20)  # so that a few kernels serve every size
    if (
        executable := _input_checks.get(key := (bound, index.dtype, index.device, allowed))
    ) is None:
        from loomgrad.runtime.compiler import compile  # late, to keep `import loomgrad` quick

        length = UOp(Ops.DEFINE_VAR, dtypes.index, (), Var("length", 0, bound, bound >> 5))
        given = tensors.parameter(0, (length,), index.dtype, cast(str, index.device))
        flag = any_flag(_flags(given, cast(int, allowed.size), allowed))
        executable = _input_checks.put(key, compile(flag, [given], variables=[length]))
    return [(executable.run([cast(Buffer, index.buffer)], [count])[0], allowed)]


def _flags(index: UOp, size: Size, allowed: IndexRange) -> UOp:
    """Zero where an element is allowed, and elsewhere a code for its value, for the error."""
    index = index.cast(accumulator_of(index.dtype))
    dtype, is_signed = index.dtype, index.dtype.kind != "unsigned"
    end = min(size, int(dtype.max)) if isinstance(size, int) else size.cast(dtype)
    outside = index >= end
    code = index.alu(Ops.MIN, dtypes.int32.max - 1) + 1
    if is_signed:
        outside |= index < (-end if allowed.counts_back else 0)
        code = (index < 0).where(index.maximum(dtypes.int32.min), code)
    if allowed.ignored is not None and dtype.min <= allowed.ignored <= dtype.max:
        outside &= index.ne(allowed.ignored)
    return outside.where(code, 0)
