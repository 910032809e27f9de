"""`swarm launch`: one command for each launcher, `list` and `stop`."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

import swarm
from swarm.cli import options
from swarm.cli.output import harmless, out, show_json, show_table

if TYPE_CHECKING:
    from swarm.launchers.roster import Launched

commands = typer.Typer()
launch = typer.Typer(help="Start, list and stop nodes on other machines.", no_args_is_help=True)
commands.add_typer(launch, name="launch", rich_help_panel="Train")

_UNBILLED = ("paused", "deleted", "stopped", "finished", "failed")

SharedStore = Annotated[str, typer.Argument(metavar="STORE", help="hf://owner/repo or s3://bucket/prefix.")]
Nodes = Annotated[int, typer.Option("-n", "--nodes", metavar="N", help="How many, counting those already running.")]
Cpus = Annotated[int | None, typer.Option(metavar="N", help="CPUs for each node. Default: --workers, or 1.")]
GpuCount = Annotated[int | None, typer.Option("--gpus", metavar="N", help="GPUs for each node. Default: none.")]
Device = Annotated[
    str | None, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or mps.", rich_help_panel="Node")
]
Engine = Annotated[
    str | None, typer.Option("--engine", metavar="E", help="auto, native or torch.", rich_help_panel="Node")
]
Name = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="Labels the nodes NAME, NAME-2...", rich_help_panel="Node")
]


@launch.command()
def ssh(
    store: options.Store,
    hosts: Annotated[
        list[str] | None, typer.Option("--host", metavar="HOST", help="As you would give it to ssh; repeats.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option("-n", "--nodes", metavar="N", help="How many in all. Default: one on each host.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="Python 3.11 or newer on the hosts. Default: python3.")
    ] = None,
    workers: options.Workers = None,
    device: Device = None,
    gpus: options.Gpus = None,
    engine: Engine = None,
    name: Name = None,
    duration: options.For = None,
    rounds: options.Rounds = None,
    when_idle: options.WhenIdle = False,
    notify: options.Notify = None,
    workdir: options.Workdir = None,
) -> None:
    """Train a run on machines that you can ssh to."""
    launched = swarm.launch(
        "ssh",
        store,
        nodes,
        hosts=hosts,
        python=python,
        workers=workers,
        device=device,
        gpus=gpus,
        engine=engine,
        name=name,
        duration=duration,
        rounds=rounds,
        when_idle=when_idle,
        notify=notify,
        workdir=workdir,
    )
    _show_started(launched, store)


@launch.command()
def slurm(
    store: options.Store,
    nodes: Nodes = 1,
    cpus: Cpus = None,
    gpus: GpuCount = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="For each node, such as 8G.")] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the cluster's.")] = None,
    time_limit: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="A job's limit, at which it is requeued. Default: 4h.")
    ] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Any sbatch option, such as account=lab; repeats.")
    ] = None,
    workers: options.Workers = None,
    device: Device = None,
    engine: Engine = None,
    name: Name = None,
    duration: options.For = None,
    rounds: options.Rounds = None,
    when_idle: options.WhenIdle = False,
    notify: options.Notify = None,
    workdir: options.Workdir = None,
) -> None:
    """Train a run in Slurm jobs, which come back after preemption and time limits. Run it on a login node."""
    launched = swarm.launch(
        "slurm",
        store,
        nodes,
        cpus=cpus,
        gpus=gpus,
        memory=memory,
        partition=partition,
        time_limit=time_limit,
        sbatch=sbatch,
        workers=workers,
        device=device,
        engine=engine,
        name=name,
        duration=duration,
        rounds=rounds,
        when_idle=when_idle,
        notify=notify,
        workdir=workdir,
    )
    _show_started(launched, store)


@launch.command()
def ray(
    store: options.Store,
    nodes: Nodes = 1,
    cpus: Cpus = None,
    gpus: GpuCount = None,
    workers: options.Workers = None,
    device: Device = None,
    engine: Engine = None,
    name: Name = None,
    duration: options.For = None,
    rounds: options.Rounds = None,
    when_idle: options.WhenIdle = False,
    notify: options.Notify = None,
    workdir: options.Workdir = None,
) -> None:
    """Train a run in restartable actors on the Ray cluster that this machine is in, or that RAY_ADDRESS names."""
    launched = swarm.launch(
        "ray",
        store,
        nodes,
        cpus=cpus,
        gpus=gpus,
        workers=workers,
        device=device,
        engine=engine,
        name=name,
        duration=duration,
        rounds=rounds,
        when_idle=when_idle,
        notify=notify,
        workdir=workdir,
    )
    _show_started(launched, store)


@launch.command("hf-job")
def hf_job(
    store: SharedStore,
    nodes: Nodes = 1,
    hardware: Annotated[str | None, typer.Option(metavar="H", help="Such as t4-small. Default: cpu-basic.")] = None,
    workers: options.Workers = None,
    device: Device = None,
    engine: Engine = None,
    name: Name = None,
    duration: options.For = None,
    rounds: options.Rounds = None,
    notify: options.Notify = None,
) -> None:
    """Train a run in Hugging Face Jobs. They are billed until the run ends or --for is over, by default in a day."""
    launched = swarm.launch(
        "hf-job",
        store,
        nodes,
        hardware=hardware,
        workers=workers,
        device=device,
        engine=engine,
        name=name,
        duration=duration,
        rounds=rounds,
        notify=notify,
    )
    _show_started(launched, store)


@launch.command()
def space(
    store: SharedStore,
    nodes: Nodes = 1,
    hardware: Annotated[
        str | None, typer.Option(metavar="H", help="Default: cpu-basic. A free account needs zero-a10g.")
    ] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="On each Space. Default: one for each CPU.")] = None,
    public: Annotated[
        bool | None, typer.Option("--public/--private", help="Who may see the dashboards. Default: private.")
    ] = None,
) -> None:
    """Train a run on Hugging Face Spaces. Run it again to update them, or to add more."""
    _show(swarm.launch("space", store, nodes, hardware=hardware, workers=workers, public=public))
    out.print(
        "Each Space joins the run once it is built. It stays up after the run ends, and paid hardware is billed "
        f"until you run `swarm launch stop {store}`."
    )


@launch.command("list")
def list_launched(store: options.Store, as_json: options.Json = False) -> None:
    """Show the nodes that were launched for a run: how each is, where its log is, and what it costs."""
    launched = swarm.list_launched(store)
    if as_json:
        show_json({"nodes": launched})
    else:
        _show(launched)


@launch.command()
def stop(
    store: options.Store,
    delete: Annotated[
        bool, typer.Option("--delete", help="Also delete Spaces, with their secrets, and list the others no more.")
    ] = False,
) -> None:
    """Stop the nodes that were launched for a run, once they have sent their work. The run and its others go on."""
    stopped = swarm.stop_launched(store, delete=delete)
    _show(stopped)
    if any(node.state == "asked to stop" for node in stopped):
        out.print("A node that cannot be reached from here reads the request in the store, within a minute.")


def _show_started(launched: Sequence["Launched"], store: str) -> None:
    _show(launched)
    store = shlex.quote(store)
    out.print(harmless(f"`swarm status {store}` follows the run, and `swarm launch stop {store}` stops these nodes."))


def _show(launched: Sequence["Launched"]) -> None:
    if not launched:
        out.print("Nothing is launched for this run. `swarm launch --help` lists the ways to start nodes.")
        return
    columns = {
        "Node": [node.name for node in launched],
        "Launcher": [node.kind for node in launched],
        "State": [node.state for node in launched],
        "Hardware": [node.hardware or "" for node in launched],
        "Per hour": [_price(node) for node in launched],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    show_table(list(columns), zip(*columns.values(), strict=True), numeric=["Per hour"])
    for node in launched:  # not in the table, which would fold them
        if node.url or node.log:
            out.print(harmless(f"{node.name}: {node.url}" if node.url else f"Log of {node.name}: {node.log}"))
    for note in dict.fromkeys(node.note for node in launched if node.note):
        out.print(harmless(f"{', '.join(node.name for node in launched if node.note == note)}: {note}"))
    billed = [node for node in launched if node.url and node.state not in _UNBILLED]
    if unpriced := sorted({node.hardware or "their hardware" for node in billed if node.dollars_per_hour is None}):
        out.print(harmless(f"The Hub gave no price for {', '.join(unpriced)}. See its pricing page."))
    elif total := sum(node.dollars_per_hour or 0 for node in billed):
        out.print(f"While they all run: ${total:,.2f} an hour, ${24 * total:,.2f} a day.")


def _price(node: "Launched") -> str:
    if not node.url:
        return ""
    if node.state in _UNBILLED:
        return "-"
    return "unknown" if node.dollars_per_hour is None else f"${node.dollars_per_hour:,.2f}"
