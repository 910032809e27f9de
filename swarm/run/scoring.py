"""A model's loss on the fixed held-out sample by which each round is judged."""

import shlex
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from swarm.corpus.batches import Batch, Rows, rows_of, scoring_batch
from swarm.engines.choice import make_predictor
from swarm.engines.protocol import DEFAULT_COMPUTE, Compute, Predictor
from swarm.errors import SwarmError
from swarm.model.layout import Vector
from swarm.model.vision import CLASSIFICATION, IMAGE_TEXT
from swarm.recipe import Recipe
from swarm.run.base import frozen_weights
from swarm.run.run import Run, hash_of

_FEWEST_TOKENS = 4096
_SLOW_TO_SCORE = 10**7  # parameters: the usual sample would take a core several seconds
_SHARE_OF_A_FINE_TUNE = 0.02
_FEWEST_IMAGES = {CLASSIFICATION: 64, IMAGE_TEXT: 8}

_LOSSES_REMEMBERED = 4


def sample_tokens(recipe: Recipe, budget: int) -> int:
    """Return the size of the held-out sample: at least a step's, and less where scoring would be slow."""
    if recipe.model.task:
        fewest, most = _FEWEST_IMAGES[recipe.model.task], 4 * _FEWEST_IMAGES[recipe.model.task]
        return min(most, max(fewest, int(budget * _SHARE_OF_A_FINE_TUNE)))
    if recipe.data.local and not recipe.data.validation:  # every node scores every round, and the record has their mean
        return max(_FEWEST_TOKENS // 2, recipe.train.batch_tokens)
    usual = max(2 * _FEWEST_TOKENS, recipe.train.batch_tokens)
    if recipe.model.pretrained:
        return min(usual, max(_FEWEST_TOKENS, int(budget * _SHARE_OF_A_FINE_TUNE)))
    is_slow = recipe.architecture.layout.size >= _SLOW_TO_SCORE
    return max(_FEWEST_TOKENS, recipe.train.batch_tokens) if is_slow else usual


def predictor_for(
    run: Run,
    seq_len: int,
    *,
    engine: str = "auto",
    device: str = "cpu",
    compute: Compute = DEFAULT_COMPUTE,
    context: int = 0,
) -> Predictor:
    frozen = frozen_weights(run)
    return make_predictor(
        run.architecture, seq_len, frozen=frozen, engine=engine, device=device, compute=compute, context=context
    )


def held_out_rows(run: Run) -> Rows:
    if run.info.held_out is None:
        data = "images" if run.architecture.vision else "text"
        cause = (
            f"The run in {run.store.address} holds no {data} (data.local)"
            if run.is_stored
            else f"A model has no {data}"
        )
        raise SwarmError(f"{cause}. Name some to score with `swarm eval {shlex.quote(run.store.address)} --data PATH`.")
    return rows_of(run.info.held_out, run.read_shard(run.info.held_out))


class ClassifierLoss(float):
    """A classifier's mean loss, with its accuracy on the same examples."""

    accuracy: float


def accuracy_of(loss: float | None) -> float | None:
    return loss.accuracy if isinstance(loss, ClassifierLoss) else None


class Scorer:
    """Computes the mean loss of any weights on one fixed sample."""

    def __init__(self, predictor: Predictor | Callable[[], Predictor], sample: Batch) -> None:
        self._predictor = predictor
        self._sample = sample
        self.tokens = int((sample.targets >= 0).sum())

    @classmethod
    def for_run(
        cls,
        run: Run,
        text: Rows | None = None,
        *,
        engine: str = "auto",
        device: str = "cpu",
        compute: Compute = DEFAULT_COMPUTE,
    ) -> Self:
        """Make a scorer on a sample of `text`, by default the run's held-out text."""
        seq_len = run.recipe.train.seq_len
        sample = scoring_batch(held_out_rows(run) if text is None else text, seq_len, run.info.sample_tokens)
        make = partial(predictor_for, run, seq_len, engine=engine, device=device, compute=compute)
        # The core's predictor is quick to make, and holds a copy of the weights for as long as it lives.
        is_brief = engine == "native" and not run.architecture.lora
        return cls(make if is_brief else make(), sample)

    def __call__(self, weights: Vector) -> float:
        nats, correct = self._with(weights).score(*self._sample)
        if correct is None:
            return nats / max(1, self.tokens)
        loss = ClassifierLoss(nats / self.tokens)
        loss.accuracy = correct / self.tokens
        return loss

    def losses(self, weights: Vector, batches: Iterable[Batch]) -> NDArray[np.float64]:
        """Return the mean loss on each of these batches, in place of the fixed sample."""
        predictor = self._with(weights)
        return np.array([predictor.loss(*batch) / max(1, int((batch.targets >= 0).sum())) for batch in batches])

    def _with(self, weights: Vector) -> Predictor:
        predictor = self._predictor() if callable(self._predictor) else self._predictor
        predictor.set_weights(weights)
        return predictor


class RememberingScorer:
    """A scorer that knows its last few results, for a node that scores a head both to report on it and to merge."""

    def __init__(self, score: Callable[[Vector], float]) -> None:
        self._score = score
        self._losses: dict[str, float] = {}

    def __call__(self, weights: Vector, sha256: str | None = None) -> float:
        sha256 = sha256 or hash_of(weights.data)
        loss = self._losses.pop(sha256) if sha256 in self._losses else self._score(weights)
        self._losses = dict([*self._losses.items(), (sha256, loss)][-_LOSSES_REMEMBERED:])
        return loss
