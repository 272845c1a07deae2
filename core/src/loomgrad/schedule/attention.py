"""Recognises softmax attention and its gradients, named or hand-written, so as to store no score.

A softmax of a product is fused if all that is made of it ends in sums of three kinds: the softmax
times a value; any other expression of it times a value, which recomputes it from the statistics of
its rows; and the sum over each row that its gradient needs, which is had from the result instead.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from loomgrad.dtype import dtypes
from loomgrad.plugin.target import Target
from loomgrad.schedule.costs import is_contraction
from loomgrad.schedule.prepare import is_widening
from loomgrad.schedule.scores import Factors, attend, has_more_ops, last_axes, leaves_of
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape, Statistic
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.pattern import UPat
from loomgrad.uop.shapes import upper

_MOST_SCORE_OPS = 48
_SPARE_BUFFERS = 5  # for results and scratch


def _maybe_cast(pattern: UPat) -> UPat:
    return UPat.any(pattern, pattern.cast(dtypes.floats))


def _reduced(pattern: UPat, name: str) -> UPat:
    return UPat(Ops.REDUCE_AXIS, dtypes.float32, (pattern,), name=name)


_scores = UPat.var("scores")
_powers = UPat(Ops.EXP, src=(_scores - _reduced(_scores, "largest"),), name="powers")
_total = _reduced(UPat.var("powers"), "total")
_SOFTMAX = UPat.any(_powers * UPat(Ops.RECIP, src=(_total,)), _powers / _total)
_PRODUCT = UPat(Ops.RESHAPE, src=(_maybe_cast(_reduced(UPat(Ops.MUL), "sum")),))


def recognise_attention(
    graph: UOp, wanted: set[UOp], target_of: Callable[[str], Target]
) -> tuple[UOp, set[UOp]]:
    """The graph with ATTEND where nothing else needs the scores, and `wanted` as it is there."""
    nodes = graph.toposort()
    found = [(node, match) for node in nodes for match in _SOFTMAX.match(node, {})]
    if not found:
        return graph, wanted
    survey = _Survey({node: at for at, node in enumerate(nodes)}, defaultdict(list), wanted)
    for node in nodes:
        for source in dict.fromkeys(node.src):
            survey.consumers[source].append(node)
    fused: dict[UOp, UOp] = {}
    for softmax, match in found:
        if softmax.device is not None:
            fused |= _Softmax(softmax, match, target_of(str(softmax.device)), survey).fused()
    rebuilt: dict[UOp, UOp] = {}
    for node in toposort([graph], sources=lambda node: fused.get(node, node).src):
        new = fused.get(node, node)
        rebuilt[node] = new.with_src(*[rebuilt[source] for source in new.src])
    return rebuilt[graph], {rebuilt[node] for node in wanted if node in rebuilt}


class _Survey(NamedTuple):
    position: dict[UOp, int]
    consumers: dict[UOp, list[UOp]]
    wanted: Collection[UOp]


class _Weighing(NamedTuple):
    """A sum of `weights * value`, laid out as ATTEND has it. `order` leads there from the sum."""

    weights: UOp
    value: UOp
    transposed: bool
    order: tuple[int, ...]
    batch_axes: tuple[int, ...]  # summed as well

    def as_written(self, result: UOp) -> UOp:
        moved = last_axes(result, *map(self.order.index, range(3)))
        return tensors.reduce(moved, Ops.ADD, self.batch_axes)


class _Softmax:
    def __init__(self, node: UOp, parts: dict[str, UOp], target: Target, survey: _Survey) -> None:
        self.node, self.target, self.survey = node, target, survey
        self.scores, self.largest, self.total = parts["scores"], parts["largest"], parts["total"]
        self.scale = self.total.alu(Ops.RECIP)
        self.shape: Shape = node.shape
        self.weighings: dict[UOp, _Weighing] = {}
        self.row_sums: dict[UOp, Factors] = {}
        self.inner: set[UOp] = set()

    def fused(self) -> dict[UOp, UOp]:
        """What replaces each sum that it ends in; nothing, if its scores must be stored."""
        last = (len(self.shape) - 1,)
        along_keys = (self.largest.arg, self.total.arg) == ((Ops.MAX, last), (Ops.ADD, last))
        if not along_keys or len(self.shape) < 2 or has_more_ops(self.scores, _MOST_SCORE_OPS):
            return {}
        products = self._products_in(self.scores)
        if len(products) != 1 or upper(self.shape[-2]) < self.target.attention_queries:
            return {}
        ((self.leaf, self.product),) = products.items()
        if not self._find_ends() or not self._can_recompute():
            return {}
        return self._replacements()

    def _is_narrow(self, size: object) -> bool:
        return isinstance(size, int) and 1 < size <= self.target.attention_width

    def _products_in(self, scores: UOp) -> dict[UOp, Factors]:
        found = ((leaf, self._as_product(leaf)) for leaf in leaves_of(scores))
        return {leaf: product for leaf, product in found if product is not None}

    def _as_product(self, leaf: UOp) -> Factors | None:
        match = next(iter(_PRODUCT.match(leaf, {})), None)
        if match is None or leaf.shape != self.shape or match["sum"].arg.op is not Ops.ADD:
            return None
        terms, axes = match["sum"].src[0], match["sum"].arg.axes
        for depth in self._places_of_a_third_axis(terms):
            order = *[axis for axis in range(3) if axis != depth], depth
            query, key = (last_axes(each, *order) for each in terms.src)
            if (
                axes == (len(terms.shape) - 3 + depth,)
                and query.shape[-2] == key.shape[-3] == 1
                and query.shape[-1] == key.shape[-1]
                and (self.shape[-2] == 1 or is_contraction(match["sum"]))
            ):
                return Factors(query, key, leaf.dtype)
        return None

    def _places_of_a_third_axis(self, terms: UOp) -> Iterator[int]:
        """Where among their last three axes `terms` have a narrow one that the scores lack."""
        for place in range(3 if len(terms.shape) == len(self.shape) + 1 else 0):
            at = len(terms.shape) - 3 + place
            rest = terms.shape[:at] + terms.shape[at + 1 :]
            if rest == self.shape and self._is_narrow(terms.shape[at]):
                yield place

    def _as_weighing(self, total: UOp) -> _Weighing | None:
        terms, first = total.src[0], len(self.shape) - 2
        summed = [axis - first for axis in total.arg.axes if axis >= first]
        if len(summed) != 1 or not (self.shape[-2] == 1 or is_contraction(total)):
            return None
        for spread, value in terms.src, terms.src[::-1]:
            weights = spread.src[0] if is_widening(spread) else spread
            reshaped = weights.op is Ops.RESHAPE and weights.src[0].shape == self.shape
            if not reshaped or weights not in self.inner:
                continue
            for width in self._places_of_a_third_axis(terms):
                if width == summed[0] or weights.shape[first + width] != 1:
                    continue
                rows = 3 - width - summed[0]
                order, batch = (rows, width, summed[0]), total.arg.axes[:-1]
                value = last_axes(value, *order)
                if value.shape[-3:] == (
                    1,
                    terms.shape[first + width],
                    terms.shape[first + summed[0]],
                ):
                    return _Weighing(weights.src[0], value, summed[0] < rows, order, batch)
                break
        return None

    def _as_row_sum(self, total: UOp) -> Factors | None:
        """The product g in the sum of g * softmax over each row."""
        if total.arg != self.total.arg or self.node not in total.src[0].src:
            return None
        first, second = total.src[0].src
        other = second if first is self.node else first
        return self._as_product(other.src[0] if is_widening(other) else other)

    def _find_ends(self) -> bool:
        """Follows all that uses the product, until each path has ended in a sum."""
        pending = [next(iter(_PRODUCT.match(self.leaf, {})))["sum"].src[0]]
        self.start = self.survey.position[pending[0]]
        while pending:
            node = pending.pop()
            if node.op is Ops.REDUCE_AXIS and node.arg.op is Ops.ADD and node.src[0].op is Ops.MUL:
                if node.dtype is not dtypes.float32:
                    return False
                if weighing := self._as_weighing(node):
                    self.weighings[node] = weighing
                    continue
                if product := self._as_row_sum(node):
                    self.row_sums[node] = product
                    continue
            if node not in self.inner:
                too_far = node.op is Ops.SINK or len(self.inner) > 2 * _MOST_SCORE_OPS
                if too_far or node in self.survey.wanted:
                    return False
                self.inner.add(node)
                pending += self.survey.consumers[node]
        return True

    def _can_recompute(self) -> bool:
        """Whether each kernel would have all that it needs beside the scores, and room for it."""
        known = {self.leaf, self.largest, self.total, self.scale}
        for weighing in self.weighings.values():
            leaves = leaves_of(weighing.weights)
            stored = [leaf for leaf in leaves if leaf.device is not None]
            beside = {*leaves, *toposort([weighing.value], self._is_new_or_inner)} - known
            if (
                self.leaf not in leaves
                or not self.inner.isdisjoint(beside)
                or has_more_ops(weighing.weights, _MOST_SCORE_OPS)
                or len(stored) + _SPARE_BUFFERS > self.target.max_buffers
            ):
                return False
        operands = [operand for product in self.row_sums.values() for operand in product[:2]]
        beside = {*leaves_of(self.scores), *toposort(operands, self._is_new_or_inner)}
        return self.inner.isdisjoint(beside - {self.leaf})

    def _is_new_or_inner(self, node: UOp) -> bool:
        return node not in self.survey.position or node in self.inner

    def _is_forward(self, weighing: _Weighing) -> bool:
        weights = weighing.weights
        plain = self.node in (weights, weights.src[0] if weights.op is Ops.CAST else None)
        return plain and not weighing.transposed and not weighing.batch_axes

    def _attend_to(self, value: UOp) -> UOp:
        return attend(self.scores, value, {self.leaf: self.product}, True, False)

    def _replacements(self) -> dict[UOp, UOp]:
        fused: dict[UOp, UOp] = {}
        results: dict[UOp, tuple[UOp, UOp]] = {}  # by value: the result's last form, and its first
        for total, weighing in self.weighings.items():
            if self._is_forward(weighing):
                fused[total] = weighing.as_written(self._attend_to(weighing.value))
                if weighing.order == (0, 1, 2):
                    results[weighing.value] = self._last_form(total)
            else:
                fused[total] = weighing.as_written(self._chain(weighing))
        for total, (gradient, key, _) in self.row_sums.items():
            # Σ softmax · (gradient @ valueᵀ) is Σ gradient · (softmax @ value).
            value = self._as_value(key, results)
            result = results.setdefault(value, (self._attend_to(value),) * 2)[1]
            terms = last_axes(gradient, 0, 2, 1) * result.cast(dtypes.float32)
            sums = tensors.reduce(terms, Ops.ADD, [len(self.shape) - 1])
            fused[total] = tensors.reshape(sums, total.shape)
        hosts = (last for value, (last, _) in results.items() if self._is_independent(value))
        host = next(hosts, None)
        if host is None:  # only the statistics are needed, and any value will do
            host = self._attend_to(last_axes(self.product.key, 0, 2, 1))
        for node, op in (self.largest, Ops.MAX), (self.scale, Ops.ADD):
            fused[node] = UOp(Ops.ROW_STATISTIC, node.dtype, (host,), Statistic(op, node.shape))
        return fused | {self.total: fused[self.scale].alu(Ops.RECIP)}

    def _as_value(self, key: UOp, known: Collection[UOp]) -> UOp:
        """A gradient's key factor as the value that it was."""
        was = key.src[0] if key.op is Ops.PERMUTE else None
        value = last_axes(key, 0, 2, 1)
        return was if was in known and key.arg == value.arg and was is not None else value

    def _chain(self, weighing: _Weighing) -> UOp:
        others = self._products_in(weighing.weights)
        products = {self.leaf: others.pop(self.leaf)}
        for leaf, product in list(others.items())[:1]:
            # A gradient stays unrounded, as it is in the sum over its row.
            unrounded = all(map(is_widening, self.survey.consumers[leaf]))
            products[leaf] = product._replace(dtype=dtypes.float32) if unrounded else product
        return attend(weighing.weights, weighing.value, products, False, weighing.transposed)

    def _last_form(self, result: UOp) -> tuple[UOp, UOp]:
        """Where casts and moves leave `result`, which is what gets stored; and that moved back."""
        steps = [result]
        while (
            steps[-1] not in self.survey.wanted
            and len(uses := self.survey.consumers[steps[-1]]) == 1
        ):
            rounds = uses[0].op is Ops.CAST and uses[0].dtype.itemsize == 2 and len(steps) == 1
            if not (
                uses[0].op in (Ops.RESHAPE, Ops.PERMUTE) or (rounds and uses[0].dtype.is_float)
            ):
                break
            steps.append(uses[0])
        back = steps[-1]
        for step in reversed(steps[1:]):
            if step.op is Ops.PERMUTE:
                back = tensors.permute(back, [step.arg.index(at) for at in range(len(step.arg))])
            else:
                back = tensors.reshape(back, step.src[0].shape)
        return steps[-1], back

    def _is_independent(self, value: UOp) -> bool:
        position = self.survey.position
        later = toposort([value], lambda node: position.get(node, self.start) >= self.start)
        return self.inner.isdisjoint(later)
