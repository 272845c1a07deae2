"""Runs PyTorch's `op_db` on loomgrad, and writes the page of the operators that are missing.

Results are kept in a file, so a second run tries only what has not matched, or the names given.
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
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from op_db_checks import CHECKS, OPERATORS, check, is_deterministic

_FORMAT = 1
_PATIENCE = 900  # seconds for one operator
Outcome = tuple[str, str]
"""One of "matches", "differs", "missing", "fails", "crashes" and "not counted", and why."""


def _outcome(name: str, options: argparse.Namespace) -> Outcome:
    dtype = getattr(torch, options.dtype)
    try:
        if not is_deterministic(OPERATORS[name], dtype, options.samples):
            return "not counted", ""
        check(name, options.check, dtype, options.samples)
    except Exception as error:
        text = " ".join(str(error).split())
        if lacked := re.search(r"loomgrad lacks (.*?)(, and LOOM|$)", text):
            return "missing", lacked[1]
        if isinstance(error, AssertionError) and text.startswith("sample"):
            return "differs", text[:1000]
        return "fails", f"{type(error).__name__}: {text[:300]}"
    return "matches", ""


def _work(names: list[str], options: argparse.Namespace, parent: Connection) -> None:
    for name in names:
        parent.send(_outcome(name, options))


def _sweep(names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Outcome]]:
    """In a child process, which is replaced if it dies."""
    names = [*names]
    while names:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(
            target=_work, args=(names, options, theirs), daemon=True
        )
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
            yield names.pop(0), ("crashes", f"exit code {child.exitcode}")


def _matching(patterns: list[str]) -> list[str]:
    return [x for x in OPERATORS if any(fnmatch.fnmatchcase(x, each) for each in patterns)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patterns of operators to run, matched or not")
    parser.add_argument("--check", choices=CHECKS, default="values")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, help="the most for each operator")
    parser.add_argument("--results", type=Path, default=Path("build/operators"), help="a folder")
    parser.add_argument("--skip", nargs="*", default=(), help="patterns to leave for later")
    options = parser.parse_args()
    os.environ.setdefault("LOOM_TORCH_FALLBACK", "0")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # threads do not survive a fork

    options.results.mkdir(parents=True, exist_ok=True)
    path = options.results / f"{options.check}-{options.dtype}-{options.samples or 'all'}.jsonl"
    records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    known = {x["name"]: tuple(x["outcome"]) for x in records if x["format"] == _FORMAT}
    done = {name for name, each in known.items() if each[0] in ("matches", "not counted")}
    chosen = _matching(options.names) if options.names else [x for x in OPERATORS if x not in done]
    skipped = _matching(options.skip)
    start = time.monotonic()
    for name, outcome in _sweep([x for x in chosen if x not in skipped], options):
        known[name], seconds, start = outcome, time.monotonic() - start, time.monotonic()
        with path.open("a") as file:
            print(json.dumps({"format": _FORMAT, "name": name, "outcome": outcome}), file=file)
        print(f"{seconds:5.1f} s  {name}: {' '.join(outcome)}", flush=True)
    counts = collections.Counter(each[0] for each in known.values())
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(any(counts[kind] for kind in ("differs", "fails", "crashes")))


if __name__ == "__main__":
    sys.exit(main())
