"""A file of stages that the queue runs in order: what `swarm pipeline` does."""

import logging
import os
from dataclasses import dataclass
from typing import Literal

from swarm import home
from swarm.api.stages.planning import plan_stages
from swarm.errors import SwarmError
from swarm.files import user_path
from swarm.jobs import pipeline, records
from swarm.jobs.database import open_database
from swarm.jobs.following import UNSETTLED, run_until_settled, see_off
from swarm.jobs.job import Job, Report, State
from swarm.jobs.locks import is_held
from swarm.jobs.pipeline_file import read_pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageStatus:
    name: str
    kind: str
    needs: list[str]
    state: State | Literal["pending", "skipped", "outdated"]  # never run; after a failure; changed since it was done
    output: str
    job: int | None
    exit_code: int | None
    note: str | None
    address: str | None  # of a service that is up
    report: Report


@dataclass(frozen=True)
class PipelineStatus:
    finished: bool  # every stage is done, or is a service that is up
    folder: str
    stages: list[StageStatus]


class Pipeline:
    """The pipeline in a TOML file, which is read anew at each call."""

    def __init__(self, file: str | os.PathLike[str]) -> None:
        path = user_path(file)
        self._file = path.parent.resolve() / path.name
        self._queue = home.queue_folder()

    def run(self) -> PipelineStatus:
        """Run the stages that are unfinished or have changed, with or without a scheduler, and wait for them.

        Services stay up when it returns. An interrupt cancels what is unfinished, and the call returns.
        """
        file = read_pipeline(self._file)
        stages, tasks = plan_stages(file)
        with open_database(self._queue) as db:
            if not os.environ.get("SWARM_NOTIFY") and not is_held(db.scheduler_lock):
                for name, task in tasks.items():
                    if task.kind == "notify" and "url" not in file.stages[name].keys:
                        raise SwarmError(f"Stage {name} has nowhere to send to. Give it a `url`, or set SWARM_NOTIFY.")
            jobs = set(pipeline.submit(db, self._file, stages).values())
            if jobs & records.ids_where(db, UNSETTLED):
                log.info("Each stage is a job. `swarm queue logs -f JOB` shows what it prints.")
            try:
                with records.lending_own_cpus(db):
                    run_until_settled(db, jobs)
            except KeyboardInterrupt:
                log.info("Stopping. The same command goes on from here.")
                unfinished = jobs & records.ids_where(db, UNSETTLED)
                records.cancel(db, unfinished)
                see_off(db, unfinished)
        return self.status()

    def status(self) -> PipelineStatus:
        file = read_pipeline(self._file)
        stages, tasks = plan_stages(file)
        with open_database(self._queue) as db:
            standings = pipeline.standings(db, self._file, stages)
        listed = [_describe(stage, tasks[stage.name].kind, standings[stage.name]) for stage in stages]
        finished = all(
            now.is_good and now.job and (now.job.state == "done" or now.job.address) for now in standings.values()
        )
        return PipelineStatus(finished, str(file.folder), listed)

    def cancel(self) -> list[Job]:
        """Stop its jobs, services too, and return them. What is done stays done."""
        with open_database(self._queue) as db:
            if not pipeline.is_known(db, self._file) and not self._file.exists():
                raise SwarmError(f"There is no pipeline {self._file}. Check the path.")
            return pipeline.cancel(db, self._file)


def _describe(stage: pipeline.Stage, kind: str, standing: pipeline.Standing) -> StageStatus:
    job, output = standing.job, str(stage.output)
    if job is None:
        return StageStatus(stage.name, kind, stage.needs, "pending", output, None, None, None, None, {})
    is_outdated = job.state == "done" and not standing.is_good
    return StageStatus(
        name=stage.name,
        kind=kind,
        needs=stage.needs,
        state="skipped" if standing.is_skipped else "outdated" if is_outdated else job.state,
        output=output,
        job=job.id,
        exit_code=job.exit_code,
        note=job.note,
        address=job.address,
        report=job.report,
    )
