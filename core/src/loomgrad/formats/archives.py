"""The members of tar and zip archives, as tensors of bytes."""

from __future__ import annotations

import struct
import zlib
from typing import TYPE_CHECKING

import numpy as np

from loomgrad.formats.sources import Loadable, Source
from loomgrad.tensor import Tensor
from loomgrad.tensor.storage.file_arrays import FileArray
from loomgrad.tensor.storage.file_bytes import ByteArray, Bytes

if TYPE_CHECKING:
    import zipfile

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its mark, and the lengths of the two fields after it
_CHUNK_BYTES = 1 << 20


def tar_extract(t: Loadable) -> dict[str, Tensor]:
    """Each file in an uncompressed tar archive, by name. Nothing is copied or written."""
    import tarfile

    from loomgrad.helpers.archives import CheckedTarInfo

    source, found = Source(t), {}
    with (
        source.parsing("an uncompressed tar"),
        tarfile.open(None, "r:", source.stream(), tarinfo=CheckedTarInfo) as tar,
    ):
        for member in tar:
            if member.issparse():
                raise ValueError(f"{member.name} is stored as a sparse file")
            if member.isfile():
                data = source.part(member.offset_data, member.size)
                found[member.name] = source.tensor_over(data)
            elif member.islnk():  # a further name of an earlier file
                found[member.name] = found[member.linkname]
        # The library takes a missing header for the end, which is a block of zeros.
        source.part(tar.offset, tarfile.BLOCKSIZE)
    return found


def zip_extract(t: Loadable) -> dict[str, Tensor]:
    """Each file in a zip archive, by name. Compressed ones are unpacked into memory.

    The checksum of any other is verified when it is first read.
    """
    source, found = Source(t), {}
    with source.parsing("a zip"), open_zip(source) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                data = zip_member(source, archive, member)
                if not member.compress_type:
                    data = FileArray.whole(_VerifiedWhenRead(source, data, member))
                found[member.filename] = source.tensor_over(data)
    return found


def open_zip(source: Source) -> zipfile.ZipFile:
    from loomgrad.helpers.archives import BoundedZip

    return BoundedZip(source.stream(), source.size)


def zip_member(source: Source, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> FileArray:
    """A member's bytes. Those of a stored one are not read, so its checksum is left to `verify`."""
    if member.compress_type or member.flag_bits & 1:  # compressed or encrypted
        with archive.open(member) as packed:
            unpacked = np.frombuffer(packed.read(member.file_size + 1), np.uint8)
        return source.part(0, 0).holding(unpacked)
    mark, *lengths = _LOCAL_HEADER.unpack(source.read(member.header_offset, _LOCAL_HEADER.size))
    if mark != b"PK\x03\x04" or member.file_size != member.compress_size:
        raise ValueError(f"the header of {member.filename} is damaged")
    return source.part(member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.file_size)


def verify(data: FileArray, member: zipfile.ZipInfo) -> None:
    from loomgrad.helpers.archives import check_crc

    crc = 0
    for start in range(0, data.nbytes, _CHUNK_BYTES):
        chunk = data.source.read(data.offset + start, min(data.nbytes - start, _CHUNK_BYTES))
        crc = zlib.crc32(chunk.data, crc)
    check_crc(member, crc)


class _VerifiedWhenRead(Bytes):
    def __init__(self, source: Source, data: FileArray, member: zipfile.ZipInfo) -> None:
        self._source, self._data, self._member, self._is_verified = source, data, member, False
        self.path, self.size = source.path, data.nbytes

    def read_into(self, target: ByteArray, offset: int) -> None:
        if not self._is_verified:
            with self._source.parsing("a zip"):
                verify(self._data, self._member)
            self._is_verified = True
        self._data.source.read_into(target, self._data.offset + offset)
