"""A vendor's list of the cases that are known to fail. It is strict: a stale entry is a failure."""

from __future__ import annotations

import dataclasses
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path

from loomgrad.extend import FileFormatError
from loomgrad_conformance.report import Outcome

FORMAT_VERSION = 1
REQUIRED_TIERS = ("runtime", "counters")


def read_known_failures(path: str | Path | None, case_ids: Collection[str]) -> dict[str, str]:
    """The reason for each case in the file."""
    if path is None:
        return {}
    try:
        content = tomllib.loads(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise FileFormatError(f"cannot read known failures from {path}: {error}") from None
    failures = content.get("failures", {})
    if content.get("version") != FORMAT_VERSION or not isinstance(failures, dict):
        raise FileFormatError(f"{path} needs `version = {FORMAT_VERSION}` and a [failures] table")
    for case_id, reason in failures.items():
        if case_id not in case_ids:
            raise FileFormatError(f"{path} lists {case_id}, which is not a case")
        if case_id.partition("/")[0] in REQUIRED_TIERS:
            raise FileFormatError(f"{path} lists {case_id}, which every backend must pass")
        if not isinstance(reason, str) or not reason.strip():
            raise FileFormatError(f"{path} gives no reason for {case_id}")
    return failures


def judge(outcome: Outcome, known: Mapping[str, str]) -> Outcome:
    if outcome.id not in known:
        return outcome
    if outcome.status == "failed":
        detail = f"{known[outcome.id]}\n{outcome.detail}"
        return dataclasses.replace(outcome, status="known failure", detail=detail)
    detail = f"listed as a known failure, but it is {outcome.status}: remove the entry"
    return dataclasses.replace(outcome, status="failed", detail=detail)
