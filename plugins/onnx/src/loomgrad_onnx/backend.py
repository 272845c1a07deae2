"""The standard `onnx.backend` interface: NumPy arrays in and out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from loomgrad import Context, Device
from loomgrad_onnx.loading import NEWEST_OPSET
from loomgrad_onnx.runner import OnnxRunner
from loomgrad_onnx.values import Value, code_of, to_array


class PreparedModel(base.BackendRep):
    def __init__(self, runner: OnnxRunner) -> None:
        self.runner = runner

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes inputs by name or in order. The result can be indexed in both ways."""
        if not isinstance(inputs, Mapping):
            names = list(self.runner.graph_inputs)
            inputs = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(inputs) > len(names):
                raise ValueError(f"got {len(inputs)} inputs, but the model takes {names}")
            inputs = dict(zip(names, inputs, strict=False))
        results, names = self.runner(inputs), list(self.runner.graph_outputs)
        return base.namedtupledict("Outputs", names)(*(_on_host(results[name]) for name in names))


class LoomgradBackend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() in Device.get_available_devices()

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except NotImplementedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        with Context(DEVICE=device):
            return PreparedModel(OnnxRunner(model))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(name, code_of(x), x.shape)
                for name, x in arrays.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", kwargs.get("opset_version", NEWEST_OPSET))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(arrays)


def _on_host(value: Value) -> Any:
    if isinstance(value, list):
        return [to_array(each) for each in value]
    return None if value is None else to_array(value)


is_compatible = LoomgradBackend.is_compatible
prepare = LoomgradBackend.prepare
run_model = LoomgradBackend.run_model
run_node = LoomgradBackend.run_node
supports_device = LoomgradBackend.supports_device
