"""Loss functions. Each takes a `reduction` of "mean", "sum" or "none"."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomgrad.dtype import dtypes, least_upper_float
from loomgrad.errors import MismatchError
from loomgrad.tensor.autocasting import loss_dtype
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import class_labels, require
from loomgrad.tensor.composites import composite
from loomgrad.uop import tensors
from loomgrad.uop.shapes import product

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


_LEAST_LOG = -100


class Losses(TensorBase):
    def _reduced_loss(self: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
        """With `weights`, a mean divides by their sum instead of the number of elements."""
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
        if reduction == "mean":
            return self.mean() if weights is None else self.sum() / weights.sum()
        return self.sum() if reduction == "sum" else self

    def _loss_of(self: Tensor, x: Tensor) -> Tensor:
        """This loss, which was computed from `x._as_float()`, in its final dtype."""
        dtype = loss_dtype(least_upper_float(x.dtype))
        return self if dtype is self.dtype else self.cast(dtype)

    def _labels(self: Tensor, labels: Tensor, axis: int, ignored: int | None) -> Tensor:
        """`labels` as integers, checked against the classes that this tensor has on `axis`."""
        if not self.ndim or labels.shape != self.shape[:axis] + self.shape[axis + 1 :]:
            raise MismatchError(
                f"labels {labels.shape} do not fit {self.shape} with classes on axis {axis}"
            )
        whole = labels if labels.dtype.is_int else labels.int()
        if labels.dtype.is_float:
            whole = require(whole, whole == labels, "class labels must be whole numbers")
        return whole._derive(class_labels(whole, self.shape[axis], ignored))

    def _of_classes(self: Tensor, labels: Tensor, axis: int) -> Tensor:
        """The element that each label names along `axis`; 0 for one that is out of range."""
        return self._gather(axis, labels.unsqueeze(axis)).squeeze(axis)

    def _class_weights(self: Tensor, weight: Tensor | None, axis: int) -> Tensor | None:
        if weight is not None and weight.shape != (self.shape[axis],):
            raise MismatchError(f"{self.shape[axis]} classes cannot have weights {weight.shape}")
        return None if weight is None else weight._as_float()

    def _reduced_by_label(
        self: Tensor, labels: Tensor, ignored: int | None, weight: Tensor | None, reduction: str
    ) -> Tensor:
        """Leaves ignored labels out. A mean divides by the total weight of the others."""
        if ignored is None or not labels.dtype.min <= ignored <= labels.dtype.max:
            return self._reduced_loss(reduction, None if weight is None else weight._rows(labels))
        counted = labels.ne(ignored)
        weights = counted if weight is None else counted.where(weight._rows(labels), 0)
        return counted.where(self, 0)._reduced_loss(reduction, weights)

    def _cross_entropy(
        self: Tensor,
        targets: Tensor,
        axis: int,
        smoothing: float,
        ignored: int | None,
        weight: Tensor | None,
        reduction: str,
    ) -> Tensor:
        """The cross entropy of these logits, for class numbers or for probabilities."""
        if not 0 <= smoothing <= 1:
            raise MismatchError(f"label_smoothing must be from 0 to 1, not {smoothing}")
        x, weight = self._as_float(), self._class_weights(weight, axis)
        weighted = logs = x.log_softmax(axis)
        if weight is not None:
            weighted = logs * weight.reshape(-1, *[1] * (self.ndim - axis - 1))
        if targets.shape == self.shape:
            loss, labels = -(targets * weighted).sum(axis), None
        else:
            labels = self._labels(targets, axis, ignored)
            loss = _class_loss(x, labels, axis)
            loss = loss if weight is None else loss * weight._rows(labels)
        if smoothing:
            loss = loss * (1 - smoothing) - weighted.mean(axis) * smoothing
        if labels is None:
            return loss._reduced_loss(reduction)._loss_of(self)
        return loss._reduced_by_label(labels, ignored, weight, reduction)._loss_of(self)

    def binary_crossentropy(self: Tensor, Y: Tensor, reduction: str = "mean") -> Tensor:
        """The cross entropy of these probabilities and targets `Y`. Logarithms stop at -100.

        >>> round(Tensor([0.5, 0.5]).binary_crossentropy(Tensor([1, 0])).item(), 4)
        0.6931
        """
        (p, y), dtype = self._as_floats(Y)
        logs = (
            p.eq(0).where(_LEAST_LOG, p.eq(0).where(1, p).log()).clamp(_LEAST_LOG),
            p.eq(1).where(_LEAST_LOG, p.eq(1).where(0, -p).log1p()),
        )
        return (-y * logs[0] - (1 - y) * logs[1])._reduced_loss(reduction).cast(loss_dtype(dtype))

    def binary_crossentropy_logits(
        self: Tensor, Y: Tensor, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> Tensor:
        """`binary_crossentropy` of the sigmoid of these logits, without its underflow.

        >>> round(Tensor([0.0, 0.0]).binary_crossentropy_logits(Tensor([1, 0])).item(), 4)
        0.6931
        """
        (x, y, weight), dtype = self._as_floats(Y, 1 if pos_weight is None else pos_weight)
        loss = weight * y * (-x).softplus() + (1 - y) * x.softplus()
        return loss._reduced_loss(reduction).cast(loss_dtype(dtype))

    def sparse_categorical_crossentropy(
        self: Tensor,
        Y: Tensor,
        ignore_index: int = -1,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        """The cross entropy of logits, classes last, and class numbers.

        Labels equal to `ignore_index` are left out, also of a mean's count.

        >>> round(Tensor([[0.0, 0.0]]).sparse_categorical_crossentropy(Tensor([1])).item(), 4)
        0.6931
        """
        labels = Y.reshape(self.shape[:-1]) if Y.numel() == product(self.shape[:-1]) else Y
        if labels.shape == self.shape:
            raise MismatchError(f"logits of shape {self.shape} need labels of {self.shape[:-1]}")
        axis = self._axis(-1)
        return self._cross_entropy(labels, axis, label_smoothing, ignore_index, None, reduction)

    def cross_entropy(
        self: Tensor,
        Y: Tensor,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        ignore_index: int | None = -100,
        weight: Tensor | None = None,
    ) -> Tensor:
        """The cross entropy of logits, classes on axis 1, and class numbers or probabilities.

        Labels equal to `ignore_index` are left out, also of a mean's count. `weight` has an
        element for each class.

        >>> round(Tensor([[0.0, 0.0], [5.0, 1.0]]).cross_entropy(Tensor([1, -100])).item(), 4)
        0.6931
        """
        axis = int(self.ndim > 1)
        return self._cross_entropy(Y, axis, label_smoothing, ignore_index, weight, reduction)

    def nll_loss(
        self: Tensor,
        Y: Tensor,
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        """Minus these log-probabilities, classes on axis 1, at the class numbers `Y`.

        >>> Tensor([[-1.0, -2.0], [-3.0, -4.0]]).nll_loss(Tensor([0, 1])).item()
        2.5
        """
        axis = int(self.ndim > 1)
        labels, weight = self._labels(Y, axis, ignore_index), self._class_weights(weight, axis)
        loss = -self._as_float()._of_classes(labels, axis)
        loss = loss if weight is None else loss * weight._rows(labels)
        return loss._reduced_by_label(labels, ignore_index, weight, reduction)._loss_of(self)


@composite
def _class_loss(x: Tensor, labels: Tensor, axis: int) -> Tensor:
    loss = -x.log_softmax(axis)._of_classes(labels, axis)
    return loss._with_gradient(_class_loss_gradient, x, labels, axis=axis)


def _class_loss_gradient(
    g: Tensor, _: Tensor, x: Tensor, labels: Tensor, axis: int
) -> tuple[Tensor, None]:
    """The softmax less 1 at the label, which spares the sum in `log_softmax`'s own gradient."""
    g, label = g.unsqueeze(axis), labels.unsqueeze(axis)._node
    position = tensors.positions(x.shape, axis).cast(wide := max(label.dtype, dtypes.int32))
    is_label = labels._derive(label.cast(wide).eq(position))
    return x.log_softmax(axis).exp() * g - is_label.where(g, 0), None
