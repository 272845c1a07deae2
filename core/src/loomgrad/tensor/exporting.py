"""Makes a graph for `compile` from tensor code, for front ends that bring their own memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Self, cast

from loomgrad.dtype import DType, Scalar
from loomgrad.ops.randomness import WORD
from loomgrad.runtime.buffer import Buffer
from loomgrad.tensor import Tensor
from loomgrad.tensor.jit.shape_guards import ShapeGuards
from loomgrad.tensor.loop_tracing import advanced
from loomgrad.tensor.storage.graph_key import needed_sources
from loomgrad.tensor.storage.versions import Storage, new_version
from loomgrad.tensor.symbolic import as_number
from loomgrad.tensor.tracing import Trace, active_trace
from loomgrad.uop.args import Check, Size
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.shape_env import ALIGNMENT, ShapeEnv
from loomgrad.uop.shapes import tidy, with_nodes

_SEED = [UOp.variable(name, 0, WORD.max, WORD).bind(0) for name in ("device_key", "seed")]


class Exported(NamedTuple):
    """The arguments of `compile`, and what its runs need."""

    outputs: list[UOp]
    """Those that were asked for, and then an int32 flag for each of the `checks`."""
    inputs: list[UOp]
    """Those of `Exporter.input`, and then one for each of the `constants`."""
    variables: list[UOp]
    constants: list[Buffer]
    checks: list[Check]
    """If a flag is not zero, `check.error(flag)` is the exception to raise."""
    seed_slots: list[int]
    """The scalars that each run must give 32 new random bits."""
    guards: ShapeGuards
    formulas: Formulas

    def bind(self, sizes: Sequence[int]) -> tuple[list[Scalar], list[int]] | None:
        """A run's scalars and `numbers`, from a value for each symbol. None if they do not fit."""
        if (values := self.guards.extended([0, 0, *sizes])) is None:
            return None
        found: list[Any] = self.formulas(values)
        return found[: len(self.variables)], found[len(self.variables) :]


class Exporter:
    """In its `with` block, tensors are traced and nothing is computed.

    >>> from loomgrad import dtypes
    >>> with Exporter() as exporter:
    ...     x = exporter.input((exporter.size(6),), dtypes.float32, "CPU")
    ...     exported = exporter.finish([y := x[1:] * 2], numbers=y.shape)
    >>> exported.bind([10])
    ([10], [9])
    """

    def __init__(self) -> None:
        self._trace = _ExportTrace()
        self._inputs: list[UOp] = []

    def __enter__(self) -> Self:
        self._token = active_trace.set(self._trace)
        return self

    def __exit__(self, *_: object) -> None:
        active_trace.reset(self._token)
        self._trace.env.close()

    def size(self, value: int, earlier: Sequence[int] = ()) -> Any:
        """A symbol that acts as this integer, of 2 or more. Its `earlier` values guide tuning."""
        env, seen = self._trace.env, [value, *earlier]
        symbol = env.symbol(value, max(seen))
        if all(each >= 64 and each % ALIGNMENT == 0 for each in seen):
            env.aligned.add(symbol)
        return as_number(symbol)

    def input(self, shape: Sequence[int], dtype: DType, device: str) -> Tensor:
        """A tensor that stands for a row-major buffer."""
        absent = Buffer.borrow(device, 0, None, None)
        self._inputs.append(
            version := new_version(dtype, with_nodes((*shape,)), device, (), absent)
        )
        return Tensor._at(Storage(version)).clone()

    def finish(self, outputs: Sequence[Tensor], numbers: Sequence[int] = ()) -> Exported:
        """`numbers` are any that depend on the symbols, such as the outputs' sizes."""
        trace, nodes = self._trace, [each._node for each in outputs]
        key = trace.key_of([*self._inputs, *nodes])
        checks = list(key.flags.values())
        nodes += key.add_flags()
        written = toposort(nodes, sources=needed_sources)
        guards = ShapeGuards.of(written, trace.guarded_sizes, _SEED, trace.env)
        slots = {bind: slot for slot, bind in enumerate([*guards.binds, *trace.env.derived])}
        formulas = Formulas([*key.binds, *map(as_index, with_nodes((*numbers,)))], slots)
        constants = [cast(Buffer, each.buffer) for each in key.inputs[len(self._inputs) :]]
        seeds = [slot for slot in key.slots_of(_SEED) if slot is not None]
        return Exported(*key.graph(nodes), constants, checks, seeds, guards, formulas)


class _ExportTrace(Trace):
    def __init__(self) -> None:
        super().__init__(self.forbid, (), ShapeEnv())
        self._drawn: Size = 0

    def forbid(self, action: str) -> NoReturn:
        raise RuntimeError(f"cannot {action} in a graph that is being exported")

    def begin_stage(self) -> None:
        self.forbid("make a tensor whose shape depends on data")

    def draw(self, device: str, words: Size) -> list[UOp]:
        taken, self._drawn = self._drawn, tidy(self._drawn + words)
        return advanced([*_SEED, UOp.const(WORD, 0)], taken)
