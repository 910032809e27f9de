"""What the launchers for ssh, Slurm, Ray and Hugging Face Jobs have in common."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from swarm.launchers.remote.order import Order, Report
from swarm.launchers.roster import Launched, Seat


class Site(Protocol):
    """One host, cluster or account, open for one run. Any call may raise SwarmError, and none waits for a node."""

    kind: str
    place: str
    poll_seconds: float

    def look(self, seats: Sequence[Seat]) -> list[Report]:
        """How each is. One that was never started has "stopped"."""

    def start(self, seat: Seat, order: Order, secrets: Mapping[str, str]) -> None: ...

    def ask_to_stop(self, seats: Sequence[Seat]) -> None:
        """So that they hand in their work first."""

    def release(self, seats: Sequence[Seat], *, for_good: bool) -> None:
        """Give up whatever these still hold, now that they have stopped or have had their time to."""

    def describe(self, seat: Seat, name: str, report: Report) -> Launched:
        return Launched(self.kind, name, report.state, log=report.log or None, note=report.note or None)

    def close(self) -> None: ...
