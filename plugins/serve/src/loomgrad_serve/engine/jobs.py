"""What the engine is asked for, and what it answers."""

from __future__ import annotations

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: penalties and bias, temperature, top-k, top-p."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @property
    def changes_logits(self) -> bool:
        penalties = self.repetition_penalty - 1, self.frequency_penalty, self.presence_penalty
        return any(penalties) or bool(self.logit_bias)


class Constraint(Protocol):
    """Limits a text to a grammar. Either method may raise a `ValueError`, which ends its job."""

    def allowed(self) -> bytes | None:
        """A bit for each token that may come next, in little-endian 32-bit words. None is all."""

    def accept(self, token: int) -> None: ...


@dataclass(eq=False)
class Job:
    """One text to continue. Any thread may set `is_cancelled`, after which no event need come."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: Collection[int] = ()
    top_logprobs: int | None = None
    """How many alternatives come with each token's log-probability. None asks for neither."""
    constraint: Constraint | None = None
    is_cancelled: bool = False
    shared_tokens: int = 0
    """How much of the prompt the engine found in its cache."""


class Logprobs(NamedTuple):
    """Of the model's own distribution, before anything in `Sampling`."""

    chosen: float
    top: list[tuple[int, float]]


class Event(NamedTuple):
    """A job's next token. Its last event has a `finish`, or else an `error` and no token."""

    job: Job
    token: int = -1
    logprobs: Logprobs | None = None
    finish: Literal["stop", "length"] | None = None
    error: str | None = None


class Progress:
    """How far a job has come."""

    def __init__(self, job: Job) -> None:
        self.job, self.tokens = job, list(job.prompt)
        self.cached = 0
        """How many of the tokens have been through the model."""
        self.pages: list[int] = []
        self.slot = -1
        """Its row of the state that is kept for each running job."""
        seed = job.sampling.seed
        self.random = random.Random(None if seed is None else seed % 2**64)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)
