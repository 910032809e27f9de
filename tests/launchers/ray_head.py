"""A one-machine Ray cluster that reaches nothing but loopback. It prints its address, and runs until it is killed.

Not `ray start`, whose dashboard process asks cloud metadata servers where it is, and reports home once, even with
the dashboard and usage statistics turned off.
"""

import sys
import threading

# For the cluster and for whatever connects to it. Without the first, Ray finds its address by a route to 8.8.8.8.
SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_AUTH_MODE": "disabled",
    "RAY_health_check_failure_threshold": "100",
}


def main(folder):
    from ray._private import node, parameter, ray_constants

    from swarm.web.serve.ray_session import agents_ports_chosen

    assert not ray_constants.ENABLE_RAY_CLUSTER and node.Node.start_api_server
    node.Node.start_api_server = lambda *_, **__: None
    with agents_ports_chosen():
        settings = parameter.RayParams(
            num_cpus=2,
            num_gpus=0,
            object_store_memory=80 * 2**20,
            temp_dir=folder,
            no_monitor=True,
            include_log_monitor=False,
        )
        head = node.Node(settings, head=True, spawn_reaper=False)
    print("\naddress", head.gcs_address, flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
