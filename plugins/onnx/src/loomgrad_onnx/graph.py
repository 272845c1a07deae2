"""Checking a graph once, and evaluating it many times."""

import copy
import functools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from loomgrad import Tensor
from loomgrad.extend import FileFormatError
from loomgrad_onnx import functions
from loomgrad_onnx.folding import fold
from loomgrad_onnx.loading import Loading, check_against, full_name, schema_of
from loomgrad_onnx.operators.control import Body
from loomgrad_onnx.operators.quantization import StoredMatrix
from loomgrad_onnx.registry import Operator, find_operator
from loomgrad_onnx.segments import Segments
from loomgrad_onnx.signature import ValueSpec
from loomgrad_onnx.tracing import GraphBreak, is_between_recordings
from loomgrad_onnx.values import Value

_EXPANSIONS_KEPT = 16  # for each node
_PRODUCTS = (
    "MatMul",
    "Gemm",
    "FusedMatMul",
    "FusedGemm",
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QAttention",
)

Expansion: TypeAlias = Callable[..., "Graph"]  # from the types of a node's inputs


class Graph:
    def __init__(
        self, proto: onnx.GraphProto, loading: Loading, outer: frozenset[str] = frozenset()
    ) -> None:
        self.inputs = [each.name for each in proto.input]
        self.outputs = [each.name for each in proto.output]
        self.output_specs = [ValueSpec.of(each.type) for each in proto.output]
        self.constants: dict[str, Value] = {}
        self.nodes: list[Node] = []
        dequantized, multipliers = _only_dequantized(proto), set(_right_factors(proto))
        for tensor in proto.initializer:
            with loading.noting("an initializer"):
                self.constants[tensor.name] = loading.constant(
                    tensor, tensor.name in dequantized, tensor.name in multipliers
                )
        if proto.sparse_initializer:
            loading.unsupported.add("sparse initializers")
        known = {"", *outer, *self.inputs, *(each.name for each in proto.initializer)}
        known |= {each.values.name for each in proto.sparse_initializer}
        own = {"", *self.inputs, *self.constants}
        self.free: dict[str, None] = {}
        """The names that it reads of the graphs around it."""
        for node in proto.node:
            _check_defined(node.input, known, f"{node.op_type} node {node.name!r}")
            with loading.noting(full_name(node)):
                self.nodes.append(Node(node, loading, known))
                self._study_weight(self.nodes[-1], loading)
                self.free |= {name: None for name in self.nodes[-1].reads if name not in own}
            known.update(node.output)
            own.update(node.output)
        self.free |= {name: None for name in self.outputs if name not in own}
        self.segments = Segments(self, loading.constants)
        _check_defined(self.outputs, known, f"the output of graph {proto.name!r}")

    def _study_weight(self, node: "Node", loading: Loading) -> None:
        how = node.implementation
        if isinstance(how, Operator) and "stored" in how.parameters:
            weight = None if node.inputs[1] in self.inputs else self.constants.get(node.inputs[1])
            stored = None
            if isinstance(weight, Tensor) and weight.ndim > 1:
                loading.constants.append((stored := StoredMatrix.of(weight)).column_sums)
            node.attributes["stored"] = stored

    def run(
        self, given: Mapping[str, Value], outer: ChainMap[str, Value] | None = None, debug: int = 0
    ) -> list[Value]:
        scope = (outer or ChainMap()).new_child({**self.constants, **given, "": None})
        for node in self.nodes:
            node.run(scope)
            if debug:
                results = ", ".join(f"{name}: {_describe(scope[name])}" for name in node.outputs)
                print(f"{node.kind}({', '.join(node.inputs)}) -> {results}")
        return [scope[name] for name in self.outputs]

    def within(self, outer: ChainMap[str, Value]) -> Body:
        """This graph as a function of its inputs, which also sees the values of `outer`."""

        def call(*values: Value) -> list[Value]:
            given = dict(zip(self.inputs, values, strict=True))
            if not is_between_recordings():
                return self.run(given, outer)
            return self.segments.run({name: outer[name] for name in self.free} | given)

        return Body(call, self.output_specs)


class Node:
    def __init__(self, proto: onnx.NodeProto, loading: Loading, known: set[str]) -> None:
        self.kind, self.name = full_name(proto), proto.name
        self.inputs, self.outputs = list(proto.input), list(proto.output)
        self.attributes = {each.name: _attribute(each, loading, known) for each in proto.attribute}
        inner = [each.free for each in self.attributes.values() if isinstance(each, Graph)]
        self.reads = {name: None for names in (self.inputs, *inner) for name in names if name}
        """Its inputs, and what its subgraphs take from around them."""
        self.host_inputs: list[str] = []
        self.implementation: Operator | Graph | Expansion
        function = loading.functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None:
            self.implementation = _inlined(proto, function, loading)
            return
        schema, opset = schema_of(proto, loading.opsets)
        if operator := find_operator(self.kind, opset):
            operator.check(self.attributes)
            if "outputs" in operator.parameters:
                self.attributes["outputs"] = len(self.outputs)
            if schema is None:
                operator.check_call(self.inputs, self.attributes, f"{self.kind} node {self.name!r}")
            self.implementation = operator
            self.host_inputs = [name for at, name in enumerate(self.inputs) if operator.reads(at)]
        elif schema and functions.has_body(schema):
            self.implementation = _expansion(proto, schema, loading.opsets, loading.folder)
        else:
            raise NotImplementedError
        if schema:
            check_against(schema, proto)

    def run(self, scope: ChainMap[str, Value]) -> None:
        with self.named_in_errors(scope):
            self._run(scope)

    @contextmanager
    def named_in_errors(self, scope: Mapping[str, Value]) -> Iterator[None]:
        try:
            yield
        except GraphBreak:
            raise
        except Exception as error:
            inputs = ", ".join(_describe(scope[name]) for name in self.inputs)
            error.add_note(f"in {self.kind} node {self.name!r}, with inputs {inputs}")
            raise

    def _run(self, scope: ChainMap[str, Value]) -> None:
        inputs, how = [scope[name] for name in self.inputs], self.implementation
        result: Any
        if not isinstance(how, Operator):
            graph = how if isinstance(how, Graph) else _expanded(how, inputs)
            result = tuple(graph.within(scope).run(*inputs))
        elif (result := fold(self.kind, inputs, self.attributes)) is None:
            attributes = {
                name: each.within(scope) if isinstance(each, Graph) else each
                for name, each in self.attributes.items()
            }
            result = how(inputs, attributes)
        results = result if isinstance(result, tuple) else (result,)
        if any(self.outputs[len(results) :]):
            raise NotImplementedError(f"{len(self.outputs)} outputs are not supported")
        scope.update(
            (name, each) for name, each in zip(self.outputs, results, strict=False) if name
        )


def _inlined(node: onnx.NodeProto, function: onnx.FunctionProto, loading: Loading) -> Graph:
    model = functions.inline(node, function, loading.opsets)
    return Graph(model.graph, loading.inside(model), frozenset(_names_read(node)))


def _expansion(
    proto: onnx.NodeProto, schema: onnx.defs.OpSchema, opsets: dict[str, int], folder: Path | None
) -> Expansion:
    node = copy.deepcopy(proto)  # any part of a parsed message keeps the whole model in memory

    @functools.lru_cache(_EXPANSIONS_KEPT)
    def expansion(*types: bytes) -> Graph:
        loading = Loading(opsets, folder)
        graph = _inlined(
            node, functions.standard_body(node, schema, opsets[schema.domain], types), loading
        )
        loading.finish()
        return graph

    return expansion


def _expanded(expansion: Expansion, inputs: Sequence[Value]) -> Graph:
    """A few definitions need the values of sizes. For the others, symbolic sizes stay open."""
    try:
        return expansion(*[functions.encoded_type(each, True) for each in inputs])
    except NotImplementedError:
        return expansion(*[functions.encoded_type(each, False) for each in inputs])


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
    """The names whose width nothing can tell, since they are only dequantised."""
    names = {name for node in graph.node for name in node.input}
    for node in graph.node:
        if node.op_type not in ("DequantizeLinear", "GatherBlockQuantized"):
            names.difference_update(_names_read(node))
    return names - {each.name for each in graph.output}


def _right_factors(graph: onnx.GraphProto) -> Iterator[str]:
    """The names of the matrices whose columns a product sums over, here or in a subgraph."""
    for node in graph.node:
        is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
        if node.op_type in _PRODUCTS and not is_transposed:
            yield from node.input[1:2]
        for attribute in node.attribute:
            yield from _right_factors(attribute.g)


def _describe(value: Value) -> str:
    if value is None:
        return "none"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return f"{value.dtype.name}{list(value.shape)}"
