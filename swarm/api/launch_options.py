"""Checking what a launch asks for, before anything is created."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TypeVar

from swarm.api.opening import Address
from swarm.api.training import node_options
from swarm.errors import SwarmError
from swarm.launchers import slurm
from swarm.units import parse_bytes, parse_duration

MOST_NODES = 100
_LEAST_MEMORY = 100 * 10**6

_OF_A_NODE = ("workers", "device", "engine", "name", "duration", "rounds", "notify")
_OF_A_MACHINE = (*_OF_A_NODE, "gpus", "when_idle", "workdir")
_TAKEN_BY = {
    "space": ("hardware", "public", "workers"),
    "hf-job": (*_OF_A_NODE, "hardware"),
    "ssh": (*_OF_A_MACHINE, "hosts", "python"),
    "slurm": (*_OF_A_MACHINE, "cpus", "memory", "partition", "time_limit", "sbatch"),
    "ray": (*_OF_A_MACHINE, "cpus"),
}
_SCHEDULERS = ("slurm", "ray")

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class LaunchOptions:
    """None for what was not given."""

    hardware: str | None
    public: bool | None
    hosts: str | Sequence[str] | None
    python: str | None
    cpus: int | None
    gpus: int | str | Sequence[int] | None
    memory: int | str | None
    partition: str | None
    time_limit: float | str | None
    sbatch: Sequence[str] | None
    workers: int | None
    device: str | None
    engine: str | None
    name: str | None
    duration: float | str | None
    rounds: int | None
    when_idle: bool | None
    notify: str | None
    workdir: Address | None

    def check(self, kind: str, nodes: int | None) -> None:
        if kind not in _TAKEN_BY:
            raise SwarmError(f"There is no launcher named {kind!r}. Use one of: {', '.join(_TAKEN_BY)}.")
        if nodes is not None and not (isinstance(nodes, int) and 1 <= nodes <= MOST_NODES):
            raise SwarmError(f"-n is {nodes!r}, but should be a whole number from 1 to {MOST_NODES}.")
        for name, value in asdict(self).items():
            if value is not None and name not in _TAKEN_BY[kind]:
                raise SwarmError(f"The {kind} launcher has no `{name}`. It takes: {', '.join(_TAKEN_BY[kind])}.")
        for flag, count, least in (("--cpus", self.cpus, 1), ("--gpus", self.gpus, 0)) if kind in _SCHEDULERS else ():
            if count is not None and not (isinstance(count, int) and count >= least):
                raise SwarmError(f"{flag} is {count!r}, but should be how many each node gets, {least} or more.")
        for flag, path in (("--python", self.python), ("--workdir", self.workdir)):
            if path is not None and not os.fspath(path).isprintable():
                raise SwarmError(f"{flag} is {path!r}, but should be a path on the nodes' machines.")

    @property
    def cpu_count(self) -> int:
        return self.cpus or self.workers or max(1, self.gpu_count)

    @property
    def gpu_count(self) -> int:
        return self.gpus if isinstance(self.gpus, int) else 0


@dataclass(frozen=True)
class Join:
    flags: list[str]
    seconds: float | None
    wants_torch: bool


def join_options(kind: str, options: LaunchOptions) -> Join:
    """As `swarm join` will read them on the other machine."""
    workers, device, gpus = options.workers, options.device, options.gpus
    if kind in _SCHEDULERS:  # neither need keep a node away from the CPUs and GPUs that it was not given
        device, gpus = device or ("cuda" if options.gpu_count else "cpu"), None
        workers = workers or (None if options.gpu_count else options.cpu_count)
    checked = node_options(
        workers=options.workers,
        device=device or "auto",
        gpus=[gpus] if isinstance(gpus, int) else gpus,
        engine=options.engine or "auto",
        name=options.name,
        duration=options.duration,
        rounds=options.rounds,
        notify=options.notify or os.environ.get("SWARM_NOTIFY"),
    )
    resources = checked.resources
    if kind in _SCHEDULERS and resources.device == "cuda" and not options.gpu_count:
        raise SwarmError("--device cuda needs --gpus N, the number of GPUs that each node is given.")
    values = {
        "workers": workers,
        "device": device and resources.device,
        "gpus": resources.gpus and ",".join(map(str, resources.gpus)),
        "engine": options.engine and resources.engine,
        "workdir": options.workdir and os.fspath(options.workdir),
    }
    flags = [f"--{flag}={value}" for flag, value in values.items() if value]
    wants_torch = resources.engine == "torch" or resources.device in ("cuda", "mps") or resources.gpus is not None
    return Join([*flags, "--when-idle"] if options.when_idle else flags, checked.seconds, wants_torch)


def slurm_request(options: LaunchOptions) -> slurm.Request:
    seconds = _parsed("--time", options.time_limit, parse_duration)
    if seconds is not None and seconds < slurm.SHORTEST_TIME_LIMIT:
        raise SwarmError(f"--time is {options.time_limit!r}, but should be 5m or more. Give its unit, as in 4h.")
    memory = _parsed("--memory", options.memory, parse_bytes)
    if memory is not None and memory < _LEAST_MEMORY:
        raise SwarmError(f"--memory is {options.memory!r}, which no node fits in. Give its unit, as in 8G.")
    others = [options.sbatch] if isinstance(options.sbatch, str) else list(options.sbatch or ())
    others += [f"partition={options.partition}"] if options.partition else []
    time_limit = seconds or slurm.DEFAULT_TIME_LIMIT
    request = slurm.Request(options.cpu_count, options.gpu_count, memory, time_limit, slurm.parse_sbatch(others))
    if request.names_its_gpus and not request.gpus:
        raise SwarmError("--sbatch asks for GPUs, which the node would leave idle. Also give their number with --gpus.")
    return request


def _parsed(flag: str, value: Number | str | None, parse: Callable[[str], Number]) -> Number | None:
    try:
        return parse(value) if isinstance(value, str) else value
    except ValueError as error:
        raise SwarmError(f"{flag} is {value!r}, but {error}.") from None
