"""Renders the models in a commit and in the working tree, and prints what differs."""

from __future__ import annotations

import difflib
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import msgspec

from loomgrad.extend import LoomError
from loomgrad_viz.replay import models

Function: TypeAlias = tuple[str, str]  # a name and a text

# No binary is made, so none may be cached, and no candidate can be timed.
_SETTINGS = {"LOOM_CACHELEVEL": "0", "LOOM_BEAM": "0", "LOOM_VIZ": "0", "LOOM_DEBUG": "0"}


class _Kernels(msgspec.Struct):
    launches: int
    functions: list[Function]


def replay(arguments: Namespace) -> int:
    """The exit status is 1 if anything differs."""
    if unknown := set(arguments.model) - models.MODELS.keys():
        raise LoomError(f"there is no model {min(unknown)}: choose from {', '.join(models.MODELS)}")
    checkout = Path(_git(".", "rev-parse", "--show-toplevel"))
    if not (checkout / "core/src/loomgrad").is_dir():
        raise LoomError(f"{checkout} is not a checkout of loomgrad")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        archive, then = Path(folder, "commit.zip"), Path(folder, "commit")
        _git(checkout, "archive", f"--output={archive}", "--end-of-options", arguments.commit)
        shutil.unpack_archive(archive, then)
        if not (then / "core/src/loomgrad").is_dir():
            raise LoomError(f"{arguments.commit} does not hold loomgrad's core")
        trees = {arguments.commit: then, "the working tree": checkout}
        old, new = threads.map(lambda name: _render(name, trees[name], arguments), trees)
    summaries, differs = [], False
    for model in new:
        pairs = list(_differences(old[model].functions, new[model].functions))
        for before, after in () if arguments.stat else pairs:
            print(*_diff(model, before, after), sep="\n")
        summaries.append(f"{model:12} {_summary(old[model], new[model], pairs)}")
        differs |= bool(pairs) or old[model].launches != new[model].launches
    print(*summaries, sep="\n")
    return int(differs)


def _git(folder: Path | str, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
    except FileNotFoundError:
        raise LoomError("replay needs git") from None
    if done.returncode:
        raise LoomError(f"git {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _render(name: str, tree: Path, arguments: Namespace) -> dict[str, _Kernels]:
    packages = [*tree.glob("*/src"), *tree.glob("plugins/*/src")]
    chosen = {"PYTHONPATH": os.pathsep.join(map(str, packages)), "LOOM_DEVICE": arguments.device}
    words = ["simulated" * arguments.simulate, *(arguments.model or models.MODELS)]
    done = subprocess.run(
        [sys.executable, "-P", models.__file__, *words],
        env=os.environ | _SETTINGS | chosen,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise LoomError(f"the models fail in {name}:\n{done.stderr.strip()}")
    return msgspec.json.decode(done.stdout, type=dict[str, _Kernels])


def _differences(
    old: list[Function], new: list[Function]
) -> Iterator[tuple[Function | None, Function | None]]:
    """Functions that only one side has, paired in order where their names agree."""
    gone = list((Counter(old) - Counter(new)).elements())
    for after in (Counter(new) - Counter(old)).elements():
        before = next((each for each in gone if each[0] == after[0]), None)
        if before is not None:
            gone.remove(before)
        yield before, after
    yield from ((before, None) for before in gone)


def _diff(model: str, before: Function | None, after: Function | None) -> Iterator[str]:
    names = [f"{model}/{side[0]}" if side else "/dev/null" for side in (before, after)]
    old, new = (side[1].splitlines() if side else [] for side in (before, after))
    return difflib.unified_diff(old, new, names[0], names[1], lineterm="")


def _summary(
    old: _Kernels, new: _Kernels, pairs: list[tuple[Function | None, Function | None]]
) -> str:
    kinds = Counter("changed" if a and b else "removed" if a else "added" for a, b in pairs)
    counts = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items())) or "none changed"
    launches = " -> ".join(map(str, dict.fromkeys([old.launches, new.launches])))
    return f"{launches} launches of {len(new.functions)} functions: {counts}"
