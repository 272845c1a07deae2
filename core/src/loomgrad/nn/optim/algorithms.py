"""The update rules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loomgrad.nn.optim.optimizer import Optimizer, Params, Update, check_not_negative, moved
from loomgrad.tensor import Tensor


def _beside(scalar: Any, value: Tensor) -> Any:
    if not isinstance(scalar, Tensor):
        return scalar
    return moved(scalar.reshape(()), value.device, value.dtype)


def _trust(value: Tensor, direction: Tensor, scale: Any = 1.0, decay: Any = 0.0) -> Tensor:
    """The ratio of a layer's norm to that of its update, or 1 if either is 0."""
    ours, theirs = value.square().sum().sqrt(), direction.square().sum().sqrt()
    return ((ours > 0) & (theirs > 0)).where(ours * scale / (theirs + ours * decay), 1.0)


def _lars(value: Tensor, gradient: Tensor, *given: Any, ns_steps: int, **has: bool) -> list[Tensor]:
    state = list(given[: has["momentum"]])
    lr, momentum, decay, tcoef, *ns_params = given[len(state) :]
    lr, momentum = _beside(lr, value), _beside(momentum, value)
    rate = lr * _trust(value, gradient, tcoef, decay) if has["trust"] else lr
    change = gradient + value * decay if has["decay"] and has["pre_wd"] else gradient
    if has["classic"]:
        change = change * rate
    if state:
        state = [velocity := state[0] * momentum + change]
        change = change + velocity * momentum if has["nesterov"] else velocity
    if ns_params:
        matrix = change.reshape(change.shape[0] if change.ndim else 1, -1)
        change = matrix.newton_schulz(ns_steps, ns_params).reshape(change.shape)
    if has["decay"] and not has["pre_wd"]:
        value = value * (1 - lr * decay)
    return [value - (change if has["classic"] else change * rate), *state]


def _lamb(
    value: Tensor, gradient: Tensor, m: Tensor, v: Tensor, *scalars: Any, adam: bool, decays: bool
) -> list[Tensor]:
    lr, b1_t, b2_t, b1, after_b1, b2, after_b2, eps, decay = (_beside(x, value) for x in scalars)
    m, v = m * b1 + gradient * after_b1, v * b2 + gradient.square() * after_b2
    change = m / (1 - b1_t) / ((v / (1 - b2_t)).sqrt() + eps)
    if decays:
        change = change + value * decay
    return [value - (lr if adam else lr * _trust(value, change)) * change, m, v]


class LARS(Optimizer):
    """Momentum with a step size for each layer; `tcoef=0` turns that off.

    `classic` applies the learning rate before the momentum. `pre_wd` adds weight decay to the
    gradient, rather than shrinking the weights. `ns_params` makes updates orthogonal.
    """

    def __init__(
        self,
        params: Params,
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
        check_not_negative(momentum=momentum, weight_decay=weight_decay)
        super().__init__(params, lr, fused, device)
        self.momentum: float | Tensor = momentum
        self.wd, self.tcoef = weight_decay, tcoef
        self.ns_steps, self.ns_params = ns_steps, ns_coefficients or ns_params
        self.nesterov, self.classic, self.pre_wd = nesterov, classic, pre_wd
        self.b = list(map(self._zeros, self.params)) if momentum else []
        self._check_shards()

    @property
    def _needs_whole_weights(self) -> bool:
        return bool(self.tcoef or self.ns_params)

    def _lists(self) -> dict[str, list[Tensor]]:
        return {"b": self.b} if self.b or self._has_momentum() else {}

    def _has_momentum(self) -> bool:
        return isinstance(self.momentum, Tensor) or bool(self.momentum)

    def _set_momentum(self, value: Tensor) -> None:
        if not isinstance(self.momentum, Tensor):
            self.momentum = self._scalar(self.momentum)
            self._store_new_state()
        self.momentum.assign(value)

    def _store_new_state(self) -> None:
        if self._has_momentum() and not self.b:  # it was turned on later
            self.b = list(map(self._zeros, self.params))
        super()._store_new_state()

    def _rule_for(self, position: int) -> Update:
        numbers = self.momentum, self.wd, self.tcoef, *(self.ns_params or ())
        flags = {
            "momentum": self._has_momentum(),
            "decay": bool(self.wd),
            "trust": bool(self.tcoef),
        }
        flags |= {name: bool(getattr(self, name)) for name in ("nesterov", "classic", "pre_wd")}
        state = [self.b[position]] if flags["momentum"] else []
        return Update(_lars, state, [self.lr, *numbers], {"ns_steps": self.ns_steps, **flags})


class SGD(LARS):
    """Stochastic gradient descent, with optional momentum and weight decay."""

    def __init__(
        self,
        params: Params,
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
        params: Params,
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
        params: Params,
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        fused: bool = False,
        device: str | None = None,
    ) -> None:
        check_not_negative(eps=eps, weight_decay=weight_decay)
        if not (0 <= b1 < 1 and 0 <= b2 < 1):
            raise ValueError(f"b1 and b2 must be at least 0 and under 1, not {b1} and {b2}")
        super().__init__(params, lr, fused, device)
        self.b1: float | Tensor = b1
        self.b2, self.eps, self.wd, self.adam = b2, eps, weight_decay, adam
        self.b1_t, self.b2_t = self._scalar(1.0), self._scalar(1.0)
        self.m, self.v = list(map(self._zeros, self.params)), list(map(self._zeros, self.params))
        self.powers: dict[int, Tensor] = {}
        """Its own `b1_t` and `b2_t`, for each parameter that has missed a step."""
        self._check_shards()

    @property
    def _needs_whole_weights(self) -> bool:
        return not self.adam

    def _lists(self) -> dict[str, list[Tensor]]:
        return {"m": self.m, "v": self.v}

    def _extras(self) -> dict[str, dict[int, Tensor]]:
        return super()._extras() | {"powers": self.powers}

    def _new_extra(self, name: str, parameter: Tensor) -> Tensor:
        if name == "powers":
            return self.lr.ones_like().repeat(2).clone()
        return super()._new_extra(name, parameter)

    def _adopt(self, tensor: Tensor) -> None:
        super()._adopt(tensor)
        self.powers[len(self.params) - 1] = self._new_extra("powers", tensor)

    def _first_state(self, position: int) -> dict[str, Tensor]:
        powers = self._new_extra("powers", self.params[position])
        return super()._first_state(position) | {f"powers.{position}": powers}

    def _set_momentum(self, value: Tensor) -> None:
        if not isinstance(self.b1, Tensor):
            self.b1 = self._scalar(self.b1)
        # As in PyTorch, the bias correction is the present b1 to the number of steps.
        exponent = value.log() / self.b1.log()
        self.b1_t.assign(self.b1_t**exponent)
        for own in self.powers.values():
            own[:1] = own[:1] ** exponent
        self.b1.assign(value)

    def _begin_step(self) -> list[Tensor]:
        for position, tensor in enumerate(self.params):
            if tensor.grad is None and position not in self.powers:
                self.powers[position] = self.b1_t.cat(self.b2_t)
        self.b1_t *= self.b1
        self.b2_t *= self.b2
        return [self.b1_t, self.b2_t]

    def _rule_for(self, position: int) -> Update:
        b1_t, b2_t = self.b1_t, self.b2_t
        if (own := self.powers.get(position)) is not None:
            b1_t, b2_t = own.assign((own[:1] * self.b1).cat(own[1:] * self.b2))
        numbers = self.b1, 1 - self.b1, self.b2, 1 - self.b2, self.eps, self.wd
        options = {"adam": bool(self.adam), "decays": bool(self.wd)}
        state = [self.m[position], self.v[position]]
        return Update(_lamb, state, [self.lr, b1_t, b2_t, *numbers], options)


class AdamW(LAMB):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: Params,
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
        params: Params,
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        fused: bool = False,
        device: str | None = None,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, adam=True, device=device)
