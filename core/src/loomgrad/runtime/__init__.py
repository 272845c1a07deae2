"""The compiler's entry point, `compile`, and what runs its results: buffers, devices, caches."""

from typing import TYPE_CHECKING

from loomgrad.imports import lazy_names

if TYPE_CHECKING:
    from loomgrad.runtime.borrowing import Borrower, Stage
    from loomgrad.runtime.buffer import Buffer
    from loomgrad.runtime.compiler import compile
    from loomgrad.runtime.executable import Executable
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "runtime.borrowing": "Borrower Stage",
            "runtime.buffer": "Buffer",
            "runtime.compiler": "compile",
            "runtime.executable": "Executable",
        },
    )

__all__ = ["Borrower", "Buffer", "Executable", "Stage", "compile"]
