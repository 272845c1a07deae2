"""Matrix products, formulas over named axes, and factorisations."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loomgrad import ops
from loomgrad.dtype import DType, DTypeLike, accumulator_of, least_upper_dtype, to_dtype
from loomgrad.errors import MismatchError
from loomgrad.tensor.arguments import as_tuple
from loomgrad.tensor.autocasting import narrowed
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import require
from loomgrad.uop import tensors
from loomgrad.uop.args import Size
from loomgrad.uop.shapes import count_hint, product, with_nodes, with_values

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


_DOTS = "..."
_EINSUM_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_AXIS_NAME = r"\w+|\.\.\."
_REARRANGE_SIDE = re.compile(r"(?:[\w\s]|\.\.\.|\((?:[\w\s]|\.\.\.)*\))*")


class LinearAlgebra(TensorBase):
    def _sum_of_products(
        self: Tensor,
        other: Tensor,
        axes: Sequence[int],
        dtype: DTypeLike | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Broadcasts, multiplies, sums `axes` away and adds `bias`, rounding once."""
        common = least_upper_dtype(self.dtype, other.dtype)
        result = common if dtype is None else to_dtype(dtype)
        wide = accumulator_of(least_upper_dtype(common, result))
        if wide.is_complex:
            return self._complex_product(other, axes, wide)._biased(bias, result, dtype)
        a, b = self._node.cast(common), other._node.cast(common)
        total = ops.dot(a, b, axes, wide)
        summed = [axis % len(total.shape) for axis in axes]
        kept = tuple(size for axis, size in enumerate(total.shape) if axis not in summed)
        if bias is None:
            return self._derive(tensors.reshape(total.cast(result), kept), other)
        return self._derive(tensors.reshape(total, kept), other)._biased(bias, result, dtype)

    def _biased(self: Tensor, bias: Tensor | None, unbiased: DType, asked: object) -> Tensor:
        """This sum plus `bias`, rounded once. The bias widens the result unless one was `asked`."""
        if bias is None:
            return self.cast(unbiased)
        return (self + bias).cast(unbiased if asked else least_upper_dtype(unbiased, bias.dtype))

    def dot(self: Tensor, w: Tensor, dtype: DTypeLike | None = None) -> Tensor:
        """The matrix product, with NumPy's rules for vectors and batches.

        >>> Tensor([[1, 2], [3, 4]]).dot(Tensor([1, 10])).tolist()
        [21, 43]
        """
        x, w = narrowed(self, self._as_tensor(w))
        return x._dot(w, dtype)

    image_dot = dot

    def _as_tensor(self: Tensor, x: Any) -> Tensor:
        given: Tensor = x if isinstance(x, TensorBase) else type(self)(x, self.device)  # type: ignore[assignment]
        return given

    def _dot(
        self: Tensor, w: Tensor, dtype: DTypeLike | None, bias: Tensor | None = None
    ) -> Tensor:
        if not self.ndim or not w.ndim or self.shape[-1] != w.shape[-min(w.ndim, 2)]:
            raise RuntimeError(f"cannot multiply matrices of shapes {self.shape} and {w.shape}")
        if w.ndim == 1:
            return self._sum_of_products(w, [-1], dtype, bias)
        columns = w.transpose(-1, -2)
        if self.ndim == 1:
            return self._sum_of_products(columns, [-1], dtype, bias)
        return self.unsqueeze(-2)._sum_of_products(columns.unsqueeze(-3), [-1], dtype, bias)

    def matmul(
        self: Tensor, x: Tensor, reverse: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        """`dot`, or with `reverse` that of `x` and this tensor.

        >>> Tensor([[1, 2], [3, 4]]).matmul(Tensor([1, 10]), reverse=True).tolist()
        [31, 42]
        """
        return self._as_tensor(x).dot(self, dtype) if reverse else self.dot(x, dtype)

    def __matmul__(self: Tensor, x: Tensor) -> Tensor:
        return self.dot(x)

    def __rmatmul__(self: Tensor, x: Tensor) -> Tensor:
        return self._as_tensor(x).dot(self)

    def __imatmul__(self: Tensor, x: Tensor) -> Tensor:
        return self.assign(self.dot(x))

    @classmethod
    def einsum(
        cls: type[Tensor], formula: str, *operands: Any, dtype: DTypeLike | None = None
    ) -> Tensor:
        """The sum of products that `formula` gives in Einstein's notation, taken pair by pair.

        >>> Tensor.einsum("ij,j->i", Tensor([[1, 2], [3, 4]]), Tensor([1, 10])).tolist()
        [21, 43]
        """
        given: tuple[Tensor, ...] = as_tuple(operands[0], operands[1:]) if operands else ()
        given = narrowed(*given) if len(given) > 1 else given
        inputs, output = _parse_einsum(formula, [each.ndim for each in given])
        sizes: dict[str, Size] = {}
        for operand, labels in zip(given, inputs, strict=True):
            for label, size in zip(labels, operand.shape, strict=True):
                if size != 1 and sizes.setdefault(label, size) != size:
                    shapes = [each.shape for each in given]
                    raise MismatchError(f"shapes {shapes} disagree on an axis of {formula!r}")
        common = least_upper_dtype(*(each.dtype for each in given))
        result = common if dtype is None else to_dtype(dtype)
        wide = accumulator_of(least_upper_dtype(common, result))
        terms = [each._without_repeats(labels) for each, labels in zip(given, inputs, strict=True)]

        def needed(*leaving: int) -> list[str]:
            """The labels of these terms that the output or another term has."""
            own = [label for at in leaving for label in terms[at][1]]
            others = {
                x for at, (_, labels) in enumerate(terms) if at not in leaving for x in labels
            }
            return [
                x for x in dict.fromkeys(output + own) if x in own and (x in output or x in others)
            ]

        for at, (term, labels) in enumerate(terms):
            if lone := [axis for axis, label in enumerate(labels) if label not in needed(at)]:
                kept = [label for axis, label in enumerate(labels) if axis not in lone]
                terms[at] = term.sum(lone, dtype=wide), kept
        while len(terms) > 1:
            pair = min(
                itertools.combinations(range(len(terms)), 2),
                key=lambda pair: count_hint(
                    with_nodes(sizes.get(label, 1)) for label in needed(*pair)
                ),
            )
            kept = needed(*pair)
            order = list(dict.fromkeys(kept + terms[pair[0]][1] + terms[pair[1]][1]))
            a, b = (terms[at][0]._with_axes(terms[at][1], order) for at in pair)
            terms[pair[0]] = a._sum_of_products(b, range(len(kept), len(order)), wide), kept
            del terms[pair[1]]
        return terms[0][0]._with_axes(terms[0][1], output).cast(result)

    def _without_repeats(self: Tensor, labels: list[str]) -> tuple[Tensor, list[str]]:
        """Takes the diagonal of axes that have one label."""
        x = self
        for label, count in Counter(labels).items():
            for _ in range(count - 1):
                first, second, *_others = (at for at, each in enumerate(labels) if each == label)
                if x.shape[first] != x.shape[second]:
                    raise MismatchError(f"the axes named {label} differ in shape {self.shape}")
                x = x.diagonal(0, first, second)
                labels = [each for at, each in enumerate(labels) if at not in (first, second)]
                labels.append(label)
        return x, labels

    def _with_axes(self: Tensor, labels: list[str], order: list[str]) -> Tensor:
        """A view with the axes of `order`: of size 1 where they are not among its own `labels`."""
        sizes = dict(zip(labels, self.shape, strict=True))
        moved = self.permute([labels.index(label) for label in order if label in sizes])
        return moved.reshape([sizes.get(label, 1) for label in order])

    def rearrange(self: Tensor, formula: str, **sizes: int) -> Tensor:
        """A view with axes split, reordered and merged, in the notation of einops.

        >>> Tensor.arange(6).rearrange("(row column) -> column row", row=2).tolist()
        [[0, 3], [1, 4], [2, 5]]
        """
        left, right = _parse_rearrange(formula, self.ndim)
        before, after = ([name for group in side for name in group] for side in (left, right))
        if len(set(before)) < len(before) or sorted(before) != sorted(after):
            raise MismatchError(f"each side of {formula!r} must name the same axes, once each")
        if len(left) != self.ndim or not set(sizes) <= set(before):
            raise MismatchError(f"{formula!r} with sizes {sizes} does not fit shape {self.shape}")
        opened = self
        for axis, group in reversed(list(enumerate(left))):
            try:
                opened = opened.unflatten(axis, [sizes.get(name, -1) for name in group])
            except (ValueError, RuntimeError):
                raise MismatchError(
                    f"sizes {sizes} do not split axis {axis} of {self.shape} as in {formula!r}"
                ) from None
        found = dict(zip(before, opened.shape, strict=True))
        merged = [product(found[name] for name in group) for group in right]
        return opened._with_axes(before, after).reshape(merged)

    def _matrix_shape(self: Tensor, action: str) -> tuple[int, int]:
        if self.ndim < 2:
            raise MismatchError(f"{action} needs at least two axes, not shape {self.shape}")
        return self._static_size(-2, "decompose"), self._static_size(-1, "decompose")

    def _matrices(self: Tensor, action: str) -> Tensor:
        """This tensor, with the sizes of its last two axes fixed."""
        return self.reshape(*self.shape[:-2], *with_values(self._matrix_shape(action)))

    def _if_finite(self: Tensor, action: str, read: Tensor) -> Tensor:
        return require(self, read.isfinite(), f"{action}: a matrix has an infinity or a NaN")

    def _swapped(self: Tensor) -> Tensor:
        return self.transpose(-1, -2)

    def qr(self: Tensor) -> tuple[Tensor, Tensor]:
        """`linalg.qr` in the mode "complete": Q is square, and R has this shape.

        >>> q, r = Tensor([[3.0], [4.0]]).qr()
        >>> q.shape, r.round().tolist()
        ((2, 2), [[-5.0], [0.0]])
        """
        return self._qr(is_complete=True)

    def _qr(self: Tensor, is_complete: bool) -> tuple[Tensor, Tensor]:
        q, r = ops.linalg.qr(self._matrices("qr")._as_float()._node, is_complete=is_complete)
        return self._derive(q)._rounded_like(self), self._derive(r)._rounded_like(self)

    def svd(self: Tensor, full_matrices: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """`linalg.svd`: U, the singular values from largest to smallest, and Vᵀ.

        >>> Tensor([[0.0, 2.0], [3.0, 0.0]]).svd()[1].tolist()
        [3.0, 2.0]
        """
        x = self._matrices("svd")._as_float()
        found = ops.linalg.svd(x._if_finite("svd", x)._node, is_full=bool(full_matrices))
        u, values, vt = (self._derive(each)._rounded_like(self) for each in found)
        return u, values.squeeze(-2), vt

    def newton_schulz(
        self: Tensor, steps: int, params: Sequence[float], eps: float = 1e-7
    ) -> Tensor:
        """Scales to unit norm, then applies an odd polynomial to the singular values `steps` times.

        `params` are the coefficients of s, s³, s⁵ and so on.

        >>> Tensor([[0.0, 2.0], [3.0, 0.0]]).newton_schulz(8, (1.5, -0.5)).round().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
        """
        rows, columns = self._matrix_shape("newton_schulz")
        if not params:
            raise ValueError("newton_schulz needs at least one coefficient")
        if rows > columns:
            return self._swapped().newton_schulz(steps, params, eps)._swapped()
        x = self._as_float()
        x = x / (x.square().sum((-2, -1), keepdim=True)._root_of_sum() + eps)
        for _ in range(steps):
            x = x.contiguous()
            gram = x @ x._swapped()
            higher = None  # by Horner's rule, on the smaller square matrices
            for coefficient in reversed(params[1:]):
                higher = (
                    gram * coefficient if higher is None else gram * coefficient + gram @ higher
                )
            x = x * params[0] if higher is None else x * params[0] + higher @ x
        return x._rounded_like(self)


def _unnamed(count: int) -> list[str]:
    """Names for the axes that dots stand for. They count from the last, as broadcasting does."""
    return [f".{at}" for at in reversed(range(count))]


def _with_dots_as(names: Sequence[str], axes: list[str]) -> list[str]:
    return [each for name in names for each in (axes if name == _DOTS else [name])]


def _parse_einsum(formula: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand, and those of the output."""
    left, arrow, right = formula.replace(" ", "").partition("->")
    terms = [*left.split(","), right]
    if not all(map(_EINSUM_TERM.fullmatch, terms)):
        raise MismatchError(f"{formula!r} is not a formula like 'ij,jk->ik'")
    *written, output = (re.findall(r"\.\.\.|\w", term) for term in terms)
    spare = [_unnamed(rank - len(names) + 1) for names, rank in zip(written, ranks, strict=False)]
    inputs = list(map(_with_dots_as, written, spare))
    if len(written) != len(ranks) or list(map(len, inputs)) != ranks:
        raise MismatchError(f"{formula!r} does not fit operands with {ranks} axes")
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        output = [_DOTS, *sorted(x for x, count in counts.items() if count == 1 and x.isalpha())]
    output = _with_dots_as(output, _unnamed(sum(not label.isalpha() for label in counts)))
    if len(set(output)) < len(output) or not set(output) <= set(counts):
        raise MismatchError(f"the output of {formula!r} must name axes of its inputs, once each")
    return inputs, output


def _parse_rearrange(formula: str, rank: int) -> list[list[list[str]]]:
    """For each side, the names that make up each axis."""
    sides = formula.replace("…", _DOTS).split("->")
    if len(sides) != 2 or not all(map(_REARRANGE_SIDE.fullmatch, sides)):
        raise MismatchError(f"{formula!r} is not a formula like 'a (b c) -> (a b) c'")
    written = [re.findall(rf"\(.*?\)|{_AXIS_NAME}", side) for side in sides]
    spare = _unnamed(rank - len(written[0]) + 1) if _DOTS in written[0] else [_DOTS]

    def names_in(axis: str) -> list[str]:
        names = re.findall(_AXIS_NAME, axis) if axis.startswith("(") else [axis]
        return [name for name in _with_dots_as(names, spare) if name != "1"]

    return [[names_in(axis) for axis in _with_dots_as(side, spare)] for side in written]
