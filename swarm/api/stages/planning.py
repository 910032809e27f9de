"""From the stages as written to requests for the queue, each of which carries its task."""

import sys
from pathlib import Path

from swarm.api.stages.kinds import Planner
from swarm.api.stages.task import VARIABLE, Task
from swarm.api.stages.upstream import Upstream
from swarm.errors import SwarmError
from swarm.jobs import environment
from swarm.jobs.job import Request
from swarm.jobs.pipeline import Stage
from swarm.jobs.pipeline_file import PipelineFile

# `python -m swarm` for a copy that need not be installed. A queued job keeps it through an upgrade, so it names nothing
# private.
_START = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module('swarm', run_name='__main__')"


def plan_stages(file: PipelineFile) -> tuple[list[Stage], dict[str, Task]]:
    planned: dict[str, Task] = {}
    stages = []
    stored, commit = environment.environment_to_store(), environment.git_commit(str(file.path.parent))
    for written in file.stages.values():
        upstream = Upstream(file, written, planned)
        try:
            planner = Planner(file, written, upstream)
            planned[written.name] = task = planner.task()
            terms = planner.terms()
            environment.refuse_secrets([task.encode()])
        except SwarmError as error:
            raise SwarmError(f"Stage {written.name}: {error}") from None
        request = Request(
            name=f"{file.path.stem}/{written.name}".encode(errors="replace").decode(),
            command=[sys.executable, "-P", "-c", _START, str(Path(__file__).parents[3]), "pipeline", "stage"],
            folder=str(file.path.parent),
            terms=terms,
            commit=commit,
            environment=stored | upstream.variables() | {"SWARM_OUTPUT": task.output, VARIABLE: task.encode()},
        )
        stages.append(
            Stage(task.name, written.needs, request, task.definition, Path(task.output), task.reads, task.writes)
        )
    return stages, planned
