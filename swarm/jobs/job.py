"""What is asked of the queue, and what it says of a job."""

from dataclasses import dataclass, field
from typing import Any, Literal

State = Literal["queued", "running", "done", "failed", "cancelled"]
Stop = Literal["preempt", "cancel"]
Report = dict[str, Any]  # what a job says of itself: see `reports`

ACTIVE = ("queued", "running")
GRACE_SECONDS = 180.0
MARK_VARIABLE = "SWARM_JOB_MARK"


@dataclass(frozen=True)
class Terms:
    """On what terms a command runs."""

    priority: int = 0
    cpus: int = 1
    gpus: int = 0
    memory: int = 0  # bytes
    grace: float = GRACE_SECONDS
    timeout: float | None = None  # for each attempt
    retries: int = 0
    is_elastic: bool = False  # it also takes the CPUs that are spare when it starts


@dataclass(frozen=True)
class Request:
    name: str
    command: list[str]
    folder: str
    terms: Terms = Terms()
    after: list[int] = field(default_factory=list)
    commit: str | None = None
    environment: dict[str, str | None] = field(default_factory=dict)  # None: a secret, which the scheduler supplies


@dataclass
class Job:
    id: int
    name: str
    state: State
    priority: int
    exit_code: int | None  # of the last attempt; 128 + N after signal N
    attempts: int
    note: str | None  # why it waits, or why it ended as it did
    cpus: int
    gpus: int
    memory: int
    added_at: float  # Unix time
    started_at: float | None
    ended_at: float | None
    address: str | None  # of a service that is up
    command: list[str]
    folder: str
    commit: str | None
    after: list[int]
    report: Report


@dataclass(frozen=True)
class Attempt:
    """A running job, as its keeper sees it."""

    request: Request
    number: int
    cpus: int
    gpus: list[int]
    trace: "Trace"


@dataclass(frozen=True)
class Trace:
    """How an attempt's processes are told from all others."""

    mark: str  # random, and in their environment
    session: int | None = None  # the first keeper's pid, recorded before the command starts
    pid: int | None = None
    created_at: float | None = None


@dataclass(frozen=True)
class Outcome:
    kind: Literal["done", "failed", "interrupted"]
    exit_code: int | None = None
    note: str | None = None
