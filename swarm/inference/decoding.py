"""One text's way through a predictor: what the model reads next, and what becomes of its logits."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from swarm.engines.protocol import Feed, KvCache
from swarm.inference.sampling import Odds, Sampling, penalized, sample
from swarm.model.layout import Vector

PROMPT_TOKENS_AT_ONCE = 256  # other texts wait meanwhile


class Constraint(Protocol):
    """Limits a text to a grammar."""

    def mask(self, logits: Vector) -> None:
        """Rule out the tokens that may not come next."""

    def advance(self, token: int) -> None: ...


class Decoding:
    """A text that is being written. Give each `feed` to a predictor, and its logits to `take`, until it `is_done`.

    With `top` it keeps each token's Odds with that many of the likeliest, and with `scores_prompt` the prompt's too.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        context: int,
        vocabulary: int,
        stop_tokens: Collection[int],
        constraint: Constraint | None = None,
        top: int | None = None,
        scores_prompt: bool = False,
        images: Sequence[bytes] = (),
    ) -> None:
        self.prompt, self._sampling, self._constraint = prompt[-context:], sampling, constraint
        self._context, self._vocabulary, self._stop_tokens = context, vocabulary, stop_tokens
        self._top, self._scores_prompt = top, scores_prompt
        self._window, self._cache, self._random = (
            list(self.prompt),
            KvCache(images=images),
            np.random.default_rng(sampling.seed),
        )
        self.written: list[int] = []
        # Starting over from the recent half could cut an image in two.
        self._most_written = min(sampling.max_tokens, max(1, context - len(prompt))) if images else sampling.max_tokens
        self.stop_token: int | None = None  # that ended it, which is no part of `written`
        self.prompt_odds: list[Odds] = []  # of all but the first
        self.odds: list[Odds] = []  # of what is written, and of the stop token

    @property
    def is_done(self) -> bool:
        return self.stop_token is not None or len(self.written) >= self._most_written

    def feed(self) -> Feed:
        if len(self._window) > self._context:  # the model never saw later positions, so start over from the recent half
            self._window, self._cache.tokens = self._window[-(self._context // 2) :], []
        unread = self._window[len(self._cache.tokens) :]
        tokens = unread[:PROMPT_TOKENS_AT_ONCE]
        return Feed(self._cache, tokens, len(tokens) if self._is_scoring_prompt else int(tokens == unread))

    def take(self, logits: Vector) -> int | None:
        """Return the token that was written, if one was."""
        if self._is_scoring_prompt:
            following = self.prompt[len(self.prompt_odds) + 1 :]
            self.prompt_odds += [Odds.of(*pair, self._top or 0) for pair in zip(following, logits, strict=False)]
        if len(self._cache.tokens) < len(self._window):
            return None
        # A small corpus fills only part of the model's vocabulary.
        allowed = penalized(logits[-1, : self._vocabulary], self._sampling, self.prompt, self.written)
        if self._constraint:
            self._constraint.mask(allowed)
        token = sample(allowed, self._sampling, self._random)
        if self._top is not None:
            self.odds.append(Odds.of(token, logits[-1], self._top))
        if token in self._stop_tokens:
            self.stop_token = token
            return None
        if self._constraint:
            self._constraint.advance(token)
        self._window.append(token)
        self.written.append(token)
        return token

    def forget(self) -> None:
        """Free the KV cache."""
        self._cache = KvCache()

    @property
    def _is_scoring_prompt(self) -> bool:
        return self._scores_prompt and not self.written
