"""`swarm train`, `init` and `join`."""

import shlex
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import typer

import swarm
from swarm.cli import options
from swarm.cli.output import err, out, show_lines
from swarm.cli.progress import show_until_ended
from swarm.cli.signals import stop_on_signals
from swarm.errors import SwarmError
from swarm.units import format_count

if TYPE_CHECKING:
    from swarm.node.reporting import Trainer

commands = typer.Typer()

_HEAD_START_SECONDS = 2.0


@commands.command(rich_help_panel="Train")
@options.with_node_options()
def train(
    store: options.Store,
    recipe: options.RecipeFile = None,
    data: options.Data = None,
    model: options.Model = None,
    tokens: options.Tokens = None,
    epochs: options.Epochs = None,
    settings: options.Set = None,
    track: options.Track = None,
    no_ui: options.NoUi = False,
    host: options.Host = options.LOOPBACK,
    port: options.Port = None,
    **node: Any,
) -> None:
    """Create the run if the store is empty, then train it. Run it again to resume."""
    from swarm.recipe import gather_keys

    pairs = options.parse_settings(settings)
    keys = gather_keys(file=recipe, data=data, model=model, tokens=tokens, epochs=epochs, settings=pairs)
    _run_node(store, node | {"track": track}, keys, None if no_ui else (host, port))


@commands.command(rich_help_panel="Train")
def init(
    store: options.Store,
    recipe: options.RecipeFile = None,
    data: options.Data = None,
    model: options.Model = None,
    tokens: options.Tokens = None,
    epochs: options.Epochs = None,
    settings: options.Set = None,
) -> None:
    """Create a run without training it."""
    from swarm.run.opening import retry, run_at

    pairs = options.parse_settings(settings)
    status = swarm.init(store, recipe=recipe, data=data, model=model, tokens=tokens, epochs=epochs, settings=pairs)
    join_it = f"swarm join {shlex.quote(status.store)}"
    if retry(lambda: run_at(store)).recipe.data.local:
        join_it += " --data PATH"
    out.print(f"The run is at round {status.round}. To train it, run `{join_it}` on each machine.")


@commands.command(rich_help_panel="Train")
@options.with_node_options()
def join(
    store: options.Store,
    data: options.OwnData = None,
    settings: options.SetData = None,
    outbox: options.Outbox = None,
    track: options.Track = None,
    no_ui: options.NoUi = False,
    host: options.Host = options.LOOPBACK,
    port: options.Port = None,
    **node: Any,
) -> None:
    """Add this machine to a run."""
    from swarm.recipe import gather_keys

    own_text = gather_keys(data=data, settings=options.parse_settings(settings))
    _run_node(store, node | {"outbox": outbox, "track": track}, None, None if no_ui else (host, port), own_text)


def _run_node(
    store: str,
    given: Mapping[str, Any],
    keys: Mapping[str, object] | None,
    dashboard: tuple[str, int | None] | None,
    own_text: Mapping[str, object] | None = None,
) -> None:
    from swarm.node.idle import IdleNode
    from swarm.node.lifecycle import open_trainer
    from swarm.node.live import LiveRun
    from swarm.node.options import node_options_in
    from swarm.node.reporting import running
    from swarm.web.address import check_address

    chosen = node_options_in(given).with_own_text(own_text or {})
    if dashboard:
        check_address(*dashboard)
    node = open_trainer(store, chosen, keys, given["when_idle"])
    has_work = not node.replica.head.record.is_over
    stop_on_signals(node.stop)
    with running(node), ExitStack() as stack:
        if dashboard and has_work:
            _let_the_workers_start(node)
            from swarm.web.dashboard import serve_dashboard

            live = node.live if isinstance(node, IdleNode) else LiveRun(node.replica, node)
            try:
                url = stack.enter_context(serve_dashboard(live, *dashboard))
                err.print(f"Dashboard: {url}", style="bold")
            except SwarmError as error:
                err.print(f"{error} Training goes on without it.", style="yellow")
        show_until_ended(node)
    _say_goodbye(node)


def _let_the_workers_start(node: "Trainer") -> None:
    """Wait a little for training to begin, since importing Gradio takes seconds of a CPU that the workers need."""
    until = time.monotonic() + _HEAD_START_SECONDS
    while time.monotonic() < until and not node.progress().tokens_per_second and not node.wait(0.1):
        pass


def _show_before_and_after(node: "Trainer") -> bool:
    from swarm.inference.before_and_after import before_and_after

    examples = before_and_after(node.replica) if node.replica.head.record.is_over else []
    if examples:
        out.print("\nHeld-out prompts, before and after fine-tuning:", style="bold")
    for each in examples:
        for label, text in (("\nPrompt", each.prompt), ("Before", each.before), ("After", each.after)):
            show_lines(f"{label}: " + text.strip().replace("\n", "\n    "))
    return bool(examples)


def _say_goodbye(node: "Trainer") -> None:
    from swarm.corpus.documents import Message
    from swarm.inference.generation import Generator
    from swarm.inference.sampling import Sampling
    from swarm.node.notices import held_out_scores
    from swarm.run.history import advice_on_budget

    run, head, history = node.replica.run, node.replica.head, node.replica.history
    record = head.record
    headline, next_step = {
        "finished": ("Finished", advice_on_budget(history)),
        "stopped": ("The run was stopped", "`swarm resume` opens it again."),
    }.get(record.state, ("Stopped", "The same command resumes."))
    out.print(
        f"{headline} at round {record.round}: {format_count(record.tokens)} of {format_count(record.settings.tokens)} "
        f"{run.unit}, {held_out_scores(record)}. The model is in {run.store.address}. {next_step}"
    )
    if record.state != "finished" and history.better_round():
        out.print(advice_on_budget(history))
    if record.steps and run.architecture.vision:
        out.print(f"Try it with `swarm generate {shlex.quote(run.store.address)} --image PATH`.")
    elif record.steps and not node.progress().outage:  # the tokenizer would have to be fetched
        if _show_before_and_after(node):
            return
        generator, sampling = Generator(run), Sampling(max_tokens=80, temperature=0.7)
        prompt = generator.sample_prompt
        if generator.is_chat:
            sample = "\n" + "".join(generator.chat(head.weights, [Message("user", prompt)], sampling)).lstrip()
        else:
            sample = "".join(generator.stream(head.weights, prompt, sampling))
        out.print("\nA sample:", style="bold")
        show_lines(prompt + sample)
