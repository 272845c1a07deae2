"""Makes jobs of a request for a completion, and a reply in OpenAI's form of their events."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import secrets
import time
from collections.abc import AsyncIterator, Collection
from typing import Any

import msgspec

from loomgrad_models.errors import ModelError
from loomgrad_models.language import Vocabulary
from loomgrad_serve.choices import Choice, Delta
from loomgrad_serve.conversation import conversation
from loomgrad_serve.engine import Engine, Event, Job, Sampling
from loomgrad_serve.errors import ApiError
from loomgrad_serve.grammars import Grammars
from loomgrad_serve.protocol import (
    MOST_CHOICES,
    ChatRequest,
    CompletionRequest,
    Generation,
    texts_in,
)
from loomgrad_serve.tool_calls import HERMES, form_of, has_unknown_form

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
_SEED_STEP = 0x9E3779B97F4A7C15  # between choices, so that near seeds share none


class LanguageModel:
    """What completions are made with. `defaults` are for the settings that a request leaves out."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, defaults: Sampling) -> None:
        self.engine, self.vocabulary, self.defaults = engine, vocabulary, defaults
        self.turn_ends = vocabulary.stop | (
            {vocabulary.eos} if vocabulary.eos is not None else set()
        )

    @functools.cached_property
    def grammars(self) -> Grammars:
        try:
            return Grammars(self.vocabulary.tokenizer, self.engine.vocabulary_size, self.turn_ends)
        except ValueError as error:
            problem = f"schemas, tools and logprobs cannot be used with this tokenizer: {error}"
            raise ApiError(problem) from None

    def jobs(
        self, request: Generation, prompt: list[int], stop: Collection[int], **fields: Any
    ) -> list[Job]:
        """One for each of the `n` choices."""
        names = "temperature top_k top_p repetition_penalty frequency_penalty presence_penalty"
        given = {name: getattr(request, name) for name in [*names.split(), "logit_bias"]}
        sampling = dataclasses.replace(
            self.defaults, **{name: value for name, value in given.items() if value is not None}
        )
        if request.top_k in (0, -1):
            sampling = dataclasses.replace(sampling, top_k=None)
        seed, count = request.seed, request.n
        seeds = [None if seed is None else seed + at * _SEED_STEP for at in range(count)]
        jobs = [
            Job(prompt, sampling=dataclasses.replace(sampling, seed=x), stop=stop, **fields)
            for x in seeds
        ]
        try:
            self.engine.check(jobs[0])
        except ModelError as error:
            code = "context_length_exceeded" if len(prompt) >= self.engine.context else None
            raise ApiError(str(error), code=code) from None
        if jobs[0].top_logprobs is not None:
            self.grammars.bytes_of(0)  # is made now, in this thread, or refuses the request
        return jobs


class Completion:
    """Making one tokenizes and compiles grammars, which takes too long for the event loop."""

    choices: list[Choice]
    _kinds: tuple[str, str, str]  # the start of its id; its `object` when whole, and when streamed

    def __init__(self, model: LanguageModel, request: Generation) -> None:
        self.model, self.request = model, request
        self._head = {
            "id": f"{self._kinds[0]}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request.model,
        }

    async def whole(self, events: asyncio.Queue[Event]) -> dict[str, Any]:
        wholes = [self._opening(index) for index in range(len(self.choices))]
        async for index, delta in self._deltas(events):
            wholes[index].extend(delta)
        choices = [self._choice(index, whole) for index, whole in enumerate(wholes)]
        return self._head | {"object": self._kinds[1], "choices": choices, "usage": self._usage()}

    async def stream(self, events: asyncio.Queue[Event]) -> AsyncIterator[bytes]:
        """Server-sent events."""
        has_usage = self.request.stream_options.include_usage
        head = self._head | {"object": self._kinds[2]} | ({"usage": None} if has_usage else {})
        for index in range(len(self.choices)):
            yield _sent(head | {"choices": [self._choice(index, self._opening(index), True)]})
            await asyncio.sleep(0)
        try:
            async for index, delta in self._deltas(events):
                if delta.text or delta.reasoning or delta.scored or delta.finish:
                    yield _sent(head | {"choices": [self._choice(index, delta)]})
        except ApiError as error:
            yield _sent(error.body())
            return
        if has_usage:
            yield _sent(head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    async def _deltas(self, events: asyncio.Queue[Event]) -> AsyncIterator[tuple[int, Delta]]:
        indices = {choice.job: index for index, choice in enumerate(self.choices)}
        while indices:
            event = await events.get()
            if (index := indices.get(event.job)) is None:  # drawn after its stop string
                continue
            if event.error:
                raise ApiError(event.error, status=500)
            if (delta := self.choices[index].add(event)).finish:
                del indices[event.job]
            yield index, delta
            await asyncio.sleep(0)  # with events at hand, nothing else would notice a disconnect

    def _usage(self) -> dict[str, Any]:
        firsts = [choice.job for choice in self.choices[:: self.request.n]]
        prompt, own = sum(len(x.prompt) for x in firsts), sum(x.tokens for x in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": own,
            "total_tokens": prompt + own,
            "prompt_tokens_details": {"cached_tokens": sum(x.shared_tokens for x in firsts)},
        }

    def _opening(self, index: int) -> Delta:
        return Delta()

    def _choice(self, index: int, delta: Delta, is_first: bool = False) -> dict[str, Any]:
        raise NotImplementedError


class TextCompletion(Completion):
    request: CompletionRequest
    _kinds = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: LanguageModel, request: CompletionRequest) -> None:
        super().__init__(model, request)
        texts, vocabulary = texts_in(request.prompt, "prompt"), model.vocabulary
        if request.best_of not in (None, request.n):
            raise ApiError("best_of is not supported, unless it equals n", "best_of")
        if request.echo and request.logprobs is not None:
            raise ApiError("echo is not supported together with logprobs", "echo")
        if len(texts) * request.n > MOST_CHOICES:
            raise ApiError(f"a request may ask for up to {MOST_CHOICES} choices in all", "prompt")
        self.choices, self._prompts = [], []
        for text in texts:
            prompt = vocabulary.encode(text) if isinstance(text, str) else text
            fields = {"max_tokens": request.max_tokens or 16, "top_logprobs": request.logprobs}
            for job in model.jobs(request, prompt, vocabulary.stop, **fields):
                self.choices.append(
                    Choice(job, vocabulary.tokenizer, request.stops, continues=True)
                )
            self._prompts.append(
                text if isinstance(text, str) else vocabulary.tokenizer.decode(text)
            )

    def _opening(self, index: int) -> Delta:
        return Delta(self._prompts[index // self.request.n] if self.request.echo else "")

    def _choice(self, index: int, delta: Delta, is_first: bool = False) -> dict[str, Any]:
        logprobs, start = None, len(self._prompts[index // self.request.n])
        if self.request.logprobs is not None:
            tops = [[*x.logprobs.top, (x.token, x.logprobs.chosen)] for x in delta.scored]
            logprobs = {
                "tokens": [self._spelt(each.token) for each in delta.scored],
                "token_logprobs": [_finite(each.logprobs.chosen) for each in delta.scored],
                "top_logprobs": [{self._spelt(k): _finite(x) for k, x in top} for top in tops],
                "text_offset": [start + each.offset for each in delta.scored],
            }
        fields = {"text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish}
        return {"index": index, **fields}

    def _spelt(self, token: int) -> str:
        return _spelt(self.model.grammars.bytes_of(token))


class ChatCompletion(Completion):
    request: ChatRequest
    _kinds = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: LanguageModel, request: ChatRequest) -> None:
        super().__init__(model, request)
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        functions, choice = [tool.function for tool in request.tools], request.tool_choice
        if not isinstance(choice, str):
            functions = [each for each in functions if each.name == choice.function.name]
        must_call = choice not in ("none", "auto")
        if must_call and not functions:
            raise ApiError("tool_choice asks for a function that tools lacks", "tool_choice")
        functions = [] if choice == "none" else functions
        if (template := model.vocabulary.chat_template) is None:
            raise ApiError("this model has no chat template: use /v1/completions", "model")
        if functions and not must_call and request.schema is None and has_unknown_form(template):
            raise ApiError(
                "this model writes tool calls in a form that is not supported: set tool_choice to"
                ' "required" or to a function, which enforces one that is',
                "tool_choice",
            )
        own = form_of(template) if "tools" in model.vocabulary.template_variables else None
        form = own or HERMES
        jobs = model.jobs(
            request,
            self._prompt(writes_calls=own is not None),
            model.turn_ends,
            max_tokens=request.max_completion_tokens or request.max_tokens or model.engine.context,
            top_logprobs=request.top_logprobs or 0 if request.logprobs else None,
        )
        if functions or request.schema is not None:
            may_repeat = request.parallel_tool_calls and isinstance(choice, str)
            constraint = model.grammars.constraint(
                request.schema, functions, form, must_call, may_repeat
            )
            for job in jobs:
                job.constraint = constraint.copy()
        names = [function.name for function in functions]
        self.choices = [
            Choice(x, model.vocabulary.tokenizer, request.stops, names, form) for x in jobs
        ]

    def _prompt(self, writes_calls: bool) -> list[int]:
        request, vocabulary = self.request, self.model.vocabulary
        variables: dict[Any, object] = dict(request.chat_template_kwargs)
        if request.reasoning_effort:
            variables["reasoning_effort"] = request.reasoning_effort
        if unused := [name for name in variables if name not in vocabulary.template_variables]:
            raise ApiError(f"this model's chat template does not take {unused[0]}", unused[0])
        messages, tools = conversation(request, writes_calls)
        return vocabulary.encode_chat(messages, variables | {"tools": tools or None})

    def _choice(self, index: int, delta: Delta, is_first: bool = False) -> dict[str, Any]:
        is_stream = self.request.stream
        message: dict[str, Any] = {"role": "assistant"} if is_first or not is_stream else {}
        if delta.text or message:
            message["content"] = None if delta.calls and not delta.text else delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            numbered = [{"index": at, **x} for at, x in enumerate(delta.calls)]
            message["tool_calls"] = numbered if is_stream else delta.calls
        content = [
            self._scored(token, logprobs.chosen)
            | {"top_logprobs": [self._scored(*each) for each in logprobs.top]}
            for token, _, logprobs in delta.scored
        ]
        return {
            "index": index,
            "delta" if is_stream else "message": message,
            "logprobs": {"content": content} if self.request.logprobs else None,
            "finish_reason": delta.finish,
        }

    def _scored(self, token: int, logprob: float) -> dict[str, Any]:
        own = self.model.grammars.bytes_of(token)
        return {"token": _spelt(own), "bytes": list(own), "logprob": _finite(logprob)}


def _spelt(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:  # a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _sent(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
