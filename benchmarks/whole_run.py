"""What the whole command adds to the core: compiling, starting, and merging beside the workers.

python -m benchmarks.whole_run [PRESET] [SECONDS]
"""

import os
import re
import sys
import tempfile
import time

import swarm
from benchmarks.learning.command import timed_lines
from swarm.engines.core import load_core

WORKERS = 2
TURNS = 2


def one_turn(store: str, seconds: str) -> tuple[float, float]:
    """Seconds until every worker has taken three steps, and tokens per second from the first round to the last."""
    lines = list(timed_lines("join", store, "--workers", str(WORKERS), "--for", seconds))
    started = next(when for when, line in lines if "Expect to finish" in line)
    ends = [(when, int(found[1])) for when, line in lines if (found := re.search(r"Round (\d+):", line))]
    (first_end, first), (last_end, last) = ends[0], ends[-1]
    rounds = swarm.status(store).rounds
    return started, (rounds[last].tokens - rounds[first].tokens) / (last_end - first_end)


def main(preset: str = "tiny", seconds: str = "40") -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SWARM_HOME"], store, began = folder, f"{folder}/run", time.monotonic()
        load_core()
        print(f"A cold compile takes {time.monotonic() - began:.1f} s.")
        swarm.init(store, model=preset, tokens="5M")
        for _ in range(TURNS):
            bench = swarm.bench(model=preset, workers=WORKERS)
            started, rate = one_turn(store, seconds)
            alone = bench.tokens_per_second
            print(
                f"bench: {alone:,.0f} tokens/s, and {bench.total_tokens_per_second / alone:.2f} times that on "
                f"{WORKERS} workers. join: three steps after {started:.1f} s, then {rate:,.0f} tokens/s, "
                f"{rate / (WORKERS * alone):.0%} of {WORKERS} times one.",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
