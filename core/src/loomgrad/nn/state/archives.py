"""The members of tar and zip archives, as tensors of bytes."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from loomgrad.helpers.files import check_unpacked_size
from loomgrad.nn.state.sources import Loadable, Source
from loomgrad.tensor import Tensor

if TYPE_CHECKING:
    import zipfile

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the two fields after it


def tar_extract(t: Loadable) -> dict[str, Tensor]:
    """Each file in an uncompressed tar archive, by name. Nothing is copied or written."""
    import tarfile

    source, found = Source(t), {}
    with source.parsing("an uncompressed tar"), tarfile.open(None, "r:", source.stream()) as tar:
        for member in tar:
            if member.issparse():
                raise ValueError(f"{member.name} is stored as a sparse file")
            if member.size < 0:  # the library would go back, and read on for ever
                raise ValueError(f"{member.name} claims {member.size:,} bytes")
            if member.isfile():
                data = source.part(member.offset_data, member.size)
                found[member.name] = source.tensor_over(data)
            elif member.islnk():  # a further name of an earlier file
                found[member.name] = found[member.linkname]
        # The library takes a damaged or missing header for the end, which is a block of zeros.
        if source.part(tar.offset, tarfile.BLOCKSIZE).any():
            raise ValueError(f"the header at byte {tar.offset:,} is damaged")
    return found


def zip_extract(t: Loadable) -> dict[str, Tensor]:
    """Each file in a zip archive, by name. Compressed ones are unpacked into memory."""
    source = Source(t)
    with source.parsing("a zip"), open_zip(source) as archive:
        return {
            member.filename: source.tensor_over(zip_member(source, archive, member))
            for member in archive.infolist()
            if not member.is_dir()
        }


def open_zip(source: Source) -> zipfile.ZipFile:
    import zipfile

    archive = zipfile.ZipFile(source.stream())
    check_unpacked_size(sum(each.file_size for each in archive.infolist()), source.bytes.size)
    return archive


def zip_member(
    source: Source, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> npt.NDArray[np.uint8]:
    if member.compress_type or member.flag_bits & 1:  # compressed or encrypted
        with archive.open(member) as packed:  # reading stops at the size that was checked
            return np.frombuffer(packed.read(member.file_size + 1), np.uint8)
    mark, *lengths = _LOCAL_HEADER.unpack(
        source.part(member.header_offset, _LOCAL_HEADER.size).data
    )
    if mark != b"PK\x03\x04" or member.file_size != member.compress_size:
        raise ValueError(f"the header of {member.filename} is damaged")
    return source.part(member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.file_size)
