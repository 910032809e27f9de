"""Jobs. Nothing is run here: tests read `hub.jobs`, and may give one a `process` whose output is in `log`."""

import json
import secrets
import time
from dataclasses import dataclass, field

from tests.hub.messages import Refusal, Reply, page_of, route
from tests.hub.repo_routes import date_of

JOBS = r"/api/jobs/(?P<owner>(?!hardware$)[\w.-]+)"
JOB = JOBS + r"/(?P<job_id>[0-9a-f]{24})"


@dataclass
class Job:
    owner: str
    spec: dict
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created_at: float = field(default_factory=time.time)
    process: object = None
    log: object = None
    is_cancelled: bool = False

    @property
    def stage(self):
        if self.is_cancelled or self.process is None:
            return "CANCELED" if self.is_cancelled else "SCHEDULING"
        return {None: "RUNNING", 0: "COMPLETED"}.get(self.process.poll(), "ERROR")

    def describe(self):
        shown = {name: value for name, value in self.spec.items() if name != "secrets"}
        owner = {"id": "0" * 24, "name": self.owner, "type": "user"}
        return shown | {
            "id": self.id,
            "createdAt": date_of(self.created_at),
            "owner": owner,
            "status": {"stage": self.stage},
        }


def jobs_of(hub, request, owner):
    hub.require_login(request.account)
    if owner != request.account.user:
        raise Refusal(403, f"You cannot manage the Jobs of {owner}")
    return {job.id: job for job in hub.jobs.values() if job.owner == owner}


def find(hub, request, owner, job_id):
    if job := jobs_of(hub, request, owner).get(job_id):
        return job
    raise Refusal(404, "Job not found")


@route("job-run", "POST", JOBS)
def run(hub, request, owner):
    hub.require_write(request.account, f"{owner}/")
    job = Job(owner, request.json)
    for volume in job.spec.get("volumes", ()):
        hub.open_repo(request.account, volume["type"], volume["source"], "read")
    hub.jobs[job.id] = job
    if hub.run_job:
        hub.run_job(job)
    return job.describe()


@route("job-list", "GET", JOBS)
def list_jobs(hub, request, owner):
    key, _, value = request.query.get("label", "").partition("=")
    jobs = jobs_of(hub, request, owner).values()
    return page_of(
        hub, request, [job for job in jobs if not key or job.spec.get("labels", {}).get(key) == value], Job.describe
    )


@route("job-inspect", "GET", JOB)
def inspect(hub, request, owner, job_id):
    return find(hub, request, owner, job_id).describe()


@route("job-logs", "GET", JOB + "/logs")
def logs(hub, request, owner, job_id):
    job = find(hub, request, owner, job_id)
    lines = job.log.read_text().split("\n")[:-1] if job.log else []
    events = (
        {"data": line, "timestamp": date_of(job.created_at)} for line in lines[-int(request.query.get("tail", 0)) :]
    )
    return Reply(
        "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode(),
        headers={"Content-Type": "text/event-stream"},
    )


@route("job-cancel", "POST", JOB + "/cancel")
def cancel(hub, request, owner, job_id):
    """With no warning, since the Hub promises none."""
    job = find(hub, request, owner, job_id)
    hub.require_write(request.account, f"{owner}/")
    job.is_cancelled = True
    if job.process:
        job.process.kill()
    return {}
