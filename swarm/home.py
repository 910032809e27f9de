"""Where swarmtrain keeps its own files on this machine."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent


def cache_folder() -> Path:
    """For what can be made again, such as the compiled core."""
    return home / "cache" if (home := _chosen_home()) else platformdirs.user_cache_path("swarmtrain")


def work_folder() -> Path:
    """For nodes' checkpoints, which a cache cleaner must not take."""
    return _data_folder() / "work"


def queue_folder() -> Path:
    return _data_folder() / "queue"


def _data_folder() -> Path:
    return _chosen_home() or platformdirs.user_data_path("swarmtrain")


def _chosen_home() -> Path | None:
    home = os.environ.get("SWARM_HOME")
    return Path(os.path.expanduser(home)).absolute() if home else None  # noqa: PTH111 (it takes any name)


def bundled_folder(name: str) -> Path:
    """`native` or `data`: inside the package in a wheel, beside it in a checkout."""
    in_wheel = _PACKAGE / "_bundled" / name
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parent / name
