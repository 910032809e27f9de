"""From the tokens that a model writes to one choice of a reply: its text, its calls and its log-probabilities."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from swarm.corpus.chats.calls import read_calls
from swarm.corpus.documents import Call
from swarm.inference.decoding import Decoding
from swarm.inference.sampling import Odds
from swarm.model.layout import Vector
from swarm.web.serve.schema import TextRequest


class Spelling(Protocol):
    """Turns a model's outputs into text, as a TextCodec does."""

    def spelling(self, token: int) -> bytes: ...

    def stream(self, *, opening: bool = False) -> Callable[[int], str]: ...


class StopFilter:
    """Passes text through, holding back any tail that may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def feed(self, piece: str) -> str:
        """Take the next piece, and return the text that is now known to come before any stop."""
        text = self.held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.held, self.stopped = "", True
            return text[: min(found)]
        doubtful = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        safe = next(doubtful, len(text))
        self.held = text[safe:]
        return text[:safe]


@dataclass(frozen=True)
class Tools:
    """The tools that an answer may call, and the text at which its calls begin. An empty one begins them at once."""

    names: Collection[str]
    marker: str


@dataclass
class Piece:
    """What a choice has gained."""

    text: str = ""
    tokens: list[tuple[int, Odds | None]] = field(default_factory=list)  # if log-probabilities were asked for
    calls: list[Call] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None


class Choice:
    """One of a reply's texts. It starts with the prompt if that is given as `echo`."""

    def __init__(
        self,
        text: Decoding,
        codec: Spelling,
        request: TextRequest,
        *,
        opens_a_text: bool,
        echo: str | None = None,
        tools: Tools | None = None,
    ) -> None:
        self.text, self.codec, self.is_done = text, codec, False
        self._echo, self._tools, self._request = echo, tools, request
        self._decode, self._stops = codec.stream(opening=opens_a_text), StopFilter(request.stop)
        self._before_calls = StopFilter([tools.marker] if tools else [])
        self._whole, self._passed = "", 0  # the answer so far, and how much of it has been given out

    @property
    def written(self) -> int:
        return min(len(self.text.written), self._request.token_limit)

    def take(self, logits: Vector) -> Piece:
        token, piece = self.text.take(logits), Piece()
        if token is None and not self.text.is_done:
            return piece
        if self._echo is not None:
            piece.text, self._echo = self._echo, None
            if self._request.top is not None:
                piece.tokens += zip(self.text.prompt, [None, *self.text.prompt_odds], strict=True)
        if not self._request.token_limit:
            piece.finish_reason, self.is_done = "length", True
            return piece
        # Clients that score a prompt drop the last token's entry, so a completion has one for a stop token too.
        if self.text.odds and (token is not None or not self._request.is_chat):
            piece.tokens.append((self.text.stop_token or 0 if token is None else token, self.text.odds[-1]))
        if token is not None:
            piece.text += self._pass_on(self._stops.feed(self._decode(token)))
        if self.text.is_done or self._stops.stopped:
            self._finish(piece)
        return piece

    def _pass_on(self, text: str) -> str:
        self._whole += text
        passed = "" if self._before_calls.stopped else self._before_calls.feed(text)
        self._passed += len(passed)
        return passed

    def _finish(self, piece: Piece) -> None:
        rest, self.is_done = self._whole[self._passed :] + self._stops.held, True
        piece.calls = read_calls(rest, self._tools.names) if self._tools else []
        piece.text += "" if piece.calls else rest
        has_stopped = self._stops.stopped or self.text.stop_token is not None
        piece.finish_reason = "length" if not has_stopped else "tool_calls" if piece.calls else "stop"
