"""One stage's keys as values: texts, numbers, and paths that start at the file or at an earlier stage's output."""

import math
import os
import re

from swarm.api.stages.upstream import Upstream
from swarm.errors import SwarmError
from swarm.jobs.pipeline_file import PipelineFile, Written

_REFERENCE = re.compile(r"\{([\w-]+)\}(?:/(.*))?", re.DOTALL)


class StageKeys:
    """A key that is left out reads as None, or as empty."""

    def __init__(self, file: PipelineFile, stage: Written, upstream: Upstream) -> None:
        self._file, self._given, self._upstream = file, stage.keys, upstream

    def text(self, key: str) -> str | None:
        if key in self._given and not is_text(self._given[key]):
            raise SwarmError(f"{key} should be some text, in quotes.")
        return self._given.get(key)

    def word(self, key: str, default: str) -> str:
        return (self.text(key) or default).strip().lower()

    def number(self, key: str) -> float:
        try:
            number = float(str(self._given[key]))
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise SwarmError(f"{key} is {self._given[key]!r}, but should be a number above 0, such as 2.5.")
        return number

    def settings(self) -> dict[str, object]:
        if not isinstance(settings := self._given.get("set", {}), dict):
            raise SwarmError('set should be a table of recipe keys, as in set = { "train.lr" = 0.001 }.')
        return settings

    def paths(self, key: str) -> list[str]:
        given = self._given.get(key, [])
        paths = given if isinstance(given, list) else [given]
        if key in self._given and not (paths and all(map(is_text, paths))):
            raise SwarmError(f"{key} is {given!r:.80}, but should be a path or a list of paths.")
        return [self._resolve(path) for path in paths]

    def path(self, key: str) -> str | None:
        text = self.text(key)
        return text and self._resolve(text)

    def path_or_name(self, key: str) -> str | None:
        text = self.text(key)
        return text and self.resolve_if_path(text)

    def resolve_if_path(self, text: str) -> str:
        """A preset, a ready recipe or a Hub id stays as it is."""
        is_path = _REFERENCE.fullmatch(text) or text.startswith((".", "~")) or os.path.exists(self._file.locate(text))  # noqa: PTH110
        return self._resolve(text) if is_path else text

    def resolve_if_stage(self, word: str) -> str:
        """For a command's arguments, in which other braces are the command's own."""
        reference = _REFERENCE.fullmatch(word)
        return self._resolve(word) if reference and self._upstream.named(reference[1]) else word

    def _resolve(self, path: str) -> str:
        if not (reference := _REFERENCE.fullmatch(path)):
            return path if "://" in path else str(self._file.locate(path))
        if not (task := self._upstream.named(reference[1])):
            raise SwarmError(f"{path} names no stage that comes before it. Add {reference[1]} to its needs.")
        return f"{task.result}/{reference[2]}" if reference[2] else task.result


def is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value
