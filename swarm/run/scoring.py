"""Held-out loss on a fixed sample: what each round is judged by."""

from typing import Self

from swarm.corpus.batches import Batch, scoring_batch
from swarm.corpus.shards import decode_shard
from swarm.engines.choice import make_predictor
from swarm.engines.protocol import Predictor
from swarm.model.layout import Vector
from swarm.recipe import Recipe
from swarm.run.base import frozen_weights
from swarm.run.run import Run

_FEWEST_TOKENS = 4096
_SHARE_OF_A_FINE_TUNE = 0.02


def sample_tokens(recipe: Recipe, budget: int) -> int:
    """About three training steps' worth of arithmetic; less in a fine-tune that has only a few dozen."""
    usual = max(8192, 8 * recipe.train.batch_tokens)
    return min(usual, max(_FEWEST_TOKENS, int(budget * _SHARE_OF_A_FINE_TUNE))) if recipe.model.pretrained else usual


def predictor_for(run: Run, seq_len: int, *, engine: str = "auto", device: str = "cpu") -> Predictor:
    return make_predictor(run.architecture, seq_len, frozen=frozen_weights(run), engine=engine, device=device)


class Scorer:
    def __init__(self, predictor: Predictor, sample: Batch) -> None:
        self._predictor = predictor
        self._sample = sample
        self.tokens = int((sample.targets >= 0).sum())

    @classmethod
    def for_run(cls, run: Run, *, engine: str = "auto", device: str = "cpu") -> Self:
        seq_len = run.recipe.train.seq_len
        held_out = decode_shard(run.info.held_out, run.read_shard(run.info.held_out))
        sample = scoring_batch(held_out, seq_len, run.info.sample_tokens)
        return cls(predictor_for(run, seq_len, engine=engine, device=device), sample)

    def __call__(self, weights: Vector) -> float:
        self._predictor.write(weights)
        return self._predictor.loss(*self._sample) / self.tokens
