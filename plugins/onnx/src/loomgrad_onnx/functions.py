"""Nodes that stand for a graph: a model's own functions, and the standard's composite operators."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import helper, inliner

from loomgrad_onnx.values import Value, code_of, is_symbolic, shape_of

Schema: TypeAlias = Any  # an OpSchema, whose stubs leave out its function bodies

_DOMAIN = "loomgrad.expansion"


def has_body(schema: Schema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def encoded_type(value: Value, is_dynamic: bool) -> bytes:
    """A value's serialised `TypeProto`, which is empty for an omitted input."""
    if value is None:
        return b""
    if isinstance(value, list):
        element = helper.make_tensor_type_proto(code_of(value[0]) if value else 0, None)
        return helper.make_sequence_type_proto(element).SerializeToString()
    shape = [None if is_dynamic and is_symbolic(size) else int(size) for size in shape_of(value)]
    return helper.make_tensor_type_proto(code_of(value), shape).SerializeToString()


def standard_body(
    node: onnx.NodeProto, schema: Schema, opset: int, types: Sequence[bytes]
) -> onnx.FunctionProto:
    """The standard's definition of `node`, for inputs of these types."""
    defaults = [
        each.default_value for each in schema.attributes.values() if each.default_value.name
    ]
    if schema.has_context_dependent_function:
        encoded = schema.get_context_dependent_function_with_opset_version(
            _version(schema.context_dependent_function_opset_versions, opset),
            _call(node, defaults).SerializeToString(),
            list(types),
        )
    else:
        encoded = schema.get_function_with_opset_version(
            _version(schema.function_opset_versions, opset)
        )
    if not encoded:
        raise NotImplementedError(f"{node.op_type} has no definition for these inputs")
    body = onnx.FunctionProto.FromString(encoded)
    body.attribute_proto.extend(defaults)
    return body


def inline(
    node: onnx.NodeProto, function: onnx.FunctionProto, opsets: Mapping[str, int]
) -> onnx.ModelProto:
    """A model with the inputs and outputs of `node`, and the nodes of `function`."""
    call = _call(node, function.attribute_proto)
    imports = {**opsets, _DOMAIN: 1} | {each.domain: each.version for each in function.opset_import}
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names] for names in (call.input, call.output)
    )
    model = helper.make_model(
        helper.make_graph([call], node.op_type, inputs, outputs),
        functions=[function],
        opset_imports=[helper.make_opsetid(*each) for each in imports.items()],
    )
    model.graph.node[0].domain = model.functions[0].domain = _DOMAIN
    return inliner.inline_local_functions(model)


def _call(node: onnx.NodeProto, defaults: Iterable[onnx.AttributeProto]) -> onnx.NodeProto:
    """`node` with distinct names, and with the defaults that the inliner would leave out."""
    call = helper.make_node(
        node.op_type,
        [name and f"input {at}" for at, name in enumerate(node.input)],
        [name and f"output {at}" for at, name in enumerate(node.output)],
        domain=node.domain,
        overload=node.overload,
    )
    call.attribute.extend({each.name: each for each in (*defaults, *node.attribute)}.values())
    return call


def _version(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))
