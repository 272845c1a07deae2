"""Continuous batching: jobs join and leave between steps, and prompts are run in pieces."""

from __future__ import annotations

import logging
from collections import deque

from loomgrad_models.errors import ModelError, summary
from loomgrad_models.language import Decoder
from loomgrad_models.language.caches import KeysAndValues
from loomgrad_serve.engine.jobs import Event, Job, Logprobs, Progress, Sampling
from loomgrad_serve.engine.pages import PAGE, PagePool, pages_for
from loomgrad_serve.engine.runner import Runner
from loomgrad_serve.engine.sampler import NO_TOKEN, BatchSampler

_CONTEXTS_CACHED = 4  # by default
_log = logging.getLogger(__name__)


class Engine:
    """Continues up to `max_batch` texts at once, first come, first served. One thread may use it.

    A text has up to `context` tokens, and the cache holds `cache_tokens` for all of them. A step
    runs up to `piece` tokens of prompts. If the cache fills up, the youngest job gives its pages
    back, and later goes on where it was.
    """

    def __init__(
        self,
        model: Decoder,
        context: int = 4096,
        max_batch: int = 32,
        cache_tokens: int | None = None,
        piece: int = 256,
    ) -> None:
        self.context = context = min(context, model.context_length)
        cache_tokens = _CONTEXTS_CACHED * context if cache_tokens is None else cache_tokens
        if context < 2 or piece < 2 or max_batch < 1:
            raise ModelError("a context and a piece need two tokens or more, and a batch one text")
        if cache_tokens < context:
            raise ModelError(f"a cache of {cache_tokens} tokens cannot hold a context of {context}")
        self.max_batch, self.vocabulary_size = max_batch, model.vocabulary_size
        self.pool, self._piece = PagePool(pages_for(cache_tokens)), min(piece, context)
        self.waiting: deque[Progress] = deque()
        self.running: list[Progress] = []  # the oldest first
        self.preemptions, self._model = 0, model
        # A recurrent state is that of a whole text, so it has no part that others could share.
        self._shares = all(isinstance(need, KeysAndValues) for need in model.cache_needs)
        self._runner = Runner(model, context, self.pool.count, max_batch, self._piece)
        self._sampler = BatchSampler(self._runner.logits)

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def check(self, job: Job) -> None:
        """Raises what `add` would. Any thread may call it."""
        if not job.prompt:
            raise ModelError("the prompt is empty")
        if len(job.prompt) >= self.context:
            raise ModelError(
                f"the prompt has {len(job.prompt)} tokens, which leave no room for an answer in"
                f" the context of {self.context}"
            )
        if job.max_tokens < 1:
            raise ModelError(f"max_tokens must be 1 or more, not {job.max_tokens}")
        self._model.check_tokens([*job.prompt, *job.sampling.logit_bias])

    def add(self, job: Job) -> None:
        self.check(job)
        self.waiting.append(Progress(job))

    def warm_up(self, sampling: Sampling) -> None:
        """Compiles and records the passes for all batch sizes, and draws like `sampling`."""
        text = Progress(Job([0, 0], 1, sampling))
        text.pages, text.slot = [self.pool.take()], 0
        for _ in range(3):  # run, record, and prepare the replay
            self._runner.prefill(text, 2, 0)
            for sizes in self._runner.batch_ranges:
                self._runner.decode([text] * sizes[-1])
            self._sampler.start(text)
            self._sampler.draw([text], {})
        self.pool.release(text.pages)

    def step(self) -> list[Event]:
        """Gives the next token of each job whose prompt has been run."""
        for text in [text for text in self.running if text.job.is_cancelled]:
            self._remove(text)
        self.waiting = deque(text for text in self.waiting if not text.job.is_cancelled)
        try:
            ready = self._decode()
            ready += self._prefill(first_row=len(ready))
            return self._choose(ready) if ready else []
        except Exception as error:  # such as a lack of memory: those that wait may still succeed
            _log.exception("a step failed")
            failed, self.running, self.pool = self.running, [], PagePool(self.pool.count)
            return [Event(text.job, error=summary(error)) for text in failed]

    def _decode(self) -> list[Progress]:
        """Runs all texts that lack only their last token."""
        batch = []
        for text in self.running:  # from whose end `_grow` may take some
            if text.cached == len(text.tokens) - 1 and self._grow(text):
                batch.append(text)
        if batch:
            self._runner.decode(batch)
        for text in batch:
            self._advance(text, 1)
        return batch

    def _grow(self, text: Progress) -> bool:
        """Finds room for the text's next token, unless it must give way itself."""
        if text.cached < len(text.pages) * PAGE:
            return True
        while not self.pool.free:
            self._remove(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is text:
                return False
        text.pages.append(self.pool.take())
        return True

    def _prefill(self, first_row: int) -> list[Progress]:
        """Runs prompts one after another, so that each finds what it shares with those before."""
        ready: list[Progress] = []
        budget = self._piece
        while budget > 1 and (text := self._next_prompt()):
            lacking = len(text.tokens) - text.cached
            if lacking == 1:  # it joins the next batch
                continue
            if lacking > budget and budget < self._piece:
                break
            self._runner.prefill(text, count := min(lacking, budget), first_row + len(ready))
            self._advance(text, count)
            budget -= count
            if count == lacking:
                ready.append(text)
        return ready

    def _next_prompt(self) -> Progress | None:
        if self.running and (last := self.running[-1]).cached < len(last.tokens) - 1:
            return last
        if not self.waiting or len(self.running) == self.max_batch:
            return None
        if (found := self.pool.take_for(self.waiting[0].tokens)) is None:
            return None
        text = self.waiting.popleft()
        text.pages, text.cached = found
        text.slot = min(set(range(self.max_batch)) - {other.slot for other in self.running})
        if not text.generated:
            text.job.shared_tokens = text.cached
        self.running.append(text)
        self._sampler.start(text)
        return text

    def _advance(self, text: Progress, count: int) -> None:
        if self._shares:
            self.pool.share(text.pages, text.tokens, text.cached, text.cached + count)
        text.cached += count

    def _choose(self, texts: list[Progress]) -> list[Event]:
        allowed, errors = {}, {}
        for row, text in enumerate(texts):  # while the device computes the logits
            try:
                if text.job.constraint and (mask := text.job.constraint.allowed()) is not None:
                    allowed[row] = mask
            except ValueError as error:
                errors[row] = Event(text.job, error=summary(error))
        tokens = self._sampler.draw(texts, allowed)
        rows = enumerate(zip(texts, tokens, self._sampler.logprobs(texts, tokens), strict=True))
        events = [errors.get(row) or self._append(*each) for row, each in rows]
        for text, event in zip(texts, events, strict=True):
            if event.finish or event.error:
                self._remove(text)
        return events

    def _append(self, text: Progress, token: int, logprobs: Logprobs | None) -> Event:
        job = text.job
        if token == NO_TOKEN:
            return Event(job, error="no token can be chosen: the model's logits are not finite")
        if token in job.stop:
            return Event(job, token, logprobs, "stop")
        try:
            if job.constraint:
                job.constraint.accept(token)
        except ValueError as error:
            return Event(job, error=summary(error))
        text.tokens.append(token)
        is_last = text.generated == job.max_tokens or len(text.tokens) == self.context
        return Event(job, token, logprobs, "length" if is_last else None)

    def _remove(self, text: Progress) -> None:
        self.running.remove(text)
        self.pool.release(text.pages)
        text.pages, text.cached = [], 0
