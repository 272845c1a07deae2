"""What a worker's own process does: it opens the device, and runs the cases that it is sent."""

from __future__ import annotations

import faulthandler
import time
import traceback
from pathlib import Path

import numpy as np

from loomgrad import Context, Device, Tensor
from loomgrad.extend import Built, DeviceError, simulate
from loomgrad_conformance import journal
from loomgrad_conformance.cases import Case
from loomgrad_conformance.compare import WrongResultError
from loomgrad_conformance.direct import PartialBackendError
from loomgrad_conformance.programs.trial import DiscardedError
from loomgrad_conformance.report import Outcome, Status, Subject
from loomgrad_conformance.tiers import all_cases, program_case
from loomgrad_conformance.watcher import Watcher


def open_device(device: str, simulated: bool) -> Subject:
    """Makes it the default device."""
    Device.DEFAULT = Device.canonicalize(device)
    if simulated:
        simulate(Device.DEFAULT.partition(":")[0])
    opened, target = Device.default, Device.default.target
    return Subject(
        opened.name,
        opened.info.description,
        opened.info.simulated,
        target.arch,
        target.computes,
        [dtype.name for dtype in sorted(target.native_dtypes)],
        [dtype.name for dtype in sorted(target.emulated_dtypes)],
        [unit.name for unit in target.matrix_units],
    )


class Session:
    def __init__(self, device: str, simulated: bool, blocking: bool) -> None:
        np.seterr(all="ignore")  # the reference is meant to overflow and to divide by zero
        self._subject = open_device(device, simulated)
        self._cases = {case.id: case for case in all_cases(Device.default.target)}
        self._watcher = Watcher(blocking)

    def subject(self) -> Subject:
        return self._subject

    def case_ids(self, quick: bool) -> list[str]:
        return [case.id for case in self._cases.values() if case.quick or not quick]

    def run(self, case_id: str, notes: Path, timeout: float) -> tuple[Outcome, bool]:
        """The outcome, and whether the device is still fit for use."""
        case = self._cases.get(case_id) or program_case(int(case_id.removeprefix("programs/")))
        target = Device.default.target
        if case.reads_values and not target.computes:
            return Outcome(case.id, "unsupported", "the device gives no values"), True
        if lacking := sorted({dtype.name for dtype in case.needs if not target.supports(dtype)}):
            return Outcome(case.id, "unsupported", f"{', '.join(lacking)} is not declared"), True
        faulthandler.dump_traceback_later(timeout)
        with journal.keeping(notes):
            outcome, error = self._attempt(case)
        faulthandler.cancel_dump_traceback_later()
        return outcome, not isinstance(error, DeviceError)

    def _attempt(self, case: Case) -> tuple[Outcome, Exception | None]:
        start, error, detail = time.perf_counter(), None, ""
        # Sizes are symbolic only where a case asks, and not because another had a graph like it.
        with self._watcher.case() as events, Context(DYNAMIC=0):
            try:
                Tensor.manual_seed(case.seed)
                case.run(np.random.default_rng(case.seed))
            except PartialBackendError as reason:
                return Outcome(case.id, "unsupported", str(reason)), None
            except DiscardedError as reason:
                return Outcome(case.id, "unsupported", f"discarded: {reason}"), None
            except Exception as caught:
                error = caught
                is_plain = isinstance(error, WrongResultError)
                detail = str(error) if is_plain else traceback.format_exc(limit=-6).rstrip()
        templates = [event.template for event in events if isinstance(event, Built)]
        sources = self._watcher.kernels() if error else []
        seconds = round(time.perf_counter() - start, 4)
        status: Status = "passed" if error is None else "failed"
        return Outcome(case.id, status, detail, seconds, templates, sources), error
