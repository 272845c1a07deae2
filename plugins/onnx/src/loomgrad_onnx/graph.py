"""Checking a graph once, and evaluating it many times."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from loomgrad import Tensor
from loomgrad.extend import FileFormatError
from loomgrad_onnx import functions
from loomgrad_onnx.files import read_constant
from loomgrad_onnx.folding import fold
from loomgrad_onnx.operators.control import Body
from loomgrad_onnx.registry import find_operator
from loomgrad_onnx.signature import ValueSpec
from loomgrad_onnx.values import Value, dtype_of

NEWEST_OPSET = 29

_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_EXPANSIONS_KEPT = 16  # for each node


@dataclass
class Loading:
    """What a model's graphs share while they are checked."""

    opsets: dict[str, int]
    folder: Path | None
    unsupported: set[str] = field(default_factory=set)
    tensors: list[Tensor] = field(default_factory=list)

    @contextmanager
    def noting(self, subject: str) -> Iterator[None]:
        """Keeps a refusal for later, so that one error can name them all."""
        try:
            yield
        except NotImplementedError as error:
            self.unsupported.add(f"{subject} ({error})" if error.args else subject)

    def constant(self, proto: onnx.TensorProto, widen: bool = False) -> Value:
        value = read_constant(proto, self.folder, widen)
        if isinstance(value, Tensor):
            self.tensors.append(value)
        return value

    def finish(self) -> None:
        if self.unsupported:
            raise NotImplementedError(f"unsupported: {', '.join(sorted(self.unsupported))}")


def start_loading(model: onnx.ModelProto, folder: Path | None = None) -> Loading:
    return Loading({_domain(each.domain): each.version for each in model.opset_import}, folder)


class Graph:
    def __init__(
        self, proto: onnx.GraphProto, loading: Loading, outer: frozenset[str] = frozenset()
    ) -> None:
        self.inputs = [each.name for each in proto.input]
        self.outputs = [each.name for each in proto.output]
        self.output_specs = [ValueSpec.of(each.type) for each in proto.output]
        self.constants: dict[str, Value] = {}
        self.nodes: list[Node] = []
        dequantized = _only_dequantized(proto)
        for tensor in proto.initializer:
            with loading.noting("an initializer"):
                self.constants[tensor.name] = loading.constant(tensor, tensor.name in dequantized)
        if proto.sparse_initializer:
            loading.unsupported.add("sparse initializers")
        known = {"", *outer, *self.inputs, *(each.name for each in proto.initializer)}
        known |= {each.values.name for each in proto.sparse_initializer}
        for node in proto.node:
            _check_defined(node.input, known, f"{node.op_type} node {node.name!r}")
            with loading.noting(".".join(filter(None, (node.domain, node.op_type)))):
                self.nodes.append(Node(node, loading, known))
            known.update(node.output)
        _check_defined(self.outputs, known, f"the output of graph {proto.name!r}")

    def run(
        self, given: Mapping[str, Value], outer: ChainMap[str, Value] | None = None, debug: int = 0
    ) -> list[Value]:
        scope = (outer or ChainMap()).new_child({**self.constants, **given, "": None})
        for node in self.nodes:
            try:
                node.run(scope)
            except Exception as error:
                inputs = ", ".join(_describe(scope[name]) for name in node.inputs)
                error.add_note(f"in {node.kind} node {node.name!r}, with inputs {inputs}")
                raise
            if debug:
                results = ", ".join(f"{name}: {_describe(scope[name])}" for name in node.outputs)
                print(f"{node.kind}({', '.join(node.inputs)}) -> {results}")
        return [scope[name] for name in self.outputs]

    def within(self, outer: ChainMap[str, Value] | None) -> Body:
        """This graph as a function of its inputs, which also sees the values of `outer`."""

        def call(*values: Value) -> list[Value]:
            return self.run(dict(zip(self.inputs, values, strict=True)), outer)

        return Body(call, self.output_specs)


class Node:
    def __init__(self, proto: onnx.NodeProto, loading: Loading, known: set[str]) -> None:
        self.kind, self.name = proto.op_type, proto.name
        self.inputs, self.outputs = list(proto.input), list(proto.output)
        self.attributes = {each.name: _attribute(each, loading, known) for each in proto.attribute}
        schema, opset = _schema_of(proto, loading.opsets)
        self.operator = None if schema.domain else find_operator(self.kind, opset)
        if self.operator is not None:
            self.operator.check(self.attributes)
            if "outputs" in self.operator.parameters:
                self.attributes["outputs"] = len(self.outputs)
        elif functions.has_body(schema):
            self.expansion = _expansions(proto, schema, loading.opsets, loading.folder)
        else:
            raise NotImplementedError
        _check_against(schema, proto)

    def run(self, scope: ChainMap[str, Value]) -> None:
        inputs = [scope[name] for name in self.inputs]
        result: Any
        if self.operator is None:
            graph = self.expansion(tuple(map(functions.encoded_type, inputs)))
            result = tuple(graph.run(dict(zip(graph.inputs, inputs, strict=True)), scope))
        elif (result := fold(self.kind, inputs, self.attributes)) is None:
            attributes = {
                name: each.within(scope) if isinstance(each, Graph) else each
                for name, each in self.attributes.items()
            }
            result = self.operator(inputs, attributes)
        results = result if isinstance(result, tuple) else (result,)
        if any(self.outputs[len(results) :]):
            raise NotImplementedError(f"{len(self.outputs)} outputs are not supported")
        scope.update(
            (name, each) for name, each in zip(self.outputs, results, strict=False) if name
        )


def _expansions(
    proto: onnx.NodeProto,
    schema: onnx.defs.OpSchema,
    opsets: Mapping[str, int],
    folder: Path | None,
) -> Callable[[tuple[bytes, ...]], Graph]:
    # A copy, since any part of a parsed message keeps the whole model in memory.
    node = onnx.NodeProto.FromString(proto.SerializeToString())
    captured = frozenset(_names_read(node))

    @functools.lru_cache(_EXPANSIONS_KEPT)
    def expansion(types: tuple[bytes, ...]) -> Graph:
        model = functions.expand(node, schema, opsets, types)
        loading = start_loading(model, folder)
        graph = Graph(model.graph, loading, captured)
        loading.finish()
        return graph

    return expansion


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> tuple[onnx.defs.OpSchema, int]:
    domain = _domain(node.domain)
    opset = opsets.get(domain, 0)
    if not domain and opset > NEWEST_OPSET:
        raise NotImplementedError(f"opset {opset} is newer than {NEWEST_OPSET}")
    if not onnx.defs.has(node.op_type, opset, domain):
        raise NotImplementedError
    return onnx.defs.get_schema(node.op_type, opset, domain), opset


def _check_against(schema: onnx.defs.OpSchema, node: onnx.NodeProto) -> None:
    subject = f"{node.op_type} node {node.name!r}"
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise FileFormatError(f"{subject} cannot take {len(node.input)} inputs")
    declared, given = schema.attributes, {each.name: each for each in node.attribute}
    for name, attribute in given.items():
        if name not in declared:
            raise NotImplementedError(f"the attribute {name} is not supported")
        if attribute.type != declared[name].type.value:
            raise FileFormatError(f"{name} of {subject} must be {declared[name].type.name}")
        if name in _DTYPE_ATTRIBUTES and attribute.i:
            dtype_of(attribute.i)
    if missing := [name for name, each in declared.items() if each.required and name not in given]:
        raise FileFormatError(f"{subject} lacks the attribute {missing[0]}")


def _check_defined(names: Sequence[str], known: set[str], reader: str) -> None:
    for name in names:
        if name not in known:
            raise FileFormatError(f"the tensor {name!r} is missing: {reader} needs it")


def _attribute(proto: onnx.AttributeProto, loading: Loading, known: set[str]) -> Any:
    if proto.type == proto.GRAPH:
        return Graph(proto.g, loading, frozenset(known))
    if proto.type == proto.TENSOR:
        return loading.constant(proto.t)
    if proto.type == proto.STRING:
        return proto.s.decode(errors="replace")
    if proto.type == proto.STRINGS:
        return [each.decode(errors="replace") for each in proto.strings]
    return onnx.helper.get_attribute_value(proto)


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and all that its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        yield from (each.name for each in attribute.g.output)
        for inner in attribute.g.node:
            yield from _names_read(inner)


def _only_dequantized(graph: onnx.GraphProto) -> set[str]:
    """The names whose width nothing can tell, since only DequantizeLinear reads them."""
    names = {name for node in graph.node for name in node.input}
    for node in graph.node:
        if node.op_type != "DequantizeLinear":
            names.difference_update(_names_read(node))
    return names - {each.name for each in graph.output}


def _describe(value: Value) -> str:
    if value is None:
        return "none"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return f"{value.dtype.name}{list(value.shape)}"
