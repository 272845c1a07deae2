"""Template slots: fills a .cu template's `$names` with a kernel's own lowered expressions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from string import Template

from loomgrad.backend import (
    Builder,
    DType,
    Ops,
    Program,
    Signature,
    Size,
    Source,
    Target,
    UOp,
    as_index,
    dtypes,
    entry_name,
    lower,
    tidy,
    toposort,
    upper,
)
from loomgrad_cuda.hopper.extras import Extras, TensorMap
from loomgrad_cuda.hopper.tma import TMAOperand
from loomgrad_cuda.renderer import CUDARenderer

THREADS = 384  # a producer warpgroup, and two consumers
VECTOR = 8
MOST_TILES = 1 << 30  # they are numbered by an int
FIXED_SHARED_BYTES = 8 * 16 * 64 * 4 + 256  # 8 warps' epilogue staging, and the mbarriers


class _ApproximateRenderer(CUDARenderer):
    """Uses the approximate exp, for values that are then rounded to 16 bits."""

    def arithmetic(self, op: Ops, dtype: DType, operands: Sequence[str], wraps: bool) -> str:
        if op is Ops.EXP and dtype is dtypes.float32:
            return f"approx_exp({operands[0]})"
        return super().arithmetic(op, dtype, operands, wraps)


_RENDERER, _APPROXIMATE_RENDERER = CUDARenderer(), _ApproximateRenderer()


def _fill(file: str, **slots: object) -> str:
    return Template(Path(__file__).with_name(file).read_text()).substitute(slots)


def wgmma(name: str, width: int, a: TMAOperand | None, b: TMAOperand) -> str:
    """A C++ function for one wgmma instruction. With no `a`, that operand is in registers."""
    count = width // 2
    a_operands = ['"l"(a)'] if a else [f'"r"(a[{i}])' for i in range(4)]
    a_names = ", ".join(f"%{count + 2 + i}" for i in range(len(a_operands)))
    return _fill(
        "wgmma.cu",
        name=name,
        width=width,
        element="f16" if b.buffer.dtype is dtypes.float16 else "bf16",
        registers=", ".join(f"%{i}" for i in range(count)),
        accumulators=", ".join(f'"+f"(accumulators[{i}])' for i in range(count)),
        adds=f"%{count}",
        b=f"%{count + 1}",
        a=a_names if a else f"{{{a_names}}}",
        a_type="Descriptor" if a else "const unsigned*",
        a_operands=", ".join(a_operands),
        transposed=", ".join(str(int(each.transposed)) for each in (a, b) if each),
    )


def type_name(dtype: DType) -> str:
    return _RENDERER.type_names[dtype]


class TemplateSlots:
    """A program called `f` fills `$f`, `$f_parameters` and `$f_arguments`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.programs: dict[str, Program] = {}
        self._bodies: dict[str, str] = {}
        self._positions: dict[UOp, str] = {}
        self._sizes: dict[UOp, str] = {}

    def size(self, size: Size) -> str:
        """C++ for an int. A symbolic one is a further argument, which the host works out."""
        if isinstance(size := tidy(size), int):
            return str(size)
        return f"arguments.{self._sizes.setdefault(size, f'size{len(self._sizes)}')}"

    def position(self, text: str, count: Size) -> UOp:
        """An index under `count`, whose value is the C++ `text` wherever a slot's program runs."""
        if upper(count) == 1:
            return as_index(0)
        variable = UOp.variable(f"the kernel's own {text}", 0, upper(count) - 1)
        self._positions[variable] = text
        return variable

    def add(self, builder: Builder, approximate: bool = False) -> None:
        self.programs[builder.name] = program = lower(builder.finish(), self.target)
        renderer = _APPROXIMATE_RENDERER if approximate else _RENDERER
        self._bodies[builder.name] = "\n".join(renderer.statements(program))

    def source(
        self,
        file: str,
        name: str,
        groups: Size,
        pipelines_bytes: int,
        maps: Sequence[TensorMap],
        **slots: object,
    ) -> Source:
        parts = [program.signature for program in self.programs.values()]
        buffers = {view.buffer for view in maps}.union(*(part.buffers for part in parts))
        variables = dict.fromkeys(variable for part in parts for variable in part.variables)
        extras = Extras(tuple(self._sizes), tuple(maps))
        on_host = toposort(map(as_index, [groups, *extras.numbers]))
        variables |= dict.fromkeys(node for node in on_host if node.op is Ops.DEFINE_VAR)
        signature = Signature(
            name,
            tuple(sorted(buffers, key=lambda memory: memory.arg.slot)),
            tuple(variable for variable in variables if variable not in self._positions),
            frozenset().union(*(part.written for part in parts)),
            upper(groups),
            THREADS,
            pipelines_bytes + FIXED_SHARED_BYTES,
            extras,
            groups if isinstance(groups, UOp) else None,
        )
        whole = dataclasses.replace(self.programs["epilogue"], signature=signature)
        parameters = _RENDERER.parameters(whole)
        names = [parameter.split()[-1] for parameter in parameters]
        given = zip(signature.buffers + signature.variables, names, strict=True)
        texts = self._positions | {node: f"arguments.{name}" for node, name in given}
        parameters += [f"int {name}" for name in self._sizes.values()]
        names = [*names, *self._sizes.values()]
        for key, program in self.programs.items():
            needed = program.signature.buffers + program.signature.variables
            slots[f"{key}_parameters"] = "".join(f", {p}" for p in _RENDERER.parameters(program))
            slots[f"{key}_arguments"] = "".join(f", {texts[node]}" for node in needed)
        text = _fill(
            file,
            name=entry_name(name),
            parameters=", ".join(parameters),
            members="; ".join(parameters),
            arguments=", ".join(names),
            **self._bodies,
            **slots,
        )
        return Source(signature, text)
