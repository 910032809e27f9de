"""What readers yield: a text, a chat, or a block of ready tokens."""

from collections.abc import Iterable
from dataclasses import dataclass

from swarm.model.layout import Tokens

# A text comes in chunks of any length, so that a huge one need not fit in memory.
Text = Iterable[str]


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    scored: bool = True  # only an assistant's message ever is


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    place: str  # its file and line


@dataclass(frozen=True)
class ReadyTokens:
    tokens: Tokens
    documents: int  # that begin in this block
    text_bytes: int


Document = Text | Chat | ReadyTokens
