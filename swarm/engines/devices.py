"""Finding this machine's GPUs without importing torch, which takes seconds and hundreds of megabytes."""

import functools
import importlib.util
import os
import platform
import runpy
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    device: str  # as torch names it: "cuda:0" is the first that CUDA_VISIBLE_DEVICES leaves, or "mps"
    name: str
    free_bytes: int | None = None  # None where it shares the machine's memory, or does not say


def cuda_gpus() -> list[Gpu]:
    """The NVIDIA GPUs that this process may use."""
    if on_zero_gpu():
        return []
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    if "CUDA_VISIBLE_DEVICES" not in os.environ:  # or CUDA would number them fastest first, unlike NVML and nvidia-smi
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    gpus: list[Gpu] = []
    with suppress(pynvml.NVMLError, ValueError):  # CUDA too stops at the first entry that names no GPU
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(pynvml.nvmlDeviceGetCount()))))
        for entry in visible.split(","):
            gpus.append(_describe(f"cuda:{len(gpus)}", _handle(entry.strip())))
    pynvml.nvmlShutdown()
    return gpus


def apple_gpus() -> list[Gpu]:
    return [Gpu("mps", "Apple GPU")] if (sys.platform, platform.machine()) == ("darwin", "arm64") else []


def on_zero_gpu() -> bool:
    """Such a Space has its GPU only inside a call that `spaces.GPU` wraps."""
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def has_torch() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers"))


@functools.cache
def torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


def _handle(entry: str) -> Any:
    if entry.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(entry)
    if entry.startswith("GPU-"):  # the start of a UUID will do
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        [handle] = (handle for handle in handles if pynvml.nvmlDeviceGetUUID(handle).startswith(entry))
        return handle
    if not entry.isdecimal():
        raise ValueError(entry)
    return pynvml.nvmlDeviceGetHandleByIndex(int(entry))


def _describe(device: str, handle: Any) -> Gpu:
    free = None
    with suppress(pynvml.NVMLError):
        free = int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
    return Gpu(device, pynvml.nvmlDeviceGetName(handle), free)
