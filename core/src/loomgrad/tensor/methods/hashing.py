"""Keccak, and a hash of whole tensors that is built on it."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

from loomgrad.dtype import dtypes
from loomgrad.errors import MismatchError
from loomgrad.ops.stages import stage_number
from loomgrad.tensor.base import TensorBase
from loomgrad.uop import tensors

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


_SPONGES = {  # the bytes absorbed at a time, and the byte that ends the message
    "sha3_224": (144, 0x06),
    "sha3_256": (136, 0x06),
    "sha3_384": (104, 0x06),
    "sha3_512": (72, 0x06),
    "shake_128": (168, 0x1F),
}
_STATE_BYTES, _ROUNDS = 200, 24
_CHUNK, _LEAF = 1 << 20, 1 << 12


def _round_constants() -> list[int]:
    """The bits come from a linear feedback shift register."""
    constants, register = [0] * _ROUNDS, 1
    for at in range(_ROUNDS):
        for bit in range(7):
            constants[at] |= (register & 1) << (2**bit - 1)
            register = (register << 1 ^ (0x71 if register & 0x80 else 0)) & 0xFF
    return constants


def _lane_moves() -> tuple[list[int], list[int]]:
    """For the steps ρ and π: where each lane comes from, and by how much it is rotated."""
    sources, rotations, (x, y) = [0] * 25, [0] * 25, (1, 0)
    for step in range(1, 25):
        source, (x, y) = x + 5 * y, (y, (2 * x + 3 * y) % 5)
        sources[x + 5 * y], rotations[x + 5 * y] = source, step * (step + 1) // 2 % 64
    return sources, rotations


class Hashing(TensorBase):
    def keccak(self: Tensor, cfg: str | tuple[int, int] = "sha3_256") -> Tensor:
        """The digest of the bytes along the last axis, as uint8. It is computed at this call.

        `cfg` is "sha3_224", "sha3_256", "sha3_384", "sha3_512", "shake_128" (16 bytes), or the
        rate in bytes and the suffix byte.

        >>> bytes(Tensor(b"abc").keccak().tolist()).hex()[:16]
        '3a985da74fe225b2'
        """
        rate, suffix = _SPONGES.get(cfg, (0, 0)) if isinstance(cfg, str) else cfg
        if rate not in range(72, _STATE_BYTES, 8):
            raise ValueError(
                f"keccak's cfg is one of {', '.join(_SPONGES)}, or has a rate of 72, 80, ... 192,"
                f" not {cfg!r}"
            )
        if not self.ndim:
            raise MismatchError("keccak needs an axis that holds the message")
        message = self.bitcast(dtypes.uint8)
        *rows, length = message._static_shape("hash")
        ending = bytearray(rate - length % rate)
        ending[0], ending[-1] = suffix, 0x80 | (suffix if len(ending) == 1 else 0)
        tail = type(self)(bytes(ending), self.device).expand(*rows, len(ending))
        words = message.cat(tail, dim=-1).bitcast(dtypes.uint64).realize()
        sources, rotations = (type(self)(each, self.device) for each in _lane_moves())
        constants = type(self)(_round_constants(), self.device, dtypes.uint64)
        state = self.zeros(*rows, 25, device=self.device, dtype=dtypes.uint64)
        for block in words.split(rate // 8, -1):
            state = (state ^ block.pad_to(state.shape)).contiguous()
            for at in range(_ROUNDS):
                constant = constants[stage_number(at, _ROUNDS - 1)]
                # Rounds that run one by one share a schedule, however long the message is.
                state = state._keccak_round(sources, rotations, constant).realize()
        return state.bitcast(dtypes.uint8)[..., : (_STATE_BYTES - rate) // 2].clone()

    def _keccak_round(self: Tensor, sources: Tensor, rotations: Tensor, constant: Tensor) -> Tensor:
        last, lane, origin = self.ndim - 1, tensors.iota(25), sources._node
        parity = functools.reduce(operator.xor, self.split(5, -1)).contiguous()
        left, right = (parity._take(last, (origin + step) % 5) for step in (4, 1))
        mixed = self._take(last, origin) ^ left ^ (right << 1 | right >> 63)
        by = rotations.cast(dtypes.uint64)
        moved = (mixed << by | mixed >> 64 - by).contiguous()
        row = lane.floordiv(5) * 5
        near, far = (moved._take(last, row + (lane + step).floormod(5)) for step in (1, 2))
        return (
            moved ^ (~near & far) ^ self._derive(lane.eq(0).where(constant._node, 0))
        ).contiguous()

    def hash(self: Tensor) -> Tensor:
        """A 16-byte digest of this tensor's bytes, from a tree of SHAKE128 hashes.

        Each level is filled up with zeros to whole MiB, so trailing zeros may not change it.

        >>> Tensor([1, 2, 3]).hash().shape
        (16,)
        """
        level = self.flatten().bitcast(dtypes.uint8)
        while True:
            chunks = max(-(-len(level) // _CHUNK), 1)
            leaves = level.pad_to(chunks * _CHUNK).reshape(-1, _LEAF).keccak("shake_128")
            level = leaves.reshape(chunks, _LEAF).keccak("shake_128").flatten()
            if chunks == 1:
                return level
