"""Continuous batching over a paged cache. It knows tokens only: no text, threads or HTTP."""

from loomgrad_serve.engine.jobs import Constraint, Event, Job, Logprobs, Sampling
from loomgrad_serve.engine.scheduler import Engine

__all__ = ["Constraint", "Engine", "Event", "Job", "Logprobs", "Sampling"]
