"""`swarm serve`."""

from typing import Annotated

import typer

import swarm
from swarm.cli import options
from swarm.cli.signals import interrupt_on_signals

commands = typer.Typer()


@commands.command(rich_help_panel="Use the model")
def serve(
    stores: Annotated[list[str], typer.Argument(metavar="STORE", help="Each store becomes one model.")],
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = options.LOOPBACK,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=65535, help="Default: the first free from 8000.")
    ] = None,
) -> None:
    """Answer OpenAI API calls from the newest weights. Set SWARM_API_KEY to ask callers for a key."""
    interrupt_on_signals()
    swarm.serve(*stores, host=host, port=port)
