"""Which NVIDIA GPUs someone else is computing on, as NVML tells it. GPUs have NVML's numbers, as in nvidia-smi."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import pynvml

from swarm.units import checked_seconds

_COOL_DOWN = "60s"
_NO_DRIVER = (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded)


def cool_down_seconds() -> float:
    """For how long a GPU or the CPUs must have been left alone before our work returns."""
    return checked_seconds("SWARM_COOL_DOWN", os.environ.get("SWARM_COOL_DOWN") or _COOL_DOWN)


@dataclass(frozen=True)
class Gpus:
    visible: tuple[int, ...] | None  # in the order of CUDA_VISIBLE_DEVICES; None while NVML cannot say
    busy: dict[int, str]  # with the reason
    trouble: str | None = None  # why NVML could not start


class GpuWatch:
    def __init__(self, cool_down: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._cool_down, self._clock = cool_down, clock
        self._visible: tuple[int, ...] | None = None
        self._busy_at: dict[int, float] = {}
        self._our_pids: set[int] = set()

    def look(self, is_ours: Callable[[int], bool]) -> Gpus:
        try:
            if self._visible is None:
                pynvml.nvmlInit()
                self._visible = _visible_gpus()
        except pynvml.NVMLError as error:
            return Gpus(() if isinstance(error, _NO_DRIVER) else None, {}, f"NVML: {error}")
        now, busy, ours = self._clock(), {}, set()
        for gpu in self._visible:
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(gpu)
                pids = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
            except pynvml.NVMLError as error:
                busy[gpu] = f"GPU {gpu} counts as busy (NVML: {error})"
            else:
                # One of ours that has just ended may still be listed.
                ours |= {pid for pid in pids if is_ours(pid) or (pid in self._our_pids and not psutil.pid_exists(pid))}
                if strangers := pids - ours:
                    busy[gpu] = f"process {min(strangers)} is using GPU {gpu}"
            if gpu in busy:
                self._busy_at[gpu] = now
            elif now - self._busy_at.get(gpu, -math.inf) < self._cool_down:
                busy[gpu] = f"GPU {gpu} was in use a moment ago"
        self._our_pids = ours
        return Gpus(self._visible, busy)


def _visible_gpus() -> tuple[int, ...]:
    """CUDA_VISIBLE_DEVICES holds numbers, or the starts of UUIDs. CUDA stops at the first that it does not know."""
    numbers = range(pynvml.nvmlDeviceGetCount())
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(numbers)
    visible = []
    for name in map(str.strip, listed.split(",")):
        if name.startswith("GPU-"):
            uuids = {gpu: pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(gpu)) for gpu in numbers}
            matches = [gpu for gpu, uuid in uuids.items() if uuid.startswith(name)]
        else:
            matches = [gpu for gpu in numbers if str(gpu) == name]
        if len(matches) != 1:
            break
        visible += matches
    return tuple(dict.fromkeys(visible))
