"""The interfaces of engines and predictors. Weights are one flat fp32 vector, in the model's Layout."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from swarm.model.layout import Tokens, Vector

PRECISIONS = ("auto", "fp32", "int16", "int8")
MOST_THREADS = 1024


@dataclass(frozen=True)
class Compute:
    """How an engine or a predictor computes: on how many CPU threads, and in which precision of matrix products.

    Without `threads`, the C core takes one and torch takes its own default. The precision "auto" is the fastest for
    training, and fp32 for a predictor.
    """

    threads: int | None = None
    precision: str = "auto"
    recomputes: bool = False  # the backward pass computes activations again, which saves memory and takes longer


DEFAULT_COMPUTE = Compute()


class Interrupted(Exception):
    """Raised by a step that was dropped, and has changed nothing."""


@dataclass
class KvCache:
    """What a predictor keeps of one text. It is of use only with the weights that filled it."""

    tokens: list[int] = field(default_factory=list)  # the caller may cut these short
    state: Any = None  # the predictor's own
    images: Sequence[bytes] = ()  # in the prompt


@dataclass(frozen=True)
class Feed:
    """Tokens to append to a text. The last `scored` of them get logits."""

    cache: KvCache
    tokens: Sequence[int]
    scored: int = 1


class BatchScore(NamedTuple):
    """A batch's summed loss, and for a classifier the number of examples that it gets right."""

    nats: float
    correct: int | None = None


class Predictor(ABC):
    """Runs a model without training it. One caller at a time."""

    _own_text: KvCache

    @abstractmethod
    def set_weights(self, weights: Vector) -> None:
        """Take a copy of these weights, and forget the text of `next_logits`."""

    @abstractmethod
    def decode(self, feeds: Sequence[Feed]) -> list[Vector]:
        """Append to several texts at once, and return each one's logits: (scored, vocabulary)."""

    @abstractmethod
    def loss(self, inputs: Tokens, targets: Tokens) -> float:
        """Return the summed loss in nats. Both arrays are (rows, length), and negative targets are not scored."""

    def score(self, inputs: Tokens, targets: Tokens) -> BatchScore:
        return BatchScore(self.loss(inputs, targets))

    def next_logits(self, tokens: Tokens, position: int) -> Vector:
        """Keep the first `position` tokens decoded so far, append `tokens`, and score what may follow them."""
        if tokens.ndim != 1:
            raise ValueError(f"Expected one row of tokens, not an array of shape {tokens.shape}.")
        if not 0 <= position <= len(self._own_text.tokens):
            raise ValueError("The position is beyond the tokens decoded so far.")
        del self._own_text.tokens[position:]
        logits: Vector = self.decode([Feed(self._own_text, tokens.tolist())])[0][0]
        return logits


class Engine(Protocol):
    """Trains a model. One caller at a time."""

    precision: str  # of its matrix products: "fp32", "bf16", "int16" or "int8"
    gradient_norm: float  # of the last step, before clipping

    def get_weights(self) -> Vector:
        """Return the weights, read-only. Unless the array owns its data, it is valid until they next change."""

    def set_weights(self, weights: Vector) -> None:
        """Take a copy of these weights, and keep the optimizer's state."""

    def step(self, inputs: Tokens, targets: Tokens, learning_rate: float) -> float:
        """Train on one batch and return its mean loss. A gradient that is not finite changes nothing."""

    def interrupt(self) -> None:
        """Make the step under way, unless it is nearly done, and all later ones raise Interrupted. From any thread."""

    def get_optimizer_state(self) -> dict[str, NDArray[Any]]:
        """Return the whole state, read-only and valid as long as the weights are. All engines keep it in one form."""

    def set_optimizer_state(self, state: Mapping[str, NDArray[Any]] | None) -> None:
        """Restore what `get_optimizer_state` gave, or start afresh from None."""
