"""The compiler's own results on disk: schedules, and the sources of kernels.

A key holds all that a result depends on, so an entry is never invalidated, only no longer found.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from loomgrad import settings
from loomgrad.plugin import host
from loomgrad.plugin.trace import compiler_is_traced
from loomgrad.runtime import disk_cache
from loomgrad.runtime.device import OpenDevice
from loomgrad.runtime.digests import KeyEncoder
from loomgrad.runtime.packages import Code, code_of
from loomgrad.runtime.plain_data import Encoder, NotPlainError, decode

FORMAT_VERSION = 1  # an entry is the text of `plain_data`

# Any other setting is part of the key. THREADS is in it as the target's cores.
NOT_FOR_THE_COMPILER = frozenset({
    "CACHE_DIR", "CACHELEVEL", "DEBUG", "DEVICE", "JIT", "JITBEAM", "THREADS", "TRAINING",
    "VIZ", "VIZ_FILE", "AUTOCAST",
})  # fmt: skip
_CODE_GENERATING_HOOKS = ("loomgrad_propose", "loomgrad_claim", "loomgrad_rewrites")


class Entry(NamedTuple):
    """The place of one result, which may refer to the objects that were `met` in its key."""

    key: tuple[str, str]
    met: list[object]
    code: Code

    def read(self) -> Any:
        """None if it is missing or damaged."""
        with suppress(NotPlainError):
            if (text := disk_cache.get(*self.key)) is not None:
                return decode(text, self.met)
        return None


class ResultCache(NamedTuple):
    """The entries for one set of devices, under the present settings and code."""

    digest: str
    plugins: frozenset[str]
    code: Code

    @staticmethod
    def of(devices: Sequence[OpenDevice]) -> ResultCache | None:
        """None if the work must be done anyway: to be seen or checked, or for lack of a key."""
        if not settings.CACHELEVEL.value or settings.SPEC.value or compiler_is_traced():
            return None
        if any(each.claims_subgraphs for each in devices):
            return None
        entries = host.backend_entries()
        modules = [entries[each.name.partition(":")[0]][0].module for each in devices]
        plugins = frozenset(module.partition(".")[0] for module in modules)
        if (code := code_of(plugins)) is None:
            return None
        encoder = KeyEncoder(plugins)
        values = [(k, v.value) for k, v in settings.ALL.items() if k not in NOT_FOR_THE_COMPILER]
        context = code.digests, code.environment(), values, encoder.added_rules()
        try:
            text = encoder.text((context, [_code_generator_of(each) for each in devices]))
        except (NotPlainError, RecursionError):
            return None
        return ResultCache(f"result {FORMAT_VERSION} {_digest_of(text)}", plugins, code)

    def entry(self, *key: object) -> Entry | None:
        """None if the key holds something that cannot be identified."""
        encoder = KeyEncoder(self.plugins)
        try:
            return Entry((self.digest, _digest_of(encoder.text(key))), encoder.met, self.code)
        except (NotPlainError, RecursionError):
            return None


def write(results: Iterable[tuple[Entry | None, object]]) -> None:
    """Stores those that are plain data, unless a source file has changed while they were made."""
    wanted = [(entry, value) for entry, value in results if entry is not None]
    if all(code.is_as_loaded() for code in {entry.code for entry, _ in wanted}):
        for entry, value in wanted:
            with suppress(NotPlainError):
                disk_cache.put(*entry.key, Encoder(entry.met).text(value).encode())


def _code_generator_of(device: OpenDevice) -> object:
    hooks = [getattr(device.hooks, name).get_hookimpls() for name in _CODE_GENERATING_HOOKS]
    functions = [[each.function for each in hook] for hook in hooks]
    return device.name, device.target, device.toolchain, type(device.renderer), functions


def _digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
