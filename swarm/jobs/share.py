"""The part of an idle machine that a node takes, and when it takes more."""

import math
import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    cpus: int = 0
    gpus: frozenset[int] = frozenset()
    why_less: str = "watching the load"

    def covers(self, other: "Share") -> bool:
        return self.cpus >= other.cpus and self.gpus >= other.gpus


class Claim:
    """It gives back at once, and takes more only after a random wait.

    Two such nodes are load to each other. If both took what came free at the same moment, both would leave again, and
    so on for ever.
    """

    def __init__(self, longest_wait: float, dice: random.Random | None = None) -> None:
        self._longest_wait, self._dice = longest_wait, dice or random.Random()
        self._held: Share | None = None
        self._grows_at = math.inf

    def take(self, spare: Share, now: float) -> Share:
        if self._held and spare.covers(self._held) and not self._held.covers(spare):
            if self._grows_at == math.inf:
                self._grows_at = now + self._dice.uniform(0, self._longest_wait)
            if now < self._grows_at:
                return self._held
        self._held, self._grows_at = spare, math.inf
        return spare
