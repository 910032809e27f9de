"""What the real servers of these tests share: short paths, and ending all that they started."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

_SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"


def program(name, package):
    return shutil.which(name, path=_SEARCH_PATH) or pytest.fail(f"{name} is missing. Install Debian's {package}.")


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def short_folder():
    """The path of a Unix socket has room for about 100 bytes."""
    with tempfile.TemporaryDirectory(prefix="swarm-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def daemon(command, log, **options):
    with log.open("wb") as output:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def addresses_listened_on(process):
    family = [process, *process.children(recursive=True)]
    found = set()
    for member in family:
        with suppress(psutil.Error):
            found |= {each.laddr.ip for each in member.net_connections() if each.status == psutil.CONN_LISTEN}
    return {address.removeprefix("::ffff:") for address in found}
