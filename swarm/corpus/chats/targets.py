"""Finding the answers in what a template made of a chat, and what the template lost.

The text is always that of the chat as it is. A second rendering, with a mark at the end of each message, shows where
the messages went. An answer starts where the template's prompt for it ends, and stops after its end of turn.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from swarm.corpus.chats.probe import TemplateProbe, shared_start
from swarm.corpus.chats.templates import TemplateRefusal
from swarm.corpus.documents import Chat, Message
from swarm.corpus.tokenizer.literal import ALIAS, SECRET_DIGITS
from swarm.errors import UnusableRecord

Span = tuple[int, int]
Loss = Literal["reasoning", "answer", "prompt", "tools"]
_Mark = tuple[int, bool]  # a message's number, and whether it is the end of its reasoning or of its content

_MARK = re.compile(rf"{SECRET_DIGITS}([12])(\d{{7}})")
_NEXT_TOKEN = re.compile(rf"\s*{ALIAS.pattern}")
_END_OF_REASONING = "</think>"


class Targets:
    """One chat's rendered text, and the search for its scored spans."""

    def __init__(self, chat: Chat, probe: TemplateProbe, protect: Callable[[str], str]) -> None:
        self._messages, self._options, self._probe, self._protect = chat.messages, chat.options, probe, protect
        self.text = self._render(chat.messages)
        self.losses: list[Loss] = []
        self._places = self._find_marks()
        self._prompts: dict[str, tuple[str, str]] = {}

    def spans(self) -> Iterator[Span]:
        """The parts of `text` that are scored. `losses` grows as they are found."""
        done = 0
        for number, message in enumerate(self._messages):
            turn = None
            if message.role == "assistant":
                turn = self._find_answer(number, done)
                done = turn[1] if turn else done
            else:
                self._check_prompt(number)
            if message.spans:
                yield from self._find_parts(number, turn)
            elif turn and message.is_target:
                yield turn

    def _render(self, messages: Sequence[Message], *, open_answer: bool = False) -> str:
        return self._probe.render(messages, self._options, self._protect, open_answer=open_answer)

    def _spelled(self, text: str) -> str:
        return self._probe.names.to_aliases(self._protect(text))

    def _find_marks(self) -> dict[_Mark, int]:
        places: dict[_Mark, int] = {}
        marked = self._render([_marked(message, number) for number, message in enumerate(self._messages)])
        if _MARK.sub("", marked) == self.text:
            for count, mark in enumerate(_MARK.finditer(marked)):
                places.setdefault(_named(mark), mark.start() - count * len(mark[0]))
            return places
        # The marks changed what the template does. With one message marked, the text on one side of it still agrees.
        for number, message in enumerate(self._messages):
            marked = self._render([*self._messages[:number], _marked(message, number), *self._messages[number + 1 :]])
            for mark in _MARK.finditer(marked):
                before, after = _MARK.sub("", marked[: mark.start()]), _MARK.sub("", marked[mark.end() :])
                if self.text.startswith(before):
                    places.setdefault(_named(mark), len(before))
                elif self.text.endswith(after):
                    places.setdefault(_named(mark), len(self.text) - len(after))
        return places

    def _is_shown(self, number: int) -> bool:
        """Whether the text has any of a message that has lost its mark."""
        messages = list(self._messages)
        messages[number] = replace(messages[number], content=SECRET_DIGITS)
        return self._render(messages) != self.text

    def _check_prompt(self, number: int) -> None:
        message = self._messages[number]
        if (number, False) in self._places or not message.content.strip():
            return
        if message.role == "tool" and not self._is_shown(number):
            raise UnusableRecord("the model's chat template leaves out the results of tools")
        self.losses.append("prompt")

    def _find_answer(self, number: int, done: int) -> Span | None:
        """Return an answer's span, or None if the template left it out. `done` is where the one before ends."""
        message = self._messages[number]
        later = (self._places.get((other, False), -1) for other in range(number + 1, len(self._messages)))
        limit = next((place for place in later if place > done), len(self.text))
        thought, said = (self._places.get((number, is_reasoning), -1) for is_reasoning in (True, False))
        thought, said = (place if done <= place <= limit else -1 for place in (thought, said))
        answer = self._spelled(message.content.rpartition(_END_OF_REASONING)[2].strip())
        texts = (self._spelled(message.content.strip()), answer) if said > 0 else ()
        verbatim = next((said - len(text) for text in texts if self.text.endswith(text, 0, said)), None)
        start = self._find_start(number, done, min((p for p in (thought, said) if p >= 0), default=limit), verbatim)
        if message.calls:
            end = self._find_calls(message, max(thought, done if start is None else start), said, limit)
        elif start is not None and (said >= 0 or not message.content.strip() or self._is_shown(number)):
            end = self._find_closing(max(start, thought, said), limit)
        else:
            start, end = None, done
        if message.is_target:
            if thought < 0 and _reasoning(message).strip():
                self.losses.append("reasoning")
            if start is None or answer not in _blank_aliases(self.text[start:end]):
                self.losses.append("answer")
        return None if start is None else (start, end)

    def _find_start(self, number: int, done: int, limit: int, verbatim: int | None) -> int | None:
        """Where the prompt ends: the model must also write whatever the template puts between that and the answer."""
        asked, prompted = self._places.get((number - 1, False), -1), None
        if done <= asked <= limit:
            prompt, shared = self._prompt_after(number - 1, asked)
            done, prompted = asked, asked + len(shared)
            if prompt and prompt == shared and self._probe.has_generation_prompt:
                return prompted
        header = self._probe.header
        if header and (found := self.text.find(header, done, limit)) >= 0:
            start = max(found + len(header), prompted or 0)
            if verbatim is None or self.text[start:verbatim].strip(" "):
                return start
        return prompted if verbatim is None else verbatim

    def _prompt_after(self, number: int, place: int) -> tuple[str, str]:
        """What the template writes after a message to ask for an answer, and how much of that the text has."""
        message = self._messages[number]
        # Rendering each turn's prompt would take time by the square of the chat's length.
        if message.role in self._prompts:
            prompt, shared = self._prompts[message.role]
            if shared == shared_start(prompt, self.text[place : place + len(prompt)]):
                return prompt, shared
        prompt = ""
        with suppress(TemplateRefusal):
            marked = self._render([*self._messages[:number], _marked(message, number)], open_answer=True)
            prompt = _MARK.sub("", marked.partition(_mark(number, False))[2])
        self._prompts[message.role] = prompt, shared_start(prompt, self.text[place : place + len(prompt)])
        return self._prompts[message.role]

    def _find_closing(self, said: int, limit: int) -> int:
        if token := self._probe.closing.search(self.text, said, limit):
            return token.end()
        closing = re.compile(rf"\s*?{re.escape(self._probe.plain_closing)}").match(self.text, said)
        return closing.end() if closing else said

    def _find_calls(self, message: Message, start: int, said: int, limit: int) -> int:
        """Where a turn with calls ends. That token is often not the one that ends an answer."""
        names = [self._spelled(call.name) for call in message.calls]
        named = _after_all(names, self.text, max(start, said), limit)
        if named is None and _after_all(names, self.text, start, said) is not None:
            return self._find_closing(said, limit)  # the content comes after the calls
        question = _marked(Message("user", "?"), 0)
        alone = self._render([question, replace(message, content="", reasoning="")]).partition(_mark(0, False))[2]
        named_alone = _after_all(names, alone, len(shared_start(alone, self._probe.gap)), len(alone))
        if named is None or named_alone is None:
            raise UnusableRecord("the model's chat template leaves out tool calls")
        token = self._probe.closing.search(alone, named_alone)
        rest = alone[named_alone : token.end()] if token else alone[named_alone:].rstrip()
        end = named + len(shared_start(rest, self.text[named : named + len(rest)]))
        if any(last.end() == end for last in ALIAS.finditer(self.text, named, end)):
            return end
        following = _NEXT_TOKEN.match(self.text, end) or self._probe.closing.search(self.text, end, limit)
        return following.end() if following else end

    def _find_parts(self, number: int, turn: Span | None) -> Iterator[Span]:
        message, said = self._messages[number], self._places.get((number, False), 0)
        content = message.content.rstrip()
        if not self.text.endswith(self._spelled(content.lstrip()), 0, said):
            raise UnusableRecord(f"the model's chat template changes message {number + 1}, which is scored in parts")
        first = len(content) - len(content.lstrip())
        for span in message.spans:
            start, end = (said - len(self._spelled(content[max(first, place) :])) for place in span)
            yield start, end
        if turn:
            yield said, turn[1]
        elif (token := _NEXT_TOKEN.match(self.text, said)) and self._probe.closing.search(token[0]):
            yield token.span()


def _mark(number: int, is_reasoning: bool) -> str:
    return f"{SECRET_DIGITS}{1 + is_reasoning}{number:07}"


def _named(mark: re.Match[str]) -> _Mark:
    return int(mark[2]), mark[1] == "2"


def _marked(message: Message, number: int) -> Message:
    content, reasoning = message.content, message.reasoning
    if reasoning.strip():
        reasoning = _ending_in(reasoning, _mark(number, True))
    elif _reasoning(message).strip():
        thought, end, answer = content.partition(_END_OF_REASONING)
        content = _ending_in(thought, _mark(number, True)) + end + answer
    if content.strip() or message.role in ("user", "tool"):
        content = _ending_in(content, _mark(number, False))
    return replace(message, content=content, reasoning=reasoning)


def _ending_in(text: str, mark: str) -> str:
    """Append the mark inside the text's trailing spaces, which many templates trim."""
    end = len(text.rstrip())
    return text[:end] + mark + text[end:]


def _reasoning(message: Message) -> str:
    thought, end, _ = message.content.partition(_END_OF_REASONING)
    return message.reasoning or (thought.replace("<think>", "") if end and message.role == "assistant" else "")


def _after_all(names: Sequence[str], text: str, start: int, limit: int) -> int | None:
    part, end = _blank_aliases(text[start : max(0, limit)]), 0
    for name in names:
        if (end := part.find(name, end)) < 0:
            return None
        end += len(name)
    return start + end


def _blank_aliases(text: str) -> str:
    """Hide the aliases from a search, keeping every place. Their random letters can spell a word, such as "add"."""
    return ALIAS.sub(lambda found: "\0" * len(found[0]), text)
