"""Making the next round out of the updates that wait for it."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from swarm.corpus.mix import summed
from swarm.model.layout import Vector
from swarm.run import paths
from swarm.run.claims import steps_of
from swarm.run.history import History
from swarm.run.inbox import BadValues, Inbox, Update
from swarm.run.own_losses import reported_loss, why_diverged
from swarm.run.paths import Arrival
from swarm.run.plan import LONG_STRETCH, next_plan, own_plan
from swarm.run.policy import Backlog, learning_rate
from swarm.run.records import Record, Sender, Settings, Verdict, state_after
from swarm.run.replica import Head, Replica, put_statistics, take_step
from swarm.run.run import Run, hash_of, successor
from swarm.run.scoring import accuracy_of
from swarm.run.screening import DrawSample, Screening, after_verdicts
from swarm.run.tensors import (
    STATISTICS,
    Delta,
    Unusable,
    UpdateHeader,
    decode_delta,
    encode_delta,
    encode_step,
    with_statistics,
)
from swarm.updates.codecs import CODECS, FINEST, Codec, chunks_of, spans
from swarm.updates.rule import WORST_CLASSIFIER, is_finite, loss_jumped, merge_weight, outer_momentum, outer_step

Score = Callable[[Vector], float]  # the held-out loss of these weights
BySource = Callable[[Vector, Settings], list[float] | None]  # the same on each source of a mix
Clock = Callable[[], float]  # monotonic seconds

PAUSE_AFTER_REFUSED_ROUNDS = 3
_JUMP = "it makes the held-out loss jump"
_SHORTER = (1 / 2, 1 / 8, 1 / 32)  # the lengths at which work is tried that overshoots
_CLASSIFIER_ROUNDS_TO_SETTLE = 5


@dataclass(frozen=True)
class _Candidate:
    """One way to merge, and how it scores."""

    updates: Sequence[Update]
    step: Delta
    mu: float
    loss: float | None


def waiting_updates(history: History, arrivals: Iterable[Arrival]) -> list[Arrival]:
    return [arrival for arrival in arrivals if not arrival.is_call and arrival.id not in history.accepted]


def fetch_waiting(replica: Replica, inbox: Inbox, arrivals: Sequence[Arrival]) -> bool:
    """Bring the waiting updates into the inbox. False if one of them shows that the replica is behind."""
    waiting, head_round = waiting_updates(replica.history, arrivals), replica.head.record.round
    if any(arrival.base_round > head_round for arrival in waiting) and replica.run.read_record(head_round + 1):
        return False
    inbox.fetch(waiting, replica.history)
    inbox.drop_removed(replica.head.record)
    return True


def merge_round(
    replica: Replica,
    inbox: Inbox,
    arrivals: Sequence[Arrival],
    score: Score | None,
    clock: Clock,
    merger: str | None = None,
    overhead: float | None = None,
    *,
    standby: Sender | None = None,
    draw: DrawSample | None = None,
    by_source: BySource | None = None,
) -> Record | None:
    """Create the next record and adopt it. None if another merger was first, or no update was there after all.

    `overhead` is how long after their updates were due the last rounds ended. In a run with no held-out text, `score`
    is on the merger's own, or None if it has none. `standby` describes a merger that stays, for a plan that would
    otherwise have only guests.
    """
    if not fetch_waiting(replica, inbox, arrivals) or not (inbox.updates or inbox.refused):
        return None
    run, head, history, started = replica.run, replica.head, replica.history, clock()
    updates = [inbox.updates[name] for name in sorted(inbox.updates)]  # float sums depend on order
    screening = Screening(replica, inbox, updates, draw) if head.record.admitted and updates else None
    updates, reasons = (screening.updates, screening.reasons) if screening else (updates, {})
    late = {each.header.id: reason for each in updates if (reason := history.why_too_late(each.base_round))}
    reasons |= {each.header.id: reason for each in updates if (reason := why_diverged(run, each.header))} | late
    with_work = [update for update in updates if update.header.steps or update.header.completes]
    while True:
        try:
            chosen = _Merge(replica, inbox, score, merger, by_source).choose(
                [u for u in with_work if u.header.id not in reasons]
            )
            break
        except BadValues as bad:
            reasons[bad.update.header.id] = bad.reason
    accepted = chosen.updates if chosen else ()
    merged = {each.header.id for each in accepted}
    reasons = {each.header.id: _JUMP for each in with_work if each.header.id not in merged} | reasons
    verdicts = [*inbox.refused.values(), *(update.verdict(reasons.get(update.header.id)) for update in updates)]
    senders = {u.header.id: screening.claims.sender(u, accepted) if screening else u.header.sender for u in updates}

    weights, momentum, step_file = head.weights, head.momentum, b""
    if chosen:
        weights, momentum = take_step(head, chosen.step, chosen.mu)
        step_file = encode_step(run, chosen.step)
        outcome = _progress(run, head.record, chosen, weights, step_file)
        if by_source:
            outcome |= _losses_by_source(run, head.record.settings, by_source(weights, head.record.settings))
        if not run.info.held_out:
            outcome |= reported_loss(history, senders.values(), merger, chosen.loss)
    else:
        outcome = _refused_round_fields(head.record, verdicts)
    if guests := screening.guests if screening else head.record.guests:
        excused = [each.header.id for each in updates if each.header.id in late and not _is_backdated(history, each)]
        excused += screening.excused(chosen.loss) if screening and chosen else []
        outcome["guests"] = after_verdicts(guests, verdicts, excused, head.record.round)
    seconds, tokens = clock() - started, head.record.tokens + steps_of(accepted) * run.recipe.train.batch_tokens
    record = successor(
        head.record,
        "merge",
        updates=verdicts,
        senders=senders,
        merger=merger,
        merge_seconds=seconds,
        plan=next_plan(run, history, senders, merge_seconds=seconds, overhead=overhead, standby=standby, tokens=tokens),
        **outcome,
    )
    # Decided updates that an earlier winner failed to remove go too, and so do the calls that this round answers.
    decided = {verdict.id for verdict in verdicts}
    done = [a for a in arrivals if not a.from_guest and (a.is_call or a.id in decided or a.id in history.accepted)]
    needs, retires = {record.step: step_file} if record.step else {}, [a.path for a in done if not a.in_bucket]
    if not replica.append(Head(record, weights, momentum), needs, retires):
        return None
    inbox.outboxes.clear_bucket(done)
    return record


class _Merge:
    """The search for updates that can be merged. Beside the head it holds one vector at a time."""

    def __init__(
        self, replica: Replica, inbox: Inbox, score: Score | None, merger: str | None, by_source: BySource | None
    ) -> None:
        self._run, self._head, self._history = replica.run, replica.head, replica.history
        self._inbox, self._score, self._merger, self._by_source = inbox, score, merger, by_source

    def choose(self, updates: Sequence[Update]) -> _Candidate | None:
        """Merge all the updates if the loss allows, with momentum or without; failing that, as many as it allows."""
        if not updates:
            return None
        mu = self._momentum(updates)
        candidate = self._attempt(updates, mu)
        if mu and (not candidate or (self._run.info.held_out and self._has_few_rounds_left(updates))):
            candidate = _best([candidate, self._attempt(updates, 0.0)])
        if candidate:
            return candidate
        # By sender, since a sender's second update builds on its first. Senders that are sound one by one can still
        # have drifted too far apart to average, so the one with most steps goes first, and guests last.
        senders = sorted(_by_sender(updates), key=lambda own: (not own[0].guest, steps_of(own)), reverse=True)
        for own in senders:
            before = candidate.updates if candidate else ()
            whole = self._attempt([*before, *own], 0.0) if len(senders) > 1 else None
            candidate = whole or self._shortened(before, own) or candidate
        return candidate

    def _shortened(self, before: Sequence[Update], own: Sequence[Update]) -> _Candidate | None:
        """Add a sender's work at the length that scores best, if it may repeat what others have brought meanwhile.

        After an outage, the first nodes to return move the head about as far as this work would move it again.
        """
        if not self._may_repeat_others(own):
            return None
        return _best(self._attempt([*before, *(replace(each, scale=by) for each in own)], 0.0) for by in _SHORTER)

    def _may_repeat_others(self, own: Sequence[Update]) -> bool:
        """Whether others' work was merged while this was done, and the sender's own losses show no divergence."""
        history, sender = self._history, own[0].header.sender
        began, *since = history.rounds[min(history.merge_before_last, *(update.base_round for update in own)) :]
        losses = [update.header.train_loss for update in own if update.header.train_loss is not None]
        return (
            bool(self._run.info.held_out and losses and not own[0].guest)
            and not loss_jumped(began.val_loss, max(losses))
            and any(v.accepted and not paths.is_from(sender.node_id, v.id) for each in since for v in each.updates)
        )

    def _attempt(self, updates: Sequence[Update], mu: float) -> _Candidate | None:
        head, step = self._head, self._step(updates, mu)
        means = decode_delta(step, head.weights.size)
        weights = np.empty_like(head.weights)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                for span, mean in zip(spans(weights.size), means, strict=True):
                    weights[span], _ = outer_step(head.weights[span], head.momentum[span], mean, mu)
        except Unusable as fault:  # of several sound updates, the mean has overflowed
            if len(updates) == 1:
                raise BadValues(updates[0], str(fault)) from None
            return None
        put_statistics(weights, step)
        if not all(map(is_finite, chunks_of(weights))):
            return None
        loss = self._score(weights) if self._score else None
        is_sound = not self._has_jumped(loss, updates, mu) or self._suits_the_mix(weights, loss)
        return _Candidate(updates, step, mu, loss) if is_sound else None

    def _suits_the_mix(self, weights: Vector, loss: float | None) -> bool:
        """Whether the loss on today's mix is sound. Learning other text may well raise that on the run's first."""
        settings = self._head.record.settings
        if not (self._by_source and settings.mix and settings.mix != self._run.info.mix and math.isfinite(loss or 0)):
            return False
        before, after = (self._by_source(each, settings) for each in (self._head.weights, weights))
        shares = [source.weight for source in settings.mix]
        return bool(before and after and not loss_jumped(fmean(before, shares), fmean(after, shares)))

    def _has_jumped(self, loss: float | None, updates: Sequence[Update], mu: float) -> bool:
        if loss is None or self._score is None:
            return False
        if not mu and self._may_be_sure_and_wrong(loss, updates):
            return False
        if self._run.info.held_out:
            return loss_jumped(self._head.record.val_loss, loss)
        # Learning other texts may well raise the loss on the merger's, so that judges only momentum and its own work.
        is_judge = mu > 0 or all(update.header.sender.node_id == self._merger for update in updates)
        return loss_jumped(self._score(self._head.weights), loss) if is_judge else not math.isfinite(loss)

    def _may_be_sure_and_wrong(self, loss: float, updates: Sequence[Update]) -> bool:
        """Whether a classifier's higher loss is excused. A few wrong examples can double it, and missing classes do."""
        if not self._run.architecture.is_classifier:
            return False
        guessing = math.log(self._run.architecture.vocab_size)
        if any(update.guest for update in updates):  # whose own losses cannot be believed
            return bool(self._run.recipe.data.local) and loss <= WORST_CLASSIFIER * guessing
        start = max(guessing, self._head.record.val_loss)
        return math.isfinite(loss) and not any(loss_jumped(start, each.header.train_loss or 0) for each in updates)

    def _step(self, updates: Sequence[Update], mu: float) -> Delta:
        excess = mu * self._decay(updates)
        # As it is, so that a lone node loses nothing to a second rounding.
        if len(updates) == 1 and not excess and not updates[0].guest and updates[0].scale == 1:
            return self._inbox.delta(updates[0])
        # Momentum would multiply the workers' weight decay, so that much of it is given back.
        mean = self._head.weights * np.float32(excess)
        for tensor in self._run.layout.split(mean).values():
            if tensor.ndim < 2:  # it has no decay
                tensor[...] = 0
        with np.errstate(over="ignore", invalid="ignore"):
            for update, share in self._shares(updates):
                for span, chunk in zip(spans(mean.size), self._inbox.chunks(update), strict=True):
                    mean[span] += chunk * np.float32(share * update.scale)
        mean[self._run.statistics] = 0
        step = encode_delta(self._run.format, chunks_of(mean), self._step_codec(updates))
        return with_statistics(step, self._mean_statistics(updates))

    def _mean_statistics(self, updates: Sequence[Update]) -> Vector:
        """Average each sender's latest statistics. Added up as changes, variances could fall below zero."""
        mean = np.zeros_like(self._head.weights[self._run.statistics])
        latest = {max(own, key=lambda u: (u.base_round, u.header.place or 0)) for own in _by_sender(updates)}
        for update, share in self._shares(updates) if mean.size else ():
            if update in latest:
                mean += self._inbox.delta(update)[STATISTICS] * np.float32(share)
        return mean

    def _decay(self, updates: Sequence[Update]) -> float:
        """Estimate the share of the weights that weight decay has taken in the mean of these updates."""
        train = self._run.recipe.train
        if self._run.format == 1 or not train.weight_decay:
            return 0.0
        halfway = Backlog(0, 0, 0, steps_of(updates) * train.batch_tokens / 2)
        rate = learning_rate(self._head.record, halfway, train.decay_fraction) or 0.0
        steps = sum(share * max(u.header.worker_steps.values(), default=0) for u, share in self._shares(updates))
        return -math.expm1(-rate * train.weight_decay * steps)

    def _shares(self, updates: Sequence[Update]) -> Iterator[tuple[Update, float]]:
        senders = _by_sender(updates)
        weights = [self._weight(own) for own in senders]
        total = sum(weights)
        return ((update, weight / total) for own, weight in zip(senders, weights, strict=True) for update in own)

    def _weight(self, own: Sequence[Update]) -> float:
        if self._run.format == 1:
            return steps_of(own)
        began = min(update.base_round for update in own)
        if (member := self._history.members.get(own[0].header.sender.node_id)) and not member.latest.leaving:
            began = min(began, member.last_round)
        steps = max(steps_of(own), *(update.header.completes or 0 for update in own))
        return merge_weight(steps, 1 + self._history.merges_since(began))

    def _step_codec(self, updates: Sequence[Update]) -> Codec:
        """Choose the step's codec. What it rounds off is lost, so a round that ends the work takes the finest."""
        record, senders = self._head.record, [update.header.sender for update in updates]
        tokens = steps_of(updates) * self._run.recipe.train.batch_tokens
        if (
            self._run.format == 1
            or self._ends_the_work(updates)
            or (len(_by_sender(updates)) == 1 and not updates[0].guest)
        ):
            return FINEST
        plan = record.plan or own_plan(self._run, self._history, senders)
        usual_tokens = plan.length * self._history.speed
        is_long = record.plan and not record.settings.merge.step_codec and tokens > LONG_STRETCH * usual_tokens
        return FINEST if is_long else CODECS[plan.step_codec]

    def _ends_the_work(self, updates: Sequence[Update]) -> bool:
        are_leaving = all(update.header.sender.leaving for update in updates)
        return self._head.record.state != "running" or self._spends_the_budget(updates) or are_leaving

    def _has_few_rounds_left(self, updates: Sequence[Update]) -> bool:
        """Whether later rounds could not make up for an overshoot. A classifier needs several of them for that."""
        record, tokens = self._head.record, steps_of(updates) * self._run.recipe.train.batch_tokens
        rounds = _CLASSIFIER_ROUNDS_TO_SETTLE if self._run.architecture.is_classifier else 1
        return record.tokens + rounds * tokens >= record.settings.tokens

    def _spends_the_budget(self, updates: Sequence[Update]) -> bool:
        record = self._head.record
        return record.tokens + steps_of(updates) * self._run.recipe.train.batch_tokens >= record.settings.tokens

    def _momentum(self, updates: Sequence[Update]) -> float:
        if self._run.has_statistics and self._ends_the_work(updates):
            return 0.0  # it would take the weights to where no node has measured them
        by_worker = (sum((Counter(u.header.worker_steps) for u in own), Counter[str]()) for own in _by_sender(updates))
        steps = [count for workers in by_worker for count in workers.values()]
        record = self._head.record
        return outer_momentum(steps, record.settings.merge.momentum, is_planned=bool(record.plan)) if steps else 0.0


def _best(candidates: Iterable[_Candidate | None]) -> _Candidate | None:
    return min(filter(None, candidates), key=lambda candidate: candidate.loss or 0.0, default=None)


def _is_backdated(history: History, update: Update) -> bool:
    member = history.members.get(update.header.sender.node_id)
    return member is not None and update.base_round < member.last_round - 1


def _by_sender(updates: Sequence[Update]) -> list[list[Update]]:
    groups: dict[str, list[Update]] = defaultdict(list)
    for update in updates:
        groups[update.header.series or update.header.sender.node_id].append(update)
    return list(groups.values())


def _progress(run: Run, previous: Record, chosen: _Candidate, weights: Vector, step_file: bytes) -> dict[str, object]:
    headers = [update.header for update in chosen.updates]
    steps = steps_of(chosen.updates)
    tokens = previous.tokens + steps * run.recipe.train.batch_tokens
    return {
        "steps": previous.steps + steps,
        "tokens": tokens,
        "state": state_after(previous.state, tokens, previous.settings),
        "val_loss": chosen.loss,
        "val_accuracy": accuracy_of(chosen.loss),
        **{name: _mean_over_steps(headers, name) for name in ("train_loss", "lr", "grad_norm")},
        "source_tokens": _source_tokens(run, previous, headers),
        "weights_sha256": hash_of(weights.data),
        "step": paths.step(previous.round + 1, hash_of(step_file)),
        "mu": chosen.mu,
    }


def _losses_by_source(run: Run, settings: Settings, losses: list[float] | None) -> dict[str, object]:
    if not (losses and settings.mix) or settings.mix == run.info.mix or run.recipe.data.validation:
        return {"source_losses": losses}
    weights = [source.weight for source in settings.mix]
    mix_id = hash_of(repr(weights).encode())[:12]
    return {"source_losses": losses, "mix_loss": fmean(losses, weights), "scored_by": mix_id}


def _mean_over_steps(headers: Sequence[UpdateHeader], name: str) -> float | None:
    known = [(value, each.steps) for each in headers if (value := getattr(each, name)) is not None and each.steps]
    steps = sum(count for _, count in known)
    return min(sys.float_info.max, sum(value * (count / steps) for value, count in known)) if known else None


def _source_tokens(run: Run, previous: Record, headers: Sequence[UpdateHeader]) -> list[int] | None:
    """Add each update's tokens to the sources that it read. Its rows give only the shares, since they are a claim."""
    if not (mix := previous.settings.mix):
        return None
    totals = summed(previous.source_tokens or (), [0] * len(mix))
    for header in headers:
        if any(rows := (header.source_rows or [])[: len(mix)]):
            tokens = header.steps * run.recipe.train.batch_tokens
            totals = summed(totals, [tokens * count // sum(rows) for count in rows])
    return totals


def _refused_round_fields(previous: Record, verdicts: Sequence[Verdict]) -> dict[str, object]:
    guests = previous.guests or {}
    verdicts = [each for each in verdicts if not any(paths.is_from(node_id, each.id) for node_id in guests)]
    if not verdicts:  # no guest can pause the run
        return {"rounds_refused": previous.rounds_refused}
    rounds = previous.rounds_refused + 1
    if rounds < PAUSE_AFTER_REFUSED_ROUNDS or previous.state != "running":
        return {"rounds_refused": rounds}
    reason = f"every update of {rounds} rounds in a row was refused, the last because {verdicts[-1].reason}"
    return {"rounds_refused": rounds, "state": "paused", "pause_reason": reason, "note": f"Paused: {reason}"}
