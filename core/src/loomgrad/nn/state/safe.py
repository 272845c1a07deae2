"""The safetensors format, written and checked by its own library."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loomgrad.dtype import dtypes
from loomgrad.helpers.files import replacing
from loomgrad.nn.state.sources import Loadable, Source
from loomgrad.tensor import Tensor

_DTYPES = {
    "BOOL": dtypes.bool,
    **{f"I{8 * dtype.itemsize}": dtype for dtype in dtypes.sints},
    **{f"U{8 * dtype.itemsize}": dtype for dtype in dtypes.uints},
    "F8_E4M3": dtypes.fp8e4m3,
    "F8_E5M2": dtypes.fp8e5m2,
    "F8_E4M3FNUZ": dtypes.fp8e4m3fnuz,
    "F8_E5M2FNUZ": dtypes.fp8e5m2fnuz,
    "F16": dtypes.float16,
    "BF16": dtypes.bfloat16,
    "F32": dtypes.float32,
    "F64": dtypes.float64,
}
_METADATA = "__metadata__"


def safe_save(
    tensors: Mapping[str, Tensor],
    fn: str | os.PathLike[str],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes a safetensors file, whole or not at all. Metadata that is not text is saved as JSON.

    >>> path = getfixture("tmp_path") / "weights.safetensors"
    >>> safe_save({"w": Tensor([1.0, 2.0])}, path)
    >>> safe_load(path)["w"].to(None).tolist()
    [1.0, 2.0]
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    for name, tensor in tensors.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor):
            raise TypeError(f"safe_save takes names and tensors, not {name!r}: {type(tensor)}")
    if _METADATA in tensors:
        raise ValueError(f"the format keeps the name {_METADATA} for itself")
    texts = metadata and {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in metadata.items()
    }
    if tensors:
        Tensor.realize(*[tensor.detach() for tensor in tensors.values()])
    arrays = {name: tensor._read() for name, tensor in tensors.items()}
    with replacing(Path(fn)) as partial:
        try:
            save_file(arrays, partial, dict(texts) if texts else None)
        except SafetensorError as error:
            raise OSError(f"cannot save {fn}: {error}") from None


def _header(source: Source) -> tuple[int, dict[str, Any]]:
    import safetensors

    if source.file is not None and source.file.is_all(source.bytes):
        safetensors.safe_open(source.file.resolved, "numpy")
    else:
        safetensors.deserialize(source.bytes.tobytes())  # type: ignore[no-untyped-call]
    length = int.from_bytes(source.part(0, 8).tobytes(), "little")
    return 8 + length, json.loads(source.part(8, length).tobytes())


def safe_load_metadata(t: Loadable) -> tuple[Tensor, int, dict[str, Any]]:
    """A safetensors file as a tensor of bytes, where its data starts, and its header."""
    source = Source(t)
    with source.parsing("safetensors"):
        return source.tensor, *_header(source)


def safe_load(fn: Loadable) -> dict[str, Tensor]:
    """The tensors of a safetensors file. They stay on disk until they are moved or read."""
    source, found = Source(fn), {}
    with source.parsing("safetensors"):
        start, header = _header(source)
        header.pop(_METADATA, None)
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name} has dtype {entry['dtype']}, which loomgrad lacks")
            begin, end = entry["data_offsets"]
            data = source.part(start + begin, end - begin)
            found[name] = source.tensor_over(data, _DTYPES[entry["dtype"]], entry["shape"])
    return found
