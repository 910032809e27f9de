"""Opening the sites that a roster names. A place from the store is only compared, except that ssh connects to it."""

from collections.abc import Callable, Collection
from types import ModuleType

from swarm.errors import SwarmError
from swarm.launchers import slurm, ssh
from swarm.launchers.bundle import source_archive
from swarm.launchers.hf_job import JobAccount
from swarm.launchers.site import Site

KINDS = ("ssh", "slurm", "ray", "hf-job")
_ELSEWHERE = {
    "slurm": "It is on the Slurm cluster {}. Its login node knows how it is.",
    "ray": "It is on the Ray cluster {}. With RAY_ADDRESS set to that one, this command knows how it is.",
    "hf-job": "It is in the Hub account {}. With that account's token, this command knows how it is.",
}


def ray_launcher() -> ModuleType:
    try:
        from swarm.launchers import ray_cluster
    except ModuleNotFoundError:
        raise SwarmError(
            "Ray is not installed. Install your cluster's version of it: `pip install ray==...`."
        ) from None
    return ray_cluster


def open_sites(kind: str, places: Collection[str], run_id: str) -> dict[str, Site | SwarmError]:
    if kind == "ssh":
        return ssh.connect_all(places, run_id, source_archive())
    opener: Callable[[str], Site] = {
        "slurm": slurm.Cluster,
        "ray": lambda run_id: ray_launcher().Cluster(run_id),
        "hf-job": JobAccount,
    }[kind]
    sites: dict[str, Site | SwarmError] = {place: SwarmError(_ELSEWHERE[kind].format(place)) for place in places}
    try:
        site = opener(run_id)
    except SwarmError as error:
        return {place: SwarmError(f"{elsewhere} Here: {error}") for place, elsewhere in sites.items()}
    return sites | {site.place: site}
