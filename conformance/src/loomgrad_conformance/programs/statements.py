"""Proposes statements at random. The oracle turns down those that do not fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from loomgrad.backend import DType, dtypes
from loomgrad_conformance.inputs import Random
from loomgrad_conformance.programs.oracle import Oracle
from loomgrad_conformance.programs.program import LARGEST_N, PARAMETER, Kind, Statement

T = TypeVar("T")

# The oracle sees no rounding inside a statement, so only these may have several steps that round.
_WIDE = (dtypes.float32, dtypes.float64)

_ON_NUMBERS: dict[str, Kind] = {
    "-{a}": "exact",
    "{a} + 1": "exact",
    "3 - {a}": "exact",
    "{a} * 2": "exact",
    "{a} * 0": "exact",
    "{a} * 0.5": "exact",
    "{a}.square()": "exact",
    "{a}.abs()": "kinked",
    "{a}.relu()": "kinked",
    "{a}.maximum(1)": "kinked",
    "{a} / 3": "rounding",
    "{a} > 0": "jumping",
    "{a} <= 2": "jumping",
    "{a}.minimum(3)": "kinked",
}
_ON_FLOATS: dict[str, Kind] = {
    "{a}.tanh()": "rounding",
    "{a}.sigmoid()": "rounding",
    "{a}.sin()": "rounding",
    "{a}.floor()": "jumping",
}
_ON_INTEGERS: dict[str, Kind] = dict.fromkeys(
    [
        "{a} // 3",
        "{a} % 5",
        "{a} * 119",
        "{a} & 6",
        "~{a}",
        "{a} + 127",
        "{a}.idiv(2)",
        "{a} >> 1",
        "{a} // -2",
        "{a}.fmod(4)",
    ],
    "exact",
)
_ON_PAIRS: dict[str, Kind] = {
    "{a} + {b}": "exact",
    "{b} + {a}": "exact",
    "{a} - {b}": "exact",
    "{a} * {b}": "exact",
    "{a}.maximum({b})": "kinked",
    "{a}.minimum({b})": "kinked",
    "{a} < {b}": "jumping",
    "{a} == {b}": "jumping",
    "({a} > 0).where({a}, {b})": "jumping",
    "({b} != 1).where(2, {a})": "jumping",
}
_ON_INTEGER_PAIRS: dict[str, Kind] = dict.fromkeys(
    ["{a} // {b}", "{a} % {b}", "{a} ^ {b}"], "exact"
)
_REDUCTIONS: dict[str, Kind] = {
    "{a}.sum({axis}, {keep})": "exact",
    "{a}.sum({axes}, {keep})": "exact",
    "{a}.max({axes}, {keep})": "kinked",
    "{a}.min({axis}, {keep})": "kinked",
    "{a}.argmax({axis}, {keep})": "jumping",
    "{a}.cumsum({axis})": "exact",
    "{a}.sort({axis}, {keep})[0].clone()": "jumping",
}
_FLOAT_REDUCTIONS: dict[str, Kind] = {
    "{a}.mean({axes}, {keep})": "rounding",
    "{a}.softmax({axis})": "rounding",
    "{a}.log_softmax({axis})": "rounding",
}


class Proposer:
    def __init__(self, random: Random, oracle: Oracle, allowed: Sequence[DType]) -> None:
        self.random, self.oracle, self.allowed = random, oracle, allowed
        self._count = 0
        # Each program leaves out some kinds of statement, and so has many of the others.
        optional: dict[Callable[[str, Any], Statement], int] = {
            self._copy: 3,
            self._reduce: 4,
            self._write: 7,
            self._product: 3,
            self._effect: 2,
            self._cast: 2,
            self._indexed: 2,
            self._constant: 2,
            self._windowed: 2,
            self._symbolic: 1,
        }
        weights = {maker: weight for maker, weight in optional.items() if random.random() < 0.65}
        weights |= {self._view: 5, self._unary: 3, self._binary: 4, self._gradient: 3}
        self._makers = [maker for maker, weight in weights.items() for _ in range(weight)]
        self._narrowness = self.pick([0.3, 0.6, 0.9])

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self._number(0, len(choices) - 1)]

    def _number(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def _name(self, fits: Callable[[Any], object] = lambda _: True) -> str:
        """Favours recent values, so that chains grow long. Raises ValueError if none fits."""
        names = [name for name, x in self.oracle.scope.items() if name != "n" and fits(x)]
        return self.pick(names[-2:] if self.random.random() < self._narrowness else names)

    def propose(self) -> Statement:
        """Raises ValueError or IndexError if the operation that it drew has no fit operand."""
        name = PARAMETER if PARAMETER in self.oracle.scope and not self._count else self._name()
        return self.pick(self._makers)(name, self.oracle.scope[name])

    def _define(self, text: str, kind: Kind = "exact") -> Statement:
        self._count += 1
        return Statement(f"v{self._count} = {text}", kind)

    def _from(self, table: dict[str, Kind], **fields: object) -> Statement:
        form = self.pick(list(table))
        return self._define(form.format(**fields), table[form])

    def _subscript(self, shape: tuple[int, ...]) -> str:
        parts = []
        for size in shape[: self._number(1, len(shape))]:
            start = self._number(0, size // 2)
            stop = self._number(min(start + 1, size), size)
            choices = [":", ":", f"{start}:{stop}", f"{start}:", "::-1", f"{start % 2}::2"]
            choices += [f"{self._number(-size, size - 1)}", f"{stop}::-2", f"{start}::3"]
            parts.append(self.pick(choices + ["n:n + 1"] * (size > LARGEST_N)))
        return f"[{', '.join(parts)}]"

    def _factored(self, count: int) -> tuple[int, ...]:
        shape = []
        for _ in range(self._number(0, 3)):
            shape.append(self.pick([d for d in range(1, min(count, 40) + 1) if count % d == 0]))
            count //= shape[-1]
        return (*shape, count)

    def _view(self, a: str, x: Any) -> Statement:
        axis = self._number(0, x.ndim)
        forms = [f".unsqueeze({axis})", f".reshape({self._factored(math.prod(x.shape))})"]
        forms.append(
            f".expand({tuple(self._number(2, 4) if n == 1 else n for n in (1, *x.shape))})"
        )
        if x.ndim:
            axis %= x.ndim
            order = tuple(self.random.permutation(x.ndim).tolist())
            forms += [f".permute({order})", f".transpose({axis}, -1)", f".flip({axis})"]
            forms += [self._subscript(x.shape) for _ in range(3)]
            window = self._number(1, min(x.shape[axis], 4))
            forms.append(f".unfold({axis}, {window}, {self._number(1, 3)})")
        return self._define(a + self.pick(forms))

    def _copy(self, a: str, x: Any) -> Statement:
        forms = [".contiguous()", ".clone()"]
        if x.ndim:
            axis = self._number(0, x.ndim - 1)
            pads = tuple((self._number(0, 2), self._number(0, 1)) for _ in x.shape)
            others = np.delete(x.shape, axis).tolist()
            b = self._name(
                lambda y: (
                    (y.dtype, y.ndim) == (x.dtype, x.ndim)
                    and np.delete(y.shape, axis).tolist() == others
                )
            )
            forms += [f".pad({pads})", f".pad({pads}, value=1)", f".cat({b}, dim={axis})"]
            forms += [f".roll({self._number(-3, 3)}, {axis})", f".cat({b}, {a}, dim={axis})"]
            forms += [f".repeat({tuple(self._number(1, 2) for _ in x.shape)})"]
            forms += [f".tril({self._number(-1, 1)})"] * (x.ndim > 1)
        return self._define(a + self.pick(forms))

    def _unary(self, a: str, x: Any) -> Statement:
        if x.dtype is dtypes.bool:
            return self._define(self.pick([f"~{a}", f"{a}.where(2, -1)", f"{a} * 1.5"]))
        return self._from(_ON_NUMBERS | (_ON_FLOATS if x.dtype.is_float else _ON_INTEGERS), a=a)

    def _binary(self, a: str, x: Any) -> Statement:
        b = self._name(lambda y: y is not x and _broadcast(x.shape, y.shape) is not None)
        both_integers = x.dtype.is_int and self.oracle.scope[b].dtype.is_int
        return self._from(_ON_PAIRS | (_ON_INTEGER_PAIRS if both_integers else {}), a=a, b=b)

    def _cast(self, a: str, x: Any) -> Statement:
        """A float that does not fit an integer has no defined value, so floats go by int32."""
        dtype = self.pick(self.allowed)
        through = '.cast("int32")' * (
            x.dtype.is_float and dtype.is_int and dtype is not dtypes.int32
        )
        return self._define(f'{a}{through}.cast("{dtype.name}")')

    def _reduce(self, a: str, x: Any) -> Statement:
        axis = self._number(0, x.ndim - 1)
        axes = self.pick([None, tuple(sorted({axis, self._number(0, x.ndim - 1)}))])
        table = _REDUCTIONS | (_FLOAT_REDUCTIONS if x.dtype.is_float else {})
        return self._from(table, a=a, axis=axis, axes=axes, keep=self.pick([False, True]))

    def _product(self, a: str, x: Any) -> Statement:
        inner = x.shape[-1]
        b = self._name(lambda y: inner in y.shape[-2:] and y.dtype is x.dtype is not dtypes.bool)
        turned = ".transpose(-1, -2)" * (self.oracle.scope[b].shape[-2:][0] != inner)
        if x.dtype in _WIDE and self.oracle.scope[b].ndim > 1 and not self._number(0, 3):
            scores = f"({a} @ {b}{turned} * 0.125).softmax()"
            return self._define(f"{scores} @ {b}{turned}.transpose(-1, -2)", "rounding")
        return self._define(f"{a} @ {b}{turned}")

    def _indexed(self, a: str, x: Any) -> Statement:
        i = self._name(lambda y: y.dtype.is_int and y.dtype.itemsize <= 4)
        index, axis = self.oracle.scope[i], self._number(0, x.ndim - 1)
        picks = f'{i}.cast("int32") % {x.shape[axis]}'
        if not self._number(0, 3):
            return Statement(f"{a}[{':, ' * axis}{picks}] = {self._number(0, 1)}")
        if index.shape != x.shape or x.dtype is dtypes.bool:
            return self._define(f"{a}[{':, ' * axis}{picks}]")
        b = self._name(lambda y: (y.shape, y.dtype) == (x.shape, x.dtype))
        forms = [f".gather({axis}, {picks})", f".scatter({axis}, {picks}, {b})"]
        return self._define(
            a + self.pick([*forms, f'.scatter_reduce({axis}, {picks}, {b}, "sum")'])
        )

    def _constant(self, _: str, x: Any) -> Statement:
        """The compiler knows the bounds of these, and so has many ways to simplify their users."""
        start, axis = self._number(-3, 1), self._number(0, x.ndim - 1)
        line = tuple(size if at == axis else 1 for at, size in enumerate(x.shape))
        return self._define(
            self.pick(
                [
                    f"Tensor.full({x.shape}, {self.pick([0, 1, 0.0, 1.0, -1.5, True])})",
                    f"Tensor.arange({start}, {start + x.shape[axis]}).reshape({line})",
                    f"Tensor.arange({start}, {start + math.prod(x.shape)}).reshape({x.shape})",
                ]
            )
        )

    def _windowed(self, a: str, x: Any) -> Statement:
        """Both operands are given leading axes of size 1 until they are images."""
        rank = max(x.ndim, self._number(3, 4))
        image = f"{a}.reshape({(1,) * (rank - x.ndim) + x.shape})"
        channels, *extents = ((1,) * rank + x.shape)[1 - rank :]
        kernel = tuple(self._number(1, min(size, 3)) for size in extents)
        options = f"stride={self._number(1, 3)}, padding={self._number(0, min(kernel) // 2)}"
        if not x.dtype.is_float or self._number(0, 2):
            b = self._name(lambda y: y.dtype is x.dtype is not dtypes.bool)
            groups = self.pick([1, channels])
            shape = (groups * self._number(1, 3), channels // groups, *kernel)
            weight = f"{b}.flatten()[:{math.prod(shape)}].reshape({shape})"
            return self._define(f"{image}.conv2d({weight}, groups={groups}, {options})")
        pools: dict[str, Kind] = {
            "{}.max_pool2d({}, {})": "kinked",
            "{}.avg_pool2d({}, {})": "rounding",
        }
        form = self.pick(list(pools))
        return self._define(form.format(image, kernel, options), pools[form])

    def _symbolic(self, a: str, x: Any) -> Statement:
        axis = self.pick([at for at, size in enumerate(x.shape) if size >= LARGEST_N])
        key = f"[{':, ' * axis}{self.pick([':n', 'n:', 'n - 1:n + n'][: x.shape[axis] // 2])}]"
        if not self._number(0, 2):
            return Statement(f"{a}{key}.assign({a}{key}.flip({self._number(0, x.ndim - 1)}))")
        forms = [f".sum({axis})", ".sum()"]
        forms += [f".flip({axis}).cumsum({axis}).sum({axis})"] * (not x.dtype.is_narrow_float)
        return self._define(a + key + self.pick(forms))

    def _write(self, a: str, x: Any) -> Statement:
        key = self._subscript(x.shape) if x.ndim and self._number(0, 2) else ""
        shape = eval(f"x{key}.shape", {"x": x, "n": 1})
        value = str(self._number(0, 1) == 1 if x.dtype is dtypes.bool else self._number(0, 4))
        if self._number(0, 5):
            value = self._name(
                lambda y: (
                    _broadcast(y.shape, shape) == shape and y.dtype.is_float <= x.dtype.is_float
                )
            )
            is_tracked = self.oracle.facts(value).tracked
            dtype = self.oracle.scope[value].dtype
            value += ".detach()" * (is_tracked and self.oracle.facts(a).is_input)
            value += f'.cast("{x.dtype.name}")' * (dtype is not x.dtype)
        forms = [f"{a}{key}.assign({value})", f"{a}{key or '[...]'} = {value}"]
        if x.dtype is not dtypes.bool:
            forms += [f"{a}{key or '[...]'} {operator} {value}" for operator in ("+=", "-=", "*=")]
        if x.ndim and not key:
            forms += [f"{a}.assign({a}.flip({self._number(0, x.ndim - 1)}))"]
            forms += [f"{a}[1:] = {a}[:-1]", f"{a}[[0, -1, 0]] = {a}[[-1, 0, {x.shape[0] // 2}]]"]
        return Statement(self.pick(forms))

    def _gradient(self, _: str, __: Any) -> Statement:
        scope = self.oracle.scope
        y = self.pick(
            [name for name in scope if name[0] == "v" and self.oracle.facts(name).tracked][-2:]
        )
        loss = self.pick([f"{y}.sum()", f"{y}.square().sum()"])
        return self._define(f"{loss}.gradient({PARAMETER})[0].detach().clone()", "gradient")

    def _effect(self, a: str, _: Any) -> Statement:
        forms = [f"{a}.realize()", f"{a}.realize({self._name()})", *[f"del {a}"] * (a[0] == "v")]
        return Statement(self.pick(forms), "effect")


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(a, b)
    except ValueError:
        return None
