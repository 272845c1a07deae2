"""What `/metrics` shows."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = [0.001 * 2**power for power in range(18)]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "loomgrad", registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(name, meaning, (), "loomgrad", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, (), "loomgrad", registry=registry, buckets=_SECONDS)

        self.responses = counter("responses", "Responses begun", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts that were run")
        self.cached_tokens = counter("cached_tokens", "Those of them that the cache held")
        self.generated_tokens = counter("generated_tokens", "Tokens drawn")
        self.preemptions = counter("preemptions", "Times that a text gave up its pages")
        self.held = gauge("held", "Choices and embedding requests that count towards the limit")
        self.running = gauge("running", "Texts in the batch")
        self.waiting = gauge("waiting", "Texts that wait for the batch")
        self.cache_usage = gauge("cache_usage_ratio", "The share of pages that texts are using")
        self.first_token = histogram("first_token_seconds", "From the queue to a first token")
        self.step = histogram("step_seconds", "A step of the engine")
