"""Every setting, in one table.

A setting takes its value from the innermost `Context`, else from `LOOM_<NAME>`, else from its bare
name where tinygrad has one, else from its default. The environment is read on first use.
"""

from __future__ import annotations

import contextvars
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar

from loomgrad.errors import SettingError

T = TypeVar("T")

ALL: dict[str, Setting[Any]] = {}
_OWN: dict[str, Setting[Any]] = {}  # which only programs read
_overrides = contextvars.ContextVar[dict[str, Any]]("settings", default={})  # noqa: B039 (never mutated)


@dataclass(frozen=True)
class Form(Generic[T]):
    """The values that a setting can take."""

    choices: str
    pattern: str
    convert: Callable[[str], T]


def _level(highest: int) -> Form[int]:
    return Form(", ".join(map(str, range(highest + 1))), f"[0-{highest}]", int)


_COUNT = Form("a whole number", r"\d+", int)
_PATH = Form("a path", ".*", str)
_DEVICE = Form("a device name, such as CPU, CUDA or CUDA:1", r"([a-z][a-z0-9_]*(:\d+)?)?", str)
_FLOAT = Form(
    "HALF, FLOAT16, BFLOAT16, FLOAT, FLOAT32, DOUBLE, FLOAT64",
    "half|b?float16|float|float32|double|float64",
    str.lower,
)
_HALF = Form("FLOAT16, BFLOAT16 or nothing", "(b?float16)?", str.lower)


class Setting(Generic[T]):
    """One named option. `bare` is the unprefixed environment variable that also sets it."""

    assignments: ClassVar[int] = 0
    _table: ClassVar[dict[str, Setting[Any]]] = ALL

    def __init__(self, name: str, default: T, form: Form[T], doc: str, bare: str = "") -> None:
        self.name, self.default, self.form, self.doc, self.bare = name, default, form, doc, bare
        self._table[name] = self

    def parse(self, value: object, origin: str) -> T:
        text = str(int(value) if isinstance(value, bool) else value).strip()
        if not re.fullmatch(self.form.pattern, text, re.IGNORECASE):
            raise SettingError(f"{origin}={text!r} is not valid: expected {self.form.choices}")
        return self.form.convert(text)

    @cached_property
    def process_value(self) -> T:
        """The value outside any `Context`."""
        if text := os.environ.get(f"LOOM_{self.name}"):
            return self.parse(text, f"LOOM_{self.name}")
        if text := os.environ.get(self.bare):
            with suppress(SettingError):  # a bare name of another form is another program's
                return self.parse(text, self.bare)
        return self.default

    @property
    def value(self) -> T:
        overrides = _overrides.get()
        if self.name not in overrides:  # a bad variable is no error while it is overridden
            return self.process_value
        value: T = overrides[self.name]
        return value

    @value.setter
    def value(self, value: T) -> None:
        if self.name in _overrides.get():
            self.set_in_this_thread(value)
        else:
            self.process_value = self.parse(value, self.name)
            Setting.assignments += 1

    def set_in_this_thread(self, value: T) -> None:
        _overrides.set({**_overrides.get(), self.name: self.parse(value, self.name)})

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __lt__(self: Setting[int], other: int) -> bool:
        return self.value < other

    def __le__(self: Setting[int], other: int) -> bool:
        return self.value <= other

    def __gt__(self: Setting[int], other: int) -> bool:
        return self.value > other

    def __ge__(self: Setting[int], other: int) -> bool:
        return self.value >= other

    def __repr__(self) -> str:
        return f"{self.name}={self.value!r}"


class ContextVar(Setting[T]):
    """A setting of the program's own, of its default's type, which the variable `key` also sets.

    >>> WIDTH = ContextVar("WIDTH", 4)
    >>> with Context(WIDTH=8):
    ...     WIDTH.value, WIDTH > 4
    (8, True)
    """

    _table = _OWN

    def __init__(self, key: str, default: T) -> None:
        if key in ALL or key == DEVICE.bare:
            raise SettingError(f"{key} is one of loomgrad's own settings: choose another name")
        kind: Any = int if isinstance(default, bool) else type(default)
        super().__init__(key, default, Form(f"a value of type {kind.__name__}", ".*", kind), "")

    def parse(self, value: object, origin: str) -> T:
        try:
            return self.form.convert(value)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            choices = self.form.choices
            raise SettingError(f"{origin}={value!r} is not valid: expected {choices}") from None

    @cached_property
    def process_value(self) -> T:
        text = os.environ.get(self.name)
        return self.parse(text, self.name) if text else self.default


class Context(ContextDecorator):
    """Overrides settings in this thread, for a block or a decorated function.

    >>> with Context(NOOPT=1):
    ...     NOOPT.value
    1
    """

    def __init__(self, **values: object) -> None:
        self._values = {}
        for key, value in values.items():
            setting = ALL.get(DEVICE.name if key == DEVICE.bare else key, _OWN.get(key))
            if setting is None:
                raise KeyError(f"unknown setting {key}: expected one of {', '.join(ALL)}")
            self._values[setting.name] = setting.parse(value, key)
        self._outer: list[dict[str, Any]] = []

    def _recreate_cm(self) -> Context:
        return Context(**self._values)  # a decorated function may run in several threads

    def __enter__(self) -> Self:
        self._outer.append(_overrides.get())
        _overrides.set({**_overrides.get(), **self._values})
        return self

    def __exit__(self, *exception: object) -> None:
        others = {key: value for key, value in _overrides.get().items() if key not in self._values}
        outer = self._outer.pop()
        _overrides.set(others | {key: outer[key] for key in self._values if key in outer})


@contextmanager
def scoped(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Gives a context variable this value for a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


DEVICE = Setting("DEVICE", "", _DEVICE, "The default device; the best that works if unset.", "DEV")
DEBUG = Setting("DEBUG", 0, _level(7), "How much of its work the compiler prints.", "DEBUG")
JIT = Setting("JIT", 1, _level(2), "0 turns TinyJit off; 2 replays without device graphs.", "JIT")
DYNAMIC = Setting("DYNAMIC", 1, _level(1), "0 compiles for each shape, and makes no size symbolic.")
NOOPT = Setting("NOOPT", 0, _level(1), "Build every kernel as plain loops.", "NOOPT")
BEAM = Setting("BEAM", 0, _COUNT, "Time up to this many ways to run each kernel.", "BEAM")
JITBEAM = Setting("JITBEAM", 0, _COUNT, "BEAM for the kernels that TinyJit records.", "JITBEAM")
TC = Setting("TC", 1, _level(1), "0 leaves matrix units unused.", "TC")
ALLOW_TF32 = Setting("ALLOW_TF32", 0, _level(1), "Let float32 products use TF32.", "ALLOW_TF32")
IMAGE = Setting("IMAGE", 0, _level(2), "Read the operands of products through images.", "IMAGE")
DEFAULT_FLOAT = Setting("DEFAULT_FLOAT", "float", _FLOAT, "The default float.", "DEFAULT_FLOAT")
TRAINING = Setting("TRAINING", 0, _level(1), "Training mode, for dropout and BatchNorm.")
AUTOCAST = Setting("AUTOCAST", "", _HALF, "The dtype of products, as `autocast` sets it.")
THREADS = Setting("THREADS", 0, _COUNT, "CPU threads, read at start; 0 means one for each core.")
SPEC = Setting("SPEC", 0, _level(2), "1 verifies every node; 2 also proves accesses in bounds.")
DEBUG_NANS = Setting("DEBUG_NANS", 0, _level(1), "Raise at the line that makes a result NaN.")
VIZ = Setting("VIZ", 0, _level(1), "Record a trace for `loomgrad viz`.", "VIZ")
VIZ_FILE = Setting("VIZ_FILE", "", _PATH, "Where the trace goes; in the cache folder if unset.")
CACHE_DIR = Setting("CACHE_DIR", "", _PATH, "Where kernels and downloads are kept.")
CACHELEVEL = Setting("CACHELEVEL", 1, _level(2), "0 turns the disk cache off.", "CACHELEVEL")
PACK_LIMIT = Setting("PACK_LIMIT", 1 << 30, _COUNT, "Bytes of weights that a TinyJit may prepack.")
MAX_BUFFER_SIZE = Setting(
    "MAX_BUFFER_SIZE", 0, _COUNT, "The largest allocation in bytes; 0 is no cap.", "MAX_BUFFER_SIZE"
)

# tinygrad's tuning keys. The compiler makes these choices by itself, and reads none of them.
WINO, FUSE_CONV_BW = ContextVar("WINO", 0), ContextVar("FUSE_CONV_BW", 0)
FUSE_ARANGE, FUSE_OPTIM = ContextVar("FUSE_ARANGE", 1), ContextVar("FUSE_OPTIM", 0)
RANGEIFY, TRANSCENDENTAL = ContextVar("RANGEIFY", 0), ContextVar("TRANSCENDENTAL", 1)

COMPILATION = (NOOPT, TC, ALLOW_TF32)
"""The settings that change how a graph is compiled."""


_PLANNING = (*COMPILATION, IMAGE, BEAM, MAX_BUFFER_SIZE, PACK_LIMIT)


def stamp() -> tuple[object, int]:
    """Equal stamps mean equal settings. It costs less than reading any one of them."""
    return _overrides.get(), Setting.assignments


def cached(read: Callable[[], T]) -> Callable[[], T]:
    """`read`, which depends on settings alone, run again only when some setting has changed."""
    last: Any = None, 0, None

    def value() -> T:
        nonlocal last
        overrides, assignments, result = last
        if overrides is not _overrides.get() or assignments != Setting.assignments:
            last = *stamp(), (result := read())
        return result  # type: ignore[no-any-return]

    return value


@cached
def compilation_key() -> tuple[int, ...]:
    """The settings that decide a graph's functions and memory, for the keys of caches."""
    return tuple(each.value for each in _PLANNING)
