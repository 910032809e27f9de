"""A chat on the page: the history that the browser keeps, and how much of it the model reads."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter

from swarm.corpus.chat import ChatFormat
from swarm.corpus.documents import Message
from swarm.errors import SwarmError
from swarm.web.dashboard.limits import LONGEST_HISTORY, LONGEST_PROMPT

Exchange = tuple[str, str]  # a message and its answer

_HISTORY = TypeAdapter(list[Exchange])
_Typed = Annotated[str, Field(max_length=LONGEST_PROMPT)]


class TooLong(SwarmError):
    """The newest message alone is more than the model can read."""


class Conversation(BaseModel, frozen=True):
    message: _Typed
    earlier: list[Exchange] = []
    system: _Typed = ""

    def fitting(self, chat_format: ChatFormat, context: int, answer_tokens: int) -> tuple[list[Message], int]:
        """The messages that leave the answer some room, and how many of the oldest exchanges had to go for that."""

        def length(forgotten: int) -> int:
            return len(chat_format.prompt(self._messages(forgotten)))

        if length(len(self.earlier)) > context:
            raise TooLong(f"The message does not fit the model's context of {context} tokens.")
        room = context - min(answer_tokens, context // 4)
        forgotten = bisect_left(range(len(self.earlier)), True, key=lambda count: length(count) <= room)
        return self._messages(forgotten), forgotten

    def answered(self, answer: str) -> list[Exchange]:
        return [*self.earlier, (self.message, answer)]

    def _messages(self, forgotten: int) -> list[Message]:
        messages = [Message("system", self.system)] if self.system else []
        for message, answer in self.earlier[forgotten:]:
            messages += [Message("user", message), Message("assistant", answer)]
        return [*messages, Message("user", self.message)]


def read_history(history: str | None) -> list[Exchange]:
    return _newest(_HISTORY.validate_json(history or "[]"))


def write_history(exchanges: Sequence[Exchange]) -> str:
    return _HISTORY.dump_json(_newest(list(exchanges))).decode()


def _newest(exchanges: list[Exchange]) -> list[Exchange]:
    def fits(first: int) -> bool:
        return len(_HISTORY.dump_json(exchanges[first:])) <= LONGEST_HISTORY

    return exchanges[bisect_left(range(len(exchanges)), True, key=fits) :]
