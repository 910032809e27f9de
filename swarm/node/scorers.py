"""What a node scores rounds with: the run's held-out text, or else its own."""

import math
from dataclasses import dataclass

from swarm.engines.placement import Placement
from swarm.node.own_text import OwnText
from swarm.run.merge import BySource, Score
from swarm.run.mix import SourceScorer
from swarm.run.replica import Head, Replica
from swarm.run.samples import RandomSamples
from swarm.run.scoring import RememberingScorer, Scorer
from swarm.run.screening import DrawSample


@dataclass
class Scorers:
    """A node's scorers. A guest has none, nor has a node with no held-out text."""

    score: Score | None = None
    draw: DrawSample | None = None  # these two need the run's text
    by_source: BySource | None = None
    own_loss: float | None = None  # of the head that was last scored on the node's own text

    def score_own_text(self, head: Head) -> None:
        if isinstance(self.score, RememberingScorer):
            loss = self.score(head.weights, head.record.weights_sha256)
            self.own_loss = loss if math.isfinite(loss) else None


def make_scorers(replica: Replica, placement: Placement, own_text: OwnText | None) -> Scorers:
    run, choice, text = replica.run, placement.choice, own_text.held_out() if own_text else None
    if text is None and not run.info.held_out:
        return Scorers()
    scorer = Scorer.for_run(run, text, engine=choice.engine, device=choice.device, compute=placement.scoring)
    score: Score = scorer if text is None else RememberingScorer(scorer)
    if choice.gpus:
        score(replica.head.weights)  # torch keeps the memory that this takes, so the worker cannot
    if text is not None:
        return Scorers(score)
    return Scorers(score, RandomSamples(run, scorer, lambda: replica.head.record.settings), SourceScorer(run, scorer))
