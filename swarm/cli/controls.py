"""`swarm merge`, `pause`, `resume`, `stop`, `set` and `rollback`."""

from typing import TYPE_CHECKING, Annotated

import typer

import swarm
from swarm.cli import options
from swarm.cli.output import out
from swarm.units import format_count

if TYPE_CHECKING:
    from swarm.api.status import Status

commands = typer.Typer()


@commands.command(rich_help_panel="Steer")
def merge(store: options.Store) -> None:
    """Make a round now, from whatever the nodes have."""
    result = swarm.merge(store)
    if not result.merged:
        out.print(f"Nothing to merge: no node has sent new work. The run is still at round {result.round}.")
        return
    out.print(f"Round {result.round}: held-out loss went from {result.val_loss_before:.3f} to {result.val_loss:.3f}.")
    for update in result.updates:
        out.print(
            f"  {update.node}: {update.steps:,} steps" + ("" if update.accepted else f", refused: {update.reason}")
        )


@commands.command(rich_help_panel="Steer")
def pause(store: options.Store) -> None:
    """Have every node hand in its work and wait."""
    _report(swarm.pause(store))


@commands.command(rich_help_panel="Steer")
def resume(store: options.Store) -> None:
    """Let a paused or stopped run go on."""
    _report(swarm.resume(store))


@commands.command(rich_help_panel="Steer")
def stop(store: options.Store) -> None:
    """End the run: every node hands in its work and exits."""
    _report(swarm.stop(store))


@commands.command("set", rich_help_panel="Steer")
def configure(
    store: options.Store,
    settings: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE", help="train.tokens, train.epochs, train.lr or any merge key.")
    ],
) -> None:
    """Change the budget, the learning rate or merge settings for every node."""
    _report(swarm.configure(store, options.parse_settings(settings)))


@commands.command(rich_help_panel="Steer")
def rollback(
    store: options.Store,
    to: Annotated[int, typer.Option(metavar="ROUND", help="A round whose snapshot is kept.")],
) -> None:
    """Go back to an earlier round's weights."""
    _report(swarm.rollback(store, to))


def _report(run: "Status") -> None:
    note = f" {run.rounds[-1].note}." if run.rounds[-1].note else ""
    progress = f"{format_count(run.tokens)} of {format_count(run.budget)} tokens"
    out.print(f"Round {run.round}: the run is {run.state}, at {progress}.{note}")
