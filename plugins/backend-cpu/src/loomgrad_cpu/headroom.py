"""Fails early for lack of memory, since LLVM and Python itself abort when they have none left."""

import mmap

_BASE_BYTES = 8 << 20  # LLVM takes under 1 MiB for a small kernel


def require_memory(purpose: str, nbytes: int = 0) -> None:
    """Raises MemoryError unless `nbytes`, and some more, could be mapped."""
    try:
        mmap.mmap(-1, _BASE_BYTES + nbytes, access=mmap.ACCESS_COPY).close()  # no page is touched
    except OSError:
        raise MemoryError(f"{_BASE_BYTES + nbytes:,} bytes must be free {purpose}") from None
