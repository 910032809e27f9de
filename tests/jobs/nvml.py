"""Two GPUs that exist only for NVML, in processes that are started with this environment."""

import os
import subprocess
from pathlib import Path


def build_library(folder):
    source = Path(__file__).with_suffix(".c")
    subprocess.run(
        [os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    return folder


class FakeGpus:
    def __init__(self, library, folder):
        self.folder = folder
        self.env = {"FAKE_NVML": str(folder), "LD_LIBRARY_PATH": str(library), "DYLD_LIBRARY_PATH": str(library)}
        self.env["CUDA_VISIBLE_DEVICES"] = "0,1"
        for gpu in range(2):
            self.show(gpu)

    def show(self, gpu, *pids):
        (self.folder / "next").write_text(" ".join(map(str, pids)))
        (self.folder / "next").replace(self.folder / str(gpu))
