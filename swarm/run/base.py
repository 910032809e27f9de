"""The frozen base of a LoRA run, as a local file that all of a machine's workers share."""

from pathlib import Path

import numpy as np

from swarm.model.layout import Vector
from swarm.run.run import Run


def frozen_base(run: Run) -> Path | None:
    """Raw fp32 in the order of `run.architecture.base_layout`. None if the run trains every weight."""
    if run.architecture.lora is None:
        return None
    raise NotImplementedError


def frozen_weights(run: Run) -> Vector | None:
    path = frozen_base(run)
    return np.memmap(path, np.float32, "r") if path else None
