"""A run kept up to date in memory, for pages and servers that ask about it often."""

import itertools
import logging
import threading
from typing import Self

from swarm.api.opening import Address, open_replica
from swarm.api.status import Status, summarize
from swarm.errors import SwarmError
from swarm.node.node import Node
from swarm.node.policy import poll_seconds
from swarm.run.replica import Replaced, Replica

log = logging.getLogger(__name__)

_POLLS_BETWEEN_CHECKS = 5


class LiveRun:
    """Reading it never touches the store: a node, or one thread of its own, does the following."""

    def __init__(self, replica: Replica, node: Node | None = None) -> None:
        self.replica, self.node = replica, node
        self.run = replica.run
        self.trouble: str | None = None  # why its own thread cannot follow just now
        self.is_replaced = False  # the store holds another run now, or none
        self._status = summarize(self.run, replica.history)
        self._closed = threading.Event()

    @classmethod
    def watching(cls, store: Address) -> Self:
        live = cls(open_replica(store))
        live.start_following()
        return live

    def status(self) -> Status:
        history = self.replica.history
        if self._status.round != history.newest.round:
            self._status = summarize(self.run, history)
        return self._status

    def start_following(self) -> None:
        """For when no node does it: there is none, or it has ended."""
        threading.Thread(target=self._follow, name="follow", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        wait, polls = 0.0, itertools.count()
        while not self.is_replaced and not self._closed.wait(wait):
            history = self.replica.history
            wait = max(1.0, poll_seconds(self.run.store, history.newest.settings, len(history.active) + 1))
            try:
                if self.trouble or next(polls) % _POLLS_BETWEEN_CHECKS == 0:
                    self.replica.confirm()
                self.replica.sync()
                self.trouble = None
            except SwarmError as error:
                if self.trouble is None:
                    log.warning("%s", error)
                self.trouble, self.is_replaced = str(error), isinstance(error, Replaced)
                wait = max(4 * wait, getattr(error, "retry_after", 0.0))
