"""Loss functions. Each takes a `reduction` of "mean", "sum" or "none"."""

from __future__ import annotations

from typing import Self, TypeVar

from loomgrad.dtype import dtypes
from loomgrad.errors import MismatchError
from loomgrad.tensor.pooling import Pooling
from loomgrad.uop import tensors
from loomgrad.uop.shapes import product

_LEAST_LOG = -100

T = TypeVar("T", bound="Losses")


class Losses(Pooling):
    def _reduced_loss(self, reduction: str, weights: Self | None = None) -> Self:
        """With `weights`, a mean divides by their sum instead of the number of elements."""
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
        if reduction == "mean":
            return self.mean() if weights is None else self.sum() / weights.sum()
        return self.sum() if reduction == "sum" else self

    def _of_classes(self, labels: Self, axis: int) -> Self:
        """The element that each label names along `axis`; 0 for one that is out of range."""
        if not self.ndim or labels.shape != self.shape[:axis] + self.shape[axis + 1 :]:
            raise MismatchError(
                f"labels {labels.shape} do not fit {self.shape} with classes on axis {axis}"
            )
        whole = labels if labels.dtype.is_int else labels.int()
        return self.gather(axis, whole.unsqueeze(axis)).squeeze(axis)

    def _smoothed_loss(self, labels: Self, axis: int, smoothing: float) -> Self:
        """The cross entropy of these logits, for class numbers or for probabilities."""
        if not 0 <= smoothing <= 1:
            raise MismatchError(f"label_smoothing must be from 0 to 1, not {smoothing}")
        x = self._as_float()
        logs = x.log_softmax(axis)
        if labels.shape == self.shape:
            loss = -(labels * logs).sum(axis)
        else:
            whole = labels if labels.dtype.is_int else labels.int()
            loss = -logs._of_classes(whole, axis)
            loss = loss._with_gradient(_class_loss_gradient, x, whole, axis=axis)
        return loss * (1 - smoothing) - logs.mean(axis) * smoothing if smoothing else loss

    def binary_crossentropy(self, Y: Self, reduction: str = "mean") -> Self:
        """The cross entropy of these probabilities and targets `Y`. Logarithms stop at -100.

        >>> round(Tensor([0.5, 0.5]).binary_crossentropy(Tensor([1, 0])).item(), 4)
        0.6931
        """
        (p, y), dtype = self._as_floats(Y)
        logs = (
            p.eq(0).where(_LEAST_LOG, p.eq(0).where(1, p).log()).clamp(_LEAST_LOG),
            p.eq(1).where(_LEAST_LOG, p.eq(1).where(0, -p)._log1p()),
        )
        return (-y * logs[0] - (1 - y) * logs[1])._reduced_loss(reduction).cast(dtype)

    def binary_crossentropy_logits(
        self, Y: Self, reduction: str = "mean", pos_weight: Self | None = None
    ) -> Self:
        """`binary_crossentropy` of the sigmoid of these logits, without its underflow.

        >>> round(Tensor([0.0, 0.0]).binary_crossentropy_logits(Tensor([1, 0])).item(), 4)
        0.6931
        """
        (x, y, weight), dtype = self._as_floats(Y, 1 if pos_weight is None else pos_weight)
        loss = weight * y * (-x).softplus() + (1 - y) * x.softplus()
        return loss._reduced_loss(reduction).cast(dtype)

    def sparse_categorical_crossentropy(
        self, Y: Self, ignore_index: int = -1, label_smoothing: float = 0.0, reduction: str = "mean"
    ) -> Self:
        """The cross entropy of logits, classes last, and class numbers. -1 ignores nothing.

        >>> round(Tensor([[0.0, 0.0]]).sparse_categorical_crossentropy(Tensor([1])).item(), 4)
        0.6931
        """
        labels = Y.reshape(self.shape[:-1]) if Y.numel() == product(self.shape[:-1]) else Y
        if labels.shape == self.shape:
            raise MismatchError(f"logits of shape {self.shape} need labels of {self.shape[:-1]}")
        loss = self._smoothed_loss(labels, self._axis(-1), label_smoothing)
        if ignore_index == -1:
            return loss._reduced_loss(reduction)._rounded_like(self)
        counted = labels._differs_from(ignore_index)
        return counted.where(loss, 0)._reduced_loss(reduction, counted)._rounded_like(self)

    def _differs_from(self, label: int | None) -> Self:
        if label is None or not self.dtype.min <= label <= self.dtype.max:
            return self.ones_like(dtype="bool", requires_grad=False)
        return self.ne(label)

    def cross_entropy(self, Y: Self, reduction: str = "mean", label_smoothing: float = 0.0) -> Self:
        """The cross entropy of logits, classes on axis 1, and class numbers or probabilities.

        >>> round(Tensor([[0.0, 0.0]]).cross_entropy(Tensor([1])).item(), 4)
        0.6931
        """
        loss = self._smoothed_loss(Y, int(self.ndim > 1), label_smoothing)
        return loss._reduced_loss(reduction)._rounded_like(self)

    def nll_loss(
        self,
        Y: Self,
        weight: Self | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
    ) -> Self:
        """Minus these log-probabilities, classes on axis 1, at the class numbers `Y`.

        >>> Tensor([[-1.0, -2.0], [-3.0, -4.0]]).nll_loss(Tensor([0, 1])).item()
        2.5
        """
        loss = -self._as_float()._of_classes(Y, int(self.ndim > 1))
        counted = Y._differs_from(ignore_index)
        weights = counted if weight is None else counted.where(weight._as_float()._rows(Y.int()), 0)
        return (
            counted.where(loss * weights, 0)._reduced_loss(reduction, weights)._rounded_like(self)
        )


def _class_loss_gradient(g: T, _: T, x: T, labels: T, axis: int) -> tuple[T, None]:
    """The softmax less 1 at the label, which spares the sum in `log_softmax`'s own gradient."""
    counted = x.ones_like(dtype=dtypes.bool, requires_grad=False)._of_classes(labels, axis)
    g, label = counted.where(g, 0).unsqueeze(axis), labels.unsqueeze(axis)._node
    position = tensors.positions(x.shape, axis).cast(wide := max(label.dtype, dtypes.int32))
    is_label = labels._derive(label.cast(wide).eq(position))
    return x.log_softmax(axis).exp() * g - is_label.where(g, 0), None
