"""One worker as its node sees it: a process to start, talk to, watch and end."""

import math
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from swarm.files import PARTIAL_SUFFIX, explained_write, write_whole
from swarm.node import messages
from swarm.node.messages import Job, Message, Stepped

HANG_SECONDS = 30.0
_SLOWEST_FLOPS, _SLOWEST_GPU_FLOPS = 5e8, 5e10  # a bound on the first step's time, before any has been measured
_TORCH_START_SECONDS, _COMPILE_SECONDS = 240.0, 900.0  # torch may be loading from a slow network disk
_SLOWEST_PARAMETERS_SAVED = 3e6  # a second, at 16 bytes each
_SPEED_MEMORY_SECONDS = 10.0
_LARGEST_LOG = 2**20
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    pid: int | None
    state: str  # starting, training, waiting or stopped
    steps: int  # since the node started
    training_seconds: float  # spent in those steps
    loss: float | None
    tokens_per_second: float
    cpu_percent: float
    memory_bytes: int
    restarts: int
    log: str
    device: str = "cpu"


class WorkerProcess:
    def __init__(
        self, index: int, node_folder: Path, step_tokens: int, step_flops: int, device: str, threads: int
    ) -> None:
        self.index, self.name = index, f"worker-{index}"
        self.device, self._threads = device, threads
        self.folder = node_folder / self.name
        self.process: psutil.Popen | None = None
        self.is_ready = False
        self.pace: messages.Pace | None = None  # as last told
        self.position = 0
        self.steps = self.restarts = 0
        self.failures = 0  # deaths since its last step
        self.start_after = self.heard_at = self._training_seconds = 0.0
        self._recent: deque[Stepped] = deque(maxlen=20)
        self._lately = (0.0, 0.0)  # steps and their seconds, the older ones fading
        self._step_tokens, self._step_flops = step_tokens, step_flops
        self._start_seconds = self._saving_seconds = 0.0

    def start(self, job: Job, deliver: Callable[["WorkerProcess", Message | None], None]) -> None:
        """Each of its messages goes to `deliver`, and then None when it has ended."""
        write_whole(self.folder / messages.JOB_FILE, messages.encode(job))
        for partial in self.folder.glob(f".*{PARTIAL_SUFFIX}"):
            partial.unlink(missing_ok=True)
        self._start_seconds = _TORCH_START_SECONDS * (job.engine == "torch") + _COMPILE_SECONDS * job.compiled
        # On a CPU, ten steps outlast any checkpoint.
        self._saving_seconds = 0 if self.device == "cpu" else job.architecture.layout.size / _SLOWEST_PARAMETERS_SAVED
        log = self.folder / "log.txt"
        # -P keeps the user's own files from shadowing modules; this copy of swarm need not be installed.
        search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
        with (
            explained_write(log),
            log.open("ab" if log.exists() and log.stat().st_size < _LARGEST_LOG else "wb") as errors,
        ):
            self.process = psutil.Popen(
                [sys.executable, "-P", "-m", "swarm.node.worker", str(self.folder)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | dict.fromkeys(_THREAD_LIMITS, str(self._threads)) | {"PYTHONPATH": search_path},
                process_group=0,  # Ctrl-C goes to the node alone, which then stops its workers in order
            )
        os.set_blocking(self.process.stdin.fileno(), False)  # a hung worker must not hang its node
        self.heard_at = time.monotonic()
        threading.Thread(target=self._relay, args=[self.process.stdout, deliver], daemon=True).start()

    def tell(self, message: Message) -> None:
        if self.process:
            try:
                os.write(self.process.stdin.fileno(), messages.encode(message))
            except (BlockingIOError, BrokenPipeError):
                self.kill()

    def note(self, step: Stepped) -> None:
        self._recent.append(step)
        self.position, self.failures = step.position, 0
        self.steps += step.steps
        self._training_seconds += step.seconds
        fading = math.exp(-step.seconds / _SPEED_MEMORY_SECONDS)
        self._lately = (self._lately[0] * fading + step.steps, self._lately[1] * fading + step.seconds)

    def kill(self) -> None:
        if self.process:
            with suppress(psutil.NoSuchProcess):
                self.process.kill()

    def reap(self) -> int | None:
        """End the process if it has not ended, and return its exit code."""
        if not self.process:
            return None
        self.kill()
        code = self.process.wait()
        self.process.stdin.close()
        self.process, self.is_ready, self.pace = None, False, None
        return code

    @property
    def is_training(self) -> bool:
        return self.pace is not None and self.pace.learning_rate is not None

    @property
    def patience(self) -> float:
        """Seconds of silence after which a worker that owes a message counts as hung."""
        if self.is_ready and self._recent:
            return max(HANG_SECONDS, 10 * max(step.seconds for step in self._recent), self._saving_seconds)
        slowest = _SLOWEST_FLOPS if self.device == "cpu" else _SLOWEST_GPU_FLOPS
        starting = 0 if self.is_ready else self._start_seconds + self._saving_seconds
        return 2 * HANG_SECONDS + self._step_flops / slowest + starting

    @property
    def is_straggling(self) -> bool:
        return time.monotonic() - self.heard_at > self.patience / 4

    @property
    def tokens_per_second(self) -> float:
        steps, seconds = self._lately
        return steps * self._step_tokens / seconds if seconds else 0.0

    @property
    def loss(self) -> float | None:
        losses = [step.loss for step in list(self._recent)[-10:] if math.isfinite(step.loss)]
        return sum(losses) / len(losses) if losses else None

    def log_tail(self, lines: int) -> str:
        with suppress(OSError):
            return "\n".join((self.folder / "log.txt").read_text(errors="replace").splitlines()[-lines:])
        return ""

    def status(self) -> WorkerStatus:
        process, cpu, memory = self.process, 0.0, 0
        if process:
            with suppress(psutil.Error):
                cpu, memory = process.cpu_percent(), process.memory_info().rss
        working = "training" if self.is_training else "waiting"
        return WorkerStatus(
            name=self.name,
            pid=process.pid if process else None,
            state=working if self.is_ready else "starting" if process else "stopped",
            steps=self.steps,
            training_seconds=self._training_seconds,
            loss=self.loss,
            tokens_per_second=self.tokens_per_second if self.is_training else 0.0,
            cpu_percent=cpu,
            memory_bytes=memory,
            restarts=self.restarts,
            log=self.log_tail(20),
            device=self.device,
        )

    def _relay(self, output: IO[bytes], deliver: Callable[["WorkerProcess", Message | None], None]) -> None:
        try:
            with output:
                for line in output:
                    deliver(self, messages.decode(line))
        finally:
            deliver(self, None)
