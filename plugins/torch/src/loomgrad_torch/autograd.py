"""Keeps autograd's engine from aborting the process over a device guard that is written in Python.

The engine calls the guard from destructors, where nothing may fail. That happens on the device's
own thread while the interpreter exits, and with a hook's exception still pending.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

_TYPE = torch._C._autograd.DeviceType.PrivateUse1
_pending = threading.local()


class Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        try:
            threading.get_ident()  # any call into C fails while an exception is pending
        except SystemError as error:
            _pending.error = error.__cause__
        return _TYPE


class Engine:
    """Runs backward passes on the caller's thread, and raises what the guard set aside."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self._engine.run_backward(*args, **kwargs)
        except Exception:
            if (error := vars(_pending).pop("error", None)) is None:
                raise
        raise error
