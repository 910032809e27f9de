"""The far end of an ssh connection: it answers one line for each line that it reads, until there are no more."""

import json
import os
import signal
import sys
from typing import Any

from swarm.launchers.remote.keeper import Keeper
from swarm.launchers.remote.order import MARK, Order, Report
from swarm.launchers.remote.slot import Slot, write_text


def serve(archive: bytes) -> None:
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            answer: dict[str, object] = {"reports": _carry_out(request, archive)}
        except OSError as error:
            answer = {"error": str(error)}
        print(f"\n{MARK}{json.dumps(answer)}", flush=True)


def _carry_out(request: dict[str, Any], archive: bytes) -> list[str]:
    if request["do"] == "start":
        _start(Keeper(Order.from_json(request["order"]), archive, request["secrets"]))
        return []
    slots = [Slot(request["run_id"], entry) for entry in request["entries"]]
    if request["do"] == "stop":
        for slot in slots:
            slot.ask_to_stop()
    return [slot.look().to_json() for slot in slots]


def _start(keeper: Keeper) -> None:
    slot = keeper.slot
    lock = slot.take()
    if lock is None:  # another launch was first
        return
    with lock:
        write_text(slot.folder.parent / "python", sys.executable)
        slot.stop_file.unlink(missing_ok=True)
        slot.write(Report("starting", log=str(slot.log)))
        if os.fork():
            return
        try:
            os.setsid()
            # sshd keeps the session open while anything holds its pipes.
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for output in (1, 2):
                os.dup2(os.open(slot.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666), output)
            keeper.stop_on_signals(signal.SIGTERM, signal.SIGINT)
            keeper.run(lock)
        finally:
            os._exit(0)
