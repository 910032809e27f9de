"""Drawing the next token from a model's logits."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from swarm.errors import SwarmError
from swarm.model.layout import Vector


@dataclass(frozen=True)
class Sampling:
    """How many tokens to generate, and how each is drawn."""

    max_tokens: int = 100
    temperature: float = 0.8  # 0 always takes the likeliest token
    top_p: float = 0.95
    seed: int | None = None
    top_k: int = 0  # 0 for no limit
    # OpenAI's two count the tokens that were written. The third is Transformers', and counts the prompt too.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        rules = {
            "The number of tokens should be 1 or more.": self.max_tokens >= 1,
            "The temperature should be 0 or more.": 0 <= self.temperature < math.inf,
            "Top-p should be above 0, and at most 1.": 0 < self.top_p <= 1,
            "The seed should be 0 or more.": self.seed is None or self.seed >= 0,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise SwarmError(" ".join(broken))


def penalized(logits: Vector, sampling: Sampling, prompt: Sequence[int], written: Sequence[int]) -> Vector:
    logits = logits.copy()
    if (factor := sampling.repetition_penalty) != 1:
        seen = [token for token in {*prompt, *written} if token < len(logits)]
        logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
    if sampling.presence_penalty or sampling.frequency_penalty:
        for token, count in Counter(written).items():
            logits[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    return logits


def sample(logits: Vector, sampling: Sampling, random: np.random.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    if 0 < sampling.top_k < len(logits):
        logits = np.where(logits < np.partition(logits, -sampling.top_k)[-sampling.top_k], -np.inf, logits)
    with np.errstate(over="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    total, draw = weights.sum(), random.random()
    needed = draw if sampling.top_p == 1 else sampling.top_p  # of the total, from the likeliest down
    # Sorting a large vocabulary would take as long as the model. All the tokens below this are outside that together.
    candidates = np.flatnonzero(~(weights <= (1 - needed) * total / len(weights) / 2))
    order = candidates[np.argsort(-logits[candidates])]
    cumulative = weights[order].cumsum()
    last_kept = min(int(cumulative.searchsorted(needed * total)), len(order) - 1)
    return int(order[last_kept if sampling.top_p == 1 else cumulative.searchsorted(draw * cumulative[last_kept])])


@dataclass(frozen=True)
class Odds:
    """The model's own log-probability of a token, before any sampling setting, and those of the likeliest tokens."""

    logprob: float
    top: list[tuple[int, float]]

    @classmethod
    def of(cls, token: int, logits: Vector, count: int) -> "Odds":
        shift = logits.max() + math.log(np.exp(logits - logits.max()).sum(dtype=np.float64))
        top = np.argpartition(-logits, min(count, len(logits) - 1))[:count] if count else np.empty(0, int)
        ranked = top[np.argsort(-logits[top])].tolist()
        return cls(float(logits[token] - shift), [(each, float(logits[each] - shift)) for each in ranked])
