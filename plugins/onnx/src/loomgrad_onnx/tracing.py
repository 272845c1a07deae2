"""What an operator may do depends on whether it is being traced, to be run again without Python."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from loomgrad import Tensor

# While tracing, the identities of the tensors that were computed before it began.
_computed: ContextVar[frozenset[int] | None] = ContextVar("computed", default=None)
_replays: ContextVar[bool] = ContextVar("replays", default=False)


class GraphBreak(Exception):  # noqa: N818
    """An operator cannot be traced here. Whoever began the trace has another way to run it."""


@contextmanager
def tracing(computed: Iterable[Tensor] = ()) -> Iterator[None]:
    token = _computed.set(frozenset(map(id, computed)))
    try:
        yield
    finally:
        _computed.reset(token)


@contextmanager
def replaying() -> Iterator[None]:
    token = _replays.set(True)
    try:
        yield
    finally:
        _replays.reset(token)


def is_between_recordings() -> bool:
    """Whether a node is run by the host because no trace could hold it. Its subgraphs replay."""
    return _replays.get() and _computed.get() is None


def break_graph() -> None:
    """Comes before work that a trace cannot hold, such as reading a tensor."""
    if _computed.get() is not None:
        raise GraphBreak


def require_computed(x: Tensor) -> Tensor:
    """`x`, on whose values a shape depends. A recording would do all the work behind it twice."""
    if (computed := _computed.get()) is not None and id(x) not in computed:
        raise GraphBreak
    return x
