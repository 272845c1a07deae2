"""A loaded model."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import onnx

from loomgrad import Context, Device, Tensor
from loomgrad.dtype import DTypeLike
from loomgrad.extend import DeviceError, FileFormatError, Pure, is_recording
from loomgrad_onnx.files import read_model
from loomgrad_onnx.graph import Graph
from loomgrad_onnx.loading import Loading
from loomgrad_onnx.signature import ValueSpec
from loomgrad_onnx.tracing import GraphBreak, replaying, without_reads
from loomgrad_onnx.values import Value, dtype_of, is_symbolic, tensors_in, to_array, to_tensor


class OnnxRunner:
    """An ONNX model as a function from named inputs to named outputs.

    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 21]>
    ...     double (float[n] x) => (float[n] y) { y = Add(x, x) }''')
    >>> OnnxRunner(model)({"x": Tensor([1.0, 2.0])})["y"].tolist()
    [2.0, 4.0]
    """

    def __init__(self, model_path: str | os.PathLike[str] | onnx.ModelProto) -> None:
        if isinstance(model_path, onnx.ModelProto):
            model, name, folder = model_path, "the model", None
        else:
            path = Path(model_path)
            model, name, folder = read_model(path), str(path), path.absolute().parent
        try:
            self._load(model, folder)
        except DeviceError:
            raise
        except NotImplementedError as error:
            raise NotImplementedError(f"cannot load {name}: {error}") from None
        except (TypeError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
            # onnx raises these for names that are not text, and for fields that do not go together.
            raise FileFormatError(f"cannot load {name}: {error}") from error

    def _load(self, model: onnx.ModelProto, folder: Path | None) -> None:
        if not model.HasField("graph") or not model.opset_import:
            raise FileFormatError("it is cut off, or is not an ONNX model: no graph or no opset")
        loading = Loading.of(model, folder)
        self._graph = Graph(model.graph, loading)
        self._specs = {each.name: ValueSpec.of(each.type) for each in model.graph.input}
        for name, spec in self._specs.items():
            with loading.noting(f"input {name!r}"):
                dtype_of(spec.element_type)
        loading.finish()
        self._weights = tensors_in(loading.constants)
        self.device: str = Device.DEFAULT
        self.graph_inputs = {
            name: spec for name, spec in self._specs.items() if name not in self._graph.constants
        }
        self.graph_outputs = tuple(self._graph.outputs)

    def to(self, device: str | None) -> Self:
        """Moves the weights, and all later runs, to `device`."""
        target = Device.canonicalize(device)
        for weight in self._weights:
            weight.to_(target).realize()
        self.device = target
        return self

    def get_empty_input_data(
        self, device: str | None = None, dtype: DTypeLike | None = None
    ) -> dict[str, Any]:
        """Inputs that the model accepts, of unspecified elements. Dynamic axes have size 1."""

        def empty(spec: ValueSpec) -> Value:
            shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
            tensor = Tensor.empty(shape, device=device or self.device, dtype=dtype or spec.dtype)
            return [tensor] if spec.is_sequence else tensor

        return {name: empty(spec) for name, spec in self.graph_inputs.items()}

    def __call__(self, inputs: Mapping[str, Any], debug: int = 0) -> dict[str, Any]:
        """Runs the model on tensors or arrays. `debug` prints each node.

        An output is a tensor, a list of tensors for a sequence, or None for an empty optional.
        """
        if unknown := [name for name in inputs if name not in self._specs]:
            raise ValueError(f"unknown inputs {unknown}: the model takes {list(self.graph_inputs)}")
        given = {
            name: spec.accept(name, inputs.get(name), self.device)
            for name, spec in self._specs.items()
            if name in inputs or name in self.graph_inputs
        }
        tensors = tensors_in(given.values())
        with nullcontext() if self.device == Device.DEFAULT else Context(DEVICE=self.device):
            if debug or is_recording() or self._wants_gradients(tensors):
                results = Pure(self._interpret)(given, debug)
            else:
                results = self._replay(given, tensors)
        return dict(zip(self.graph_outputs, results, strict=True))

    def _wants_gradients(self, inputs: list[Tensor]) -> bool:
        return True in [each.requires_grad for each in inputs + self._weights]

    def _replay(self, given: dict[str, Value], tensors: list[Tensor]) -> list[Any]:
        with replaying():
            results = self._graph.segments.run(given)
        taken = set(map(id, tensors + self._weights))

        def own(value: Value) -> Tensor:
            if not isinstance(value, Tensor):
                return Tensor(to_array(value))
            is_shared = id(value) in taken
            taken.add(id(value))
            return value.clone().realize() if is_shared else value

        return _mapped(results, own)

    def _interpret(self, given: dict[str, Value], debug: int) -> list[Any]:
        """Node by node, which keeps the history for gradients and suits another's recording."""
        sizes = [size for x in tensors_in(given.values()) for size in x.shape]
        try:
            with without_reads() if any(map(is_symbolic, sizes)) else nullcontext():
                results = self._graph.run(given, debug=debug)
        except GraphBreak:
            # With numbers for sizes the host can compute more, and may need to read nothing.
            fixed = _mapped(given.values(), lambda x: x.reshape(list(map(int, x.shape))))
            results = self._graph.run(dict(zip(given, fixed, strict=True)), debug=debug)
        results = _mapped(results, lambda x: to_tensor(x).clone())  # never a view of an input
        if tensors := tensors_in(results):
            Tensor.realize(*tensors)
        return results


def _mapped(values: Iterable[Value], change: Callable[[Any], Tensor]) -> list[Any]:
    return [
        None if each is None else [*map(change, each)] if isinstance(each, list) else change(each)
        for each in values
    ]
