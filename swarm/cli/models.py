"""`swarm generate`, `eval`, `export` and `serve`."""

import sys
from contextlib import redirect_stdout
from itertools import chain
from typing import Annotated

import typer

import swarm
from swarm.cli import options
from swarm.cli.output import out, show_json, show_table, strip_controls
from swarm.cli.signals import interrupt_on_signals

commands = typer.Typer()

Source = Annotated[str, typer.Argument(metavar="STORE", help="A run's store, a model's folder, or a Hub id.")]
Round = Annotated[str | None, typer.Option("--round", metavar="N|best", help="A kept round. Default: the newest.")]


@commands.command(rich_help_panel="Use the model")
def generate(
    store: Source,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The text to continue or answer, in quotes.", show_default=False)
    ] = "",
    max_tokens: Annotated[int, typer.Option(metavar="N", help="How many tokens to write, at most.")] = 100,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[
        float, typer.Option(metavar="P", help="Draw from the likeliest tokens that add up to this.")
    ] = 0.95,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The same seed gives the same text.")] = None,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--no-chat", help="Answer the prompt. Default: if the run has chats.", show_default=False),
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="An image to classify, or to ask about; repeats.")
    ] = None,
    threads: options.Threads = None,
    precision: options.Precision = "auto",
) -> None:
    """Print the prompt and what the newest weights write after it, or their answer to it."""
    from swarm.engines.choice import checked_compute
    from swarm.inference.generation import stream_text
    from swarm.inference.sampling import Sampling

    sampling, compute = Sampling(max_tokens, temperature, top_p, seed), checked_compute(threads, precision)
    is_answer, pieces = stream_text(store, prompt, sampling, chat, compute, image or ())
    first = next(pieces, "")  # a mistake shows before anything is printed
    for piece in chain(["" if is_answer else prompt, first], pieces, ["\n"]):
        print(strip_controls(piece) if sys.stdout.isatty() else piece, end="", flush=True)


@commands.command("eval", rich_help_panel="Use the model")
def evaluate(
    store: Source,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Text or chats to score; repeats. Default: the held-out shard."),
    ] = None,
    settings: options.SetData = None,
    round: Round = None,
    tasks: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Tasks of lm-evaluation-harness, or their YAML files.")
    ] = None,
    threads: options.Threads = None,
    precision: options.Precision = "auto",
    as_json: options.Json = False,
) -> None:
    """Score the newest weights on held-out or other text, and on tasks."""
    keys = options.parse_settings(settings)
    with redirect_stdout(sys.stderr):  # tasks print as they like
        result = swarm.evaluate(
            store, data, settings=keys, round=round, tasks=tasks, threads=threads, precision=precision
        )
    if as_json:
        show_json(result)
        return
    if result.accuracy is not None:
        scored = f"accuracy {result.accuracy:.2%}, loss {result.loss:.4f}"
        out.print(f"Round {result.round}: {scored}, over {result.tokens:,} images")
    elif result.loss is not None:
        bits = "" if result.bits_per_byte is None else f"{result.bits_per_byte:.4f} bits per byte, "
        out.print(f"Round {result.round}: loss {result.loss:.4f} nats per token, {bits}over {result.tokens:,} tokens")
    if scores := [
        (task, name, f"{value:.4f}") for task, metrics in result.tasks.items() for name, value in metrics.items()
    ]:
        show_table(["Task", "Metric", "Value"], scores, numeric=["Value"])


@commands.command(rich_help_panel="Use the model")
def export(
    store: Source,
    folder: Annotated[
        str,
        typer.Argument(
            metavar="DIR", help="A new or empty folder, hf://owner/repo, s3://bucket/prefix, or an earlier export."
        ),
    ],
    round: Round = None,
    format: Annotated[
        str,
        typer.Option(
            "--format",
            metavar="hf|gguf|peft",
            help="A Transformers folder, DIR/model.gguf for llama.cpp, or a LoRA run's adapters unmerged.",
        ),
    ] = "hf",
    quantize: Annotated[str | None, typer.Option(metavar="q8_0|q4_0", help="Make a GGUF file smaller.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone read the repo on the Hub.")] = False,
) -> None:
    """Write the model in a form that Transformers, llama.cpp or PEFT loads."""
    written = swarm.export(store, folder, round=round, format=format, quantize=quantize, public=public)
    out.print(f"Wrote {written}.")


@commands.command(rich_help_panel="Use the model")
def serve(
    stores: Annotated[
        list[str], typer.Argument(metavar="STORE", help="Each store, model folder or Hub id becomes one model.")
    ],
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = options.LOOPBACK,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=65535, help="Default: the first free from 8000.")
    ] = None,
    threads: options.Threads = None,
    precision: options.Precision = "auto",
    cors: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let web pages from here, or from '*', call it; repeats.")
    ] = None,
    replicas: Annotated[
        str | None, typer.Option(metavar="N|MIN-MAX", help="Serve copies on Ray Serve. A range follows the load.")
    ] = None,
) -> None:
    """Answer OpenAI API calls from the newest weights. Set SWARM_API_KEY to ask callers for a key."""
    interrupt_on_signals()
    swarm.serve(*stores, host=host, port=port, threads=threads, precision=precision, cors=cors, replicas=replicas)
