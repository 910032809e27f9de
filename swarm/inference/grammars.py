"""Holding a text to a JSON schema, through llguidance."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from swarm.corpus.tokenizer.codec import TextCodec
from swarm.errors import SwarmError
from swarm.model.layout import Vector

# With free white space, a small model may write nothing else.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL = b"\xff"  # starts the spelling of a token that is no text


class BadSchema(SwarmError):
    """The library cannot hold a text to this schema."""


class _Vocabulary:
    """A tokenizer in the form that llguidance asks for."""

    bos_token_id = None

    def __init__(self, codec: TextCodec, stop_tokens: Collection[int]) -> None:
        self._codec, self.eos_token_id = codec, codec.end_of_text
        self.special_token_ids = sorted({*codec.special_ids.values(), *stop_tokens})
        special = set(self.special_token_ids)
        self.tokens = [_SPECIAL * (token in special) + codec.spelling(token) for token in range(codec.size)]

    def __call__(self, text: str) -> list[int]:
        # No token is forced, so this only ranks spellings of fixed text. An added space would not spell it.
        tokens = self._codec.encode_literally(["\x02" + text])[0]
        start = next(place for place, token in enumerate(tokens, 1) if b"\x02" in self.tokens[token])
        return tokens[start:]


class Grammars:
    """Makes constraints for one tokenizer."""

    def __init__(self, codec: TextCodec, stop_tokens: Collection[int]) -> None:
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(codec, [t for t in stop_tokens if t < codec.size])))

    def json(self, schema: Mapping[str, Any]) -> "JsonConstraint":
        try:
            grammar = LLMatcher.grammar_from_json_schema(dict(schema), defaults=_ONE_LINE)
        except ValueError as error:
            raise BadSchema(f"The schema cannot be used: {error}.") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return JsonConstraint(matcher)


class JsonConstraint:
    """One text's place in its schema. Once the value is whole, only end-of-text may follow."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._check()

    def copy(self) -> "JsonConstraint":
        return JsonConstraint(self._matcher.deep_copy())

    def mask(self, logits: Vector) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        logits[allowed[: len(logits)] == 0] = -np.inf

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise BadSchema(f"The schema cannot be used: {self._matcher.get_error().splitlines()[0][:300]}.")
