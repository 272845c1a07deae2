"""Optimizers. A step is a set of ordinary writes, computed together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loomgrad.dtype import DType, accumulator_of, dtypes
from loomgrad.tensor import Tensor

__all__ = ["LAMB", "LARS", "SGD", "Adam", "AdamW", "Muon", "Optimizer", "OptimizerGroup"]


class Optimizer:
    """Trains those of `params` that are not frozen; the others are its `buffers`.

    `lr` is a tensor of one element, which a scheduler assigns to. `device` is where it and the
    other state are kept. `fused` has no effect, since the scheduler merges the updates anyway.

    >>> w = Tensor([1.0, 2.0])
    >>> optimizer = SGD([w], lr=0.25)
    >>> with Tensor.train():
    ...     optimizer.zero_grad()
    ...     loss = (w * w).sum().backward()
    ...     optimizer.step()
    >>> loss.item(), w.tolist()
    (5.0, [0.5, 1.0])
    """

    def __init__(
        self, params: Iterable[Tensor], lr: float, fused: bool = False, device: str | None = None
    ) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes a list of tensors, not one tensor")
        _check_not_negative(lr=lr)
        given = list(dict.fromkeys(params))
        for tensor in given:
            if tensor.requires_grad is None:
                tensor.requires_grad = tensor.dtype.is_float
            elif tensor.requires_grad:
                tensor._make_leaf()
        self.params = [tensor for tensor in given if tensor.requires_grad]
        self.buffers = [tensor for tensor in given if not tensor.requires_grad]
        if not self.params:
            raise ValueError("an optimizer needs at least one float tensor that is not frozen")
        self.device = device or self.params[0].device
        self._offloaded = device is not None
        self.lr = self._scalar(lr)

    def _scalar(self, value: float) -> Tensor:
        dtype = max(dtypes.float32, *[tensor.dtype for tensor in self.params])
        return Tensor([value], self.device, dtype, requires_grad=False)

    def _home(self, parameter: Tensor) -> tuple[str, DType]:
        """Where, and in what dtype, a parameter's state is kept and its update is computed."""
        return self.device if self._offloaded else parameter.device, accumulator_of(parameter.dtype)

    def _zeros(self) -> list[Tensor]:
        return [
            tensor.zeros_like(device=device, dtype=dtype, requires_grad=False)
            for tensor in self.params
            for device, dtype in [self._home(tensor)]
        ]

    def zero_grad(self) -> None:
        """Sets each parameter's gradient to None."""
        for tensor in self.params:
            tensor.grad = None

    def step(self) -> None:
        """Updates each parameter that has a gradient."""
        Tensor.realize(*self.schedule_step())

    def schedule_step(self) -> list[Tensor]:
        """Queues the writes of a step, and gives the tensors that `step` would realize."""
        if not Tensor.training:
            raise RuntimeError("an optimizer steps only in training: use `with Tensor.train():`")
        if all(tensor.grad is None for tensor in self.params):
            raise RuntimeError("no parameter has a gradient: call backward() before step()")
        state = self._begin_step()
        for position, tensor in enumerate(self.params):
            if (gradient := tensor.grad) is not None:
                home = self._home(tensor)
                new = self._updated(position, _moved(tensor, *home), _moved(gradient, *home))
                tensor.assign(_moved(new, tensor.device, tensor.dtype))
        return [*state, *self.params, *self.buffers]

    def _begin_step(self) -> list[Tensor]:
        """Advances what all parameters share, and lists the state that a step writes."""
        return []

    def _updated(self, position: int, value: Tensor, gradient: Tensor) -> Tensor:
        """The next value of the parameter at `position`."""
        raise NotImplementedError(f"{type(self).__name__} does not say how to update a parameter")


def _moved(tensor: Tensor, device: str, dtype: DType) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor if tensor.device == device else tensor.to(device)
    return tensor if tensor.dtype is dtype else tensor.cast(dtype)


def _beside(scalar: Tensor, value: Tensor) -> Tensor:
    return _moved(scalar.reshape(()), value.device, value.dtype)


def _check_not_negative(**options: float) -> None:
    for name, value in options.items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value}")


def _trust(value: Tensor, direction: Tensor, scale: float = 1.0, decay: float = 0.0) -> Tensor:
    """The ratio of a layer's norm to that of its update, or 1 if either is 0."""
    ours, theirs = value.square().sum().sqrt(), direction.square().sum().sqrt()
    return ((ours > 0) & (theirs > 0)).where(scale * ours / (theirs + decay * ours), 1.0)


class OptimizerGroup(Optimizer):
    """Several optimizers that step as one. Index it to reach one of them."""

    def __init__(self, *optimizers: Optimizer) -> None:
        self.optimizers = optimizers
        self.params = [tensor for each in optimizers for tensor in each.params]
        self.buffers = [tensor for each in optimizers for tensor in each.buffers]

    def __getitem__(self, position: int) -> Optimizer:
        return self.optimizers[position]

    def schedule_step(self) -> list[Tensor]:
        return [tensor for each in self.optimizers for tensor in each.schedule_step()]


class LARS(Optimizer):
    """Momentum with a step size for each layer; `tcoef=0` turns that off.

    `classic` applies the learning rate before the momentum. `pre_wd` adds weight decay to the
    gradient, rather than shrinking the weights. `ns_params` makes updates orthogonal.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        ns_steps: int = 0,
        ns_params: Sequence[float] | None = None,
        nesterov: bool = False,
        classic: bool = True,
        pre_wd: bool = True,
        tcoef: float = 0.001,
        fused: bool = False,
        device: str | None = None,
        ns_coefficients: Sequence[float] | None = None,
    ) -> None:
        _check_not_negative(momentum=momentum, weight_decay=weight_decay)
        super().__init__(params, lr, fused, device)
        self.momentum, self.wd, self.tcoef = momentum, weight_decay, tcoef
        self.ns_steps, self.ns_params = ns_steps, ns_coefficients or ns_params
        self.nesterov, self.classic, self.pre_wd = nesterov, classic, pre_wd
        self.b = self._zeros() if momentum else []

    def _begin_step(self) -> list[Tensor]:
        return self.b

    def _updated(self, position: int, value: Tensor, gradient: Tensor) -> Tensor:
        lr = _beside(self.lr, value)
        rate = lr * _trust(value, gradient, self.tcoef, self.wd) if self.tcoef else lr
        change = gradient + self.wd * value if self.wd and self.pre_wd else gradient
        if self.classic:
            change = change * rate
        if self.momentum:
            velocity = self.b[position].assign(self.momentum * self.b[position] + change)
            change = change + self.momentum * velocity if self.nesterov else velocity
        if self.ns_params:
            matrix = change.reshape(change.shape[0] if change.ndim else 1, -1)
            change = matrix.newton_schulz(self.ns_steps, self.ns_params).reshape(change.shape)
        if self.wd and not self.pre_wd:
            value = value * (1 - self.wd * lr)
        return value - (change if self.classic else change * rate)


class SGD(LARS):
    """Stochastic gradient descent, with optional momentum and weight decay."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        classic: bool = False,
        fused: bool = False,
        device: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum,
            weight_decay,
            nesterov=nesterov,
            classic=classic,
            tcoef=0.0,
            device=device,
        )


class Muon(LARS):
    """Momentum whose updates are made orthogonal by Newton-Schulz iteration."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_steps: int = 5,
        ns_params: Sequence[float] = (3.4445, -4.775, 2.0315),
        nesterov: bool = True,
        fused: bool = False,
        device: str | None = None,
        ns_coefficients: Sequence[float] | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum,
            weight_decay,
            ns_steps,
            ns_coefficients or ns_params,
            nesterov,
            classic=False,
            pre_wd=False,
            tcoef=0.0,
            device=device,
        )


class LAMB(Optimizer):
    """AdamW with a step size for each layer; `adam=True` turns that off."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        fused: bool = False,
        device: str | None = None,
    ) -> None:
        _check_not_negative(eps=eps, weight_decay=weight_decay)
        if not (0 <= b1 < 1 and 0 <= b2 < 1):
            raise ValueError(f"b1 and b2 must be at least 0 and under 1, not {b1} and {b2}")
        super().__init__(params, lr, fused, device)
        self.b1, self.b2, self.eps, self.wd, self.adam = b1, b2, eps, weight_decay, adam
        self.b1_t, self.b2_t = self._scalar(1.0), self._scalar(1.0)
        self.m, self.v = self._zeros(), self._zeros()

    def _begin_step(self) -> list[Tensor]:
        self.b1_t *= self.b1
        self.b2_t *= self.b2
        return [self.b1_t, self.b2_t, *self.m, *self.v]

    def _updated(self, position: int, value: Tensor, gradient: Tensor) -> Tensor:
        m, v = self.m[position], self.v[position]
        m.assign(self.b1 * m + (1 - self.b1) * gradient)
        v.assign(self.b2 * v + (1 - self.b2) * gradient.square())
        spread = (v / (1 - _beside(self.b2_t, value))).sqrt() + self.eps
        change = m / (1 - _beside(self.b1_t, value)) / spread
        if self.wd:
            change = change + self.wd * value
        lr = _beside(self.lr, value)
        return value - (lr if self.adam else lr * _trust(value, change)) * change


class AdamW(LAMB):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        fused: bool = False,
        device: str | None = None,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, adam=True, device=device)


class Adam(LAMB):
    """Gradient descent scaled by running moments of the gradient."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        fused: bool = False,
        device: str | None = None,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, adam=True, device=device)
