"""The standard library's readers of zip and tar archives, with bounds and checks that they lack."""

from __future__ import annotations

import copy
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from loomgrad.helpers.files import check_unpacked_size

_CHUNK_BYTES = 1 << 20
_MAX_TAR_HEADER_BYTES = 1 << 16
_TAR_EXTENSIONS = b"LKxgX"  # the types of long names and of pax headers


class BoundedZip(zipfile.ZipFile):
    """No member unpacks to more than its stated size, even for a moment."""

    def __init__(self, file: IO[bytes] | Path, size: int) -> None:
        super().__init__(file)
        try:
            check_unpacked_size(sum(each.file_size for each in self.infolist()), size)
            if (packed := sum(each.compress_size for each in self.infolist())) > size:
                raise ValueError(f"its members claim {packed:,} of its {size:,} bytes")
        except ValueError:
            self.close()
            raise

    def open(self, name: str | zipfile.ZipInfo, *_: Any, **__: Any) -> IO[bytes]:
        member = self.getinfo(name) if isinstance(name, str) else name
        if member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            return io.BufferedReader(_Member(member, super().open(member)))
        # The library unpacks the other methods with no bound, so it only supplies their bytes.
        as_stored = copy.copy(member)
        as_stored.compress_type, as_stored.file_size = zipfile.ZIP_STORED, member.compress_size
        del as_stored.CRC
        return io.BufferedReader(_Member(member, _unpacking(super().open(as_stored), member)))


def _unpacking(packed: IO[bytes], member: zipfile.ZipInfo) -> Any:
    if member.compress_type == zipfile.ZIP_BZIP2:
        import bz2

        return bz2.BZ2File(packed)
    if member.compress_type != zipfile.ZIP_LZMA:
        raise ValueError(f"{member.filename} has the unknown compression {member.compress_type}")
    import lzma

    header = packed.read(9)  # a version and a length, then the properties and the window's size
    window = min(int.from_bytes(header[5:], "little"), max(member.file_size, 1 << 12))
    properties = {"lc": header[4] % 9, "lp": header[4] // 9 % 5, "pb": header[4] // 45}
    filters = [{"id": lzma.FILTER_LZMA1, "dict_size": window, **properties}]
    return lzma.LZMAFile(packed, format=lzma.FORMAT_RAW, filters=filters)


class _Member(io.RawIOBase):
    """Exactly the member's stated size from `stream`, with its checksum verified at the end."""

    def __init__(self, member: zipfile.ZipInfo, stream: IO[bytes]) -> None:
        self._member, self._stream, self._left, self._crc = member, stream, member.file_size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        wanted = min(len(buffer), self._left, _CHUNK_BYTES)
        if len(data := self._stream.read(wanted)) < wanted:
            raise EOFError(f"{self._member.filename} is shorter than it claims")
        self._left, self._crc = self._left - wanted, zlib.crc32(data, self._crc)
        if not self._left:
            check_crc(self._member, self._crc)
        buffer[:wanted] = data
        return wanted

    def close(self) -> None:
        self._stream.close()
        super().close()


def check_crc(member: zipfile.ZipInfo, crc: int) -> None:
    if crc != member.CRC:
        raise ValueError(f"{member.filename} is damaged: its CRC-32 is wrong")


class CheckedTarInfo(tarfile.TarInfo):
    """The library takes a damaged header for the end, and reads extended ones of any size."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError):  # type: ignore[attr-defined]
            if not archive.offset:  # this is how it finds the compression
                raise
            raise ValueError(f"the header at byte {archive.offset:,} is damaged") from None

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if self.type in _TAR_EXTENSIONS and not 0 <= self.size <= _MAX_TAR_HEADER_BYTES:
            raise ValueError(
                f"a header claims {self.size:,} bytes, and the limit is {_MAX_TAR_HEADER_BYTES:,}"
            )
        member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        if member.size < 0:  # the library would go back, and read on for ever
            raise ValueError(f"{member.name} claims {member.size:,} bytes")
        if sum(map(len, (*archive.pax_headers, *archive.pax_headers.values()))) > 1 << 12:
            raise ValueError("its global headers, which each member copies, are over 4,096 bytes")
        return member


def extract(archive: Path, folder: Path) -> None:
    """Unpacks a zip or a tar, and writes nothing outside `folder`."""
    size = archive.stat().st_size
    try:  # first, since a tar whose last member is a zip passes for that zip
        tarred = tarfile.open(archive, tarinfo=CheckedTarInfo)  # noqa: SIM115 (closed below)
    except tarfile.ReadError:
        if not zipfile.is_zipfile(archive):
            raise ValueError("it is neither a whole tar nor a whole zip") from None
        with BoundedZip(archive, size) as zipped:
            zipped.extractall(folder)
        return
    with tarred:
        tarred.extractall(folder, _bounded_members(tarred, size), filter="data")
        rest = tarred.fileobj
        while rest.read(_CHUNK_BYTES):  # the checksum of the compression comes last
            check_unpacked_size(rest.tell(), size)


def _bounded_members(tarred: tarfile.TarFile, size: int) -> Iterator[tarfile.TarInfo]:
    unpacked = 0
    for member in tarred:
        unpacked += max(member.size, tarfile.BLOCKSIZE)
        check_unpacked_size(max(unpacked, tarred.offset), size)
        yield member
