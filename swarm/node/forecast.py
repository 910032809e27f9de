"""What a node tells its user to expect, once it knows its own speed."""

from swarm.run.records import Record
from swarm.run.run import Run
from swarm.run.snapshots import SNAPSHOT_EVERY
from swarm.units import format_bytes, format_count, format_duration

_SNAPSHOT_BYTES_PER_PARAMETER = 12  # weights, momentum and the root model
_QUICKEST_ROUND = 1.0  # seconds: polling and merging take about that, however small the model


def forecast(
    run: Run, record: Record, *, worker_speed: float, swarm_speed: float, nodes: int, shortest_round: float
) -> str:
    budget, merge = record.settings.tokens, record.settings.merge
    first_call = min(
        merge.every_steps * run.recipe.train.batch_tokens / worker_speed,
        budget / merge.min_rounds / swarm_speed,
        merge.max_minutes * 60,
    )
    round_seconds = max(_QUICKEST_ROUND, shortest_round, first_call)
    # As merger it reads all updates and writes the step; otherwise it reads the step.
    up = 1 + (1 + _SNAPSHOT_BYTES_PER_PARAMETER / SNAPSHOT_EVERY) / nodes
    down = 1 + (nodes - 1) / nodes
    per_hour = run.layout.size * 3600 / round_seconds  # an update is about a byte per parameter
    return (
        f"Expect to finish in about {format_duration(max(0, budget - record.tokens) / swarm_speed)} at "
        f"{format_count(swarm_speed)} tokens/s, with a round every {format_duration(round_seconds)}. "
        f"Traffic per hour: about {format_bytes(up * per_hour)} up and {format_bytes(down * per_hour)} down."
    )
