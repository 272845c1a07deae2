"""The table of operators.

An operator is a function. A node's inputs are its positional arguments and the node's attributes
its keywords, so one parameter serves both where a later opset turned an attribute into an input.
Annotations say the rest: `Tensor` is on the device; `int`, `float`, `bool`, `list[int]`,
`list[float]`, `HostValue` and `Array` are on the host, where all but the last may hold symbolic
sizes; `Value` comes as it is; a `Literal` lists an attribute's supported values, and `None` marks
an input that is refused. A keyword called `outputs` gets the number of the node's outputs.
One called `stored` gets a `StoredMatrix` of the second input, if that is one.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

from loomgrad import Tensor
from loomgrad.extend import FileFormatError
from loomgrad_onnx.values import (
    Array,
    HostValue,
    SymbolicArray,
    Value,
    elements_of,
    number_of,
    to_array,
    to_tensor,
)

Function = TypeVar("Function", bound=Callable[..., Any])


def _on_host(value: Value) -> HostValue:
    return value if isinstance(value, SymbolicArray) else to_array(value)


def _unchanged(value: Value) -> Value:
    return value


_CONVERSIONS: dict[Any, Callable[[Value], Any]] = {
    int: number_of,
    float: number_of,
    bool: number_of,
    list[int]: elements_of,
    list[float]: elements_of,
    Array: to_array,
    HostValue: _on_host,
    Value: _unchanged,
    list[Tensor]: _unchanged,
}
_CONVERSIONS |= {kind | None: convert for kind, convert in _CONVERSIONS.items()}


def _default(parameter: inspect.Parameter) -> Any:
    """An optional input may come before one that is required."""
    is_optional = parameter.annotation == Tensor | None
    return None if is_optional else parameter.default


def _unmet_type(value: object, annotation: Any) -> str | None:
    """ONNX's name for the type that an attribute must have, if it has another."""
    for kind, plural in (int, list[int]), (float, list[float]):
        if annotation in (kind, kind | None) and not isinstance(value, kind):
            return kind.__name__.upper()
        is_list = isinstance(value, list) and all(isinstance(each, kind) for each in value)
        if annotation in (plural, plural | None) and not is_list:
            return f"{kind.__name__.upper()}S"
    return None


class Operator:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.parameters = inspect.signature(function).parameters
        self._inputs = [
            (_CONVERSIONS.get(each.annotation, to_tensor), _default(each))
            for each in self.parameters.values()
            if each.kind is not each.KEYWORD_ONLY
        ]

    def check(self, attributes: Mapping[str, Any]) -> None:
        for name, value in attributes.items():
            if name not in self.parameters:
                raise NotImplementedError(f"the attribute {name} is not supported")
            kind = self.parameters[name].annotation
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise NotImplementedError(f"{name}={value!r} is not supported")

    def check_call(
        self, inputs: Sequence[str], attributes: Mapping[str, Any], subject: str
    ) -> None:
        """Checks a node that has no schema against the function's signature."""
        try:
            given = inspect.signature(self.function).bind(*inputs, **attributes).arguments
        except TypeError as error:
            raise FileFormatError(f"{subject} is not valid: {error}") from None
        for name, value in given.items():
            kind = self.parameters[name].annotation
            if kind is None and value:
                raise NotImplementedError(f"the input {name} is not supported")
            if name in attributes and (wanted := _unmet_type(value, kind)):
                raise FileFormatError(f"{name} of {subject} must be {wanted}")
            if kind in (Tensor, int) and value == "":
                raise FileFormatError(f"{subject} lacks the input {name}")

    def reads(self, at: int) -> bool:
        """Whether it needs the values of that input on the host."""
        last = len(self._inputs) - 1
        return last >= 0 and self._inputs[min(at, last)][0] not in (to_tensor, _unchanged)

    def __call__(self, inputs: Sequence[Value], attributes: Mapping[str, Any]) -> Any:
        arguments = []
        for at, value in enumerate(inputs):
            convert, default = self._inputs[min(at, len(self._inputs) - 1)]
            omitted = value is None and default is not inspect.Parameter.empty
            arguments.append(default if omitted else convert(value))
        return self.function(*arguments, **attributes)


_OPERATORS: defaultdict[str, dict[int, Operator]] = defaultdict(dict)


def implements(*names: str, since: int = 1) -> Callable[[Function], Function]:
    """Registers a function for operators, from an opset on. A vendor's have their domain first."""

    def register(function: Function) -> Function:
        for name in names:
            _OPERATORS[name][since] = Operator(function)
        return function

    return register


def find_operator(name: str, opset: int) -> Operator | None:
    versions = _OPERATORS.get(name, {})
    return versions.get(max((since for since in versions if since <= opset), default=0))
