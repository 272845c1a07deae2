"""The safetensors format, written by its own library.

That library maps a file to read it, which is SIGBUS if the file shrinks, so it is read here.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loomgrad.dtype import dtypes
from loomgrad.formats.sources import Loadable, Source
from loomgrad.helpers.files import replacing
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
    "C64": dtypes.complex64,
}
_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 10**8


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
        if tensor.dtype is dtypes.complex128:
            raise ValueError(f"the format has no complex128: save the view_as_real() of {name}")
    if _METADATA in tensors:
        raise ValueError(f"the format keeps the name {_METADATA} for itself")
    texts = metadata and {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in metadata.items()
    }
    # Sharded weights are gathered one at a time, as they are read.
    if stored := [tensor.detach() for tensor in tensors.values() if tensor._part is None]:
        Tensor.realize(*stored)
    arrays = {name: tensor._read() for name, tensor in tensors.items()}
    with replacing(Path(fn)) as partial:
        try:
            save_file(arrays, partial, dict(texts) if texts else None)
        except SafetensorError as error:
            raise OSError(f"cannot save {fn}: {error}") from None


def _header(source: Source) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and a header whose tensors cover that data exactly."""
    if (length := int.from_bytes(source.read(0, 8), "little")) > _MAX_HEADER_BYTES:
        raise ValueError(f"header too large: {length:,} bytes, of at most {_MAX_HEADER_BYTES:,}")
    try:
        header = json.loads(source.read(8, length).decode(), object_pairs_hook=_unique)
    except RecursionError:
        raise ValueError("its header is nested past the recursion limit") from None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    texts = header.get(_METADATA) or {}
    if not isinstance(texts, dict) or not all(isinstance(each, str) for each in texts.values()):
        raise ValueError("its metadata is not all text")
    covered = 0
    spans = [(*_span(name, entry), name) for name, entry in header.items() if name != _METADATA]
    for begin, end, name in sorted(spans):
        if begin != covered:
            raise ValueError(f"the data of {name} starts at {begin:,}, and not at {covered:,}")
        covered = end
    if 8 + length + covered != source.size:
        raise ValueError(f"it has {source.size:,} bytes, and claims {8 + length + covered:,}")
    return 8 + length, header


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"it has {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return found


def _span(name: str, entry: dict[str, Any]) -> tuple[int, int]:
    (begin, end), shape, count = entry["data_offsets"], entry["shape"], 1
    numbers = (begin, end, *shape)
    if not isinstance(shape, list) or any(type(each) is not int or each < 0 for each in numbers):
        raise ValueError(f"the shape and the offsets of {name} are not all whole numbers")
    for size in shape:
        if (count := count * size) >> 64:
            raise ValueError(f"the size of {name} overflows 64 bits")
    dtype = _DTYPES.get(entry["dtype"])  # the metadata is of use even where a dtype is unknown
    if end < begin or (dtype is not None and end - begin != count * dtype.itemsize):
        raise ValueError(f"{name} has {end - begin:,} bytes for {count:,} of {entry['dtype']}")
    return begin, end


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
