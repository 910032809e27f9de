"""The sources of a run's text: what workers read, how more text is read, and the loss on each source."""

import logging
import math
from collections.abc import Mapping

from swarm.corpus.batches import Batch, rows_of, scoring_batch
from swarm.corpus.mix import WeightedShards
from swarm.model.layout import Vector
from swarm.recipe import recipe_from_keys
from swarm.recipe.schema import DataSettings
from swarm.run.records import Settings, Source
from swarm.run.run import Damaged, Run
from swarm.run.scoring import Scorer
from swarm.stores.protocol import StoreUnavailable

log = logging.getLogger(__name__)


def weighted_shards(run: Run, settings: Settings) -> list[WeightedShards]:
    if not settings.mix:
        return [WeightedShards(run.info.shards)]
    return [WeightedShards(run.read_source(source).shards, source.weight) for source in settings.mix]


class SourceScorer:
    """Scores weights on a sample of each source's held-out text. Together they are as long as a round's own sample."""

    def __init__(self, run: Run, scorer: Scorer) -> None:
        self._run, self._scorer = run, scorer
        self._samples: dict[tuple[str, ...], list[Batch]] = {}

    def __call__(self, weights: Vector, settings: Settings) -> list[float] | None:
        """Return None if there is no mix, or if a sample cannot be had: these figures must never hold up a round."""
        if not (mix := settings.mix):
            return None
        if (key := tuple(source.index for source in mix)) not in self._samples:
            try:
                self._samples = {key: [self._sample(source, len(mix)) for source in mix]}
            except (Damaged, StoreUnavailable):
                return None
        losses = self._scorer.losses(weights, self._samples[key]).tolist()
        return losses if all(map(math.isfinite, losses)) else None

    def _sample(self, source: Source, sources: int) -> Batch:
        run, listed = self._run, self._run.read_source(source)
        shard = listed.held_out or listed.shards[0]
        tokens = rows_of(shard, run.read_shard(shard))
        return scoring_batch(tokens, run.recipe.train.seq_len, max(1, run.info.sample_tokens // sources))


def reading_settings(run: Run, keys: Mapping[str, object]) -> DataSettings:
    """Return how to read the text that these `data.*` keys name. What they leave out is as in the run's recipe."""
    wanted = recipe_from_keys(
        {"data.tokenizer": None, "data.weights": None, **keys}, base=run.recipe
    ).data  # the run has its own copy
    for key in ("encoding", "text_column", "special_tokens", "image_column", "label_column"):
        if f"data.{key}" not in keys and (value := getattr(wanted, key)) != getattr(DataSettings(), key):
            log.info("Reading with the run's own data.%s, %r. --set gives another.", key, value)
    return wanted
