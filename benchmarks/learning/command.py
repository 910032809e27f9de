"""`swarm train` as users run it, with its dashboard, in real time. The clock runs from the command's start to its exit."""

import os
import re
import subprocess
import sys
import time

from benchmarks.learning.trial import Curve, Trial
from swarm.run.replica import Replica


def swarm_train(trial: Trial, workers: int) -> Curve:
    command = [sys.executable, "-m", "swarm", "train", trial.run.store.address, "--workers", str(workers)]
    command += ["--workdir", str(trial.folder / "work")]
    started, round_ends = time.monotonic(), {0: 0.0}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | {"PYTHONUNBUFFERED": "1"}
    ) as node:
        for line in node.stdout:
            if found := re.search(r"Round (\d+):", line):
                round_ends[int(found[1])] = time.monotonic() - started
    if node.returncode:
        raise subprocess.CalledProcessError(node.returncode, command)
    replica = Replica(trial.run)
    round_ends[replica.head.record.round] = time.monotonic() - started
    return trial.curve_of(replica, round_ends)
