"""From messages to tokens, through a model's chat template. Only the template can make a special token."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from swarm.corpus.documents import Chat, Message
from swarm.corpus.literal import SECRET, alias
from swarm.corpus.spec import SPECIAL_TOKENS
from swarm.corpus.templates import CHATML, PLAIN, ChatTemplate, TemplateRefusal
from swarm.corpus.tokenizer import TextCodec
from swarm.errors import SwarmError
from swarm.model.layout import Tokens

# These pass through the template inside messages, and are taken out again.
_BREAK, _ANSWER_START, _ANSWER_END = f"{SECRET}b", f"{SECRET}s", f"{SECRET}e"
_ALIAS = re.compile(rf"{SECRET}x(\d+)x")


class Rendered(NamedTuple):
    text: str  # for the literal tokenizer
    answers: list[tuple[int, int]]  # the spans of it that are scored


class ChatFormat:
    def __init__(self, codec: TextCodec) -> None:
        self._codec = codec
        default = CHATML if codec.special_ids.keys() == set(SPECIAL_TOKENS) else PLAIN
        self.template = codec.spec.chat_template or default
        self._template = ChatTemplate(self.template, codec.spec.special_tokens)
        self._aliases = {name: alias(token) for name, token in codec.special_ids.items()}
        self._special = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))

        # A short exchange shows how this template opens and closes an answer.
        question = [Message("user", "?")]
        asked, prompted = self._render(question), self._render(question, open_answer=True)
        self._opening = prompted.removeprefix(asked) if prompted.startswith(asked) else ""
        closing = self._render([*question, Message("assistant", "!")], mark=True).partition(_ANSWER_END)[2]
        end_of_turn = _ALIAS.search(closing)
        self.stop_tokens = frozenset([codec.end_of_text, *([int(end_of_turn[1])] if end_of_turn else [])])
        closing = closing[: end_of_turn.end()] if end_of_turn else closing
        self._closing = re.compile(rf"\s*{_ALIAS.pattern}|\s*?{re.escape(closing)}|")
        self._ends_turns = end_of_turn is not None

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens after which the model writes the assistant's next message."""
        return self._codec.encode_literally([self._render(messages, open_answer=True)])[0]

    def render(self, chat: Chat) -> Rendered:
        try:
            *turns, rest = self._render(chat.messages, mark=True).split(_ANSWER_END)
        except TemplateRefusal as refusal:
            raise SwarmError(f"{chat.place}: {refusal}") from None
        if not turns:
            raise SwarmError(f"{chat.place}: The model's chat template leaves out the answers. Use another template.")
        parts, answers, length = [], [], 0
        for turn, following in zip(turns, [*turns[1:], rest], strict=True):
            start = length + self._find_answer(turn)
            parts.append(turn.replace(_ANSWER_START, ""))
            length += len(parts[-1])
            closing = self._closing.match(following.replace(_ANSWER_START, ""))
            answers.append((start, length + (closing.end() if closing else 0)))
        text = "".join([*parts, rest.replace(_ANSWER_START, "")])
        if not self._ends_turns and answers[-1][1] == len(text):  # or the model would never learn to stop
            text += alias(self._codec.end_of_text)
            answers[-1] = (answers[-1][0], len(text))
        return Rendered(text, answers)

    def encode(self, chats: Sequence[Rendered]) -> list[Tokens]:
        """On all cores. Each token outside the answers comes as `~id`."""
        examples = []
        encodings = self._codec.literal_tokenizer.encode_batch([chat.text for chat in chats])
        for chat, encoding in zip(chats, encodings, strict=True):
            ids, offsets = np.array(encoding.ids, np.int32), encoding.offsets
            tokens = ~ids
            for start, end in chat.answers:
                # Nothing comes before an example's first token to predict it from.
                first = max(1, bisect_right(offsets, start, key=itemgetter(1)))
                answer = slice(first, bisect_left(offsets, end, key=itemgetter(0)))
                tokens[answer] = ids[answer]
            examples.append(tokens)
        return examples

    def _render(self, messages: Sequence[Message], *, open_answer: bool = False, mark: bool = False) -> str:
        turns = []
        for message in messages:
            content = self._defuse(message.content)
            if mark and message.role == "assistant" and message.scored:
                content = _marked(content)
            turns.append({"role": self._defuse(message.role), "content": content})
        text = self._template.render(turns, open_answer=open_answer)
        return self._special.sub(lambda name: self._aliases[name[0]], text).replace(_BREAK, "")

    def _defuse(self, text: str) -> str:
        return self._special.sub(lambda name: _BREAK.join(name[0]), text)

    def _find_answer(self, turn: str) -> int:
        """Where the prompt ends: the model must also write whatever the template puts between that and the answer."""
        before, found, _ = turn.partition(_ANSWER_START)
        if self._opening.strip() and self._opening in before:
            return before.rindex(self._opening) + len(self._opening)
        # A template that cuts the reasoning off an answer cuts our mark off with it.
        return len(before) if found else max((name.end() for name in _ALIAS.finditer(turn)), default=0)


def _marked(answer: str) -> str:
    """The marks go inside the outer spaces, which many templates trim."""
    start = len(answer) - len(answer.lstrip())
    end = max(start, len(answer.rstrip()))
    return answer[:start] + _ANSWER_START + answer[start:end] + _ANSWER_END + answer[end:]
