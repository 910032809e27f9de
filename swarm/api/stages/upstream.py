"""What a stage takes from those before it, where its own keys do not say."""

from collections.abc import Mapping

from swarm.api.stages.task import Task
from swarm.errors import SwarmError
from swarm.jobs.pipeline_file import PipelineFile, Written, variable_name

_MAKE_FILES = ("prepare", "train", "export", "command")  # that a stage after them would mean by "its input"


class Upstream:
    def __init__(self, file: PipelineFile, stage: Written, planned: Mapping[str, Task]) -> None:
        self._file = file
        self._needs = [planned[name] for name in stage.needs]
        self._earlier = {variable_name(name): planned[name] for name in stage.earlier}

    def named(self, name: str) -> Task | None:
        return self._earlier.get(variable_name(name))

    def variables(self) -> dict[str, str]:
        first = self._needs[0].result if self._needs else str(self._file.path.parent)
        return {f"SWARM_INPUT_{name}": task.result for name, task in self._earlier.items()} | {"SWARM_INPUT": first}

    def needed(self, kind: str) -> list[str]:
        return [task.output for task in self._needs if task.kind == kind]

    def data(self) -> list[str]:
        """The output of the prepare stages that it needs, or else of the commands, or else of the last prepare ones."""
        return self.needed("prepare") or self.needed("command") or [task.output for task in self._nearest("prepare")]

    def has_run(self) -> bool:
        return bool(self._nearest("train"))

    def run(self, key: str) -> str:
        """The store of the last train stage. `key` is how the stage could name one itself."""
        trainers = self._nearest("train")
        if len(names := [task.name for task in trainers]) != 1:
            choice = f"it comes after {' and '.join(names)}" if names else "no train stage comes before it"
            example = f"{{{names[0]}}}" if names else "runs/books"
            raise SwarmError(f'{choice}, so say which run it means, as in {key} = "{example}".')
        return trainers[0].result

    def files(self) -> str:
        if len(makers := self._nearest(*_MAKE_FILES) or self._needs) != 1:
            raise SwarmError('it is not clear what to copy. Name a stage or a path, as in from = "{export}".')
        return makers[0].result

    def _nearest(self, *kinds: str) -> list[Task]:
        """The earlier stages of those kinds that no other such stage comes after."""
        found = [task for task in self._earlier.values() if task.kind in kinds]
        passed = {name for task in found for name in self._file.stages[task.name].earlier}
        return [task for task in found if task.name not in passed]
