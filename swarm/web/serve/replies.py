"""A request's texts as OpenAI's objects: whole, or as server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from itertools import accumulate

from swarm.corpus.documents import Call
from swarm.inference.sampling import Odds
from swarm.web.serve.batching import Job
from swarm.web.serve.choices import Piece, Spelling
from swarm.web.serve.schema import ApiError, TextRequest

Json = dict[str, object]


class Reply:
    """The answer to one request."""

    def __init__(self, model: str, request: TextRequest, job: Job) -> None:
        self._request, self._job, self._codec = request, job, job.choices[0].codec
        self._offsets = [0] * len(job.choices)  # of each one's next token in its text
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        prefix, kind = ("chatcmpl", chat_kind) if request.is_chat else ("cmpl", "text_completion")
        self._envelope: Json = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"round-{job.head.record.round}",
        }

    async def whole(self) -> Json:
        wholes = [Piece() for _ in self._job.choices]
        async for index, piece in self._job.pieces():
            whole = wholes[index]
            whole.text, whole.calls, whole.finish_reason = whole.text + piece.text, piece.calls, piece.finish_reason
            whole.tokens += piece.tokens
        choices = [self._choice(index, whole, self._content(whole)) for index, whole in enumerate(wholes)]
        return self._envelope | {"choices": choices} | self._usage()

    async def events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield _event(chunk)
        except ApiError as error:  # the status has been sent, and clients look for an error among the events
            yield _event(error.body)
        else:
            yield "data: [DONE]\n\n"

    async def _chunks(self) -> AsyncIterator[Json]:
        is_chat, wants_usage = self._request.is_chat, self._request.stream_options.include_usage
        envelope = self._envelope | ({"usage": None} if wants_usage else {})

        def chunk(index: int, piece: Piece, delta: Json) -> Json:
            return envelope | {
                "choices": [self._choice(index, piece, {"delta": delta} if is_chat else {"text": piece.text})]
            }

        for index in range(len(self._job.choices)) if is_chat else ():
            yield chunk(index, Piece(), {"role": "assistant", "content": ""})
        async for index, piece in self._job.pieces():
            if piece.text or piece.tokens:
                yield chunk(index, Piece(piece.text, piece.tokens), {"content": piece.text})
            for number, call in enumerate(piece.calls):
                yield chunk(index, Piece(), {"tool_calls": [{"index": number} | _call(call)]})
            if piece.finish_reason:
                yield chunk(index, Piece(finish_reason=piece.finish_reason), {})
        if wants_usage:
            yield envelope | {"choices": []} | self._usage()

    def _content(self, whole: Piece) -> Json:
        if not self._request.is_chat:
            return {"text": whole.text}
        message: Json = {"role": "assistant", "content": whole.text, "refusal": None}
        if whole.calls:
            message |= {"content": whole.text.strip() or None, "tool_calls": list(map(_call, whole.calls))}
        return {"message": message}

    def _choice(self, index: int, piece: Piece, content: Json) -> Json:
        is_wanted = piece.tokens or (self._request.top is not None and not self._request.stream)
        logprobs = self._logprobs(index, piece.tokens) if is_wanted else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _logprobs(self, index: int, tokens: list[tuple[int, Odds | None]]) -> Json:
        codec = self._codec

        def entry(token: int, logprob: float) -> Json:
            return {"token": _name(codec, token), "logprob": logprob, "bytes": list(codec.spelling(token))}

        if self._request.is_chat:
            scored = [(token, odds) for token, odds in tokens if odds]
            content = [
                entry(t, odds.logprob) | {"top_logprobs": [entry(*top) for top in odds.top]} for t, odds in scored
            ]
            return {"content": content, "refusal": None}
        # A character counts for the token that has its first byte.
        lengths = (sum(byte & 0xC0 != 0x80 for byte in codec.spelling(token)) for token, _ in tokens)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": [_name(codec, token) for token, _ in tokens],
            "token_logprobs": [odds and odds.logprob for _, odds in tokens],
            # Of two tokens with one name, the likelier has it.
            "top_logprobs": [
                odds and {_name(codec, each): value for each, value in [(token, odds.logprob), *reversed(odds.top)]}
                for token, odds in tokens
            ],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        choices = self._job.choices
        read, written = sum(len(c.text.prompt) for c in choices[:: self._request.n]), sum(c.written for c in choices)
        return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}


def _name(codec: Spelling, token: int) -> str:
    """Return a token's text or, as OpenAI does for a part of a character, its bytes."""
    spelling = codec.spelling(token)
    text = spelling.decode(errors="ignore")
    return text if text.encode() == spelling else "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _call(call: Call) -> Json:
    arguments = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
    # Mistral's templates take only ids of nine letters and digits.
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _event(data: object) -> str:
    # As ASCII, since some clients also end a line at Unicode's other line breaks.
    return f"data: {json.dumps(data)}\n\n"
