"""Finding out that a server cannot listen, before anything else is begun. Imports nothing heavy."""

import errno
import socket

from swarm.errors import SwarmError


def check_address(host: str, port: int | None) -> None:
    if port is not None and not 0 <= port <= 65535:
        raise SwarmError(f"--port is {port}, but should be from 0 to 65535.")
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        socket.create_server((host, port or 0), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SwarmError(f"Port {port} is in use. Choose another with --port, or leave --port out.") from None
        raise SwarmError(f"Cannot listen on {host}: {error.strerror}. Check --host and --port.") from None
    except UnicodeError:
        raise SwarmError(f"{host!r} is not a host's name or address. Check --host.") from None
