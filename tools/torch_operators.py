"""Runs PyTorch's `op_db` on loomgrad, and writes the page of the operators that are missing.

Results are kept, so a second run tries only what has not matched, or else the names given.
"""

from __future__ import annotations

import argparse
import collections
import fnmatch
import json
import multiprocessing
import os
import re
import sys
import textwrap
import time
import warnings
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch
from op_db_checks import CHECKS, OPERATORS, check, is_deterministic

PAGE = Path(__file__).resolve().parents[1] / "docs" / "pytorch-operators.md"
_MARK = "<!-- tools/torch_operators.py --write writes the rest -->"
_FORMAT = 1
_PATIENCE = 1800  # seconds for one operator
_FAULTS = "differs", "fails", "crashes"
_GROUPS = {
    "Sparse tensors": r"sparse|sspaddmm",
    "Complex numbers": r"complex|polar|dtypes",
    "Factorisations and solvers": r"linalg|cholesky|geqrf|lu_|ormqr|triangular",
    "Others": r"",
}
"""By the name of a missing operator, and of what it lacks."""


class Outcome(NamedTuple):
    kind: str
    """One of "matches", "missing", "not counted" and the faults."""
    why: str = ""


class Sweep(NamedTuple):
    check: str
    dtype: str = "float32"
    samples: int | None = None

    @classmethod
    def parse(cls, text: str) -> Sweep:
        kind, dtype, samples = [*text.split(":"), "", ""][:3]
        if kind not in CHECKS or not hasattr(torch, dtype or "float32"):
            raise ValueError(text)
        return cls(kind, dtype or "float32", int(samples) if samples else None)

    def __str__(self) -> str:
        return f"{self.check}-{self.dtype}-{self.samples or 'all'}"


def _outcome(name: str, sweep: Sweep) -> Outcome:
    dtype = getattr(torch, sweep.dtype)
    try:
        if not is_deterministic(OPERATORS[name], dtype, sweep.samples):
            return Outcome("not counted")
        check(name, sweep.check, dtype, sweep.samples)
    except Exception as error:
        text = " ".join(str(error).split())
        if lacked := re.search(r"loomgrad lacks (.*?)(, and LOOM|$)", text):
            return Outcome("missing", lacked[1])
        if isinstance(error, AssertionError) and text.startswith("sample"):
            return Outcome("differs", text[:1000])
        return Outcome("fails", f"{type(error).__name__}: {text[:300]}")
    return Outcome("matches")


def _work(names: list[str], sweep: Sweep, parent: Connection) -> None:
    for name in names:
        parent.send(_outcome(name, sweep))


def _outcomes(names: list[str], sweep: Sweep) -> Iterator[tuple[str, Outcome]]:
    """From a child process, which is replaced if it dies."""
    names, context = [*names], multiprocessing.get_context("fork")
    while names:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(names, sweep, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            while names:
                if not ours.poll(_PATIENCE):
                    raise EOFError
                outcome = ours.recv()
                yield names.pop(0), outcome
        except EOFError:
            child.kill()
            child.join()
            yield names.pop(0), Outcome("crashes", f"exit code {child.exitcode}")


def _matching(patterns: list[str]) -> list[str]:
    return [x for x in OPERATORS if any(fnmatch.fnmatchcase(x, each) for each in patterns)]


def _run(sweep: Sweep, options: argparse.Namespace) -> dict[str, Outcome]:
    path = options.results / f"{sweep}.jsonl"
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    known = {x["name"]: Outcome(*x["outcome"]) for x in records if x["format"] == _FORMAT}
    done = {name for name, each in known.items() if each.kind in ("matches", "not counted")}
    chosen = _matching(options.only) if options.only else [x for x in OPERATORS if x not in done]
    skipped, start = _matching(options.skip), time.monotonic()
    for name, outcome in _outcomes([x for x in chosen if x not in skipped], sweep):
        known[name], seconds, start = outcome, time.monotonic() - start, time.monotonic()
        with path.open("a") as file:
            print(json.dumps({"format": _FORMAT, "name": name, "outcome": outcome}), file=file)
        print(f"{seconds:5.1f} s  {name}: {' '.join(outcome)}", flush=True)
    counts = collections.Counter(each.kind for each in known.values())
    print(f"{sweep}:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return known


def _write_page(known: Mapping[str, Outcome]) -> None:
    counts = collections.Counter(each.kind for each in known.values())
    if known.keys() != OPERATORS.keys() or any(counts[kind] for kind in _FAULTS):
        sys.exit("the page needs a whole sweep of values, with no faults")
    groups: dict[str, list[str]] = {title: [] for title in _GROUPS}
    for name, (kind, why) in sorted(known.items()):
        if kind == "missing":
            groups[next(x for x in _GROUPS if re.search(_GROUPS[x], name + why))].append(
                f"`{name}`"
            )
    paragraphs = [
        f"Of the {len(known)} operators of PyTorch {torch.__version__.partition('+')[0]},"
        f" {counts['matches'] + counts['missing']} are deterministic and take float32."
        f" **{counts['matches']} match** on all their samples, and none differs."
        f" These {counts['missing']} are missing:",
        *(f"**{title}.** {', '.join(names)}" for title, names in groups.items() if names),
    ]
    wrapped = (textwrap.fill(each, 100, break_on_hyphens=False) for each in paragraphs)
    PAGE.write_text("\n\n".join([PAGE.read_text().partition(_MARK)[0] + _MARK, *wrapped]) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    about = f"CHECK[:DTYPE[:SAMPLES]], where CHECK is one of {', '.join(CHECKS)}"
    parser.add_argument("sweeps", nargs="*", type=Sweep.parse, help=about)
    parser.add_argument("--only", nargs="*", help="patterns of operators to run, matched or not")
    parser.add_argument("--skip", nargs="*", default=(), help="patterns of operators to leave")
    parser.add_argument("--results", type=Path, default=Path("build/operators"), help="a folder")
    parser.add_argument("--write", action="store_true", help=f"write {PAGE.name}")
    options = parser.parse_args()
    os.environ.setdefault("LOOM_TORCH_FALLBACK", "0")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # threads do not survive a fork
    options.results.mkdir(parents=True, exist_ok=True)
    found = {each: _run(each, options) for each in options.sweeps or [Sweep("values")]}
    if options.write:
        _write_page(found.get(Sweep("values"), {}))
    return int(any(x.kind in _FAULTS for known in found.values() for x in known.values()))


if __name__ == "__main__":
    sys.exit(main())
