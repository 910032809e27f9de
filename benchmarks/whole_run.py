"""What the whole command adds to the core: compiling, starting, and merging beside the workers.

python -m benchmarks.whole_run [PRESET] [SECONDS]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import swarm
from benchmarks.learning.command import timed_lines
from swarm.engines.core import load_core

WORKERS = 2
TURNS = 3


def seconds_to_first_step(store: str) -> float:
    """From the command's start until every worker has logged that it starts."""
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "swarm", "join", store, f"--workers={WORKERS}", f"--workdir={workdir}"]
        began = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as node:
            while sum("Started at batch" in log.read_text() for log in Path(workdir).glob("*/*/*/log.txt")) < WORKERS:
                if node.poll() is not None:
                    raise subprocess.CalledProcessError(node.returncode, command)
                time.sleep(0.02)
            seconds = time.monotonic() - began
            node.terminate()
        return seconds


def steady_rate(store: str, seconds: str) -> float:
    """Tokens per second from the first round to the last."""
    lines = timed_lines("join", store, "--workers", str(WORKERS), "--for", seconds)
    ends = [(when, int(found[1])) for when, line in lines if (found := re.search(r"Round (\d+):", line))]
    (first_end, first), (last_end, last) = ends[0], ends[-1]
    rounds = swarm.status(store).rounds
    return (rounds[last].tokens - rounds[first].tokens) / (last_end - first_end)


def main(preset: str = "tiny", seconds: str = "40") -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SWARM_HOME"], store, began = folder, f"{folder}/run", time.monotonic()
        load_core()
        print(f"A cold compile takes {time.monotonic() - began:.1f} s.")
        swarm.init(store, model=preset, tokens="5M")
        for _ in range(TURNS):
            bench = swarm.bench(model=preset, workers=WORKERS)
            rate, started = steady_rate(store, seconds), seconds_to_first_step(store)
            alone = bench.tokens_per_second
            print(
                f"bench: {alone:,.0f} tokens/s, and {bench.total_tokens_per_second / alone:.2f} times that on "
                f"{WORKERS} workers. join: first step after {started:.1f} s, then {rate:,.0f} tokens/s, "
                f"{rate / (WORKERS * alone):.0%} of {WORKERS} times one.",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
