"""Checking guests' updates before a merge: their length, whether they are copies, and whether they help."""

import hashlib
import math
import random
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from swarm.model.layout import Vector
from swarm.run import paths
from swarm.run.claims import Claims, by_node, usual, work_of
from swarm.run.inbox import BadValues, Inbox, Update
from swarm.run.records import MAX_AGE, Guest, Verdict
from swarm.run.replica import Replica
from swarm.updates.codecs import CHUNK, spans
from swarm.updates.rule import WORST_CLASSIFIER, loss_jumped

# Draws a sample of text, and returns what gives any weights' mean loss on each of its parts.
DrawSample = Callable[[], Callable[[Vector], NDArray[np.float64]]]

MOST_FAILURES, _ROUNDS_TO_FORGIVE = 5, 4
NO_HELP, HARM = "it does not lower the loss on a sample of text", "it makes the loss on a sample of text jump"
TOO_LONG, TOO_MANY_STEPS = "it is far longer than its steps explain", "it claims far more steps than its length shows"
_LONGEST, _FAR_TOO_LONG, _FAR_TOO_MANY = 1.5, 20, 8  # times the usual
_SIGNATURE_BITS, _BITS_APART_IN_A_COPY = 128, 6
# A whole update often raises the loss, since only the mean of many cancels their noise. A tenth shows its direction.
_PROBE = 0.1
_SHORTEST_PROBE = 0.02  # of that, below which rounding would hide the gain
_NEW, _TRUSTED, _LEAST = 0.4, 0.6, 0.2  # standings
_QUICKEST_CHANGE = 0.6
_SPOT_CHECKS = 2  # of trusted senders in a round, which also show what an honest update gains

_dice = random.SystemRandom()


class Screening:
    """One round's updates, as they may be merged.

    Those in `reasons` are refused. Those in `copies` are accepted with no steps, and add nothing.
    """

    def __init__(self, replica: Replica, inbox: Inbox, updates: Sequence[Update], draw: DrawSample | None) -> None:
        self._run, self._head, self._history, self._inbox = replica.run, replica.head, replica.history, inbox
        self.guests = dict(replica.head.record.guests or {})
        self.claims = Claims(self._run, self._history, updates)
        self.updates = self.claims.bounded()
        self.reasons: dict[str, str] = {}  # by update id, like the next three
        self.copies: set[str] = set()
        self._lengths: dict[str, float] = {}
        self._usual_length = 0.0  # unless there are enough to compare
        self.updates = [self._measure(update) for update in self.updates]
        if self._usable():
            self._check_lengths()
            self._find_copies()
        if draw and any(update.guest for update in self._usable()):
            (self._refuse_harmful if self._run.recipe.data.local else self._refuse_unhelpful)(draw())
        self.updates = [_without_steps(each) if each.header.id in self.copies else each for each in self.updates]

    def excused(self, loss: float | None) -> list[str]:
        """List the updates that did not help, unless the merge without them, which scored `loss`, reached a new low.

        Once the model has learnt what it can, honest updates often fail to help too.
        """
        is_learning = loss is None or loss < min(summary.val_loss for summary in self._history.rounds[-MAX_AGE:])
        return [] if is_learning else [name for name, reason in self.reasons.items() if reason == NO_HELP]

    def _usable(self) -> list[Update]:
        usable = self._lengths.keys() - self.reasons.keys() - self.copies
        return [update for update in self.updates if update.header.id in usable]

    def _measure(self, update: Update) -> Update:
        """Note an update's length, and add its signature: the signs of random sums of its values."""
        if self._history.why_too_late(update.base_round):
            return update
        squares, sums = 0.0, np.zeros(_SIGNATURE_BITS)
        try:
            for chunk in self._inbox.chunks(update):
                signed = np.zeros(-(-chunk.size // _SIGNATURE_BITS) * _SIGNATURE_BITS)
                np.multiply(chunk, _signs()[: chunk.size], out=signed[: chunk.size])
                with np.errstate(over="ignore", invalid="ignore"):
                    squares += float(np.einsum("i,i", signed, signed))
                    sums += signed.reshape(-1, _SIGNATURE_BITS).sum(axis=0)
        except BadValues as bad:
            self.reasons[update.header.id] = bad.reason
            return update
        if not math.isfinite(squares):
            self.reasons[update.header.id] = "it is not finite (NaN or infinity)"
            return update
        if update.guest and update.header.steps and not squares:
            self.reasons[update.header.id] = NO_HELP
        self._lengths[update.header.id] = math.sqrt(squares)
        return replace(update, signature=np.packbits(sums > 0).tobytes().hex())

    def _length(self, own: Collection[Update]) -> float:
        return sum(self._lengths[update.header.id] * update.scale for update in own)

    def _check_lengths(self) -> None:
        """Refuse a guest whose length and steps are far from fitting each other, and shorten one that is just long."""
        lengths = {node_id: self._length(own) for node_id, own in by_node(self._usable()).items()}
        if len(lengths) < 3 and lengths.keys() <= self.guests.keys():  # of two guests, either may be the odd one
            return
        self._usual_length, stretches = usual(lengths, self.guests), self.claims.stretches()
        for place, update in enumerate(self.updates):
            if self._usual_length and update.guest in lengths and update.header.id not in self.reasons:
                times, steps = lengths[update.guest] / self._usual_length, stretches[update.guest]
                if times > _FAR_TOO_LONG * max(1.0, steps):
                    self.reasons[update.header.id] = TOO_LONG
                elif steps > _FAR_TOO_MANY * max(1.0, times) ** 3:  # honest ones go about with the square
                    self.reasons[update.header.id] = TOO_MANY_STEPS
                elif times > _LONGEST:
                    self.updates[place] = replace(update, scale=_LONGEST / times)

    def _find_copies(self) -> None:
        """Let one of each set of equal updates count. Nobody can tell which is the original, so it is drawn by lot."""
        earlier = (verdict for summary in self._history.rounds[-MAX_AGE:] for verdict in summary.updates)
        seen = [int(verdict.signature, 16) for verdict in earlier if verdict.signature and verdict.accepted]

        def claim_to_count(update: Update) -> tuple[bool, bool, int, float]:
            # Or a copy that is made shorter, or claims fewer steps, would take the weight from its original.
            size = round(math.log(self._length([update]) * update.header.steps + 1e-30))
            return not update.guest, self._standing(update.guest or "") >= _LEAST, size, _dice.random()

        for update in sorted(self._usable(), key=claim_to_count, reverse=True):
            signature = int(update.signature or "", 16)
            if update.guest and any((signature ^ other).bit_count() <= _BITS_APART_IN_A_COPY for other in seen):
                self.copies.add(update.header.id)
            seen.append(signature)

    def _refuse_unhelpful(self, losses: Callable[[Vector], NDArray[np.float64]]) -> None:
        """Move each checked guest's standing towards its gain, as a share of the usual gain, and refuse low ones."""
        nodes = by_node(self._usable())
        trusted = [node_id for node_id in nodes if self._standing(node_id) >= _TRUSTED]
        spot_checked = _dice.sample(trusted, min(len(trusted), _SPOT_CHECKS))
        checked = [*(node_id for node_id in nodes if node_id not in trusted), *spot_checked]
        helpful = set()  # in this round, whatever their standing
        if self.guests.keys() & checked:
            shares = {name: min(1.0, max(1, work_of(nodes[name])) / self.claims.usual_steps) for name in checked}
            before, gains = losses(self._head.weights), {}
            for name in checked:
                # A few steps would overshoot if stretched to the usual length, so their gain is extrapolated.
                part = max(_SHORTEST_PROBE, shares[name])
                moved = self._moved(nodes[name], part * _PROBE * (self._usual_length or self._length(nodes[name])))
                # Or one absurd update would set what a typical gain is.
                gains[name] = np.clip(np.nan_to_num((before - losses(moved)) / part, nan=-1), -1, 1)
                del moved
            # Fewer steps point the right way less clearly.
            means = {name: float(gains[name].mean()) / math.sqrt(shares[name]) for name in checked}
            compared = spot_checked if spot_checked[1:] else checked
            best = max(means[name] * shares[name] for name in compared)  # a few steps cannot set the measure
            typical = statistics.median(abs(means[name]) for name in compared) if compared[2:] or best <= 0 else best
            variance = statistics.median_low(float(each.var(ddof=1)) / each.size for each in gains.values())
            # Where even the typical gain is lost in the sample's noise, this round says little about anyone.
            clarity = min(1.0, max(0.0, (typical**2 / (variance + 1e-30) - 0.5) / 3))
            for name in self.guests.keys() & checked:
                share_of_typical, standing = min(2.0, max(-2.0, means[name] / (typical + 1e-30))), self._standing(name)
                standing += _QUICKEST_CHANGE * clarity * shares[name] * (share_of_typical - standing)
                self.guests[name] = self.guests[name].model_copy(update={"standing": round(standing, 3)})
                if clarity * share_of_typical >= _TRUSTED:
                    helpful.add(name)
        for update in self._usable():
            if update.guest and update.guest not in helpful and self._standing(update.guest) < _LEAST:
                self.reasons[update.header.id] = NO_HELP

    def _refuse_harmful(self, losses: Callable[[Vector], NDArray[np.float64]]) -> None:
        """Refuse only what wrecks the loss: text of another kind need not help on the run's."""
        before, model = float(losses(self._head.weights).mean()), self._run.architecture
        if model.is_classifier:
            before = max(before, WORST_CLASSIFIER * math.log(model.vocab_size))
        for node_id, own in by_node(self._usable()).items():
            if node_id in self.guests:
                weights = self._moved(own, self._length(own) / 2)
                if loss_jumped(before, float(losses(weights).mean())):
                    self.reasons |= dict.fromkeys((update.header.id for update in own), HARM)

    def _standing(self, node_id: str) -> float:
        if node_id not in self.guests:
            return 1.0
        standing = self.guests[node_id].standing
        return _NEW if standing is None else standing

    def _moved(self, own: Sequence[Update], length: float) -> Vector:
        """Return the head's weights, moved this far along one node's updates."""
        weights, factor = self._head.weights.copy(), length / (self._length(own) + 1e-30)
        for update in own:
            for span, chunk in zip(spans(weights.size), self._inbox.chunks(update), strict=True):
                with np.errstate(over="ignore", invalid="ignore"):
                    weights[span] += chunk * np.float64(factor * update.scale)
        weights[self._run.statistics] = self._head.weights[self._run.statistics]
        return weights


def after_verdicts(
    guests: dict[str, Guest], verdicts: Collection[Verdict], excused: Collection[str], round_number: int
) -> dict[str, Guest]:
    """Count each guest's failures, and remove one that keeps failing. `excused` updates do not count."""
    guests = dict(guests)
    for node_id, guest in guests.items():
        own = [each for each in verdicts if paths.is_from(node_id, each.id) and each.id not in excused]
        if own and not guest.removed:
            forgiven = min(guest.failures, int(round_number % _ROUNDS_TO_FORGIVE == 0))
            failures = guest.failures + (-forgiven if all(each.accepted for each in own) else 1)
            cause = next((each.reason for each in own if each.reason), None)
            removed = f"it was refused in {failures} recent rounds, the last time because {cause}"
            guests[node_id] = guest.model_copy(
                update={"failures": failures, "removed": removed if failures >= MOST_FAILURES else None}
            )
    return guests


def _without_steps(update: Update) -> Update:
    return replace(update, header=update.header.model_copy(update={"worker_steps": {}, "completes": None}))


@cache
def _signs() -> NDArray[np.int8]:
    """Return signs that are the same on every machine, and in every version of numpy."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"signature").digest(CHUNK // 8), np.uint8))
    return 2 * bits.view(np.int8) - np.int8(1)
