"""Compares an operator of PyTorch's `op_db` on loomgrad with the same on the CPU.

Each check starts all its samples before it reads a result, so that they compile as one graph.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import loomgrad_torch  # noqa: F401 (makes the device)

Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
Results: TypeAlias = tuple[Any, Any, Callable[[], Any]]
"""What loomgrad gave, what the CPU did, and a way to get the CPU's in float64."""

# Some operators are wrapped in this, which Dynamo cannot trace. No sample that is compared draws.
vars(torch.testing._utils)["freeze_rng_state"] = contextlib.nullcontext

OPERATORS: dict[str, Any] = {each.full_name: each for each in op_db}
_SCALARS = 4  # an operator's first samples are often of scalars and empty tensors


def _with_fixed_signs(function: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    """A pair of singular vectors or an eigenvector has any sign, and further ones are arbitrary."""
    found = list(given := function(*args, **kwargs))
    if name == "linalg.eigh":
        found[1] = found[1] * _signs(found[1])
    else:
        u, values, v = found
        v = v.mT if name == "linalg.svd" else v
        signs = _signs(v[..., : values.shape[-1]])
        u, v = (
            x * torch.nn.functional.pad(signs, (0, x.shape[-1] - signs.shape[-1])) for x in (u, v)
        )
        found = [u, values, v.mT if name == "linalg.svd" else v]
    return [*map(torch.Tensor.copy_, given, found)] if "out" in kwargs else found


def _signs(columns: torch.Tensor) -> torch.Tensor:
    weights = torch.arange(1.0, columns.shape[-2] + 1, device=columns.device).sqrt()
    return (columns.detach() * weights[:, None]).sum(-2, keepdim=True).sgn().to(columns.dtype)


for _name in ("linalg.eigh", "linalg.svd", "svd"):
    OPERATORS[_name].op = functools.partial(_with_fixed_signs, OPERATORS[_name].op, _name)


class _Draws(TorchDispatchMode):  # type: ignore[no-untyped-call, unused-ignore]
    """Notes whether anything takes numbers from the generator."""

    happened = False

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs or {})
        before, found = torch.get_rng_state(), op(*args, **kwargs or {})
        self.happened |= not torch.equal(before, torch.get_rng_state())
        return found


def _calls(samples: Iterable[Any], most: int | None) -> list[Call]:
    return [((x.input, *x.args), x.kwargs) for x in itertools.islice(samples, most)]


def is_deterministic(op: Any, dtype: torch.dtype, most: int | None = None) -> bool:
    """Whether the CPU has it in this dtype, and no sample is random or reads fresh memory."""
    is_for_cuda = op.name.startswith("jiterator")
    if op.has_nondeterministic_output or is_for_cuda or not op.supports_dtype(dtype, "cpu"):
        return False
    calls = _calls(op.sample_inputs("cpu", dtype), most and most + _SCALARS)
    with _Draws() as draws:  # type: ignore[no-untyped-call]
        for args, kwargs in calls:
            op(*args, **kwargs)
    return bool(calls) and not draws.happened


def _copied(call: Any, device: str) -> Any:
    """The same strides over copies of the whole storages."""

    storages: dict[torch.UntypedStorage, torch.Tensor] = {}

    def copy(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x
        if x.is_meta:
            return x
        if x.layout != torch.strided:
            raise NotImplementedError("loomgrad lacks sparse tensors")
        if (storage := x.untyped_storage()) not in storages:
            storages[storage] = torch.empty(0, dtype=x.dtype).set_(storage).to(device, copy=True)
        view = storages[storage].as_strided(x.shape, x.stride(), x.storage_offset()).detach()
        return (view.conj() if x.is_conj() else view).requires_grad_(x.requires_grad)

    return tree_map(copy, call)


def _in_float64(function: Callable[..., Any], call: Call) -> Any:
    def widen(x: torch.Tensor) -> torch.Tensor:
        return x.double() if x.is_floating_point() else x

    args, kwargs = tree_map_only(torch.Tensor, widen, _copied(call, "cpu"))
    try:
        return function(*args, **kwargs)
    except RuntimeError:
        return None


def _on_both(op: Any, function: Callable[..., Any], calls: Iterable[Call]) -> Iterator[Results]:
    for call in calls:
        (args, kwargs), (ours, our_kwargs) = _copied(call, "cpu"), _copied(call, "loom")
        if op.name == "tensor_split":  # whose indices stay on the CPU on every device
            ours = ours[0], *args[1:]
        if op.name in ("sort", "argsort") and len(args) == 1:  # or ties have no defined order
            kwargs["stable"] = True
        expected = function(*args, **kwargs)
        yield (
            function(*ours, **our_kwargs),
            expected,
            functools.partial(_in_float64, function, call),
        )


def _samples(op: Any, dtype: torch.dtype, most: int | None, **options: Any) -> list[Call]:
    """All, or else the largest of the first few."""
    calls = _calls(op.sample_inputs("cpu", dtype, **options), most and most + _SCALARS)
    if most is None:
        return calls
    return sorted(calls, key=lambda each: -sum(x.numel() for x in _tensors(each)))[:most]


def values(op: Any, dtype: torch.dtype, most: int | None) -> Iterator[Results]:
    return _on_both(op, op, _samples(op, dtype, most))


def references(op: Any, dtype: torch.dtype, most: int | None) -> Iterator[Results]:
    """Its further samples, which have NaNs, infinities, extremes and odd strides."""
    return _on_both(op, op, _calls(op.reference_inputs("cpu", dtype), most))


def extremes(op: Any, dtype: torch.dtype, most: int | None) -> Iterator[Results]:
    """Elementwise operators on all pairs of edge cases, and others with some in their input."""
    if dtype.is_floating_point:
        edges = [math.nan, math.inf, -math.inf, -0.0, 0.5, -2.5, 1e-20, 501, -1001.5, 1e20]
    else:
        edges = [] if dtype == torch.bool else [torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1]
    x = torch.tensor([*edges, 1, -1, 2, -3, 7, 0]).to(dtype)
    calls: list[Call] = []
    if isinstance(op, BinaryUfuncInfo):
        calls = [((x[:, None], x), {}), ((x[:, None], x[:-1]), {})]
    elif isinstance(op, UnaryUfuncInfo):
        calls = [((x,), op.sample_kwargs("cpu", dtype, x)[0])]
    else:
        for (first, *rest), kwargs in _samples(op, dtype, most):
            if isinstance(first, torch.Tensor) and first.layout == torch.strided:
                spread = x[:3].to(first.dtype)[torch.randint(3, first.shape)]
                calls.append(((spread.where(torch.rand(first.shape) < 0.1, first), *rest), kwargs))
    return _on_both(op, op, [x for x in calls if _error_of(op, *_copied(x, "cpu")) is None][:most])


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _with_gradients(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    inputs = [each for each in _tensors((args, kwargs)) if each.requires_grad]
    outputs = [each for each in _tensors(function(*args, **kwargs)) if each.requires_grad]
    weights = [torch.arange(x.numel()).cos().view(x.shape).to(x.device, x.dtype) for x in outputs]
    return outputs and torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def _differentiable(op: Any, dtype: torch.dtype, most: int | None) -> list[Call]:
    has_any = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    return _samples(op, dtype, most, requires_grad=True) if has_any else []


def gradients(op: Any, dtype: torch.dtype, most: int | None) -> Iterator[Results]:
    return _on_both(op, functools.partial(_with_gradients, op), _differentiable(op, dtype, most))


def writes(op: Any, dtype: torch.dtype, most: int | None) -> Iterator[Results]:
    """Its in-place and `out=` variants."""

    def in_place(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return op.inplace_variant(x := x.clone(), *args, **kwargs) is x, x

    def with_out(*args: Any, **kwargs: Any) -> Any:
        out = tree_map_only(torch.Tensor, torch.zeros_like, op(*args, **kwargs))
        op(*args, **kwargs, out=out)
        return out

    calls = _samples(op, dtype, most)
    for variant in [in_place] * bool(op.inplace_variant) + [with_out] * op.supports_out:
        allowed = [x for x in calls if _error_of(variant, *_copied(x, "cpu")) is None]
        yield from _on_both(op, variant, allowed)


def _error_of(function: Callable[..., Any], args: Any, kwargs: Any) -> Exception | None:
    try:
        tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*args, **kwargs))
    except Exception as error:
        return error
    return None


def errors(op: Any, _: torch.dtype, most: int | None) -> Iterator[Results]:
    """Bad arguments raise what they do on the CPU, by the time that the result is read."""
    listed = op.error_inputs("cpu") if op.error_inputs_func else ()
    wrong = []
    for at, call in enumerate(_calls((each.sample_input for each in listed), most)):
        if (expected := _error_of(op, *_copied(call, "cpu"))) is not None:
            found = _error_of(op, *_copied(call, "loom"))
            if not isinstance(found, type(expected)):
                wrong.append(f"sample {at}: {type(found).__name__}, not {expected!r:.120}")
    assert not wrong, "; ".join(wrong)
    return iter(())


def compiled(op: Any, dtype: torch.dtype, most: int | None, **options: Any) -> Iterator[Results]:
    """Through `torch.compile`."""
    for call in _samples(op, dtype, most):
        torch.compiler.reset()
        function = torch.compile(lambda a, k: op.op(*a, **k), backend="loomgrad", **options)
        args, kwargs = _copied(call, "cpu")
        yield (
            function(*_copied(call, "cpu")),
            op(*args, **kwargs),
            functools.partial(_in_float64, op, call),
        )


def compiled_gradients(op: Any, dtype: torch.dtype, most: int | None) -> Iterator[Results]:
    eager = functools.partial(_with_gradients, op)
    for call in _differentiable(op, dtype, most):
        torch.compiler.reset()
        function = torch.compile(lambda *a, **k: op.op(*a, **k), backend="loomgrad")
        (args, kwargs), (ours, our_kwargs) = _copied(call, "cpu"), _copied(call, "cpu")
        exact = functools.partial(_in_float64, eager, call)
        yield _with_gradients(function, *ours, **our_kwargs), eager(*args, **kwargs), exact


CHECKS: dict[str, Callable[..., Iterator[Results]]] = {
    **{each.__name__: each for each in (values, references, extremes, gradients, writes, errors)},
    **{each.__name__: each for each in (compiled, compiled_gradients)},
    "dynamic": functools.partial(compiled, dynamic=True),
}


def _tolerances(op: Any, dtype: torch.dtype) -> dict[str, float]:
    """Those of `torch.testing`, unless `op_db` gives the operator wider ones."""
    rtol, atol = torch.testing._comparison.default_tolerances(dtype)
    for entry in op.decorators:
        for each in getattr(entry, "decorators", [entry]):
            if isinstance(each, toleranceOverride) and dtype in each.d:
                rtol, atol = max(rtol, each.d[dtype].rtol), max(atol, each.d[dtype].atol)
            elif isinstance(each, precisionOverride) and dtype in each.d:
                atol = max(atol, each.d[dtype])
    return {"rtol": rtol, "atol": atol}


def _compare(op: Any, found: Any, expected: Any, exact: Callable[[], Any]) -> None:
    """An element that differs must match the CPU's float64 result, to the same tolerance."""
    for at, (ours, theirs) in enumerate(zip(*map(tree_leaves, (found, expected)), strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"{ours}, not {theirs}"
            continue
        limits: Any = _tolerances(op, theirs.dtype) | {"equal_nan": True}
        ours = ours.cpu()
        if ours.is_floating_point() and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape):
            is_close = torch.isclose(ours.double(), theirs.double(), **limits)
            if not is_close.all() and (wide := exact()) is not None:
                theirs = theirs.where(is_close, tree_leaves(wide)[at].to(theirs.dtype))
        torch.testing.assert_close(ours, theirs, **limits)


def check(name: str, kind: str, dtype: torch.dtype, most: int | None = None) -> None:
    """Raises `AssertionError` for a difference, and passes on any error of loomgrad's."""
    op = OPERATORS[name]
    torch.manual_seed(0)
    for at, results in enumerate([*CHECKS[kind](op, dtype, most)]):
        try:
            _compare(op, *results)
        except AssertionError as error:
            raise AssertionError(f"sample {at}: {error}") from None
