"""What a request may hold, and its limits."""

import json
from typing import Annotated, Any, Literal, Self

from fastapi.responses import JSONResponse
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from swarm.corpus.documents import IMAGE
from swarm.inference.sampling import Sampling

MAX_BODY_BYTES, MAX_BODY_WITH_IMAGES = 2**20, 2**25
MAX_IMAGES = 16
MAX_TOKENS = 4096
MAX_CHOICES = 128  # prompts times n
MAX_LOGPROBS = 20
MAX_TOOLS = 128
MAX_STOPS = 4
MAX_STOP_LENGTH = 256

# These label, bill or cache a request at OpenAI, and never change the text.
_IGNORED = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# Features that this server lacks, with the values that ask for none of them. Many clients always send those.
_ONLY: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}


class ApiError(Exception):
    """An HTTP error with a body in OpenAI's form."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)


def server_fault() -> ApiError:
    """Return a 500 error that says nothing of the cause, which may name the server's files."""
    return ApiError(500, "The server failed to answer. Its log has the cause.")


def shortened(text: str) -> str:
    """Cut a caller's text to 80 characters, to repeat it in a message."""
    return text if len(text) <= 80 else f"{text[:80]}..."


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    """Return a list of prompts, each a string or a list of token ids."""
    is_one = not isinstance(value, list) or (value and all(type(item) is int for item in value))
    prompts: Any = [value] if is_one else value
    if not all(isinstance(p, str) or (isinstance(p, list) and p and all(type(t) is int for t in p)) for p in prompts):
        raise ValueError("should be a string, a list of token ids, or a list of either")
    return prompts


def _false_as_none(value: object) -> object:
    return None if value is False else value


def _text_of_parts(value: object) -> object:
    if not isinstance(value, list):
        return value
    texts: list[Any] = [IMAGE if _image_url(part) is not None else _text(part) for part in value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("should hold only text and image_url parts")
    return "".join(texts)


def _text(part: object) -> object:
    return part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None


def _image_url(part: object) -> str | None:
    given = part.get("image_url") if isinstance(part, dict) and part.get("type") == "image_url" else None
    url = given.get("url") if isinstance(given, dict) else given
    return url if isinstance(url, str) else None


TokenCount = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    """A request's `stream_options`."""

    include_usage: bool | None = None


class CalledFunction(_Strict):
    """What an earlier message called."""

    name: str
    arguments: str = "{}"


class ToolCall(_Strict):
    """A call in an earlier message."""

    id: str | None = None
    function: CalledFunction


class RequestMessage(_Strict):
    """One message of a chat request."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    content: Annotated[str | None, BeforeValidator(_text_of_parts), Field(validate_default=True)] = None
    image_urls: list[str] = []  # from its content

    @model_validator(mode="before")
    @classmethod
    def _with_image_urls(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        urls = map(_image_url, parts if isinstance(parts := fields.get("content"), list) else ())
        return fields | {"image_urls": [url for url in urls if url is not None]}

    @field_validator("content")
    @classmethod
    def _says_something(cls, content: str | None, info: ValidationInfo) -> str | None:
        if content is None and not info.data.get("tool_calls"):
            raise ValueError("is needed in a message that calls no tool")
        return content


class Function(_Strict):
    """A function that the model may call."""

    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Strict):
    """One of a request's `tools`, or its `tool_choice`."""

    type: Literal["function"] = "function"
    function: Function


class JsonSchema(_Strict):
    """The `json_schema` of a `response_format`."""

    definition: Annotated[dict[str, Any], Field(alias="schema")] = {}


class ResponseFormat(_Strict):
    """A request's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema = JsonSchema()

    @property
    def definition(self) -> dict[str, Any] | None:
        """The schema that the text must fit, if there is one."""
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.json_schema.definition}[self.type]


class TextRequest(_Strict):
    """What completions and chats share. The defaults are OpenAI's."""

    model: str
    max_tokens: TokenCount
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # other servers' clients send -1 for no limit
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat()
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_list)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "The body should be a JSON object.")
        given = {name: value for name, value in fields.items() if value is not None and name not in _IGNORED}
        for name, value in given.items():
            if name not in cls.model_fields:
                _check_asks_for_nothing(name, value)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:]
            raise ApiError(400, f"{param}: {first['msg'].removeprefix('Value error, ')}.", param=param) from None

    @property
    def token_limit(self) -> int:
        return self.max_tokens

    @property
    def is_chat(self) -> bool:
        return isinstance(self, ChatRequest)

    @property
    def top(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities at all."""
        raise NotImplementedError

    def sampling(self, index: int) -> Sampling:
        """Return the settings of a prompt's nth choice. With no tokens asked for, one is drawn and dropped."""
        seed = None if self.seed is None else (self.seed + index) % 2**64  # it may be negative
        temperature, top_p = (self.temperature, self.top_p) if self.top_p else (0, 1)
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        return Sampling(max(1, self.token_limit), temperature, top_p, seed, max(0, self.top_k), *penalties)


class CompletionRequest(TextRequest):
    """The body of POST /v1/completions."""

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts), Field(min_length=1)] = [""]
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(_false_as_none)] = None
    max_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 16

    @model_validator(mode="after")
    def _asks_for_some_text(self) -> Self:
        if not (self.max_tokens or self.echo):
            raise ApiError(400, "max_tokens: should be 1 or more, unless `echo` is set.", param="max_tokens")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(400, f"prompt: the prompts times `n` should be {MAX_CHOICES} at most.", param="prompt")
        return self

    @property
    def top(self) -> int | None:
        return self.logprobs


class ChatRequest(TextRequest):
    """The body of POST /v1/chat/completions."""

    messages: Annotated[list[RequestMessage], Field(min_length=1, fail_fast=True)]
    max_tokens: TokenCount = 256  # a model that was not tuned for chat never ends its turn
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"

    @model_validator(mode="after")
    def _can_make_its_call(self) -> Self:
        if self.must_call and not self.offered:
            raise ApiError(400, "tool_choice: asks for a tool that is not among the `tools`.", param="tool_choice")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def offered(self) -> list[Tool]:
        """The tools that the model may call."""
        if isinstance(self.tool_choice, Tool):
            return [tool for tool in self.tools if tool.function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def token_limit(self) -> int:
        return self.max_completion_tokens or self.max_tokens

    def allowing(self, tokens: int) -> Self:
        """Return the request with its limit raised to `tokens`, unless the caller gave one."""
        if "max_tokens" in self.model_fields_set:
            return self
        return self.model_copy(update={"max_tokens": min(max(self.max_tokens, tokens), MAX_TOKENS)})


def _check_asks_for_nothing(name: str, value: object) -> None:
    harmless = _ONLY.get(name, ())
    if value not in harmless:
        param, instead = shortened(name), f", or set it to {json.dumps(harmless[0])}" if harmless else ""
        message = f"This server does not support `{param}`. Leave it out{instead}."
        raise ApiError(400, message, param=param, code="unsupported_parameter")
