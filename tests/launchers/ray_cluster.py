"""Running `ray_head` for the length of a block."""

import os
import re
import sys
from contextlib import contextmanager

from tests.commands import wait_for
from tests.launchers import ray_head
from tests.launchers.daemons import addresses_listened_on, daemon, short_folder


@contextmanager
def ray_cluster(monkeypatch):
    """Yields its folder and its address. It has two CPUs, and no token."""
    for name, value in ray_head.SETTINGS.items():
        monkeypatch.setenv(name, value)
    without_token = {name: value for name, value in os.environ.items() if name != "HF_TOKEN"}
    with short_folder() as folder:
        log = folder / "head.txt"
        command = [sys.executable, "-P", ray_head.__file__, folder]
        with daemon(command, log, env=without_token | {"HOME": str(folder)}, cwd=folder) as head:
            wait_for(lambda: head.poll() is not None or "\naddress " in log.read_text())
            assert head.poll() is None, log.read_text()
            yield folder, re.search(r"\naddress (127.0.0.1:\d+)", log.read_text())[1]
            assert addresses_listened_on(head) == {"127.0.0.1"}
