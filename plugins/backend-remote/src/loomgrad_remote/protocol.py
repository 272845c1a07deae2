"""What goes through the pipe: frames, each with a message in JSON and a payload of bytes.

The client sends `[number, command, *arguments]`, with the number 0 if it wants no reply. The worker
sends `[number, error, result]`, where `error` is null or a `Failure`. It opens with an unasked
reply that has its version, and while it has work it sends heartbeats.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable, Sequence
from traceback import format_exception
from typing import Any, NamedTuple, TypeAlias

from loomgrad.errors import CompileError, DeviceError, OutOfMemoryError, PluginError

PROTOCOL_VERSION = 1
NO_REPLY, GREETING = 0, 1
HEARTBEAT_SECONDS = 0.25

Bytes: TypeAlias = bytes | bytearray | memoryview

# Every version's frames start with these bytes and then the version. No UTF-8 text holds them.
_MARK = b"\xf7\xffloom"
_HEADER = struct.Struct("<6sHIQI")  # the mark, the version, two sizes and a checksum
_READ_BYTES = 1 << 16
_ERRORS = {each.__name__: each for each in (OutOfMemoryError, CompileError, PluginError)}


class ProtocolError(Exception):
    """The stream cannot be read any further."""


class Failure(NamedTuple):
    """An exception as data. Its kind only chooses among a few of loomgrad's own."""

    kind: str
    message: str

    @staticmethod
    def of(error: Exception) -> Failure:
        if isinstance(error, MemoryError):
            return Failure(OutOfMemoryError.__name__, str(error) or "it is out of memory")
        if isinstance(error, DeviceError):
            return Failure(type(error).__name__, str(error))
        return Failure(DeviceError.__name__, "".join(format_exception(error, limit=-3)).strip())

    def error(self, prefix: str = "") -> DeviceError:
        return _ERRORS.get(self.kind, DeviceError)(f"{prefix}{self.message}")


def frame(message: Sequence[object], payload: Bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    checksum = zlib.crc32(payload, zlib.crc32(text))
    header = _HEADER.pack(_MARK, PROTOCOL_VERSION, len(text), len(payload), checksum)
    return b"".join((header, text, payload))


class FrameReader:
    """Finds the frames in a stream. What lies between them, such as a banner, goes to `stray`."""

    def __init__(self, read: Callable[[int], bytes], stray: Callable[[bytes], object]) -> None:
        self._read, self._stray = read, stray
        self._buffer = bytearray()
        self.progress = 0
        """Grows whenever some of a frame arrives."""

    def next(self) -> tuple[list[Any], bytearray]:
        """A message and its payload. Raises EOFError at the end of the stream."""
        self._skip_to_mark()
        self._fill(_HEADER.size)
        _, version, text_size, payload_size, checksum = _HEADER.unpack_from(self._buffer)
        if version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"the other side speaks protocol {version}, and this side {PROTOCOL_VERSION}:"
                " install the same version of loomgrad-backend-remote on both"
            )
        middle = _HEADER.size + text_size
        self._fill(end := middle + payload_size)
        text, payload = self._buffer[_HEADER.size : middle], self._buffer[middle:end]
        del self._buffer[:end]
        if zlib.crc32(payload, zlib.crc32(text)) != checksum:
            raise ProtocolError("a message was damaged on its way, as a terminal (ssh -t) would")
        return json.loads(text), payload

    def _skip_to_mark(self) -> None:
        buffer = self._buffer
        while (start := buffer.find(_MARK)) < 0:
            last = buffer.find(_MARK[0], -len(_MARK))  # a mark may have arrived in part
            self._skip(len(buffer) if last < 0 else last)
            self._receive()
        self._skip(start)
        self.progress += 1

    def _skip(self, count: int) -> None:
        if count:
            self._stray(bytes(self._buffer[:count]))
            del self._buffer[:count]

    def _fill(self, size: int) -> None:
        """Takes memory only for bytes that have arrived, whatever a header claims."""
        while len(self._buffer) < size:
            self._receive()
            self.progress += 1

    def _receive(self) -> None:
        if not (data := self._read(_READ_BYTES)):
            raise EOFError
        self._buffer += data
