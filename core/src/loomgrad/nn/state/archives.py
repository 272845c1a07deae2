"""The members of tar and zip archives, as tensors of bytes."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from loomgrad.nn.state.sources import Loadable, Source
from loomgrad.tensor import Tensor

if TYPE_CHECKING:
    import zipfile

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the two fields after it


def tar_extract(t: Loadable) -> dict[str, Tensor]:
    """Each file in an uncompressed tar archive, by name. Nothing is copied or written."""
    import tarfile

    source = Source(t)
    with source.parsing("an uncompressed tar"), tarfile.open(None, "r:", source.stream()) as tar:
        return {
            member.name: source.tensor_over(source.part(member.offset_data, member.size))
            for member in tar
            if member.isfile() and not member.issparse()
        }


def zip_extract(t: Loadable) -> dict[str, Tensor]:
    """Each file in a zip archive, by name. Compressed ones are unpacked into memory."""
    import zipfile

    source = Source(t)
    with source.parsing("a zip"), zipfile.ZipFile(source.stream()) as archive:
        return {
            member.filename: source.tensor_over(zip_member(source, archive, member))
            for member in archive.infolist()
            if not member.is_dir()
        }


def zip_member(
    source: Source, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> npt.NDArray[np.uint8]:
    if member.compress_type or member.flag_bits & 1:  # compressed or encrypted
        return np.frombuffer(archive.read(member), np.uint8)
    mark, *lengths = _LOCAL_HEADER.unpack(
        source.part(member.header_offset, _LOCAL_HEADER.size).data
    )
    if mark != b"PK\x03\x04":
        raise ValueError(f"the header of {member.filename} is damaged")
    return source.part(member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.file_size)
