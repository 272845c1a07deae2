"""What a model's graphs share while they are checked, and the checks on a single node."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from loomgrad.extend import FileFormatError
from loomgrad_onnx.files import read_constant
from loomgrad_onnx.values import Value, dtype_of

NEWEST_OPSET = 29

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_MAX_NODES = 1_000_000
_MAX_NESTING = 64

_Name: TypeAlias = tuple[str, str, str]  # of a function: its domain, name and overload


@dataclass
class Loading:
    opsets: dict[str, int]
    folder: Path | None
    functions: dict[_Name, onnx.FunctionProto] = field(default_factory=dict)
    unsupported: set[str] = field(default_factory=set)
    constants: list[Value] = field(default_factory=list)

    @staticmethod
    def of(model: onnx.ModelProto, folder: Path | None) -> "Loading":
        functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        _check_calls(model.graph, functions)
        return Loading(_opsets(model), folder, functions)

    def inside(self, inlined: onnx.ModelProto) -> "Loading":
        return replace(self, opsets=_opsets(inlined))

    @contextmanager
    def noting(self, subject: str) -> Iterator[None]:
        """Keeps a refusal for later, so that one error can name them all."""
        try:
            yield
        except NotImplementedError as error:
            self.unsupported.add(f"{subject} ({error})" if error.args else subject)

    def constant(
        self, proto: onnx.TensorProto, widen: bool = False, by_columns: bool = False
    ) -> Value:
        self.constants.append(value := read_constant(proto, self.folder, widen, by_columns))
        return value

    def finish(self) -> None:
        if self.unsupported:
            raise NotImplementedError(f"unsupported: {', '.join(sorted(self.unsupported))}")


def _check_calls(graph: onnx.GraphProto, functions: Mapping[_Name, onnx.FunctionProto]) -> None:
    """Each call is inlined, so a small file of functions that call each other can be vast."""
    sizes: dict[tuple[_Name, int], int] = {}

    def size(nodes: Iterable[onnx.NodeProto], callers: tuple[_Name, ...], depth: int) -> int:
        if depth > _MAX_NESTING:
            raise FileFormatError(f"its functions and subgraphs are over {_MAX_NESTING} deep")
        total = 0
        for node in nodes:
            graphs = [each.g for each in node.attribute if each.type == each.GRAPH]
            total += 1 + sum(size(each.node, callers, depth + 1) for each in graphs)
            if (name := (node.domain, node.op_type, node.overload)) in callers:
                raise FileFormatError(f"the function {node.op_type} calls itself")
            if name in functions and (name, depth) not in sizes:
                sizes[name, depth] = size(functions[name].node, (*callers, name), depth + 1)
            total += sizes.get((name, depth), 0)
        return total

    if size(graph.node, (), 0) > _MAX_NODES:
        raise FileFormatError(f"with its functions inlined, it has over {_MAX_NODES:,} nodes")


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in model.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def full_name(node: onnx.NodeProto) -> str:
    return ".".join(filter(None, (_domain(node.domain), node.op_type)))


def schema_of(
    node: onnx.NodeProto, opsets: Mapping[str, int]
) -> tuple[onnx.defs.OpSchema | None, int]:
    """A vendor's operators have no schema."""
    domain = _domain(node.domain)
    opset = opsets.get(domain, 0)
    if not domain and opset > NEWEST_OPSET:
        raise NotImplementedError(f"opset {opset} is newer than {NEWEST_OPSET}")
    if not onnx.defs.has(node.op_type, opset, domain):
        return None, opset
    return onnx.defs.get_schema(node.op_type, opset, domain), opset


def check_against(schema: onnx.defs.OpSchema, node: onnx.NodeProto) -> None:
    subject = f"{node.op_type} node {node.name!r}"
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise FileFormatError(f"{subject} cannot take {len(node.input)} inputs")
    declared, given = schema.attributes, {each.name: each for each in node.attribute}
    for name, attribute in given.items():
        if name not in declared:
            raise NotImplementedError(f"the attribute {name} is not supported")
        kind: Any = declared[name].type
        if attribute.type != kind.value:
            raise FileFormatError(f"{name} of {subject} must be {kind.name}")
        if name in _DTYPE_ATTRIBUTES and attribute.i:
            dtype_of(attribute.i)
    if missing := [name for name, each in declared.items() if each.required and name not in given]:
        raise FileFormatError(f"{subject} lacks the attribute {missing[0]}")
