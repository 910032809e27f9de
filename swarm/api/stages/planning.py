"""From the stages as written to tasks. Whatever can be refused is refused here, before anything starts."""

import math
import os
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from swarm.api.stages import task as tasks
from swarm.api.stages.task import Task
from swarm.engines.choice import check_request
from swarm.errors import SwarmError
from swarm.jobs import environment
from swarm.jobs.job import Request, Terms
from swarm.jobs.pipeline import Stage
from swarm.jobs.pipeline_file import PipelineFile, Written, suggestion, variable_name
from swarm.jobs.terms import checked_terms, whole_number
from swarm.node.notify import Notifier
from swarm.recipe import flatten, gather_keys, recipe_from_keys
from swarm.stores import open_store

_TERMS = ("priority", "cpus", "gpus", "memory", "grace", "timeout", "retries")
_KEYS = {
    "prepare": ("data", "set"),
    "train": ("recipe", "data", "model", "tokens", "epochs", "set", "store", "device", "engine"),
    "eval": ("store", "data", "set", "max_loss", "max_bits_per_byte"),
    "export": ("store", "format", "round"),
    "copy": ("from", "to"),
    "serve": ("store", "host", "port"),
    "notify": ("message", "url"),
    "command": ("command", "inputs"),
}
_ALSO_CALLED = {"evaluate": "eval", "finetune": "train", "fine-tune": "train", "fine_tune": "train"}
_MAKE_NO_FILES = ("eval", "copy", "serve", "notify")  # that a stage after them would mean by "its input"
_PATH_KEYS = ("data.tokenizer", "model.pretrained")
_REFERENCE = re.compile(r"\{([\w-]+)\}(?:/(.*))?", re.DOTALL)
# A word by itself or the start of a path, and so not ${name}, awk's '{print}' or Python's f"{name}".
_REFERENCE_IN_SHELL = re.compile(r"""\s"?\{([\w-]+)\}(?=[/"\s]|$)""")
_START = "import sys; sys.path.append(sys.argv.pop(1)); from swarm.cli.main import main; main()"


def plan_stages(file: PipelineFile) -> tuple[list[Stage], dict[str, Task]]:
    planned: dict[str, Task] = {}
    stages = []
    stored, commit = environment.environment_to_store(), environment.git_commit(str(file.path.parent))
    for written in file.stages.values():
        try:
            planner = _Planner(file, written, planned)
            planned[written.name] = task = planner.task()
            terms = planner.terms()
            environment.refuse_secrets([task.encode()])
        except SwarmError as error:
            raise SwarmError(f"Stage {written.name}: {error}") from None
        request = Request(
            name=f"{file.path.stem}/{written.name}".encode(errors="replace").decode(),
            command=[sys.executable, "-P", "-c", _START, str(Path(__file__).parents[3]), "pipeline", "stage"],
            folder=str(file.path.parent),
            terms=terms,
            commit=commit,
            environment=stored | _folders(file, written, planned) | {tasks.VARIABLE: task.encode()},
        )
        stages.append(
            Stage(task.name, written.needs, request, task.definition, Path(task.output), task.reads, task.writes)
        )
    return stages, planned


def _folders(file: PipelineFile, stage: Written, planned: dict[str, Task]) -> dict[str, str]:
    inputs = {f"SWARM_INPUT_{variable_name(name)}": planned[name].result for name in stage.earlier}
    first = planned[stage.needs[0]].result if stage.needs else str(file.path.parent)
    return inputs | {"SWARM_INPUT": first, "SWARM_OUTPUT": str(file.output(stage.name))}


class _Planner:
    def __init__(self, file: PipelineFile, stage: Written, planned: dict[str, Task]) -> None:
        self._file, self._stage, self._planned, self._keys = file, stage, planned, stage.keys
        self._kind = self._find_kind()
        for key in self._keys:
            if key not in (known := (*_KEYS[self._kind], "kind", "needs", *_TERMS)):
                hint = 'A recipe\'s other keys go in set = { "train.lr" = 0.001 }. ' * (self._kind == "train")
                raise SwarmError(f"a {self._kind} stage has no key {key!r}. {hint}{suggestion(key, known)}")
        self._reads: list[str] = []
        self._writes: list[str] = []

    def task(self) -> Task:
        plan: Callable[[], dict[str, Any]] = getattr(self, f"_plan_{self._kind}")
        options, name = plan(), self._stage.name
        needs = [str(self._file.output(need)) for need in self._stage.needs]
        output = str(self._file.output(name))
        return Task(self._kind, name, str(self._file.path), output, options, self._reads, self._writes, needs)

    def terms(self) -> Terms:
        terms = checked_terms(str, **{key: self._keys[key] for key in _TERMS if key in self._keys})
        if "cpus" in self._keys:
            return terms
        # A service that held a CPU for good could keep the stages after it from ever starting.
        is_elastic = self._kind == "train" and not terms.gpus
        return replace(terms, cpus=0 if self._kind == "serve" else 1, is_elastic=is_elastic)

    def _plan_prepare(self) -> dict[str, Any]:
        if "data.tokenizer" in (keys := self._data_keys(self._paths("data"))):
            raise SwarmError("text is tokenized when a run is created. Set data.tokenizer in the train stage.")
        return {"keys": keys}

    def _plan_train(self) -> dict[str, Any]:
        keys = gather_keys(
            file=self._path_or_name("recipe"),
            data=self._paths("data") or self._needed("prepare"),  # like --data, it overrides a recipe's
            model=self._path_or_name("model"),
            tokens=self._keys.get("tokens"),
            epochs=self._keys.get("epochs"),
            settings=self._settings(),
        )
        if "data.sources" not in keys and (feeders := self._feeders()):
            keys["data.sources"] = feeders
        store = self._path("store") or str(self._file.output(self._stage.name))
        names_a_model = keys.keys() & {"model.preset", "model.pretrained", "model.hidden_size"}
        if not names_a_model and self._trainers() and (earlier := self._trained_store("model")) != store:
            keys["model.pretrained"] = earlier
        if "store" not in self._keys:
            # In one spelling, so that "20m" for "20M" is no change.
            checked = flatten(recipe_from_keys(keys).model_dump(mode="json"))
            keys = {key: value if checked.get(key) is None else checked[key] for key, value in keys.items()}
        elif "://" not in store:
            self._writes.append(store)
        open_store(store)
        self._note_reads(keys)
        device, engine = ((self._text(key) or "auto").strip().lower() for key in ("device", "engine"))
        check_request(engine, device)
        if device == "cuda" and not self._keys.get("gpus"):
            raise SwarmError("a job sees only the GPUs that it asks for. Add gpus = 1.")
        return {"store": store, "keys": keys, "device": device, "engine": engine}

    def _plan_eval(self) -> dict[str, Any]:
        limits = {key.removeprefix("max_"): self._number(key) for key in self._keys if key.startswith("max_")}
        return {"store": self._store(), "keys": self._data_keys(self._paths("data")), "limits": limits}

    def _plan_export(self) -> dict[str, Any]:
        form = (self._text("format") or "hf").strip().lower()
        if form not in ("hf", "gguf", "peft"):
            raise SwarmError(f"format is {form!r}, but should be hf, gguf or peft.")
        number = str(self._keys["round"]).strip().lower() if "round" in self._keys else None
        if number is not None and number != "best" and not number.isdecimal():
            raise SwarmError(f'round is {self._keys["round"]!r}, but should be a round\'s number or "best".')
        return {"store": self._store(), "format": form, "round": number}

    def _plan_copy(self) -> dict[str, Any]:
        source, target = self._path("from"), self._path("to")
        if source is None:
            makers = self._makers() or self._stage.needs
            if len(makers) != 1:
                raise SwarmError('it is not clear what to copy. Name a stage or a path, as in from = "{export}".')
            source = self._planned[makers[0]].result
        if target is None or "://" in source:
            raise SwarmError('it copies from this machine to a folder or the Hub, as in to = "hf://owner/repo".')
        open_store(target)
        self._reads.append(source)
        if "://" not in target:
            if Path(target).is_relative_to(source):
                raise SwarmError(f"{target} is inside what is copied. Choose another folder for `to`.")
            self._writes.append(target)
        return {"from": source, "to": target}

    def _plan_serve(self) -> dict[str, Any]:
        port = self._keys.get("port")
        if port is not None and whole_number("port", port, 1) > 65535:
            raise SwarmError(f"port is {port}, but should be from 1 to 65535.")
        store, self._reads = self._store(), []  # it follows the run by itself
        has_key = "SWARM_API_KEY" in os.environ
        return {"store": store, "host": self._text("host") or "127.0.0.1", "port": port, "needs_key": has_key}

    def _plan_notify(self) -> dict[str, Any]:
        """The URL is a secret, so the job reads it from the file, or from its environment."""
        if url := self._text("url"):
            Notifier(url)
        return {"message": self._text("message")}

    def _plan_command(self) -> dict[str, Any]:
        given = self._keys.get("command")
        command = ["/bin/sh", "-c", given] if isinstance(given, str) else given
        if not given or not isinstance(command, list) or not all(_is_text(word) for word in command):
            raise SwarmError('command should be a line of shell, or a list such as ["python", "clean.py"].')
        earlier = {variable_name(name) for name in self._stage.earlier}
        for name in _REFERENCE_IN_SHELL.findall(given) if isinstance(given, str) else ():
            if variable_name(name) in earlier:
                raise SwarmError(f'in a line of shell, write "$SWARM_INPUT_{variable_name(name)}" for {{{name}}}.')
        if isinstance(given, list):
            names = ((word, _REFERENCE.fullmatch(word)) for word in command)
            command = [self._resolve(word) if it and variable_name(it[1]) in earlier else word for word, it in names]
        self._reads += (inputs := self._paths("inputs"))
        return {"command": command, "inputs": inputs}

    def _find_kind(self) -> str:
        typed = self._text("kind") or ("command" if "command" in self._keys else self._stage.name)
        if (kind := _ALSO_CALLED.get(typed.strip().lower(), typed.strip().lower())) not in _KEYS:
            problem = f"there is no kind {typed!r}" if "kind" in self._keys else "it needs a `command` or a `kind`"
            raise SwarmError(f"{problem}. {suggestion(kind, _KEYS)}")
        return kind

    def _data_keys(self, data: list[str]) -> dict[str, object]:
        keys = gather_keys(data=data, settings=self._settings())
        if others := [key for key in keys if not key.startswith("data.")]:
            raise SwarmError(f"{others[0]} has no bearing on a {self._kind} stage. Only data.* keys do.")
        if self._kind == "prepare" and "data.sources" not in keys and (feeders := self._feeders()):
            keys["data.sources"] = feeders
        recipe_from_keys(keys)
        self._note_reads(keys)
        return keys

    def _note_reads(self, keys: dict[str, Any]) -> None:
        """Also makes the paths among `keys` the same from whichever folder the command is run."""
        for key in _PATH_KEYS:
            if isinstance(keys.get(key), str):
                keys[key] = self._locate_if_path(keys[key].removeprefix("./"))
        paths = [*keys.get("data.sources", ()), *(keys[key] for key in _PATH_KEYS if keys.get(key))]
        self._reads += [str(self._file.locate(str(path))) for path in paths if "://" not in str(path)]

    def _feeders(self) -> list[str]:
        """The output of the prepare stages that it needs, or else of the commands, or else of the last prepare ones."""
        further_back = [self._planned[name].output for name in self._nearest(["prepare"])]
        return self._needed("prepare") or self._needed("command") or further_back

    def _needed(self, kind: str) -> list[str]:
        return [self._planned[need].output for need in self._stage.needs if self._planned[need].kind == kind]

    def _makers(self) -> list[str]:
        return self._nearest([kind for kind in _KEYS if kind not in _MAKE_NO_FILES])

    def _trainers(self) -> list[str]:
        return self._nearest(["train"])

    def _nearest(self, kinds: Collection[str]) -> list[str]:
        """The earlier stages of those kinds that no other such stage comes after."""
        found = [name for name in self._stage.earlier if self._planned[name].kind in kinds]
        return [name for name in found if not any(name in self._file.stages[other].earlier for other in found)]

    def _trained_store(self, key: str) -> str:
        if len(trainers := self._trainers()) != 1:
            choice = f"it comes after {' and '.join(trainers)}" if trainers else "no train stage comes before it"
            example = f"{{{trainers[0]}}}" if trainers else "runs/books"
            raise SwarmError(f'{choice}, so say which run it means, as in {key} = "{example}".')
        return self._planned[trainers[0]].result

    def _store(self) -> str:
        store = self._path("store") or self._trained_store("store")
        open_store(store)
        self._reads += [] if "://" in store else [store]
        return store

    def _settings(self) -> dict[str, object]:
        if not isinstance(settings := self._keys.get("set", {}), dict):
            raise SwarmError('set should be a table of recipe keys, as in set = { "train.lr" = 0.001 }.')
        return settings

    def _text(self, key: str) -> str | None:
        if key in self._keys and not _is_text(self._keys[key]):
            raise SwarmError(f"{key} should be some text, in quotes.")
        return self._keys.get(key)

    def _number(self, key: str) -> float:
        try:
            number = float(str(self._keys[key]))
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise SwarmError(f"{key} is {self._keys[key]!r}, but should be a number above 0, such as 2.5.")
        return number

    def _paths(self, key: str) -> list[str]:
        given = self._keys.get(key, [])
        paths = given if isinstance(given, list) else [given]
        if not all(map(_is_text, paths)):
            raise SwarmError(f"{key} is {given!r:.80}, but should be a path or a list of paths.")
        return [self._resolve(path) for path in paths]

    def _path(self, key: str) -> str | None:
        text = self._text(key)
        return text and self._resolve(text)

    def _path_or_name(self, key: str) -> str | None:
        text = self._text(key)
        return text and self._locate_if_path(text)

    def _locate_if_path(self, text: str) -> str:
        """A preset, a ready recipe or a Hub id stays as it is."""
        is_path = _REFERENCE.fullmatch(text) or text.startswith((".", "~")) or os.path.exists(self._file.locate(text))  # noqa: PTH110
        return self._resolve(text) if is_path else text

    def _resolve(self, path: str) -> str:
        """`{name}` is an earlier stage's output, and a relative path starts at the pipeline's file."""
        if not (reference := _REFERENCE.fullmatch(path)):
            return path if "://" in path else str(self._file.locate(path))
        earlier = {variable_name(name): self._planned[name] for name in self._stage.earlier}
        if not (task := earlier.get(variable_name(reference[1]))):
            raise SwarmError(f"{path} names no stage that comes before it. Add {reference[1]} to its needs.")
        return f"{task.result}/{reference[2]}" if reference[2] else task.result


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value
