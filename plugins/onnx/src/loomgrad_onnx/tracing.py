"""What an operator may do depends on whether it is being traced, to be run again without Python."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from loomgrad import Tensor

T = TypeVar("T")

# While tracing, the identities of the tensors that were computed before it began.
_computed: ContextVar[frozenset[int] | None] = ContextVar("computed", default=None)
_replays: ContextVar[bool] = ContextVar("replays", default=False)
_may_read: ContextVar[bool] = ContextVar("may_read", default=True)


class GraphBreak(Exception):  # noqa: N818
    """An operator cannot be traced here. Whoever began the trace has another way to run it."""


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def tracing(computed: Iterable[Tensor] = ()) -> AbstractContextManager[None]:
    return _setting(_computed, frozenset(map(id, computed)))


def replaying() -> AbstractContextManager[None]:
    return _setting(_replays, True)


def without_reads() -> AbstractContextManager[None]:
    """Has a read break the graph in a user's recording too."""
    return _setting(_may_read, False)


def is_between_recordings() -> bool:
    """Whether a node is run by the host because no trace could hold it. Its subgraphs replay."""
    return _replays.get() and _computed.get() is None


def break_graph() -> None:
    """Comes before work that a trace cannot hold, such as reading a tensor."""
    if _computed.get() is not None or not _may_read.get():
        raise GraphBreak


def require_computed(x: Tensor) -> Tensor:
    """`x`, on whose values a shape depends. A recording would do all the work behind it twice."""
    if (computed := _computed.get()) is not None and id(x) not in computed:
        raise GraphBreak
    return x
