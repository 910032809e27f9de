"""Launching, listing and stopping a run's nodes with any launcher: planning a launch, and opening its sites.

A place that comes from the store is only compared, except that ssh connects to it.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from types import ModuleType

from swarm.errors import MultilineError, SwarmError
from swarm.launchers import bundle, environment, hf_job, ray_addresses, roster, slurm, ssh
from swarm.launchers.fleet import Fleet, Sites, closing_all
from swarm.launchers.hub_account import HubAccount, has_gpu
from swarm.launchers.options import LaunchOptions, join_options, slurm_request
from swarm.launchers.roster import Launched, NodeSlot
from swarm.launchers.site import LaunchPlan, Site
from swarm.launchers.space import launch_spaces, list_spaces, stop_spaces
from swarm.launchers.space_account import SpaceAccount
from swarm.node.options import LONGEST_NAME, node_options
from swarm.run.history import History
from swarm.run.opening import Address, open_history, retry
from swarm.run.run import Run
from swarm.stores import open_store
from swarm.stores.address import is_folder
from swarm.system.files import user_path
from swarm.system.platforms import require_posix
from swarm.units import format_duration

log = logging.getLogger(__name__)

KINDS = ("ssh", "slurm", "ray", "hf-job")
_ELSEWHERE = {
    "slurm": "It is on the Slurm cluster {}. Its login node knows how it is.",
    "ray": "It is on the Ray cluster {}. With RAY_ADDRESS set to that one, this command knows how it is.",
    "hf-job": "It is in the Hub account {}. With that account's token, this command knows how it is.",
}

_UNSTOPPED = ("unknown", "stopping")


class RunIsOver(SwarmError):
    """Nodes would have nothing to do."""


def list_nodes(run: Run) -> list[Launched]:
    nodes = [node for fleet in fleets(run) for node in fleet.survey()]
    try:
        return list_spaces(run.store) + nodes
    except SwarmError as error:
        if not nodes:
            raise
        log.warning("The run's Spaces are left out: %s", error)
        return nodes


def stop_nodes(run: Run, *, delete: bool) -> list[Launched]:
    nodes = [node for fleet in fleets(run) for node in fleet.stop(delete=delete)]
    failures = [f"{node.name} may still be running: {node.note}" for node in nodes if node.state in _UNSTOPPED]
    try:
        nodes = stop_spaces(run.store, delete=delete) + nodes
    except SwarmError as error:
        failures.append(str(error))
    if failures:
        raise MultilineError("\n".join(failures))
    return nodes


def launch_on_spaces(store: Address, count: int, options: LaunchOptions) -> list[Launched]:
    join_options("space", options)
    address = open_store(store).address
    environment.check_is_shared(address, "a Space")
    account = SpaceAccount()
    _check_account(account, options)
    run, history = open_history(store)
    if (state := history.newest.state) != "running":
        log.warning("The run is %s, so the Spaces will show it and train nothing until it goes on.", state)
    resources = node_options(**options.node).resources
    return launch_spaces(run, account, count, hardware=options.hardware, resources=resources, public=options.public)


def launch_fleet(kind: str, store: Address, count: int | None, options: LaunchOptions) -> list[Launched]:
    _check_system(kind)
    hosts = ssh.parse_hosts(options.hosts) if kind == "ssh" else []
    count = count or len(hosts) or 1
    if 0 < len(hosts) < count and options.node["workers"] is None and options.node["threads"] is None:
        log.warning("Nodes that share a host will each take all of its CPUs. --threads or --workers divides them.")
    run, plan = plan_launch(kind, store, options)
    with closing_all(open_for_launch(kind, hosts[:count], run.id, options)) as sites:
        places = hosts or list(sites)
        slots = [NodeSlot(kind, places[index % len(places)], index // len(places) + 1) for index in range(count)]
        names = {slot: _name(slot, index, options.node["name"]) for index, slot in enumerate(slots)}
        return Fleet(run, kind, roster.slots(run.store, kind, run.id), sites).launch(plan, names)


def _check_system(kind: str) -> None:
    if kind != "hf-job":  # which takes only calls to the Hub
        require_posix(f"`swarm launch {kind}`")


def run_with_work(store: Address) -> tuple[Run, History]:
    run, history = open_history(store)
    newest = history.newest
    if newest.is_over:
        remedy = "Raise its budget with `swarm set`" if newest.state == "finished" else "Open it with `swarm resume`"
        raise RunIsOver(f"The run has {newest.state}, so nodes would have nothing to do. {remedy} first.")
    return run, history


def plan_launch(kind: str, store: Address, options: LaunchOptions) -> tuple[Run, LaunchPlan]:
    if kind == "hf-job":
        environment.check_is_shared(open_store(store).address, "a Job")
        if options.node["duration"] is None:
            log.info("Each Job stops after %s, unless --for says otherwise.", format_duration(hf_job.DEFAULT_SECONDS))
            options = replace(options, node={**options.node, "duration": hf_job.DEFAULT_SECONDS})
    join = join_options(kind, options)
    if "--device=cpu" in join.flags and (options.gpu_count or has_gpu(options.hardware)):
        log.warning("Each node is given a GPU, which --device cpu leaves idle.")
    run, history = run_with_work(store)
    if history.newest.state == "paused":
        log.warning("The run is paused, so the nodes will train nothing until `swarm resume`.")
    address = run.store.address
    # A Slurm job inherits this environment and home folder, and with them a login that can renew itself.
    keys = {} if kind == "slurm" else environment.store_keys(address) | environment.hub_endpoint(address)
    needed = bundle.requirements(bundle.extras_for(run, wants_torch=join.wants_torch or has_gpu(options.hardware)))
    return run, LaunchPlan(
        store=str(user_path(address).absolute()) if is_folder(address) else address,
        run_id=run.id,
        archive=bundle.source_archive(),
        requirements=[str(each) for each in needed if each.name != "gradio"],  # these nodes serve no dashboard
        options=join.flags,
        seconds=join.seconds,
        rounds=options.node["rounds"],
        merges_so_far=history.merges,
        secrets=keys | ({"SWARM_NOTIFY": join.notify} if join.notify else {}),
        placement=asdict(replace(options, hosts=None, node={**options.node, "notify": None, "duration": None})),
    )


def open_for_launch(kind: str, hosts: Sequence[str], run_id: str, options: LaunchOptions) -> Sites:
    _check_system(kind)
    archive = bundle.source_archive()
    if kind == "ssh":
        return ssh.connect_all(hosts, run_id, archive, options.python)
    if kind == "hf-job":
        account = hf_job.JobAccount(run_id, archive, options.hardware, options.image)
        _check_account(account, options)
        return {account.place: account}
    if kind == "slurm":
        cluster = slurm.SlurmCluster(run_id, archive, slurm_request(options))
    else:
        needs = {"cpus": options.cpu_count, "gpus": options.gpu_count}
        cluster = ray_launcher().RayCluster(run_id, archive, **needs, image=options.image, address=options.address)
        if options.address:
            ray_addresses.remember(cluster.place, options.address)
    return {cluster.place: cluster}


def _name(slot: NodeSlot, index: int, given: str | None) -> str:
    if given:
        stem, number = given.strip(), index + 1
    else:
        stem, number = {"ssh": slot.place, "slurm": slot.place}.get(slot.kind, slot.kind), slot.number
    is_bare = number == 1 and (given or slot.kind == "ssh")
    return stem[:LONGEST_NAME] if is_bare else f"{stem[: LONGEST_NAME - 4]}-{number}"


def _check_account(account: HubAccount, options: LaunchOptions) -> None:
    account.check_may_write()
    if options.hardware is not None:
        account.check_hardware(options.hardware)


def fleets(run: Run, only: Collection[NodeSlot] | None = None) -> Iterator[Fleet]:
    """Yield the run's nodes, or `only` these, in groups whose sites stay open until the next."""
    for kind in KINDS:
        found = retry(partial(roster.slots, run.store, kind, run.id))
        entries = {slot: entry for slot, entry in found.items() if only is None or slot in only}
        places = sorted({slot.place for slot in entries})
        # A process can be in one Ray cluster at a time.
        for group in [[place] for place in places] if kind == "ray" else filter(None, [places]):
            with closing_all(open_sites(kind, group, run.id)) as sites:
                yield Fleet(run, kind, {slot: entries[slot] for slot in entries if slot.place in group}, sites)


def ray_launcher() -> ModuleType:
    try:
        from swarm.launchers import ray_cluster
    except ModuleNotFoundError:
        raise SwarmError(
            "Ray is not installed. Install your cluster's version of it: `pip install ray==...`."
        ) from None
    return ray_cluster


def open_sites(kind: str, places: Collection[str], run_id: str) -> dict[str, Site | SwarmError]:
    try:
        _check_system(kind)
    except SwarmError as error:
        return dict.fromkeys(places, error)
    if kind == "ssh":
        return ssh.connect_all(places, run_id, bundle.source_archive())
    opener: Callable[[str], Site] = {
        "slurm": slurm.SlurmCluster,
        "ray": lambda run_id: ray_launcher().RayCluster(run_id, address=ray_addresses.recall(min(places))),
        "hf-job": hf_job.JobAccount,
    }[kind]
    sites: dict[str, Site | SwarmError] = {place: SwarmError(_ELSEWHERE[kind].format(place)) for place in places}
    try:
        site = opener(run_id)
    except SwarmError as error:
        return {place: SwarmError(f"{elsewhere} Here: {error}") for place, elsewhere in sites.items()}
    return sites | {site.place: site}
