"""A served model: how a request becomes texts for it to write."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from swarm.corpus.chats.calls import CallFormat
from swarm.corpus.chats.format import ChatFormat
from swarm.corpus.documents import Call, Message
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.engines.protocol import Compute
from swarm.errors import SwarmError
from swarm.inference.decoding import Decoding
from swarm.inference.generation import decoder_for
from swarm.inference.sampling import Sampling
from swarm.run.models import FixedModel
from swarm.run.replica import Replica
from swarm.web.serve.batching import Batcher
from swarm.web.serve.choices import Choice, Tools
from swarm.web.serve.schema import (
    MAX_IMAGES,
    ApiError,
    ChatRequest,
    CompletionRequest,
    RequestMessage,
    TextRequest,
    Tool,
)

if TYPE_CHECKING:
    from swarm.corpus.images.chats import ImageTokens
    from swarm.inference.grammars import Grammars, JsonConstraint


@dataclass(frozen=True)
class _Prompt:
    tokens: list[int]
    text: str  # as it is echoed


class Model(ABC):
    """One served model, with its batch."""

    def __init__(self, name: str, source: Replica | FixedModel, compute: Compute) -> None:
        self.name, self.source, self.run = name, source, source.run
        self.context, self._created = self.run.full_context, int(time.time())
        self.batcher = Batcher(lambda: decoder_for(self.run, self.context, compute=compute))

    @abstractmethod
    def completions(self, request: CompletionRequest) -> list[Choice]: ...

    @abstractmethod
    def answers(self, request: ChatRequest) -> list[Choice]: ...

    def describe(self) -> dict[str, object]:
        standard = {"id": self.name, "object": "model", "created": self._created, "owned_by": "swarmtrain"}
        return standard | {"context_length": self.context, "round": self.source.head.record.round}

    def _images(self, messages: Sequence[RequestMessage]) -> list[bytes]:
        if not (urls := [url for message in messages for url in message.image_urls]):
            return []
        if len(urls) > MAX_IMAGES:
            raise ApiError(400, f"messages: should have {MAX_IMAGES} images at most.", param="messages")
        from swarm.inference.image_prompts import image_in_url

        try:
            return [image_in_url(url, self.run.architecture) for url in urls]
        except SwarmError as error:
            raise ApiError(400, str(error), param="messages", code="invalid_image") from None


class Classifier(Model):
    """A served classifier. It answers a chat with the class of its last image, as if that were one token."""

    def completions(self, request: CompletionRequest) -> list[Choice]:
        raise ApiError(400, "This model classifies images. Send one to /v1/chat/completions.", param="model")

    def answers(self, request: ChatRequest) -> list[Choice]:
        if len(images := self._images(request.messages[-1:])) != 1:
            raise ApiError(400, "This model classifies images. Put one in the last message.", param="messages")
        if request.must_call or request.response_format.definition is not None:
            raise ApiError(400, "This model answers only with a class. Leave out tools and formats.", param="model")
        end, greedy = self.run.architecture.vocab_size, Sampling(max_tokens=2, temperature=0)
        make = partial(
            Decoding, context=4, vocabulary=end + 1, stop_tokens={end}, top=request.top and min(request.top, end)
        )
        return [Choice(make([end], greedy, images=images), self, request, opens_a_text=True) for _ in range(request.n)]

    def spelling(self, token: int) -> bytes:
        return "".join(self.run.architecture.classes[token : token + 1]).encode()

    def stream(self, *, opening: bool = False) -> Callable[[int], str]:
        return self.run.architecture.classes.__getitem__


class LanguageModel(Model):
    """A served model that writes, with the checks on a prompt."""

    def __init__(self, name: str, source: Replica | FixedModel, compute: Compute) -> None:
        self._codec = TextCodec(source.run.tokenizer)
        super().__init__(name, source, compute)

    def completions(self, request: CompletionRequest) -> list[Choice]:
        prompts, constraint = [self._prompt(each) for each in request.prompt], self._format(request)
        return [
            Choice(
                self._decoding(request, prompt.tokens, index, self.run.stop_tokens, constraint),
                self._codec,
                request,
                opens_a_text=not prompt.text,
                echo=prompt.text if request.echo else None,
            )
            for prompt in prompts
            for index in range(request.n)
        ]

    def answers(self, request: ChatRequest) -> list[Choice]:
        """Render a chat by the model's template. The names of special tokens in a message stay text."""
        if len(request.messages) > self.context:
            raise self._too_long(f"{len(request.messages):,} messages", "messages")
        self._check_could_fit([message.content or "" for message in request.messages], "messages")
        offered = [tool.model_dump(exclude_none=True) for tool in request.offered]
        images = self._images(request.messages)
        try:
            chats = self._chat_format
            tokens = chats.prompt(list(map(_as_message, request.messages)), offered, must_call=request.must_call)
            tokens = self._image_tokens.expand(tokens, images) if images else tokens
            own = chats.call_format if offered else None
        except SwarmError as error:
            raise ApiError(400, str(error), param="messages") from None
        self._checked(tokens, "messages")
        constraint: JsonConstraint | None
        if request.must_call:
            constraint = self._constraint(_call_schema(request.offered, own or CallFormat()), "tools")
        else:
            constraint = self._format(request)
        names, stop_tokens = {tool.function.name for tool in request.offered}, self.run.stop_tokens | chats.stop_tokens
        tools = Tools(names, "") if request.must_call else Tools(names, own.marker) if own and not constraint else None
        texts = (self._decoding(request, tokens, index, stop_tokens, constraint, images) for index in range(request.n))
        return [Choice(text, self._codec, request, opens_a_text=True, tools=tools) for text in texts]

    @cached_property
    def _chat_format(self) -> ChatFormat:
        return ChatFormat(self._codec)

    @cached_property
    def _image_tokens(self) -> "ImageTokens":
        from swarm.corpus.images.chats import ImageTokens

        return ImageTokens(self.run.architecture, self._codec)

    @cached_property
    def _grammars(self) -> "Grammars":
        from swarm.inference.grammars import Grammars

        stop_tokens = self.run.stop_tokens
        with suppress(SwarmError):  # a template that does not work must not keep completions from having a schema
            stop_tokens |= self._chat_format.stop_tokens
        return Grammars(self._codec, stop_tokens)

    def _format(self, request: TextRequest) -> "JsonConstraint | None":
        schema = request.response_format.definition
        return None if schema is None else self._constraint(schema, "response_format")

    def _constraint(self, schema: dict[str, Any], param: str) -> "JsonConstraint":
        try:
            return self._grammars.json(schema)
        except SwarmError as error:
            raise ApiError(400, str(error), param=param) from None

    def _decoding(
        self,
        request: TextRequest,
        prompt: list[int],
        index: int,
        stop_tokens: frozenset[int],
        constraint: "JsonConstraint | None",
        images: Sequence[bytes] = (),
    ) -> Decoding:
        return Decoding(
            prompt,
            request.sampling(index),
            context=self.context,
            vocabulary=self._codec.size,
            stop_tokens=stop_tokens,
            constraint=constraint and constraint.copy(),
            top=request.top,
            scores_prompt=isinstance(request, CompletionRequest) and request.echo and request.top is not None,
            images=images,
        )

    def _prompt(self, given: str | list[int]) -> _Prompt:
        if isinstance(given, str):
            self._check_could_fit([given], "prompt")
            return _Prompt(self._checked(self._codec.encode(given) or [self._codec.end_of_text], "prompt"), given)
        size = self.run.architecture.vocab_size
        if min(self._checked(given, "prompt")) < 0 or max(given) >= size:
            raise ApiError(400, f"prompt: this model's token ids go from 0 to {size - 1}.", param="prompt")
        return _Prompt(given, self._codec.decode(given))

    def _check_could_fit(self, texts: Sequence[str], param: str) -> None:
        """Refuse text that is far too long, before the tokenizer spends time on it."""
        if (length := sum(map(len, texts))) > self.context * self._codec.longest_token:
            raise self._too_long(f"{length:,} characters", param)

    def _checked(self, tokens: list[int], param: str) -> list[int]:
        if len(tokens) > self.context:
            raise self._too_long(f"{len(tokens):,} tokens", param)
        return tokens

    def _too_long(self, size: str, param: str) -> ApiError:
        message = f"This model's context is {self.context:,} tokens, but you sent {size}. Shorten the {param}."
        return ApiError(400, message, param=param, code="context_length_exceeded")


def _as_message(message: RequestMessage) -> Message:
    calls = []
    for call in message.tool_calls or ():
        arguments: object = call.function.arguments
        with suppress(ValueError, RecursionError):  # templates take an object, but a model may have written anything
            arguments = from_json(call.function.arguments)
        calls.append(Call(call.function.name, arguments, call.id))
    role = "system" if message.role == "developer" else message.role
    others = {"tool_call_id": message.tool_call_id} if message.tool_call_id else {}
    return Message(role, message.content or "", calls=tuple(calls), other_keys=others)


def _call_schema(tools: Sequence[Tool], form: CallFormat) -> dict[str, Any]:
    """Return the schema of a call of any of these. Each tool's references stay within its own parameters."""

    def closed(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    calls = []
    for number, tool in enumerate(tools):
        own = {"$id": f"urn:tool:{number}", "type": "object", "additionalProperties": False}
        calls.append(
            closed({"name": {"const": tool.function.name}, form.arguments_key: own | (tool.function.parameters or {})})
        )
    return {"anyOf": calls}
