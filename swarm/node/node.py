"""A node: the pool, the round loop and the shard cache, each on a thread, from start to a clean stop."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import cast

from swarm.corpus.mix import WeightedShards
from swarm.engines.placement import Placement, place_workers
from swarm.errors import SwarmError
from swarm.model.tensor_files import Arrays, save_tensors
from swarm.node.checkpoints import read_checkpoint
from swarm.node.guest_rounds import GuestLoop
from swarm.node.membership import UnwrittenStore, account_name, enter
from swarm.node.notices import Notices
from swarm.node.options import NodeOptions
from swarm.node.outage import OutageWatch
from swarm.node.own_text import OwnText, no_text
from swarm.node.pool import WorkerPool
from swarm.node.rounds import RoundLoop
from swarm.node.scorers import Scorers, make_scorers
from swarm.node.shard_cache import ShardCache
from swarm.node.state import NodeState
from swarm.node.tracking import tracking
from swarm.node.workdir import Workdir, note_absence, note_location
from swarm.node.worker_process import WorkerStatus
from swarm.run.base import keep_base
from swarm.run.forecast import forecast
from swarm.run.guest_outboxes import in_a_thread
from swarm.run.guests import admit_those_who_ask
from swarm.run.records import Sender, State
from swarm.run.replica import Replica
from swarm.run.run import Run
from swarm.run.scoring import accuracy_of
from swarm.stores.address import is_on_hub
from swarm.stores.metered import MeteredStore
from swarm.stores.protocol import Bucket, Store, StoreUnavailable
from swarm.stores.watched import WatchedStore
from swarm.system import home, machine
from swarm.system.devices import Gpu

log = logging.getLogger(__name__)

_STEPS_TO_KNOW_SPEED = 3
_TICK = 0.1
# torch.compile takes a minute or two, so it pays only from about five minutes of a large GPU's work.
_FLOPS_WORTH_COMPILING, _SECONDS_WORTH_COMPILING = 3e16, 900.0


@dataclass(frozen=True)
class Progress:
    """A run's progress as one node sees it now."""

    round: int
    state: State
    tokens: int  # the whole swarm's, estimated between rounds
    budget: int
    train_loss: float | None  # this node's last few steps
    val_loss: float
    tokens_per_second: float  # this node's
    seconds_left: float | None  # until the budget, or this node's time limit
    outage: str | None
    outage_seconds: float | None = None  # for how long the store has failed, or kept a call waiting


class Node:
    """One machine's trainer of a run: it runs the workers, and takes part in the rounds."""

    def __init__(self, run: Run, options: NodeOptions) -> None:
        self._options = options
        metered = MeteredStore(run.store, time.monotonic)
        store, self._link = WatchedStore(cast(Store, metered)), metered.meter
        run = Run(cast(Store, store), run.info)
        placement = place_workers(run.architecture, run.recipe, options.resources)
        self._choice = placement.choice
        self._threads = placement.threads
        self.hardware = self._choice.hardware
        self.replica = Replica(run)
        is_over = self.replica.head.record.is_over
        may_be_guest = options.outbox or self.replica.head.record.guests
        self._guest = guest = enter(run, self.replica.head.record, options) if may_be_guest or not is_over else None
        self._account = None if guest or is_over else account_name(run)
        if guest:
            run.store = cast(Store, UnwrittenStore(run.store))
        self._is_released = False
        self._workdir = workdir = Workdir(options.workdir or home.work_folder(), run.id)
        try:
            workdir.tidy_other_runs()
            note_location(workdir.folder, run.store.address)
            own_text = self._open_own_text(placement)
            self._scorers = Scorers() if guest else make_scorers(self.replica, placement, own_text)
            checkpoint = read_checkpoint(workdir.checkpoint)
            self._state = NodeState(
                self.replica, workdir.node_id, checkpoint, self._save, workdir.take_new_id, guest.id if guest else None
            )
            del checkpoint
            self._pool = pool = WorkerPool(run, self._state, workdir, placement, compiled=self._is_worth_compiling())
            self._own_text, self._state.reads_the_runs_text = own_text, not own_text
            self._shards = ShardCache(run, workdir) if run.info.shards and not own_text and pool.workers else None
            if own_text:
                pool.sources = [WeightedShards(own_text.shards)]
            elif self._shards:
                pool.sources = self._shards.fetch_first(self.replica.head.record.settings, pool.places()[0])
            self.name = options.name or socket.gethostname() + (f"-{workdir.number + 1}" if workdir.number else "")
            self._loop = self._make_loop(store)
            if not is_over and not guest:
                self._loop.outboxes.prepare()
        except BaseException:
            workdir.release()
            raise
        self._outage = OutageWatch(self._loop, store, run.layout.size)
        self._notices = Notices(self.replica, self.name, options.notifier)
        self._deadline: float | None = None
        self._errors: list[BaseException] = []
        self._is_asked_to_stop = self._is_done_with_rounds = False
        self._ended = threading.Event()

    def start(self) -> None:
        if self._options.seconds is not None:
            self._deadline = time.monotonic() + self._options.seconds
        if self.replica.head.record.is_over:
            self._loop.leave()
        else:
            workers = f"with {len(self._pool.workers)} worker(s)" if self._pool.workers else "only to merge,"
            log.info(
                "%s joins %s at round %d %s%s on %s. Work folder: %s",
                self.name,
                self.replica.run.store.address,
                self.replica.head.record.round,
                workers,
                f" of {self._threads} threads" if self._threads > 1 else "",
                self.hardware,
                self._workdir.folder,
            )
            if self._choice.remark:
                log.info("%s", self._choice.remark)
        self._notices.warn_if_paused()
        threading.Thread(target=self._main, name="node", daemon=True).start()

    def stop(self) -> None:
        """Begin a clean stop. It takes no lock, so a signal handler may call it."""
        self._is_asked_to_stop = True
        self._loop.leave()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the node to end, and return whether it has. Raise whatever made it fail."""
        if self._ended.wait(timeout) and self._errors:
            raise self._errors[0]
        return self._ended.is_set()

    def progress(self) -> Progress:
        record, workers = self.replica.head.record, self._pool.workers
        budget = record.settings.tokens
        tokens = record.tokens if self._ended.is_set() else min(budget, round(self._state.estimated_tokens()))
        losses = [loss for worker in workers if (loss := worker.loss) is not None]
        speed = sum(worker.tokens_per_second for worker in workers if worker.is_training)
        limits = [(budget - tokens) / max(speed, self._state.swarm_speed)] if speed else []
        if self._deadline is not None:
            limits.append(max(0.0, self._deadline - time.monotonic()))
        return Progress(
            round=record.round,
            state=record.state,
            tokens=max(tokens, record.tokens),
            budget=budget,
            train_loss=sum(losses) / len(losses) if losses else None,
            val_loss=record.val_loss,
            tokens_per_second=speed,
            seconds_left=min(limits, default=None),
            outage=self._outage.message(),
            outage_seconds=self._outage.seconds(),
        )

    def workers(self) -> list[WorkerStatus]:
        return [worker.status() for worker in self._pool.workers]

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that the workers train on. The node's own process scores rounds on the first."""
        return self._choice.gpus

    def pids(self) -> set[int]:
        """Return the process ids of the node and its workers."""
        return {os.getpid(), *(process.pid for worker in self._pool.workers if (process := worker.process))}

    def _open_own_text(self, placement: Placement) -> OwnText | None:
        run, keys = self.replica.run, self._options.own_text
        if not placement.workers or self.replica.head.record.is_over:
            return None
        if keys:
            own_text = OwnText(run, keys, self._workdir.data)
            own_text.prepare()
            return own_text
        if run.recipe.data.local:
            raise no_text(run)
        return None

    def _make_loop(self, store: WatchedStore) -> RoundLoop:
        make_loop: Callable[..., RoundLoop] = RoundLoop
        if self._guest:
            timed = cast(Bucket, MeteredStore(self._guest.outbox, time.monotonic, self._link))
            make_loop = partial(GuestLoop, outbox=store.watching(timed), how_to_admit=self._guest.command)
        return make_loop(
            self.replica,
            self._state,
            self._pool,
            describe=self._describe,
            score=self._scorers.score,
            clock=time.monotonic,
            cpus=1 if self.gpus else machine.usable_cpus(),  # a round holds up each GPU, however many CPUs merge
            rounds=self._options.rounds,
            in_background=in_a_thread,
            draw=self._scorers.draw,
            by_source=self._scorers.by_source,
        )

    def _is_worth_compiling(self) -> bool:
        run, record, options = self.replica.run, self.replica.head.record, self._options
        flops = (record.settings.tokens - record.tokens) * run.architecture.flops_per_token(run.recipe.train.seq_len)
        is_brief = options.rounds is not None or (options.seconds or math.inf) < _SECONDS_WORTH_COMPILING
        return self._choice.device.startswith("cuda") and flops >= _FLOPS_WORTH_COMPILING and not is_brief

    def _main(self) -> None:
        trackers = ExitStack()
        try:
            trackers.enter_context(tracking(self.replica, self._options.track))
            pool, rounds = self._spawn(self._pool.run), self._spawn(self._run_rounds)
            self._spawn(self._prefetch)
            if not self._guest and is_on_hub(self.replica.run.store.address):
                self._spawn(self._admit_guests)
            self._watch_until_leaving()
            # The workers first: their work is then on disk, however long the store takes.
            left_at = time.monotonic()
            self._pool.stop(on_saved=self._say_that_work_is_safe)
            pool.join()
            while rounds.is_alive() and not self._errors and not self._gives_up(time.monotonic() - left_at):
                rounds.join(_TICK)
            self._is_done_with_rounds = True
            self._state.save()
            self._notices.report_rounds()
            self._workdir.tidy(run_is_over=self.replica.head.record.is_over)
        except Exception as error:
            self._errors.append(error)
        finally:
            if self._errors:
                self._notices.notify("failed", f"stopped: {self._errors[0]}")
            self._is_released = True
            self._workdir.release()
            trackers.close()
            self._ended.set()

    def _save(self, arrays: Arrays, note: str) -> None:
        if self._is_released:  # a store call that was given up on has returned, and another node may have the folder
            raise SwarmError("The node has ended.")
        save_tensors(self._workdir.checkpoint, arrays, note)

    def _say_that_work_is_safe(self) -> None:
        if self._is_asked_to_stop and any(worker.steps for worker in self._pool.workers):
            log.info("The work is saved on this machine. Sending it to the store.")

    def _spawn(self, job: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                job()
            except Exception as error:
                if not self._is_released:
                    self._errors.append(error)

        thread = threading.Thread(target=guarded, name=job.__name__, daemon=True)
        thread.start()
        return thread

    def _watch_until_leaving(self) -> None:
        forecast_for = 0  # nodes
        while not self._loop.is_leaving and not self._errors:
            time.sleep(_TICK)
            self._notices.report_rounds()
            nodes = len({self._state.sender_id, *self.replica.history.active})
            steps = min((each.steps for each in self._pool.workers), default=0)
            if nodes >= 2 * forecast_for and steps >= _STEPS_TO_KNOW_SPEED:
                forecast_for = nodes
                log.info("%s", self._forecast())
            if self._deadline is not None and time.monotonic() >= self._deadline:
                self._loop.leave()

    def _run_rounds(self) -> None:
        while not self._loop.has_left and not self._errors and not self._is_done_with_rounds:
            if not self._loop.is_leaving:
                self._scorers.score_own_text(self.replica.head)
            self._pause_rounds(self._outage.tick())

    def _pause_rounds(self, seconds: float) -> None:
        """Sleep, until a request to stop at the latest. It polls, since a signal handler cannot safely set an event."""
        until, before = time.monotonic() + seconds, (self._loop.is_leaving, self._is_asked_to_stop)
        while (left := until - time.monotonic()) > 0 and before == (self._loop.is_leaving, self._is_asked_to_stop):
            time.sleep(min(left, _TICK))

    def _gives_up(self, leaving_for: float) -> bool:
        """Whether a leaving node should wait no longer for the store."""
        is_late = self._deadline is not None and time.monotonic() >= self._deadline
        is_patient = not self._is_asked_to_stop and (self.replica.head.record.is_over or not is_late)
        if not self._outage.has_outlasted(leaving_for, is_patient=is_patient):
            return False
        message = (
            "The store does not answer. Nothing is lost, but this node's last work may not be sent yet, and the model "
            "files at the store's root may be out of date. `swarm join` completes both."
        )
        note_absence(self._workdir.folder)
        if is_patient:
            raise StoreUnavailable(message)
        log.warning("%s", message)
        return True

    def _prefetch(self) -> None:
        wait = 1.0
        while not self._ended.wait(wait) and not self._loop.is_leaving:
            try:
                keep_base(self.replica.run)  # a worker that restarts needs it
                if self._own_text:
                    self._own_text.keep_whole()
                if self._shards:
                    self._pool.sources = self._shards.keep_ahead(self.replica.head.record.settings, self._pool.places())
                wait = 1.0
            except StoreUnavailable as error:  # the workers read what they have meanwhile
                wait = max(30.0, error.retry_after)

    def _admit_guests(self) -> None:
        wait = 1.0
        while not self._ended.wait(wait) and not self._loop.is_leaving:
            run, history = self.replica.run, self.replica.history
            if history.newest.settings.merge.open:
                wait = 3 * self._loop.timing().poll * max(1, len(history.writers))
                try:
                    admit_those_who_ask(run, history.newest)
                except SwarmError as error:
                    log.warning("No guests can be admitted now. %s", error)
                    wait = max(wait, 60.0)

    def _describe(self, leaving: bool) -> Sender:
        up, down = self._link.rates()
        return Sender(
            node=self.name,
            node_id=self._state.sender_id,
            hardware=self.hardware,
            workers=len(self._pool.workers),
            tokens_per_second=round(self._state.tokens_per_second, 3 if self.replica.run.architecture.vision else 1),
            leaving=leaving,
            up=up,
            down=down,
            val_loss=self._scorers.own_loss,
            val_accuracy=accuracy_of(self._scorers.own_loss),
            account=self._account,
            guest=bool(self._guest) or None,
        )

    def _forecast(self) -> str:
        return forecast(self.replica.run, self.replica.history, self._describe(False))
