"""A connection to Ray for the length of a block: to the cluster that there is, or to a private one on this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, parameter, ray_constants, services, utils
from ray.serve._private import replica

from swarm.errors import SwarmError
from swarm.launchers.ray_cluster import NAMESPACE, connect

log = logging.getLogger(__name__)

# The first keeps Ray on loopback. It is meant for systems that cannot form clusters, and works on all.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_OBJECT_STORE_BYTES = 2**28  # only large requests pass through it
_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port", "runtime_env_agent_port")


@contextmanager
def ray_session(cpus: int) -> Iterator[bool]:
    """Yield whether the cluster was started for the block, in which case it has that many CPUs."""
    if ray.is_initialized():
        yield False
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if is_private := not _join_a_cluster():
            _start_privately(cpus)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray sets one of its own
        yield is_private
    finally:
        ray.shutdown()


def keep_replica_on_loopback() -> None:
    """Call in a replica before it is ready. Serve opens a port there on all interfaces, which runs what it is sent."""
    add_port = getattr(replica, "add_port_to_grpc_server", None)
    if add_port and ray.util.get_node_ip_address() == "127.0.0.1":  # type: ignore[no-untyped-call]
        mock.patch.object(replica, "add_port_to_grpc_server", lambda server, _: add_port(server, "127.0.0.1:0")).start()


def _join_a_cluster() -> bool:
    """Join the cluster of RAY_ADDRESS, or else the one that `ray start` has noted on this machine if it is still up."""
    if (address := os.environ.get("RAY_ADDRESS")) == "local":
        return False
    if address:
        connect()
    elif noted := utils.read_ray_address():
        with suppress(SwarmError):
            connect(noted)
    return bool(ray.is_initialized())


def _start_privately(cpus: int) -> None:
    # Even when it is turned off, the dashboard's process asks clouds' metadata servers where it is, and reports home.
    with (
        mock.patch.dict(os.environ, _PRIVATE),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
        agents_ports_chosen(),
    ):
        try:
            started: Any = ray.init(
                "local",
                namespace=NAMESPACE,
                num_cpus=cpus,
                num_gpus=0,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except Exception as error:
            raise SwarmError(f"Ray cannot start here: {str(error).strip()[:300]}") from error
    log.info("The replicas' logs are in %s.", Path(started["session_dir"], "logs", "serve"))


@contextmanager
def agents_ports_chosen() -> Iterator[None]:
    """Left to choose their ports, Ray's agents must do so within 15 s, which a busy machine does not allow."""
    with ExitStack() as held:
        ports = {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _AGENT_PORTS
        }
    settings, start, untold = parameter.RayParams, services.start_ray_process, "dashboard_agent_listen_port"

    def start_process(command: list[str], process_type: str, *rest: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:  # Ray tells it the other ports
            command = [*command, f"--undefok={untold}", f"--{untold}={ports[untold]}"]
        return start(command, process_type, *rest, **options)

    with (
        mock.patch.object(parameter, "RayParams", lambda **given: settings(**given | ports)),
        mock.patch.object(services, "start_ray_process", start_process),
    ):
        yield
