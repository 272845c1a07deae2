"""Losses over class labels, with no matrix of one-hot rows."""

from __future__ import annotations

from typing import Any

from loomgrad import Tensor
from loomgrad.extend import require, require_index
from loomgrad_aten.dtypes import widened
from loomgrad_aten.operators.indexing import rows
from loomgrad_aten.operators.reductions import positions
from loomgrad_aten.table import Out, always, aten, lowers

_NONE, _MEAN = 0, 1


def _weights(labels: Tensor, weight: Tensor | None, ignored: int, like: Tensor) -> Tensor:
    counted = labels.ne(ignored)
    return counted.cast(like.dtype) if weight is None else counted.where(rows(weight, labels), 0)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(out: Out, x: Tensor, labels: Tensor, weight: Any, how: int, ignored: int) -> Any:
    axis, x = int(x.ndim > 1), widened(x)
    labels = labels if axis else labels.reshape(())
    labels = require_index(labels.long(), x.shape[axis], ignored)
    picked = x.gather(axis, labels.unsqueeze(axis), strict=False).squeeze(axis)
    weights = widened(_weights(labels, weight, ignored, x))
    losses = labels.ne(ignored).where(-picked * weights, 0)
    if how == _NONE and axis:
        return losses, out.full((), 0)
    return losses.sum() / weights.sum() if how == _MEAN else losses.sum(), weights.sum()


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def _nll_loss_backward(out: Out, g: Tensor, x: Tensor, labels: Tensor, *options: Any) -> Tensor:
    (weight, how, ignored, total), axis = options, int(x.ndim > 1)
    labels = (labels if axis else labels.reshape(())).long()
    g = widened(g) / widened(total) if how == _MEAN else widened(g)
    g = -g * widened(_weights(labels, weight, ignored, g))
    hot = labels.ne(ignored).where(labels, -1).int().unsqueeze(axis).eq(positions(x, axis))
    return hot.where(g.unsqueeze(axis), 0)


def _for_each_row(g: Tensor, x: Tensor, how: int) -> Tensor:
    """The gradient of each term of a margin loss."""
    found: Tensor = widened(g).reshape(-1, 1) / (x.numel() if how == _MEAN else x.shape[-1])
    return found


def _matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(1, -1)


@lowers(aten.multi_margin_loss_backward, reads_data=always)  # it has no meta kernel
def _multi_margin_backward(out: Out, g: Tensor, x: Tensor, labels: Tensor, *options: Any) -> Tensor:
    (p, margin, weight, how), scores, labels = options, _matrix(widened(x)), labels.reshape(-1, 1)
    excess = margin - scores.gather(1, labels) + scores
    slopes = _for_each_row(g, scores, how) * (1 if p == 1 else excess * 2)
    slopes = slopes if weight is None else slopes * rows(weight.flatten(), labels)
    is_label = labels.eq(positions(scores, 1))
    slopes = ((excess > 0) & ~is_label).where(slopes, 0)
    return is_label.where(-slopes.sum(1, keepdim=True), slopes).reshape(x.shape).cast(x.dtype)


@lowers(aten.multilabel_margin_loss_backward, reads_data=always)  # it has no meta kernel
def _multilabel_margin_backward(
    out: Out, g: Tensor, x: Tensor, labels: Tensor, how: int, is_label: Tensor
) -> Tensor:
    scores, labels = _matrix(widened(x)), _matrix(labels)
    counts = (labels < 0).int().cumsum(1).eq(0).unsqueeze(2) & _matrix(is_label).eq(0).unsqueeze(1)
    excess = 1 - scores.gather(1, labels, strict=False).unsqueeze(2) + scores.unsqueeze(1)
    hits = (counts & (excess > 0)).cast(scores.dtype)
    total = hits.sum(1).scatter_reduce(1, labels, -hits.sum(2), "sum", strict=False)
    return (total * _for_each_row(g, scores, how)).reshape(x.shape).cast(x.dtype)


@lowers(aten.binary_cross_entropy)
def _binary_cross_entropy(out: Out, x: Tensor, y: Tensor, weight: Any, how: int) -> Tensor:
    if x.dtype is not y.dtype:
        raise RuntimeError(f"Found dtype {y.dtype.name} but expected {x.dtype.name}")
    x, y = widened(x), widened(y)
    for name, each in {"input": x, "target": y}.items():
        x = require(
            x, (each >= 0) & (each <= 1), f"all elements of {name} should be between 0 and 1"
        )
    losses = (y - 1) * (-x).log1p().maximum(-100) - y * x.log().maximum(-100)
    losses = losses if weight is None else losses * widened(weight)
    return losses if how == _NONE else losses.mean() if how == _MEAN else losses.sum()
