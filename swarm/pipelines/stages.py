"""What a stage does, inside its job. Each kind imports what it needs late, so that a plain command starts quickly."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from pathlib import Path

from swarm.errors import SwarmError
from swarm.jobs.reports import tell_queue
from swarm.pipelines.file import read_pipeline
from swarm.pipelines.outputs import OutputOrigin, begin_output, digest, files_at, hash_inputs, read_origin
from swarm.pipelines.sites import train_elsewhere
from swarm.pipelines.task import VARIABLE, Task
from swarm.system.files import write_whole

log = logging.getLogger(__name__)

Serving = Callable[[list[str], str, int | None, int | str | None], AbstractContextManager[str]]

_RESULT_FILE = "eval.json"
_ADDRESS_FILE = "address.txt"


def do_stage(serving: Serving) -> None:
    """Carry out the task that is in the environment. `serving` comes from the layer above this one."""
    if VARIABLE not in os.environ:
        raise SwarmError("Only a pipeline's jobs call this. Use `swarm pipeline run FILE`.")
    task = Task.decode(os.environ.pop(VARIABLE))
    try:
        _begin(task, int(os.environ["SWARM_JOB_ID"]))
        if task.kind == "serve":
            _serve(task, serving)
        else:
            _WORK[task.kind](task)
    except SwarmError as error:
        tell_queue(error=str(error)[:600])
        raise


def _begin(task: Task, job: int) -> None:
    output = Path(task.output)
    before = read_origin(output)
    if before and (before.job, before.definition) == (job, task.definition):
        begin_output(output, before)  # a job that was preempted goes on, whatever has happened to its input since
        return
    inputs, extent = hash_inputs(task.reads, output.parent), 0.0
    store = None if task.result == task.output else task.result
    if task.kind == "train":
        from swarm.recipe import recipe_from_keys
        from swarm.recipe.build import BUDGET_KEYS

        if before and store and before.store == store and before.inputs != inputs and output.exists():
            _refuse_if_it_holds_a_run(store, output)
        keys = task.options["keys"]
        budget = recipe_from_keys({key: keys[key] for key in BUDGET_KEYS & keys.keys()}).train
        extent = budget.epochs or budget.tokens
        basis = digest([inputs, {key: keys[key] for key in keys.keys() - BUDGET_KEYS}, budget.epochs is None])
    else:
        basis = digest([inputs, task.definition, [read_origin(Path(need)) for need in task.needs]])
    begin_output(output, OutputOrigin(job, task.definition, inputs, basis, extent, store))


def _refuse_if_it_holds_a_run(store: str, output: Path) -> None:
    """Refuse changed inputs if the store already holds a run.

    A run keeps the data that it was created with, and only one in the stage's own folder is moved aside.
    """
    from swarm.run.opening import retry
    from swarm.run.paths import RUN_FILE
    from swarm.stores import open_store

    if retry(lambda: open_store(store).get(RUN_FILE)) is not None:
        raise SwarmError(
            f"The stage's data or model has changed, but the run in {store} keeps what it was created with. "
            f"Name a new `store`. Or, to go on with that run as it is, delete {output}."
        )


def _prepare(task: Task) -> None:
    from swarm.pipelines.preparing import write_documents

    count, sources = write_documents(task.options["keys"], Path(task.output))
    for skipped in sources.skipped:
        log.warning("Passed over %s: %s.", skipped.path, skipped.reason)
    tell_queue(documents=count)
    log.info("Wrote %s document(s) to %s.", f"{count:,}", task.output)


def _train(task: Task) -> None:
    from swarm.node.lifecycle import open_trainer, run_to_the_end
    from swarm.node.options import node_options_in
    from swarm.recipe import gather_keys

    options, keys = node_options_in(task.options), gather_keys(settings=task.options["keys"])
    if "launch" in task.options:
        status = train_elsewhere(task.options, keys)
    else:
        status = run_to_the_end(open_trainer(task.options["store"], options, keys, when_idle=False), None)
    if not status.finished:
        log.info("Stopped at round %d, with all its work handed in.", status.round)
        sys.exit(1)
    log.info("Finished at round %d, with a held-out loss of %.3f.", status.round, status.val_loss)


def _evaluate(task: Task) -> None:
    from swarm.inference.evaluation import evaluate_model
    from swarm.recipe import gather_keys
    from swarm.run.models import open_model

    result = asdict(evaluate_model(open_model(task.options["store"]), gather_keys(settings=task.options["keys"])))
    write_whole(Path(task.output, _RESULT_FILE), json.dumps(result).encode())
    tell_queue(val_loss=result["loss"], bits_per_byte=result["bits_per_byte"], accuracy=result["accuracy"])
    log.info("Round %d: %s.", result["round"], _scores(result))
    for name, limit in task.options["limits"].items():
        key, change = (f"min_{name}", "lower") if name == "accuracy" else (f"max_{name}", "raise")
        if result[name] is None:
            raise SwarmError(f"This model has no {name}, so leave out {key}.")
        if not (result[name] >= limit if name == "accuracy" else result[name] <= limit):
            raise SwarmError(
                f"The gate is closed: {name} is {result[name]:.4f}, and {key} is {limit:g}. "
                f"Train for longer, or {change} the limit."
            )


def _export(task: Task) -> None:
    from swarm.run.publish.export import export_model

    options = task.options
    log.info("Wrote %s.", export_model(options["store"], task.output, options["round"], options["format"]))


def _copy(task: Task) -> None:
    from swarm.pipelines.copying import copy_files

    count = copy_files(Path(task.options["from"]), task.options["to"])
    log.info("Copied %d file(s) to %s.", count, task.options["to"])


def _serve(task: Task, serving: Serving) -> None:
    if task.options["needs_key"] and "SWARM_API_KEY" not in os.environ:
        raise SwarmError("SWARM_API_KEY is not set for the scheduler, so anyone could call the model. Set it there.")
    with (
        suppress(KeyboardInterrupt),
        serving(
            [task.options["store"]], task.options["host"], task.options["port"], task.options.get("replicas")
        ) as url,
    ):
        write_whole(Path(task.output, _ADDRESS_FILE), url.encode())
        tell_queue(address=url)
        threading.Event().wait()


def _notify(task: Task) -> None:
    from swarm.node.notify import Notifier

    file = read_pipeline(Path(task.pipeline))
    stage = file.stages.get(task.name)
    lines = [task.options["message"] or f"The pipeline {file.path.name} has reached its stage {task.name}."]
    for name in stage.earlier if stage else ():
        with suppress(OSError, ValueError, KeyError, TypeError):
            lines.append(f"{name}: {_scores(json.loads((file.output(name) / _RESULT_FILE).read_bytes()))}")
        with suppress(OSError, ValueError):
            lines.append(f"{name}: {(file.output(name) / _ADDRESS_FILE).read_text()}")
    text = "\n".join(lines)
    for line in lines:
        log.info("%s", line)
    if not (url := (stage and stage.keys.get("url")) or os.environ.get("SWARM_NOTIFY")):
        raise SwarmError("There is nowhere to send it. Give the stage a `url`, or set SWARM_NOTIFY for the scheduler.")
    if not Notifier(str(url)).send(file.path.stem, text):
        raise SwarmError("The notification could not be delivered. Check its URL, then run the pipeline again.")


def _command(task: Task) -> None:
    command = task.options["command"]
    for path in task.options["inputs"]:  # only now, since an earlier stage may make them
        if not any(files_at(path, Path(task.output).parent)):
            raise SwarmError(f"`inputs` names {path}, but no file is there. Check the path, or leave it out.")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise SwarmError(f"Cannot start {command[0]!r}: {error.strerror}. Check the stage's command.") from None


def _scores(result: dict[str, float]) -> str:
    forms = {"loss": "loss {:.4f}", "bits_per_byte": "{:.4f} bits per byte", "accuracy": "accuracy {:.2%}"}
    return ", ".join(form.format(result[name]) for name, form in forms.items() if result.get(name) is not None)


_WORK: dict[str, Callable[[Task], None]] = {
    "prepare": _prepare,
    "train": _train,
    "eval": _evaluate,
    "export": _export,
    "copy": _copy,
    "notify": _notify,
    "command": _command,
}
