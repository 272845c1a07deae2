"""The GGUF format, read by its own library."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from loomgrad.dtype import dtypes
from loomgrad.errors import LoomError
from loomgrad.nn.ggml import Packed, format_of, ggml_data_to_tensor
from loomgrad.nn.state.sources import Loadable, Source
from loomgrad.tensor import Tensor

__all__ = ["Packed", "ggml_data_to_tensor", "gguf_load", "gguf_load_packed"]


def gguf_load(tensor: Loadable) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and tensors of a GGUF file.

    Plain tensors stay on disk. Quantised ones are float32 expressions over their packed bytes.
    """
    metadata, packed = gguf_load_packed(tensor)
    return metadata, {name: each.decode() for name, each in packed.items()}


def gguf_load_packed(tensor: Loadable) -> tuple[dict[str, Any], dict[str, Packed]]:
    """As `gguf_load`, but with every tensor left as it is stored, and not yet read."""
    source, found = Source(tensor), {}
    with source.parsing("GGUF"):
        if source.file is not None and source.file.is_all(source.bytes):
            metadata, entries = _header(source.file.resolved)
        else:  # the library reads only files
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                source.bytes.tofile(path := Path(folder, "copy.gguf"))
                metadata, entries = _header(path)
        for name, kind, shape, start, nbytes in entries:
            stored = format_of(kind, f"the tensor {name} of {source.name} has type {kind.name}")
            data = source.part(start, nbytes)
            if stored.dtype is not None:
                found[name] = Packed(source.tensor_over(data, stored.dtype, shape))
            else:
                rows = *shape[:-1], shape[-1] // stored.block_elements * stored.block_bytes
                found[name] = Packed(source.tensor_over(data, dtypes.uint8, rows), stored)
    return metadata, found


class _Entry(NamedTuple):
    name: str
    kind: Any
    shape: list[int]
    start: int
    nbytes: int


def _header(path: Path) -> tuple[dict[str, Any], list[_Entry]]:
    try:
        import gguf
    except ImportError as error:
        raise LoomError("reading GGUF files needs a package: pip install gguf") from error

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            # The library takes a short read for a whole one, and can then loop without end.
            end = offset + np.dtype(dtype).itemsize * int(count)
            if end > self.data.size:
                raise EOFError(f"it is cut off at byte {self.data.size:,}, before {end:,}")
            if self.byte_order != "I":
                raise ValueError("its byte order is not this machine's")
            return np.ndarray(int(count), dtype, self.data, offset)

    reader = Reader(path)
    metadata = {
        name: field.contents() for name, field in reader.fields.items() if name[:5] != "GGUF."
    }
    return metadata, [
        _Entry(
            each.name, each.tensor_type, each.shape.tolist()[::-1], each.data_offset, each.n_bytes
        )
        for each in reader.tensors
    ]
