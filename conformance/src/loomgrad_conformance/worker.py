"""Runs cases in a process of their own, so that a crash or a hang fails one case and no more."""

from __future__ import annotations

import dataclasses
import faulthandler
import multiprocessing
import os
import signal
import threading
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Self

import numpy as np

from loomgrad import Context, Device, Tensor
from loomgrad.extend import Built, DeviceError, clear_caches, collect_events, simulate
from loomgrad_conformance.cases import Case
from loomgrad_conformance.compare import WrongResultError
from loomgrad_conformance.programs.trial import DiscardedError
from loomgrad_conformance.report import Outcome, Status, Subject
from loomgrad_conformance.tiers import all_cases, program_case

_cases: dict[str, Case] = {}


class Worker:
    """One process with the device open in it. It is replaced when it may have been damaged."""

    def __init__(self, device: str, simulated: bool = False, timeout: float = 300) -> None:
        self._device, self._simulated, self._timeout = device, simulated, timeout
        self._process: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process is not None:
            self._process.shutdown()
        self._process = None

    def _started(self) -> ProcessPoolExecutor:
        if self._process is None:
            self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            try:
                self._process.submit(_open, self._device, self._simulated).result()
            except BrokenProcessPool:
                raise DeviceError(f"the process died while opening {self._device}") from None
        return self._process

    def subject(self) -> Subject:
        return self._started().submit(_subject).result()

    def case_ids(self, quick: bool) -> list[str]:
        return self._started().submit(_case_ids, quick).result()

    def run(self, case_id: str) -> Outcome:
        try:
            outcome, healthy = self._started().submit(_run, case_id, self._timeout).result()
        except BrokenProcessPool:
            detail = f"the process crashed, or ran for over {self._timeout:g} s"
            detail += ": see its stderr, where LOOM_DEBUG=4 adds each kernel's source"
            outcome, healthy = Outcome(case_id, "failed", detail), False
        if not healthy:
            self.close()
        return outcome


def _open(device: str, simulated: bool) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports an interruption
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    np.seterr(all="ignore")  # the reference is meant to overflow and to divide by zero
    Device.DEFAULT = Device.canonicalize(device)
    if simulated:
        simulate(Device.DEFAULT.partition(":")[0])
    _cases.update((case.id, case) for case in all_cases(Device.default.target))


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _subject() -> Subject:
    device = Device.default
    target = device.target
    return Subject(
        device.name,
        device.info.description,
        device.info.simulated,
        target.arch,
        target.computes,
        [dtype.name for dtype in sorted(target.native_dtypes)],
        [dtype.name for dtype in sorted(target.emulated_dtypes)],
        [unit.name for unit in target.matrix_units],
    )


def _case_ids(quick: bool) -> list[str]:
    return [case.id for case in _cases.values() if case.quick or not quick]


def _run(case_id: str, timeout: float) -> tuple[Outcome, bool]:
    """The outcome, and whether the device is still fit for use."""
    case = _cases.get(case_id) or program_case(int(case_id.removeprefix("programs/")))
    target = Device.default.target
    if case.reads_values and not target.computes:
        return Outcome(case.id, "unsupported", "the device gives no values"), True
    if lacking := sorted({dtype.name for dtype in case.needs if not target.supports(dtype)}):
        return Outcome(case.id, "unsupported", f"{', '.join(lacking)} is not declared"), True
    faulthandler.dump_traceback_later(timeout, exit=True)
    outcome, error = _attempt(case)
    if error is not None and not isinstance(error, DeviceError):
        clear_caches()  # kernels that earlier cases built are reported only if built again
        outcome = dataclasses.replace(outcome, sources=_attempt(case)[0].sources or outcome.sources)
    faulthandler.cancel_dump_traceback_later()
    return outcome, not isinstance(error, DeviceError)


def _attempt(case: Case) -> tuple[Outcome, Exception | None]:
    start, error, detail = time.perf_counter(), None, ""
    # Sizes are symbolic only where a case asks, and not because another had a graph like it.
    with collect_events() as events, Context(DYNAMIC=0):
        try:
            Tensor.manual_seed(case.seed)
            case.run(np.random.default_rng(case.seed))
        except DiscardedError as reason:
            return Outcome(case.id, "unsupported", f"discarded: {reason}"), None
        except Exception as caught:
            error = caught
            is_plain = isinstance(error, WrongResultError)
            detail = str(error) if is_plain else traceback.format_exc(limit=-6).rstrip()
    built = [event for event in events if isinstance(event, Built)]
    sources = [
        f"{source.signature.name}, built by {event.template}:\n{source.text}"
        for event in (built if error else [])
        for source in event.sources
    ]
    templates = [event.template for event in built]
    seconds = round(time.perf_counter() - start, 4)
    status: Status = "passed" if error is None else "failed"
    return Outcome(case.id, status, detail, seconds, templates, sources), error
