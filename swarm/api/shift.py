"""One stretch of `--when-idle` training: a node in a process of its own, since only an exit gives a GPU back whole.

Its orders are one JSON line on stdin, and it stops cleanly when stdin closes. It answers in JSON lines.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from swarm.api.opening import patiently, run_at
from swarm.api.reporting import running
from swarm.errors import SwarmError
from swarm.jobs import reports
from swarm.node.capacity import Resources
from swarm.node.node import Node, NodeOptions, Progress
from swarm.node.notify import Notifier
from swarm.stores import StoreUnavailable

log = logging.getLogger(__name__)

_START = "import sys; sys.path.append(sys.argv[1]); from swarm.api.shift import main; main()"


class Shift:
    def __init__(self, store: str, options: NodeOptions, environment: Mapping[str, str]) -> None:
        self.progress: Progress | None = None
        self.error: SwarmError | None = None
        self.has_notified = False  # of that error, as a node does once it has started
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[2])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if name != reports.VARIABLE} | dict(environment),
            process_group=0,
        )
        orders = {
            "store": store,
            "resources": asdict(options.resources),
            "name": options.name,
            "rounds": options.rounds,
            "notify": options.notifier and options.notifier.url,
            "workdir": options.workdir and str(options.workdir),
        }
        assert self._process.stdin
        self._input = self._process.stdin
        with suppress(BrokenPipeError):
            self._input.write(json.dumps(orders).encode() + b"\n")
            self._input.flush()
        self._listener = threading.Thread(target=self._listen, name="shift", daemon=True)
        self._listener.start()

    @property
    def has_ended(self) -> bool:
        return not self._listener.is_alive()

    def end(self, grace: float) -> None:
        with suppress(BrokenPipeError):
            self._input.close()
        self._listener.join(grace)
        self._process.kill()
        self._listener.join()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError):  # half a line, from a node that was killed
                    self._hear(json.loads(line))
        if (code := self._process.wait()) and not self.error:
            self.error = SwarmError(f"The node ended with code {code}, perhaps for lack of memory. Run it again.")

    def _hear(self, news: dict[str, Any]) -> None:
        if "progress" in news:
            self.progress = Progress(**news["progress"])
        elif "error" in news:
            self.error = (StoreUnavailable if news["is_outage"] else SwarmError)(news["error"])
            self.has_notified = news["has_started"]
        else:
            log.log(news["level"], "%s", news["line"])


class _Answers(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.dup(1)
        os.dup2(2, 1)  # whatever a library prints must stay out of the pipe

    def send(self, **news: object) -> None:
        assert self.lock
        with self.lock, suppress(BrokenPipeError):
            os.write(self._pipe, json.dumps(news).encode() + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.send(level=record.levelno, line=record.getMessage())


def main() -> None:
    orders, answers = json.loads(sys.stdin.readline()), _Answers()
    logging.getLogger("swarm").setLevel(logging.INFO)
    logging.getLogger("swarm").addHandler(answers)
    nodes: list[Node] = []

    def leave(*_: object) -> None:
        if not nodes:  # still starting, so there is nothing to hand in
            os._exit(0)
        nodes[0].stop()

    signal.signal(signal.SIGTERM, leave)
    threading.Thread(target=lambda: leave(os.read(0, 1)), daemon=True).start()
    try:
        options = NodeOptions(
            Resources(**orders["resources"]),
            name=orders["name"],
            rounds=orders["rounds"],
            notifier=orders["notify"] and Notifier(orders["notify"]),
            workdir=orders["workdir"] and Path(orders["workdir"]),
        )
        nodes.append(node := patiently(lambda: Node(run_at(orders["store"]), options)))
        with running(node):
            while not node.wait(0.5):
                answers.send(progress=asdict(node.progress()))
    except SwarmError as error:
        answers.send(error=str(error), is_outage=isinstance(error, StoreUnavailable), has_started=bool(nodes))
        sys.exit(2)
