"""Reports each line that a function runs to a snapshot, through `sys.settrace`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, cast

from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.python.bytecode import (
    INSPECTION,
    MISSING_ATTRIBUTE,
    Access,
    Scope,
    Use,
    uses_by_line,
)
from loomgrad.tensor.jit.python.objects import MISSING
from loomgrad.tensor.jit.python.purity import is_standard, is_trusted
from loomgrad.tensor.jit.python.snapshot import Snapshot
from loomgrad.tensor.symbolic import PlainType
from loomgrad.tensor.tracing import call_on_host
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import Line
from loomgrad.uop.shapes import open_envs


class Observer:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._earlier_hook = snapshot, sys.gettrace()
        self._seen: set[object] = set()
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self.bound: set[UOp] = set()
        """The variables that the function bound."""
        self.takes_values = False
        """Whether it asked for the value of any."""

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        sys.settrace(self._on_call)
        result = function(*args, **kwargs)
        if sys.gettrace() != self._on_call:
            self._snapshot.refuse("replaces the hook that watches it, as a debugger does")
        self.stop()
        return result

    def _restore_builtins(self) -> None:
        while self._shadowed:
            variables, name = self._shadowed.pop()
            variables.pop(name, None)

    def stop(self) -> None:
        self._restore_builtins()
        if sys.gettrace() in (self._on_call, None):  # an error in the hook removes it
            sys.settrace(self._earlier_hook)

    def _on_call(self, frame: FrameType, _event: str, _argument: object) -> Any:
        """Follows the function's own calls, and those that trusted code makes back to it."""
        code = frame.f_code
        if is_trusted(frame.f_globals.get("__name__")):
            if (
                code.co_name in ("val", "unbind")
                and frame.f_back
                and frame.f_back.f_trace == self._on_line
            ):
                self.takes_values = True
            return self._on_bind if code is UOp.bind.__code__ else None
        caller, codes = frame.f_back, self._snapshot.codes
        if caller is None or caller.f_code is call_on_host.__code__ or code.co_name == "__del__":
            return None
        if caller.f_trace != self._on_line and code not in codes:
            return None
        codes.update(each for each in code.co_consts if isinstance(each, CodeType))
        return self._on_line

    def _on_bind(self, _frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and argument is not None:
            self.bound.add(argument)
        return self._on_bind

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        snapshot, code = self._snapshot, frame.f_code
        self._restore_builtins()
        if event == "exception" and issubclass(argument[0], AttributeError):
            snapshot.note(MISSING_ATTRIBUTE, frame)
        elif event == "return" and (caller := frame.f_back) and caller.f_trace == self._on_line:
            if INSPECTION in uses_by_line(caller.f_code).get(caller.f_lineno, ()):
                snapshot.note_inspected(argument)
        elif event == "line" and snapshot.hazard is None:
            module = frame.f_globals.get("__name__")
            if not is_standard(module):
                snapshot.line = Line(code.co_filename, frame.f_lineno, code.co_qualname)
            line, uses = frame.f_lineno, uses_by_line(code).get(frame.f_lineno, ())
            if (id(code), id(frame.f_globals), line) not in self._seen:
                self._seen.add((id(code), id(frame.f_globals), line))
                for use in uses:
                    if use.owner is None and use.scope is not Scope.LOCAL:
                        snapshot.note(use, frame)
            for name, stand_in in _stand_ins(uses) if open_envs else ():
                if name not in frame.f_globals:
                    self._shadowed.append((frame.f_globals, name))
                    frame.f_globals[name] = stand_in
            owned = [use for use in uses if use.owner]
            self._note_attributes(owned, frame)
            inspected = list(filter(_inspects_variable, uses))
            for use in inspected:
                snapshot.note_inspected(frame.f_locals.get(use.name))
            if owned or inspected:
                # Before 3.13, Python writes these back. A new copy undoes no other thread's change.
                _ = frame.f_locals
        return self._on_line

    def _note_attributes(self, uses: list[Use], frame: FrameType) -> None:
        """Their owners may be others each time that the line runs."""
        for use in uses:
            scope, name = cast(tuple[Scope, str], use.owner)
            variables = frame.f_locals if scope is Scope.LOCAL else frame.f_globals
            if (owner := variables.get(name, MISSING)) is MISSING or isinstance(owner, super):
                self._snapshot.note(use._replace(owner=None), frame)
            elif (
                key := (use, id(owner if id(owner) in self._snapshot.nodes else type(owner)))
            ) not in self._seen:
                self._seen.add(key)
                self._snapshot.note_attribute(owner, use)


def _stand_ins(uses: Iterable[Use]) -> Iterator[tuple[str, object]]:
    """For one line, the builtins whose answer no symbolic number could give for itself."""
    names = {use.name for use in uses if use.scope is Scope.GLOBAL}
    if "type" in names and not names.isdisjoint(("int", "float")):
        yield "type", PlainType
    if "len" in names:
        yield "len", _length


def _length(value: Any) -> Any:
    is_tensor = getattr(type(value), "__len__", None) is TensorBase.__len__
    return value.__len__() if is_tensor else len(value)


def _inspects_variable(use: Use) -> bool:
    is_variable = use.scope in (Scope.LOCAL, Scope.CELL) and use.key is None
    return is_variable and use.access is Access.INSPECT
