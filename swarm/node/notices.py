"""What a node tells its user of the rounds: a line for each, and a notification when the run pauses or ends."""

import logging
import math

from swarm.node.notify import Notifier
from swarm.run.policy import MANY_PASSES
from swarm.run.records import RoundSummary
from swarm.run.replica import Replica
from swarm.units import format_count

log = logging.getLogger(__name__)


class Notices:
    """Reports each round that a replica follows, once."""

    def __init__(self, replica: Replica, name: str, notifier: Notifier | None) -> None:
        self._replica, self._name, self._notifier = replica, name, notifier
        self._reported = replica.head.record

    def report_rounds(self) -> None:
        before, self._reported = self._reported, self._replica.head.record
        record, unit = self._reported, self._replica.run.unit
        for summary in self._replica.history.rounds[before.round + 1 : record.round + 1]:
            log.info("%s", describe_round(summary, unit))
        if record.state == "paused" != before.state:
            self.warn_if_paused()
            self.notify("paused", self._pause_message())
        if record.is_over and record.state != before.state:
            result = f"{format_count(record.tokens)} {unit}, {held_out_scores(record)}"
            self.notify("finished", f"The run has {record.state} at round {record.round}: {result}.")

    def warn_if_paused(self) -> None:
        if self._reported.state == "paused":
            log.warning("%s", self._pause_message())

    def notify(self, event: str, text: str) -> None:
        if self._notifier:
            self._notifier.send(event, f"{self._replica.run.store.address}, node {self._name}: {text}")

    def _pause_message(self) -> str:
        reason = self._reported.pause_reason
        texts = self._reported.settings.mix or self._replica.run.info.shards
        passes = self._reported.tokens / (sum(text.tokens for text in texts) or math.inf)
        advice = "A lower train.lr may help (`swarm set`)"
        if passes > MANY_PASSES:
            advice = f"It has read its text {passes:,.0f} times and is probably memorising it: `swarm stop` ends it"
        why = f": {reason}. {advice}" if reason else ""
        return f"The run is paused{why}. `swarm resume` lets it go on."


def held_out_scores(summary: RoundSummary) -> str:
    accuracy = "" if summary.val_accuracy is None else f", accuracy {summary.val_accuracy:.1%}"
    return f"held-out loss {summary.val_loss:.3f}{accuracy}"


def describe_round(summary: RoundSummary, unit: str = "tokens") -> str:
    if summary.is_departure:
        return f"Round {summary.round}: {summary.note}"
    if summary.kind != "merge":
        return f"Round {summary.round}: {summary.kind}" + (f" ({summary.note})" if summary.note else "")
    accepted = [update for update in summary.updates if update.accepted]
    names = sorted({update.node for update in accepted})
    senders = ", ".join(names) if len(names) <= 4 else f"{len(names)} nodes"
    parts = [f"{held_out_scores(summary)} at {format_count(summary.tokens)} {unit}"]
    parts += [f"{sum(update.steps for update in accepted):,} steps from {senders}"] if accepted else []
    parts += [f"refused an update from {u.node}: {u.reason}" for u in summary.updates if not u.accepted]
    return f"Round {summary.round}: {'; '.join(parts)}"
