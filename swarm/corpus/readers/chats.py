"""Chats in OpenAI's, ShareGPT's and Alpaca's forms. Records come with their keys in lower case."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from swarm.corpus.documents import Message
from swarm.corpus.readers.columns import USUAL_NAMES, listed
from swarm.errors import SwarmError

LIST_KEYS = ("messages", "conversations", "conversation")
_QUESTION_KEYS = ("instruction", "prompt")
_ANSWER_KEYS = ("output", "response", "completion")
_CONTEXT_KEYS = ("input", "context")
_SYSTEM_KEYS = ("system", "system_prompt")
HEADER_KEYS = (*LIST_KEYS, *_QUESTION_KEYS)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)


class BadChat(SwarmError):
    """Says what is wrong, for a caller who knows where."""


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key.lower() for key in value}
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def holds_messages(value: object) -> bool:
    if isinstance(value, str):
        return _LIST_OF_MESSAGES.match(value) is not None
    return isinstance(value, list) and bool(value) and is_message(value[0])


def parse_chat(record: Mapping[str, Any], key: str | None = None) -> list[Message] | None:
    """None if the record is not in the form of a chat. `key` is where its messages are, if the user has said."""
    question, answer = _first_key(record, _QUESTION_KEYS), _first_key(record, _ANSWER_KEYS)
    lists = [turns for name in ([key] if key else LIST_KEYS) if (turns := _as_turns(record.get(name))) is not None]
    if lists:
        messages = parse_turns(lists[0])
    elif question and answer and isinstance(record[question], list) and isinstance(record[answer], list):
        messages = parse_turns(record[question] + record[answer])
    elif question and answer:
        messages = _parse_alpaca(record, question, answer)
    elif record.keys().isdisjoint(USUAL_NAMES) and (keys := [name for name in record if holds_messages(record[name])]):
        if len(keys) > 1:
            raise BadChat(f"the chat could be in {listed(keys, 'or')} (data.text_column can name one)")
        return parse_chat(record, keys[0])
    else:
        return None
    system = _first_key(record, _SYSTEM_KEYS)
    if system and (text := _text(record[system], system)).strip() and messages[0].role != "system":
        messages.insert(0, Message("system", text))
    return messages


def _as_turns(value: object) -> list[Any] | None:
    """A list of messages, which a table holds as JSON in one cell."""
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise BadChat(f"its list of messages is not valid JSON ({error})") from None
    return value if isinstance(value, list) else None


def parse_turns(turns: list[Any]) -> list[Message]:
    messages = [_parse_turn(turn, number) for number, turn in enumerate(turns, 1)]
    if not messages:
        raise BadChat("the chat has no messages")
    return messages


def _parse_turn(turn: object, number: int) -> Message:
    fields = {key.strip().lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    if fields.get("tool_calls") or fields.get("function_call"):
        raise BadChat(f"message {number} calls a tool, which cannot be trained on")
    role, content = _first_key(fields, ("role", "from")), _first_key(fields, ("content", "value"))
    if not role or not content or fields[content] is None:
        raise BadChat(f"message {number} needs `role` and `content`, or `from` and `value`")
    speaker = _ROLES.get(str(fields[role]).strip().lower())
    if speaker is None:
        raise BadChat(f"message {number} is from {fields[role]!r:.40}, not from the system, the user or the assistant")
    return Message(speaker, _text(fields[content], f"message {number}"), scored=fields.get("weight") != 0)


def _parse_alpaca(record: Mapping[str, Any], question: str, answer: str) -> list[Message]:
    messages = []
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadChat("`history` should be a list of [question, answer] pairs")
    for asked, answered in history:
        messages += [Message("user", _text(asked, "history")), Message("assistant", _text(answered, "history"))]
    parts = [_text(record.get(key), key) for key in (question, *_CONTEXT_KEYS)]
    request = "\n\n".join(part for part in parts if part.strip())
    return [*messages, Message("user", request), Message("assistant", _text(record[answer], answer))]


def _text(value: object, what: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        return "".join(part["text"] for part in value)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float) and math.isnan(value):  # how pandas writes an empty cell
        return ""
    if type(value) in (int, float):  # the answer to a sum
        return str(value)
    raise BadChat(f"{what} should be text, but is {value!r:.60}")


def _first_key(record: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    """One with a value, if there is any: in a table, every row has every key."""
    return min((key for key in keys if key in record), key=lambda key: record[key] in (None, ""), default=None)
