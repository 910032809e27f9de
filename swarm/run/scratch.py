"""Room for large files on their way into a store or the cache."""

import shutil
import tempfile
import time
from contextlib import suppress

from swarm import home
from swarm.files import explained_write

UNUSED_SECONDS = 7 * 86400  # after which local files that can be had again are removed
_ABANDONED_SECONDS = 2 * 86400


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Not the system's: that is often small, or in memory."""
    parent = home.cache_folder() / "preparing"
    with explained_write(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for folder in parent.iterdir():
            with suppress(OSError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:  # left by a kill
                    shutil.rmtree(folder)
        return tempfile.TemporaryDirectory(dir=parent)
