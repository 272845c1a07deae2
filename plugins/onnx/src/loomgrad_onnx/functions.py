"""Operators that the standard defines as graphs of simpler ones."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper, inliner

from loomgrad_onnx.values import Value, code_of, shape_of

_DOMAIN = "loomgrad.expansion"


def has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def encoded_type(value: Value) -> bytes:
    """A value's serialised `TypeProto`, which is empty for an omitted input."""
    if value is None:
        return b""
    if isinstance(value, list):
        element = helper.make_tensor_type_proto(code_of(value[0]) if value else 0, None)
        return helper.make_sequence_type_proto(element).SerializeToString()
    return helper.make_tensor_type_proto(code_of(value), shape_of(value)).SerializeToString()


def expand(
    node: onnx.NodeProto,
    schema: onnx.defs.OpSchema,
    opsets: Mapping[str, int],
    types: Sequence[bytes],
) -> onnx.ModelProto:
    """A model that does what `node` does for inputs of these types, with its inputs and outputs."""
    call = helper.make_node(
        node.op_type,
        [name and f"input {at}" for at, name in enumerate(node.input)],
        [name and f"output {at}" for at, name in enumerate(node.output)],
        domain=node.domain,
    )
    defaults = {name: each.default_value for name, each in schema.attributes.items()}
    given = {each.name: each for each in node.attribute}
    call.attribute.extend(each for each in (defaults | given).values() if each.name)
    body = _body(call, schema, opsets[schema.domain], types)
    imports = {**opsets, _DOMAIN: 1} | {each.domain: each.version for each in body.opset_import}
    call.domain = body.domain = _DOMAIN
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names] for names in (call.input, call.output)
    )
    return inliner.inline_local_functions(
        helper.make_model(
            helper.make_graph([call], node.op_type, inputs, outputs),
            functions=[body],
            opset_imports=[helper.make_opsetid(*each) for each in imports.items()],
        )
    )


def _body(
    call: onnx.NodeProto, schema: onnx.defs.OpSchema, opset: int, types: Sequence[bytes]
) -> onnx.FunctionProto:
    typed = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions
        if typed
        else schema.function_opset_versions
    )
    version = max((each for each in versions if each <= opset), default=min(versions))
    if typed:
        encoded = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), list(types)
        )
    else:
        encoded = schema.get_function_with_opset_version(version)
    if not encoded:
        raise NotImplementedError(f"{call.op_type} has no definition for these inputs")
    return onnx.FunctionProto.FromString(encoded)
