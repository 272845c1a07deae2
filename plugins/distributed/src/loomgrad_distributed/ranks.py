"""Keeps the ranks in step: each says what it is about to do, and a difference is an error.

Every exchange starts with `agree`, so a rank can wait for the others nowhere else.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from threading import current_thread
from typing import TYPE_CHECKING, Any, TypeVar

from loomgrad.extend import LoomError

if TYPE_CHECKING:
    from mpi4py import MPI

T = TypeVar("T")

_ENDING = "has reached the end of its program"
_THREAD_NAME = "loomgrad collectives"
_SPIN_SECONDS = 0.002
_LONGEST_SLEEP = 0.02


class DistributedError(LoomError, RuntimeError):
    """The ranks of a job disagree, or one of them has failed or does not answer."""


class Ranks:
    def __init__(self, communicator: MPI.Intracomm, timeout: float) -> None:
        self.communicator, self.timeout = communicator, timeout
        self.rank, self.size = communicator.rank, communicator.size
        self._unanswered: MPI.Request | None = None
        self._process = os.getpid()
        self._thread = ThreadPoolExecutor(1, _THREAD_NAME)
        self._latest: Future[Any] | None = None

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """Does `work`, which uses the communicator, after that which was given before."""
        from mpi4py import MPI

        self._check_process()
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:  # only this thread may call MPI
            (done := Future[T]()).set_result(work())
            return done
        earlier = self._latest

        def in_turn() -> T:
            if earlier is not None and (error := earlier.exception()) is not None:
                raise error  # so all ranks stop at the same place
            return work()

        self._latest = self._thread.submit(in_turn)
        return self._latest

    def agree(self, action: str) -> None:
        """Waits until every rank is about to do `action`. If any is not, all of them raise."""
        if actions := self._differences(action, self.timeout):
            lines = [
                f"\n  rank {actions.index(each)}{_and_others(actions.count(each))} {each}"
                for each in dict.fromkeys(actions)
            ]
            raise DistributedError(f"the ranks disagree on what to do next:{''.join(lines)}")

    def gather(self, action: str, value: T) -> list[T]:
        """Each rank's `value`, which is small and can be pickled."""
        self.agree(action)
        return self.communicator.allgather(value)

    def on_first(self, action: str, work: Callable[[], T]) -> T:
        """What `work` gives on rank 0. If it fails there, every rank raises."""
        try:
            outcome = work() if self.rank == 0 else None
        except Exception as error:
            self.gather(action, (None, f"{type(error).__name__}: {error}"))
            raise
        outcomes: list[tuple[Any, str | None]] = self.gather(action, (outcome, None))
        result: T
        result, failure = outcomes[0]
        if failure is not None:
            raise DistributedError(f"rank 0 failed as it {action}: {failure}")
        return result

    def on_each(self, action: str, work: Callable[[], T]) -> T:
        """What `work` gives on this rank. If it fails on any, every rank raises."""
        try:
            result = work()
        except Exception as error:
            self.gather(action, f"{type(error).__name__}: {error}")
            raise
        failures: list[str | None] = self.gather(action, None)
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise DistributedError(f"rank {rank} failed as it {action}: {failure}")
        return result

    def finish(self) -> None:
        """Answers the others until they have ended too, so that none waits for this rank."""
        from mpi4py import MPI

        if os.getpid() != self._process or MPI.Is_finalized():
            return
        if self._unanswered is not None:
            self.abort()
        while self._differences(_ENDING, float("inf")):
            pass

    def abort(self) -> None:
        """Ends every rank, with exit status 1."""
        if os.getpid() == self._process:
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.1)  # a launcher drops the output that it has not yet passed on
            self.communicator.Abort(1)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise DistributedError("a forked process is not a rank, and cannot use collectives")

    def _differences(self, action: str, timeout: float) -> list[str]:
        """Each rank's action, or nothing if they are all the same."""
        self._check_process()
        if self._latest is not None and not current_thread().name.startswith(_THREAD_NAME):
            self._latest.exception()  # a failed step may have left work behind
            self._latest = None
        if self._unanswered is not None:
            raise DistributedError("the job cannot go on, since an earlier wait did not finish")
        ours = hashlib.blake2b(action.encode(errors="replace"), digest_size=16).digest()
        theirs, start = bytearray(len(ours) * self.size), time.monotonic()
        self._unanswered = self.communicator.Iallgather(ours, theirs)
        while not self._unanswered.Test():
            if (waited := time.monotonic() - start) > timeout:
                raise DistributedError(
                    f"rank {self.rank} {action}, and not all the others have joined it within"
                    f" {timeout:g} s: if they need longer, pass a greater `timeout` to init()"
                )
            if waited > _SPIN_SECONDS:
                time.sleep(min(waited / 32, _LONGEST_SLEEP))
        self._unanswered = None
        return [] if theirs == ours * self.size else self.communicator.allgather(action)


class Rehearsal(Ranks):
    """Rank 0 of a job whose other ranks are imagined, and do just what it does."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = 0, size

    def agree(self, action: str) -> None:
        pass

    def gather(self, action: str, value: T) -> list[T]:
        return [value] * self.size


def _and_others(count: int) -> str:
    return f" (and {count - 1} more)" if count > 1 else ""
